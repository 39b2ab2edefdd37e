"""The line of one thing, or of several like ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jobtrack.base import text
from jobtrack.report import folding, words
from jobtrack.report.folding import Entry
from jobtrack.results import DEAD, UNRECORDED, Evidence, GpuUse, Item, ItemKind, Outcome

_MOST_IDS = 1000
_PAST: dict[Outcome, str] = {Outcome.REMAINS: "remained", Outcome.UNKNOWN: "unchecked"}
# These outcomes say that the evidence did not hold, or no longer matters.
_WITHOUT_EVIDENCE = (Outcome.GONE, Outcome.NOT_OURS, Outcome.UNTRACKED)


def of_item(item: Item) -> str:
    entries = [Entry(item)]
    return text.columns(verb_of(entries[0]), subject_of(entries), facts_of(entries))


def verb_of(entry: Entry, *, status: bool = False) -> str:
    """Capitals are for what is open now."""
    if entry.earlier and entry.item.outcome in _PAST:
        return _PAST[entry.item.outcome]
    return words.verb(entry.item, status=status)


def subject_of(entries: Sequence[Entry]) -> str:
    item = entries[0].item
    if len(entries) > 1:
        return words.counted(len(entries), words.noun(item.kind))
    if item.id == UNRECORDED:
        return "unrecorded Slurm jobs"
    is_job = item.kind == ItemKind.JOB and item.is_one_thing
    return f"Slurm {words.subject(item)}" if is_job else words.subject(item)


def facts_of(entries: Sequence[Entry], host: str = "") -> str:
    """`host` is the one that the heading above the line has named."""
    items = [entry.item for entry in entries]
    guests = [guest for entry in entries for guest in entry.guests]
    first = items[0]
    is_elsewhere = host and first.host and first.host != host
    return text.columns(
        folding.common_title(items),
        "" if first.memory is None else text.size(first.memory),
        words.gpus(_added_up(use for item in (*items, *guests) for use in item.gpus)),
        _ports(first, [*items, *guests]),
        f"from {first.test}" if first.test else "",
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
    sizes = defaultdict(list)
    for use in uses:
        sizes[use.gpu].append(use.memory)
    return [GpuUse(gpu, None if None in its else sum(filter(None, its))) for gpu, its in sizes.items()]


def _ports(first: Item, holders: Sequence[Item]) -> str:
    listed = words.ports(sorted({port for item in holders for port in item.ports}))
    return f"freed {listed}" if listed and first.outcome in DEAD else listed


def _detail(item: Item) -> str:
    if item.in_job or item.in_container:
        return _detail_of_guest(item)
    return item.detail or ("had already ended" if item.outcome is Outcome.GONE and item.name else "")


def _detail_of_guest(item: Item) -> str:
    """For one that does not share its host's line."""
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
    listed = ", ".join(item.id for item in items[:_MOST_IDS])
    rest = f" and {len(items) - _MOST_IDS} more, which --json lists" if len(items) > _MOST_IDS else ""
    noun = "pid" if items[0].kind == ItemKind.PROCESS else "job"
    return f"{noun}{'s' if len(items) > 1 else ''} {listed}{rest}"
