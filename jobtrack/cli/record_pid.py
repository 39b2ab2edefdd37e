import click

from jobtrack.base import settings, text
from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.cli import options, streams
from jobtrack.ledger.journal import Directories
from jobtrack.linux import callers
from jobtrack.linux.mark import short
from jobtrack.record import runs


@click.command("record-pid")
@click.argument("pid", type=options.PID, required=False)
@options.output
@options.of(settings.GUARD)
@options.verbose
def command(pid: int | None, output: str | None, guard: bool) -> None:
    """Begin a run: a reap will end this process and all that it starts.

    Without PID that is the caller, or the pytest behind a wrapper such as `sh -c` or `uv run`.

    \b
    Example:
      jobtrack record-pid 5120
    """
    if pid is None:
        pid = caller.pid if (caller := callers.caller()) else 1
    try:
        recorded = runs.record_process(pid, Directories.for_recording(output))
        if guard:
            from jobtrack.record.start_guard import start_guard

            start_guard(recorded)
        if recorded.written and (root := recorded.opened.root):
            name = text.inert(recorded.opened.name)
            streams.tell(f"recorded pid {root.pid} ({name}) as run {short(recorded.run_id)}")
    except OSError as error:
        warn(f"cannot record process {pid}: {cause(error)}")
