"""`jobtrack record-pid` and `spare`, and what the kinds' commands share with them."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from jobtrack.base import clock, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall, cause
from jobtrack.base.log import never_raising, warn
from jobtrack.cli import options, streams
from jobtrack.cli.options import F
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Spared
from jobtrack.linux import mark, procfs, search_path
from jobtrack.linux.mark import short
from jobtrack.record import hooked, opening, runs
from jobtrack.table import KINDS, Row

if TYPE_CHECKING:
    from jobtrack.ledger.reader import Ledger
    from jobtrack.ledger.run import Run

LEDGER_TIMEOUT = 20.0


@click.command("record-pid")
@click.argument("pid", type=options.PID, required=False)
@options.output
@click.option(
    "--guard/--no-guard",
    default=None,
    help="Reap the run as soon as the process dies, or start no guard. Default: JOBTRACK_GUARD, else a backstop in CI.",
)
@options.verbose
def record_pid_command(pid: int | None, output: str | None, guard: bool | None) -> None:
    """Begin a run: a reap will end this process and all that it starts.

    Without PID that is the caller, or the pytest behind a wrapper such as `sh -c` or `uv run`.

    \b
    Example:
      jobtrack record-pid 5120
    """
    from jobtrack.record.guards import guard_as_asked  # The other commands of this module have no use for it.

    if pid is None:
        pid = caller.pid if (caller := opening.caller()) else 1
    with never_raising(f"record process {pid}", OSError):
        recorded = runs.record_process(pid, Directories.for_recording(output))
        guard_as_asked(recorded, guard)
        if recorded.written and (root := recorded.opened.root):
            name = text.inert(recorded.opened.name)
            streams.tell(f"recorded pid {root.pid} ({name}) as run {short(recorded.run_id)}")


def record_each(given: Iterable[str], record: Callable[[str, Journal], None], output: str | None) -> None:
    """The good ones are recorded, whatever stands beside them."""
    journal = runs.current_journal(Directories.for_recording(output))
    refusals = []
    for one in given:
        try:
            record(one, journal)
        except WrongCall as error:
            refusals.append(str(error))
        except OSError as error:
            warn(f"cannot record {one}: {cause(error)}")
    if refusals:
        raise WrongCall("; ".join(refusals))


def _flags_of_kinds(command: F) -> F:
    for name, value, help_text in reversed([row.spare_flag for row in KINDS if row.spare_flag]):
        command = click.option(f"--{name}", multiple=True, metavar=value, help=help_text)(command)
    return command


@click.command("spare", context_settings=options.TAKES_COMMAND)
@options.output
@click.option("--pid", "pids", type=options.PID, multiple=True, metavar="PID", help="This process and its subtree.")
@_flags_of_kinds
@click.argument("words", metavar="[-- COMMAND...]", nargs=-1)
@options.verbose
def spare_command(output: str | None, pids: Sequence[int], words: Sequence[str], **of_kinds: Sequence[str]) -> int:
    """Keep a process, a job, a container, a host or a path from being reaped.

    The flags can be repeated. With a COMMAND, it runs that command, and no reap ends it or what it starts.

    \b
    Examples:
      jobtrack spare --job 8812
      jobtrack spare -- sbatch job.sh
    """
    rows = {row.spare_flag: row for row in KINDS if row.spare_flag}
    asked = [partial(_spare_process, pid) for pid in pids]
    asked += [partial(_spare_of_kind, row, given) for (name, _, _), row in rows.items() for given in of_kinds[name]]
    if bool(asked) == bool(words):
        flags = ", ".join(f"--{name} {value}" for name, value, _ in rows)
        raise click.UsageError(f"give either -- COMMAND, or any of --pid PID, {flags}")
    directories = Directories.for_recording(output, makes_output_path=False)
    if words:
        _become_spared(words, directories)
    return max(_exit_code_of(spare, directories) for spare in asked)


def _exit_code_of(spare: Callable[[Directories], str], directories: Directories) -> int:
    """One that is refused does not keep the others from being spared."""
    try:
        if spared := spare(directories):
            streams.tell(f"spared {spared}")
    except WrongCall as error:
        warn(str(error))
        return 2
    return 0 if spared else 3


def _spare_process(pid: int, directories: Directories) -> str:
    return f"pid {pid} and its subtree" if runs.spare_process(pid, directories) else ""


def _spare_of_kind(row: Row, given: str, directories: Directories) -> str:
    from jobtrack.ledger.reader import Ledger

    return str(row.load("cli").spare(given, Ledger.read(directories, Deadline(LEDGER_TIMEOUT))))


def spare_thing(kind: str, thing_id: str, owners: "Iterable[Run]", ledger: "Ledger") -> str:
    """Returns what was spared, if it is written down. It also goes to the owners, to last as long as they do."""
    from jobtrack.ledger import updates

    spared = Spared(clock.now(), kind, thing_id)
    updates.add(ledger, [(run, spared) for run in owners], Deadline(LEDGER_TIMEOUT))
    return f"{kind} {thing_id}" if hooked.add_spares(runs.current_journal(ledger.directories), [spared]) else ""


def _become_spared(words: Sequence[str], directories: Directories) -> None:
    if os.getpid() != 1:
        runs.spare_process(os.getpid(), directories)
    if not search_path.on_terminal():
        with contextlib.suppress(PermissionError):  # The run's session would claim the jobs that it submits.
            os.setsid()
    environ = procfs.own_environ()
    environ.pop(settings.RUN_VARIABLE, None)
    if mark.read(0)[0] != mark.SPARED:
        environ[settings.SPARED_VARIABLE] = "1"
    if "PATH" in environ:
        environ["PATH"] = search_path.without_stand_ins()
    search_path.become(words[0], words, environ, "jobtrack: ")
