"""Finds the filters of a log. Ended too early, one loses what it holds, and its writer dies of SIGPIPE."""

from collections.abc import Callable, Collection, Sequence

from jobtrack.kinds.processes.own_clean_up import catches_sigterm
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.linux import open_files, programs

_INPUT, _OUTPUT, _ERRORS = 0, 1, 2


def still_needed(claims: Sequence[Claim], is_cleaning_up: Callable[[Claim], bool]) -> Collection[int]:
    """The PIDs of the filters that a process may yet write its log to, with their children and the filters behind them.

    The reader of a pipe that carries data is none of them. It would take the end of its input for success.
    """
    inputs = {claim.process.pid: pipe for claim in claims if (pipe := open_files.pipe_at(claim.process, _INPUT))}
    logs = {open_files.pipe_at(claim.process, _ERRORS) for claim in claims}
    filters = {pid for pid, pipe in inputs.items() if pipe in logs}
    # Standard output may be data even behind a `tee`. So its filter stays only for a writer that needs it.
    piped = set(inputs.values())
    for writer in claims:
        output = open_files.pipe_at(writer.process, _OUTPUT)
        if output in piped and (is_cleaning_up(writer) or catches_sigterm(writer)):
            readers = (claim for claim in claims if inputs.get(claim.process.pid) == output)
            filters |= {reader.process.pid for reader in readers if _logs_output_of(writer, reader)}
    return _with_those_behind(filters, claims, inputs)


def _logs_output_of(writer: Claim, reader: Claim) -> bool:
    """As in `exec > >(...)` and `| tee`."""
    is_substituted = reader.process.parent == writer.process.pid and programs.is_shell(writer.details.argv)
    return is_substituted or programs.is_log_filter(reader.process.name)


def _with_those_behind(filters: set[int], claims: Sequence[Claim], inputs: dict[int, str]) -> set[int]:
    found: set[int] = set()
    outputs: set[str] = set()
    while filters:
        found |= filters
        outputs |= {open_files.pipe_at(claim.process, _OUTPUT) for claim in claims if claim.process.pid in filters}
        children = {claim.process.pid for claim in claims if claim.process.parent in filters}
        next_in_line = {pid for pid, pipe in inputs.items() if pipe in outputs}
        filters = (children | next_in_line) - found
    return found
