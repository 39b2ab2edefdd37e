"""`jobtrack history`: reads the histories, and prints them as text, JSON or metrics."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import click

from jobtrack.base import clock, codec, settings
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper, HelperFailed
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.history import counts, listing, store
from jobtrack.history.counts import Names
from jobtrack.history.expiry import KEPT_FOR
from jobtrack.history.store import HistoryEntry
from jobtrack.ledger import state_dirs
from jobtrack.ledger.directories import state_dir
from jobtrack.ledger.living import LivingProcesses
from jobtrack.ledger.state_dirs import StateDir
from jobtrack.linux import users
from jobtrack.linux.mark import is_run_id, outermost
from jobtrack.report import logs

T = TypeVar("T")


class _Histories:
    """This user's, or for root those of all users. Each is read by a helper that has only its user's rights."""

    def __init__(self, deadline: Deadline, *, all_users: bool) -> None:
        self._deadline = deadline
        # Damaged lines, and the places that may have entries which were not read.
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._places = [StateDir(users.current(), state_dir())]
        if all_users:
            # Not those that only a living process gives away: their counts would come and go.
            self._places, problems = state_dirs.find(deadline, by_processes=False)
            self.problems += [f"{problem.id} {problem.detail}" for problem in problems]

    def read_each(self, work: Callable[[store.Reader], T]) -> list[T]:
        results = []
        for place in self._places:
            try:
                helper = Helper(partial(_read, place, work), unsafe=True)
                result, notes, problems = helper.result(self._deadline.within(self._deadline.left / 2))
            except HelperFailed as error:
                self.problems.append(f"{store.folder_in(place.path)} cannot be read: {error}")
            else:
                results.append(result)
                self.notes += notes
                self.problems += problems
        return results

    def entries(self, since: float, projects: Sequence[str], runs: Sequence[str]) -> list[HistoryEntry]:
        """The oldest first. `runs` are beginnings of IDs, and bring the runs that are nested in those."""

        def is_asked_for(entry: HistoryEntry) -> bool:
            ids = (entry.run, outermost(entry.run)) if runs and is_run_id(entry.run) else ()
            is_of_a_run = any(one.startswith(run.strip().lower()) for one in ids for run in runs)
            is_of_a_project = (entry.project or counts.NO_PROJECT) in projects
            return (is_of_a_run or not runs) and (is_of_a_project or not projects)

        each = self.read_each(lambda reader: list(filter(is_asked_for, reader.entries_since(since))))
        return sorted((entry for found in each for entry in found), key=lambda entry: entry.time)


def _read(place: StateDir, work: Callable[[store.Reader], T]) -> tuple[T, list[str], list[str]]:
    users.become(place.user)
    reader = store.Reader(place.path)
    return work(reader), reader.notes, sorted(reader.problems)


def _entry_as_json(entry: HistoryEntry) -> dict[str, Any]:
    found = counts.of_things(entry)
    tests = list(dict.fromkeys(things.test for things in entry.things if things.test))
    return {
        **codec.encode(entry, defaults=True),
        "tests": tests,
        **{name: found[name] for name in counts.ALL if name != counts.RUNS},
    }


def _rank_as_json(by: str, names: Names, found: Counter[str]) -> dict[str, Any]:
    named = dict(zip((by, "project"), names, strict=False))
    return named | {column: found[column] for column in counts.ALL} | {"unresolved": counts.unresolved(found)}


@click.command("history")
@click.option("--since", type=options.Duration(), help="Only this far back, such as 7d. Default: all 90 days.")
@click.option("--project", "projects", multiple=True, metavar="P", help="Details of this project's runs. Repeatable.")
@click.option("--run", "runs", multiple=True, metavar="ID", help="Details of this run. Repeatable.")
@options.single("--by", type=click.Choice(list(listing.NO_NAME)), help="Rank these by their leaks.")
@options.all_users
@click.option("--prometheus", is_flag=True, help="Print metrics for node_exporter's textfile collector.")
@options.of(settings.DEADLINE)
@options.of(settings.JSON)
@options.verbose
def history_command(
    since: float | None,
    projects: Sequence[str],
    runs: Sequence[str],
    by: str | None,
    all_users: bool,
    prometheus: bool,
    deadline: float,
    json: bool,
) -> int:
    """List what earlier reaps have found, or rank who leaks.

    Exit 3: a part of the history could not be read.

    \b
    Examples:
      jobtrack history --since 7d --by project
      jobtrack history --since 7d --project team/app
    """
    if prometheus and (by or projects or runs or since is not None):
        raise click.UsageError(
            "--prometheus counts the whole history, so it takes no --since, --project, --run or --by"
        )
    histories = _Histories(Deadline(deadline), all_users=all_users)
    if not all_users and not prometheus:
        histories.notes += options.hint_for_root("jobtrack history --all-users")
    oldest = clock.now() - (KEPT_FOR if since is None else min(since, KEPT_FOR))
    try:
        if prometheus:
            from jobtrack.history import metrics

            running = LivingProcesses().jobs_in_scripts()  # First, so that the hook's log has all that have called it.
            figures = histories.read_each(metrics.figures_of)
            print(metrics.render(figures, running, len(histories.problems)), end="")
        elif json:
            _print_json(histories.entries(oldest, projects, runs), by, histories)
        else:
            listing.show(histories.entries(oldest, projects, runs), by, is_chosen=bool(projects or runs))
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`.
        return 0
    for message in (*histories.notes, *histories.problems):
        warn(message)
    return 3 if histories.problems else 0


def _print_json(entries: Sequence[HistoryEntry], by: str | None, histories: _Histories) -> None:
    if by:
        fields = {"groups": [_rank_as_json(by, *rank) for rank in counts.ranking(entries, by)]}
    else:
        fields = {"entries": list(map(_entry_as_json, entries))}
    result = "unknown" if histories.problems else "ok"
    print(logs.as_json(result, **fields, notes=[*histories.notes, *histories.problems]))
