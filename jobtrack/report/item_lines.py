"""The line of one thing or of several like ones, and which things get none. The JSON lists them all."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jobtrack.base import text
from jobtrack.base.groups import by_first
from jobtrack.report import words
from jobtrack.results import ALARMING, DEAD, UNRECORDED, Earlier, Evidence, GpuUse, Item, ItemKind, Outcome, Report

# A look says this of a thing that is no longer there.
_ABSENT = (Outcome.GONE, Outcome.NOT_OURS)
_MOST_IDS = 1000
_PAST: dict[Outcome, str] = {Outcome.REMAINS: "remained", Outcome.UNKNOWN: "unchecked"}
# These outcomes say that the evidence did not hold, or no longer matters.
_WITHOUT_EVIDENCE = (Outcome.GONE, Outcome.NOT_OURS, Outcome.UNTRACKED)


class Listed(NamedTuple):
    """One thing."""

    item: Item
    # The reap that has dealt with it, if that is not this one.
    earlier: Earlier | None = None
    # The processes inside it.
    guests: tuple[Item, ...] = ()

    @property
    def run(self) -> str:
        return (self.earlier or self.item).run

    @property
    def needs_attention(self) -> bool:
        """What an earlier reap could not end counts only if this one has found it again."""
        is_open = self.item.outcome in ALARMING and not self.earlier
        return is_open or self.item.outcome is Outcome.UNTRACKED or self.item.has_warning


def entries_of(report: Report) -> list[Listed]:
    """Each thing once, and none of jobtrack's own processes, unless one of those is why the run is not clean."""
    once = _once_each(report)
    return _with_guests_inside([entry for entry in once if entry.needs_attention or not entry.item.is_helper])


def _once_each(report: Report) -> list[Listed]:
    """The latest word on a thing stands. But that it is gone says less than who has ended it."""
    # A queue that an earlier reap could not search, this one has searched, or names again.
    earlier = [Listed(item, reap) for reap in report.earlier for item in reap.items if item.id != UNRECORDED]
    ended = {_place_and_id(item) for item in (*report.earlier_items, *report.items) if item.outcome is Outcome.ENDED}
    news = [item for item in report.items if item.outcome not in _ABSENT or _place_and_id(item) not in ended]
    known_now = {item.key for item in news}
    latest = {entry.item.key: entry for entry in earlier if entry.item.key not in known_now}
    return [*latest.values(), *map(Listed, dict.fromkeys(news))]


def _place_and_id(item: Item) -> tuple[str, str, str]:
    """A run and the run around it may both know one thing."""
    return item.host, item.kind, item.id


def _with_guests_inside(entries: Sequence[Listed]) -> list[Listed]:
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


def _shares_fate(guest: Listed, host: Listed) -> bool:
    """A worker that is left of a job which had ended before keeps its own line."""
    if guest.item.outcome in DEAD and host.item.outcome in (Outcome.ENDED, Outcome.REQUESTED):
        return True
    return guest.item.outcome is host.item.outcome and guest.needs_attention == host.needs_attention


def likeness(entry: Listed) -> object:
    """Equal for the processes, and the jobs, that differ only in numbers and in what they hold."""
    item = entry.item
    has_a_number = item.id[:1].isdigit() and item.is_one_thing
    if item.kind not in (ItemKind.PROCESS, ItemKind.JOB) or not has_a_number or item.log:
        return object()  # It is like no other.
    origin = item.kind, item.evidence, item.host, item.test, item.in_job, item.in_container
    return origin, item.outcome, item.detail, tuple(_pieces(item)[::2])


