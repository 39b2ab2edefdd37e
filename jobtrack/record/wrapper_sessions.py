"""The sessions that a site's wrapper begins around the real sbatch.

If that sbatch times out, it prints no ID, and its job has a session that the keeper did not make. It has been waiting
for at least a second by then, so a quick call costs no look.
"""

import os
import time

from jobtrack.linux import mark, procfs

_FIRST_LOOK = 0.5


class WrapperSessions:
    """Each look reads all of /proc, so the pauses between them double."""

    def __init__(self) -> None:
        self._known = {os.getsid(0)}
        self._pause = _FIRST_LOOK
        self.next_look = time.monotonic() + self._pause

    def new_ones(self) -> set[int]:
        """Below this process, if a look is due."""
        if time.monotonic() < self.next_look:
            return set()
        self.next_look = time.monotonic() + self._pause
        self._pause *= 2
        new = _sessions_below() - self._known
        self._known |= new
        return new


def _sessions_below() -> set[int]:
    """The command must not fail for this."""
    try:
        below = procfs.descendants(os.getpid())
        return {process.session for process in below if mark.read(process.pid)[0] not in mark.LEFT_ALONE}
    except OSError:
        return set()
