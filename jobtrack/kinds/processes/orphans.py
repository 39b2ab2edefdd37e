"""Whether an orphan with a run's evidence may be someone else's. Pure functions.

What a daemon of the run starts for a neighbour inherits the run's mark. Once it is an orphan, no tree shows that.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from jobtrack.base.settings import RUN_VARIABLE
from jobtrack.ledger.records import Daemon
from jobtrack.ledger.run import Run
from jobtrack.linux import mark, programs
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import SeenProcess


class Starters(NamedTuple):
    # Both by the family of their run. They count also when they have exited.
    daemons: Mapping[str, Sequence[Daemon]] = {}
    spared: Mapping[str, Sequence[Identity]] = {}
    # The patterns of the daemons that are listed as shared.
    listed: Collection[str] = ()
    # The PIDs of living processes.
    born_before_the_runs: Container[int] = ()

    def comes_from_the_spared(self, process: Process, run: Run) -> bool:
        """`spare -- COMMAND` makes a session, which outlasts a sudo that drops the mark."""
        spared = self.spared.get(run.family, ())
        is_all_spared = run.root in spared and run.opened.anchor is not None
        return is_all_spared or any(process.session == one.pid and process.start >= one.start for one in spared)

    def may_have_started(self, orphan: SeenProcess, environ: Mapping[str, str], run: Run) -> bool:
        in_roots_session = orphan.process.session == run.opened.session
        if not in_roots_session and self._has_window_of_the_run(environ, run):
            return True
        if any(_may_come_from(daemon, orphan, environ, run) for daemon in self.daemons.get(run.family, ())):
            return True
        # With neither mark nor variable, only the anchor ties it to the run. That holds for the spared too.
        spared_before = any(one.start <= orphan.process.start for one in self.spared.get(run.family, ()))
        return spared_before and not orphan.run and not in_roots_session

    def _has_window_of_the_run(self, environ: Mapping[str, str], run: Run) -> bool:
        named = programs.servers_in(environ)
        servers = (named[name] for name in named if any(fnmatchcase(name, pattern) for pattern in self.listed))
        return any(pid not in run.opened.servers and pid not in self.born_before_the_runs for pid in servers)


def _may_come_from(daemon: Daemon, orphan: SeenProcess, environ: Mapping[str, str], run: Run) -> bool:
    process = orphan.process
    in_roots_session = process.session == run.opened.session
    # Nothing under a daemon with a session of its own can get back into the root's.
    if in_roots_session and daemon.session != run.opened.session:
        return False
    is_older = (process.start, process.pid) < (daemon.process.start, daemon.process.pid)
    if is_older or process.start < daemon.serves_from:
        return False
    if orphan.tag == mark.RUN and 0 < daemon.unmarked_at < process.start:
        return False
    return in_roots_session or not (daemon.name.startswith(programs.MULTIPLEXERS) and _is_from_no_window(environ, run))


def _is_from_no_window(environ: Mapping[str, str], run: Run) -> bool:
    """Only an environment that has not been wiped can show that."""
    is_whole = RUN_VARIABLE in environ if run.opened.exported else "PATH" in environ and "HOME" in environ
    has_hidden_its_server = "TMUX_PANE" in environ and "TMUX" not in environ
    return is_whole and not has_hidden_its_server