def _common_title(items: Sequence[Item]) -> str:
    """Of like ones. A number in which they differ becomes a star."""
    columns = zip(*map(_pieces, items), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _pieces(item: Item) -> list[str]:
    """Of its title: text and numbers in turn, beginning with text."""
    return re.split(r"(\d+)", item.command or item.name)


def of_item(item: Item) -> str:
    entry = Listed(item)
    return text.columns(verb_of(entry), subject_of([entry]), facts_of([entry], item.test))


def verb_of(entry: Listed, *, status: bool = False) -> str:
    """Capitals are for what is open now."""
    outcome, of_kind = entry.item.outcome, words.of_kind(entry.item.kind)
    if outcome is Outcome.ENDED:
        return of_kind.done
    if outcome is Outcome.PLANNED:
        return "holds" if status else f"would {of_kind.to_do}"
    if outcome in ALARMING:
        return _PAST[outcome] if entry.earlier else outcome.upper()
    return outcome.replace("_", " ")


def subject_of(entries: Sequence[Listed]) -> str:
    item = entries[0].item
    if len(entries) > 1:
        return words.counted(len(entries), words.of_kind(item.kind).noun)
    if item.id == UNRECORDED:
        return "unrecorded Slurm jobs"
    is_job = item.kind == ItemKind.JOB and item.is_one_thing
    return f"Slurm {words.subject(item)}" if is_job else words.subject(item)


def facts_of(entries: Sequence[Listed], test: str, host: str = "") -> str:
    """`test` is what to call their test. `host` is the one that the heading above the line has named."""
    items = [entry.item for entry in entries]
    guests = [guest for entry in entries for guest in entry.guests]
    first = items[0]
    is_elsewhere = host and first.host and first.host != host
    return text.columns(
        _common_title(items),
        "" if first.memory is None else text.size(first.memory),
        words.gpus(_added_up(use for item in (*items, *guests) for use in item.gpus)),
        _ports(first, [*items, *guests]),
        test and f"from {test}",
        f"on {first.host}" if is_elsewhere else "",
        _detail(first),
        _guests(guests, are_all_known=not entries[0].earlier),
        _evidence(first),
        f"log: {first.log}" if first.log else "",
        _ids(items) if len(items) > 1 else "",
    )


def _guests(guests: Sequence[Item], *, are_all_known: bool) -> str:
    """Of an earlier reap, only those that it has signalled itself are known."""
    inside = f"with {words.counted(len(guests), 'process')} inside" if guests and are_all_known else ""
    killed = [guest for guest in guests if guest.outcome is Outcome.ENDED]
    return text.columns(inside, f"killed {_ids(killed)} in it" if killed else "")


def _added_up(uses: Iterable[GpuUse]) -> list[GpuUse]:
    """One for each card."""
    sizes = by_first((use.gpu, use.memory) for use in uses)
    return [GpuUse(gpu, None if None in its else sum(filter(None, its))) for gpu, its in sizes.items()]


def _ports(first: Item, items: Sequence[Item]) -> str:
    listed = words.ports(sorted({port for item in items for port in item.ports}))
    return f"freed {listed}" if listed and first.outcome in DEAD else listed


def _detail(item: Item) -> str:
    """A process that does not share the line of its host says where it is."""
    if not item.in_job and not item.in_container:
        return item.detail or ("had already ended" if item.outcome is Outcome.GONE and item.name else "")
    host = f"Slurm job {item.in_job}" if item.in_job else f"container {item.in_container[:12]}"
    if item.outcome is Outcome.ENDED:
        return text.columns(f"left behind by {host}", item.detail)
    if item.outcome in (Outcome.PLANNED, Outcome.SPARED):
        return f"started in {host}"
    remedy = ". If the job is this run's, scancel it" if item.in_job and item.outcome is Outcome.REMAINS else ""
    return f"inside {host}, which has not ended{remedy}"


def _evidence(item: Item) -> str:
    is_in_doubt = item.outcome is Outcome.UNKNOWN and item.evidence == Evidence.SESSION
    return "" if item.outcome in _WITHOUT_EVIDENCE or is_in_doubt else words.evidence(item.kind, item.evidence)


def _ids(items: Sequence[Item]) -> str:
    noun = "pid" if items[0].kind == ItemKind.PROCESS else "job"
    listed = words.listed(noun, [item.id for item in items], _MOST_IDS)
    return f"{listed}, which --json lists" if len(items) > _MOST_IDS else listed
