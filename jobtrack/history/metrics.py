"""`jobtrack history --prometheus`: the history as metrics for node_exporter's textfile collector."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jobtrack.base import clock, text
from jobtrack.history import counts, expiry, store
from jobtrack.history.counts import Total, Totals
from jobtrack.history.reading import GROUPINGS, Histories
from jobtrack.ledger.records import NewerFormat

_TRIES = 3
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


class _Figures(NamedTuple):
    """Of one user's history."""

    totals: Sequence[Total]
    unresolved: Mapping[str, Mapping[str, int]]
    last_sweep: int


class _Metrics(Collector):
    def __init__(self, histories: Histories) -> None:
        self._histories = histories

    def collect(self) -> Iterator[Metric]:
        figures = self._histories.read_each(_figures_of)
        return _metrics(figures, len(self._histories.problems))


def render(histories: Histories) -> bytes:
    return generate_latest(_Metrics(histories))


def _figures_of(reader: store.Reader) -> _Figures:
    """If a day expires meanwhile, its entries may have been in neither the totals nor the files."""
    for _ in range(_TRIES):
        expired = _expired(reader)
        figures = _add_up(reader, expired)
        if _expired(reader) == expired:
            return figures
    raise OSError("it keeps changing")


def _expired(reader: store.Reader) -> expiry.Expired:
    try:
        return expiry.read(reader.folder)
    except NewerFormat:
        raise OSError("its totals are in a newer format: upgrade jobtrack") from None
    except ValueError:
        reader.note_damage(expiry.totals_file(reader.folder), 1)
        return expiry.Expired()


def _add_up(reader: store.Reader, expired: expiry.Expired) -> _Figures:
    totals, unresolved, oldest = Totals(expired.projects), counts.Unresolved(), clock.now() - expiry.KEPT_FOR
    for entry in reader.entries_in(name for name in store.day_files(reader.folder) if name not in expired.files):
        totals.add(entry)
        if entry.time >= oldest:
            unresolved.add(entry)
    return _Figures(totals.bounded(), unresolved.by(GROUPINGS["project"]), store.last_sweep(reader.folder))


def _metrics(figures: Sequence[_Figures], problems: int) -> Iterator[Metric]:
    bounded = Totals(total for one in figures for total in one.totals).bounded()
    totals = {total.project: Counter(dict(total.counts)) for total in bounded}
    if not problems:  # A counter that is too small would look like a reset. One that is missing does no harm.
        for name, meaning in _COUNTERS.items():
            counted = {project: its_counts[name] for project, its_counts in totals.items()}
            yield _by_project(CounterMetricFamily, f"jobtrack_{name}", meaning, counted)
    for outcome, (name, meaning) in _GAUGES.items():
        values = Counter(dict.fromkeys(totals, 0))
        for project, found in (pair for one in figures for pair in one.unresolved.items()):
            values[project if project in totals else counts.OTHER_PROJECTS] += found.get(outcome, 0)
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
