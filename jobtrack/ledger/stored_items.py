"""Items on their way into a journal and back. The journal's format does not change when `Item` does."""

from jobtrack.ledger.records import StoredGpu, StoredItem
from jobtrack.results import GpuUse, Item, Outcome

_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


def store(item: Item) -> StoredItem:
    """Without its command line: no masking is good enough for a public artifact."""
    return StoredItem(
        kind=item.kind,
        id=item.id,
        outcome=item.outcome,
        evidence=item.evidence,
        run=item.run,
        host=item.host,
        name=item.name,
        detail=item.detail,
        test=item.test,
        gpus=tuple(StoredGpu(use.gpu, use.memory) for use in item.gpus),
        ports=item.ports,
        memory=item.memory,
        pids=item.pids,
    )


def restore(stored: StoredItem) -> Item:
    fields = stored._asdict()
    fields["outcome"] = _OUTCOMES.get(stored.outcome, Outcome.UNKNOWN)
    fields["gpus"] = tuple(GpuUse(use.gpu, use.memory) for use in stored.gpus)
    return Item(**fields)
