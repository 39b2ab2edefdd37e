"""Which items share a line of the text report, and which get none. The JSON lists them all."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtrack.results import ALARMING, DEAD, UNRECORDED, Earlier, Item, ItemKind, Outcome, Report

# A look says this of a thing that is no longer there.
_ABSENT = (Outcome.GONE, Outcome.NOT_OURS)
_NUMBER = r"(\d+)"


class Entry(NamedTuple):
    """One thing."""

    item: Item
    # The reap that has dealt with it, if that is not this one.
    earlier: Earlier | None = None
    # The processes inside it.
    guests: tuple[Item, ...] = ()

    @property
    def needs_attention(self) -> bool:
        """What an earlier reap could not end counts only if this one has found it again."""
        is_open = self.item.outcome in ALARMING and not self.earlier
        return is_open or self.item.outcome is Outcome.UNTRACKED or self.item.has_warning


def entries_of(report: Report) -> list[Entry]:
    """Each thing once, and none of jobtrack's own processes, unless one of those is why the run is not clean."""
    once = _once_each(report)
    return _with_guests_inside([entry for entry in once if entry.needs_attention or not entry.item.is_helper])


def _once_each(report: Report) -> list[Entry]:
    """The latest word on a thing stands. But that it is gone says less than who has ended it."""
    # A queue that an earlier reap could not search, this one has searched, or names again.
    earlier = [Entry(item, reap) for reap in report.earlier for item in reap.items if item.id != UNRECORDED]
    ended = {_place_and_id(item) for item in (*report.earlier_items, *report.items) if item.outcome is Outcome.ENDED}
    news = [item for item in report.items if item.outcome not in _ABSENT or _place_and_id(item) not in ended]
    known_now = {item.key for item in news}
    latest = {entry.item.key: entry for entry in earlier if entry.item.key not in known_now}
    return [*latest.values(), *map(Entry, dict.fromkeys(news))]


def _place_and_id(item: Item) -> tuple[str, str, str]:
    """A run and the run around it may both know one thing."""
    return item.host, item.kind, item.id


def _with_guests_inside(entries: Sequence[Entry]) -> list[Entry]:
    hosts = {(entry.item.kind, entry.item.id): entry for entry in entries}
    guests: dict[tuple[str, str], list[Item]] = defaultdict(list)
    others = []
    for entry in entries:
        host = _host_of(entry.item)
        if host and host in hosts and _shares_fate(entry, hosts[host]):
            guests[host].append(entry.item)
        elif not host or entry.item.outcome is not Outcome.GONE:  # Else it has left with a host that is not listed.
            others.append(entry)
    return [entry._replace(guests=tuple(guests.pop((entry.item.kind, entry.item.id), ()))) for entry in others]


def _host_of(item: Item) -> tuple[str, str] | None:
    if item.kind != ItemKind.PROCESS:
        return None
    if item.in_job:
        return ItemKind.JOB, item.in_job
    return (ItemKind.CONTAINER, item.in_container) if item.in_container else None


def _shares_fate(guest: Entry, host: Entry) -> bool:
    """A worker that is left of a job which had ended before keeps its own line."""
    if guest.item.outcome in DEAD and host.item.outcome in (Outcome.ENDED, Outcome.REQUESTED):
        return True
    return guest.item.outcome is host.item.outcome and guest.needs_attention == host.needs_attention


def like_ones(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Groups the processes, and the jobs, that differ only in numbers and in what they hold."""
    groups: dict[object, list[Entry]] = defaultdict(list)
    for number, entry in enumerate(entries):
        item = entry.item
        has_a_number = item.id[:1].isdigit() and item.is_one_thing
        if item.kind in (ItemKind.PROCESS, ItemKind.JOB) and has_a_number and not item.log:
            origin = item.kind, item.evidence, item.host, item.test, item.in_job, item.in_container
            groups[origin, item.outcome, item.detail, tuple(_pieces(title_of(item))[::2])].append(entry)
        else:
            groups[number].append(entry)
    return iter(groups.values())


def title_of(item: Item) -> str:
    return item.command or item.name


def common_title(items: Sequence[Item]) -> str:
    """Of like ones. A number in which they differ becomes a star."""
    columns = zip(*map(_pieces, {title_of(item) for item in items}), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _pieces(title: str) -> list[str]:
    """Text and numbers in turn, beginning with text."""
    return re.split(_NUMBER, title)
