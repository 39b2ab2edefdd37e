"""The first step of `run`, the plugin and the hook: finds the directories that they can use without a wait."""

import os
from collections.abc import Callable

from jobtrack.base import hung, log
from jobtrack.ledger.journal import Directories


def usable_directories(output: str | None, warn: Callable[[str], None] = log.warn) -> Directories:
    named = Directories.from_settings(output)
    if found := hung.find([named.state, named.output or "", named.builds or "", *os.get_exec_path()]):
        warn(f"no answer from {', '.join(found)}. The job goes on, and is tracked as far as it can be")
    return Directories.for_recording(output, makes_output_path=False)
