"""Who sees a command's arguments. No pattern knows every secret, so only a person outside CI sees them all."""

from jobtrack.base import ci
from jobtrack.linux import callers, mark
from jobtrack.results import Item, ItemKind, Report


def command(public: str, full: str) -> str:
    return public if callers.is_in_ci() else full or public


def as_printed(report: Report) -> Report:
    """A person outside CI gets every masked command line. A CI job gets those of its own deferred commands."""
    in_ci, job = callers.is_in_ci(), callers.ci_job()
    own_runs = [run.id for run in report.runs if ci.same_job(run.ci, job)]

    def printed(item: Item) -> Item:
        is_own_deferred = item.kind == ItemKind.COMMAND and any(mark.same_family(item.run, run) for run in own_runs)
        if in_ci and not is_own_deferred:
            return _without_output(item) if item.full_command else item
        return item._replace(command=item.full_command or item.command)

    return report._replace(items=tuple(map(printed, report.items)))


def as_data(report: Report) -> Report:
    """A CI job sends its JSON to a file, which may become an artifact."""
    return as_stored(report) if callers.is_in_ci() else as_printed(report)


def as_stored(report: Report) -> Report:
    return report._replace(items=tuple(map(_without_output, report.items)))


def _without_output(item: Item) -> Item:
    """What a deferred command has printed may repeat its arguments."""
    return item._replace(output=())
