"""Which environment a deferred command gets. One project's command must never get another's secrets."""

import contextlib
import os
import pwd

from jobtrack.base import settings
from jobtrack.ledger.deferred import Deferred
from jobtrack.linux import label, search_path

_MINIMAL = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}


def of_own_job() -> dict[str, str]:
    """Without what would make the command a part of the run that is being ended."""
    environ = {name: value for name, value in os.environ.items() if name not in (settings.RUN_VARIABLE, label.VARIABLE)}
    return environ | {"PATH": search_path.without_stand_ins()}


def minimal(command: Deferred) -> dict[str, str]:
    environ = _MINIMAL | {"HOME": command.home}
    with contextlib.suppress(KeyError):
        environ["USER"] = environ["LOGNAME"] = pwd.getpwuid(os.geteuid()).pw_name
    return environ
