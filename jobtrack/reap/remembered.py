"""What an earlier reap found remaining is reported until a look finds it gone, also by a reap that cannot look."""

from collections.abc import Sequence

from jobtrack.ledger import stored_items
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.results import OF_PROCESSES, Item, Outcome

_NOT_SEEN_GONE = "as an earlier reap found it: "


def not_seen_gone(runs: Sequence[Run], items: Sequence[Item], view: Viewpoint, *, broke_off: bool) -> list[Item]:
    """`items` are this reap's own findings."""
    answered = {(item.run, item.kind, item.id) for item in items if item.outcome is not Outcome.UNKNOWN}
    unchecked = (run for run in runs if run.remaining and not was_looked_at(run, items, view, broke_off=broke_off))
    earlier = (stored_items.restore(item) for run in unchecked for item in run.remaining)
    return [_as_earlier(item) for item in earlier if (item.run, item.kind, item.id) not in answered]


def was_looked_at(run: Run, items: Sequence[Item], view: Viewpoint, *, broke_off: bool) -> bool:
    """Whether this reap has looked where the run's processes are, itself or through a visit."""
    sight = view.sight(run)
    if sight.over:
        return True
    if view.needs_a_visit(run):
        return not any(
            item.run == run.id and item.kind in OF_PROCESSES and item.outcome is Outcome.UNKNOWN for item in items
        )
    return sight.in_view and not broke_off


def _as_earlier(item: Item) -> Item:
    return item._replace(detail=_NOT_SEEN_GONE + item.detail.removeprefix(_NOT_SEEN_GONE))
