"""For `doctor`: whether this kernel lets processes be found and signalled safely."""

import contextlib

from jobtrack.base.deadline import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.kinds.health import Health, Status
from jobtrack.linux import mark, place, signals


def proc() -> Health:
    try:
        hides_init = not place.here().init_start
    except OSError as error:
        return Health(Status.FAIL, str(error), "mount /proc in the container, as `unshare --mount-proc` does")
    if hides_init:
        detail = "hidepid hides some processes, non-dumpable workers too"
        return Health(Status.WARN, detail, "exempt the CI user with gid=")
    return Health(Status.OK, "all processes are visible")


def marking(deadline: Deadline) -> Health:
    with contextlib.suppress(HelperFailed):
        if Helper(lambda: mark.write(0, mark.SPARED, mark.NO_RUN)).result(deadline):
            return Health(Status.OK, "RLIMIT_LOCKS can be set")
    detail = "RLIMIT_LOCKS cannot be set, so orphans that lose their environment escape"
    remedy = "make `ulimit -Hx` unlimited; under gVisor use `jobtrack run`, which sets JOBTRACK_RUN"
    return Health(Status.FAIL, detail, remedy)


def pidfds() -> Health:
    if signals.have_pidfds():
        return Health(Status.OK, "available")
    detail = "not available: signals use a checked kill(), and waits poll"
    return Health(Status.WARN, detail, "use Linux 5.3, and allow pidfd_open")
