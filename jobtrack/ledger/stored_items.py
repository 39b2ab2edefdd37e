"""Items on their way into a journal and back. `StoredItem` lists what is kept, whatever else `Item` may have."""

from jobtrack.base import codec
from jobtrack.ledger.records import StoredItem
from jobtrack.results import Item, Outcome


def store(item: Item) -> StoredItem:
    return codec.decode(StoredItem, codec.encode(item))


def restore(stored: StoredItem) -> Item:
    """An outcome that only a later release knows is unknown."""
    outcome = stored.outcome if stored.outcome in list(Outcome) else Outcome.UNKNOWN
    return codec.decode(Item, codec.encode(stored._replace(outcome=outcome)))
