"""`jobtrack history --prometheus`: the history as metrics for node_exporter's textfile collector."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jobtrack.base import clock, text
from jobtrack.history import counts, expiry, store
from jobtrack.history.counts import Total
from jobtrack.ledger.records import NewerFormat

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
}


class Figures(NamedTuple):
    """Of one user's history."""

    totals: Sequence[Total]
    ranking: Sequence[tuple[str, Counter[str]]]
    last_sweep: int


def figures_of(reader: store.Reader) -> Figures:
    """If a day expires meanwhile, its entries may have been in neither the totals nor the files."""
    while True:
        expired = _expired(reader)
        entries = list(reader.entries_in(name for name in store.day_files(reader.folder) if name not in expired.files))
        if _expired(reader) == expired:
            break
    oldest = clock.now() - expiry.KEPT_FOR
    ranking = counts.ranking([entry for entry in entries if entry.time >= oldest], "project")
    return Figures([*expired.projects, *counts.totals_of(entries)], ranking, store.last_sweep(reader.folder))


def _expired(reader: store.Reader) -> expiry.Expired:
    try:
        return expiry.read(reader.folder)
    except NewerFormat:
        raise OSError("its totals are in a newer format: upgrade jobtrack") from None
    except ValueError:
        reader.note_damage(expiry.totals_file(reader.folder), 1)
        return expiry.Expired()


def render(figures: Sequence[Figures], problems: int) -> str:
    class Metrics(Collector):
        def collect(self) -> Iterator[Metric]:
            return _metrics(figures, problems)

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
        for project, found in (pair for one in figures for pair in one.ranking):
            values[project if project in totals else counts.OTHER_PROJECTS] += found[outcome]
        yield _by_project(GaugeMetricFamily, name, meaning, values)
    last_sweep = max((one.last_sweep for one in figures), default=0)
    yield GaugeMetricFamily("jobtrack_last_sweep_timestamp_seconds", "The latest sweep on this host, or 0.", last_sweep)
    yield GaugeMetricFamily("jobtrack_history_errors", "Files and directories that could not be read.", problems)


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
