"""`jobtrack history --prometheus`: the history as metrics for node_exporter's textfile collector."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from jobtrack import __version__
from jobtrack.base import clock, text
from jobtrack.history import counts, expiry, store
from jobtrack.history.counts import Rank, Total
from jobtrack.ledger import log_files
from jobtrack.ledger.log_files import Logged
from jobtrack.ledger.records import NewerFormat
from jobtrack.results import CiJob

_COUNTERS = {
    counts.RUNS: "Runs that were reaped or observed.",
    counts.LEAKS: "Things that a run left when it ended by itself.",
    counts.INTERRUPTED: "Things that a cancel or a timeout interrupted.",
    counts.UNCLEAR: "Things of runs of which it is not known how they ended.",
    counts.GPUS_FREED: "Times that a reap freed a run's memory on a GPU.",
    counts.GPUS_OBSERVED: "Times that an observed run still held a GPU.",
}
_GAUGES = {
    counts.REMAINS: ("jobtrack_remaining", "Things that their run's latest reap could not end."),
    counts.UNKNOWN: ("jobtrack_unknown", "Things that their run's latest reap could not check."),
    counts.UNKNOWN_JOBS: ("jobtrack_unknown_slurm_jobs", "The Slurm jobs among those, as when scancel has failed."),
}
_HOUR = 3600


class Figures(NamedTuple):
    """Of one user's history, and of the hook's logs."""

    totals: Sequence[Total]
    ranking: Sequence[Rank]
    last_sweep: int
    hooked_jobs: Sequence[Logged]
    hook_errors: Sequence[Logged]


def figures_of(reader: store.Reader) -> Figures:
    """If a day expires meanwhile, its entries may have been in neither the totals nor the files."""
    while True:
        expired = _expired(reader)
        entries = list(reader.entries_in(name for name in store.day_files(reader.folder) if name not in expired.files))
        if _expired(reader) == expired:
            break
    oldest = clock.now() - expiry.KEPT_FOR
    ranking = counts.ranking([entry for entry in entries if entry.time >= oldest], "project")
    return Figures(
        totals=[*expired.projects, *counts.totals_of(entries)],
        ranking=ranking,
        last_sweep=store.last_sweep(reader.folder),
        hooked_jobs=log_files.read(reader.state, log_files.JOBS),
        hook_errors=log_files.recent_warnings(reader.state, _HOUR),
    )


def _expired(reader: store.Reader) -> expiry.Expired:
    try:
        return expiry.read(reader.folder)
    except NewerFormat:
        raise OSError("its totals are in a newer format: upgrade jobtrack") from None
    except ValueError:
        reader.note_damage(expiry.totals_file(reader.folder), 1)
        return expiry.Expired()


def render(figures: Sequence[Figures], running: Collection[CiJob], problems: int) -> str:
    class Metrics(Collector):
        def collect(self) -> Iterator[Metric]:
            return chain(_metrics(figures, problems), _of_the_hook(figures, running))

    return generate_latest(Metrics()).decode()


def _metrics(figures: Sequence[Figures], problems: int) -> Iterator[Metric]:
    bounded = counts.added_up(total for one in figures for total in one.totals)
    totals = {total.project: Counter(dict(total.counts)) for total in bounded}
    if not problems:  # A counter that is too small would look like a reset. One that is missing does no harm.
        for name, meaning in _COUNTERS.items():
            counted = {project: its_counts[name] for project, its_counts in totals.items()}
            yield _by_project(CounterMetricFamily, f"jobtrack_{name}", meaning, counted)
    for outcome, (name, meaning) in _GAUGES.items():
        values = Counter(dict.fromkeys(totals, 0))
        for (project,), found in (rank for one in figures for rank in one.ranking):
            values[project if project in totals else counts.OTHER_PROJECTS] += found[outcome]
        yield _by_project(GaugeMetricFamily, name, meaning, values)
    last_sweep = max((one.last_sweep for one in figures), default=0)
    yield GaugeMetricFamily("jobtrack_last_sweep_timestamp_seconds", "The latest sweep on this host, or 0.", last_sweep)
    yield GaugeMetricFamily("jobtrack_history_errors", "Files and directories that could not be read.", problems)
    yield InfoMetricFamily("jobtrack_build", "The version that has written these metrics.", {"version": __version__})


def _of_the_hook(figures: Sequence[Figures], running: Collection[CiJob]) -> Iterator[Metric]:
    called = [line for one in figures for line in one.hooked_jobs]
    hooked = [line for line in called if line.message != log_files.DISABLED]
    # Of several jobs in one second, the one that was logged last.
    last = max(reversed(hooked), key=lambda line: line.time, default=Logged(0, "", "", ""))
    errors = {line for one in figures for line in one.hook_errors}  # Two state directories may share a local one.
    without = {text.inert(job.title) for job in running} - {line.job for line in called}
    for name, meaning, value in (
        ("last_hooked_job_timestamp_seconds", "When the latest job under the hook began here, or 0.", last.time),
        ("observe_mode", "1 if the hook has only observed that job.", last.message == log_files.OBSERVED),
        ("hook_errors", "Problems that the hook has logged here in the last hour.", len(errors)),
        ("jobs_without_hook", "CI jobs that are running here, and have not called the hook.", len(without)),
    ):
        yield GaugeMetricFamily(f"jobtrack_{name}", meaning, value)


def _by_project(
    family: type[CounterMetricFamily | GaugeMetricFamily], name: str, meaning: str, values: Mapping[str, int]
) -> Metric:
    """Two names may look the same once they are safe to print, and node_exporter refuses a series twice."""
    by_label: dict[str, int] = defaultdict(int)
    for project, value in values.items():
        by_label[text.inert(project) or counts.NO_PROJECT] += value
    metric = family(name, meaning, labels=["project"])
    for label, value in sorted(by_label.items()):
        metric.add_metric([label], value)
    return metric
