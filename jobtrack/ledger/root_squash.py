"""What may be used of root's journals on NFS with root_squash.

They belong to nobody, so root on any client could have written them.
"""

from collections.abc import Iterable, Iterator, Sequence

from jobtrack.ledger.records import NOWHERE, Guarded, Job, Members, Opened, Owns, Reaped, Record, Session, SessionEnd
from jobtrack.linux import mark, procfs


def usable(records: Iterable[Record], run_id: str, trusted: Sequence[Record]) -> Iterator[Record]:
    """`trusted` are the records of the run's other copies, which win."""
    has_trusted_root = any(isinstance(record, Opened) and record.root for record in trusted)
    trusted_owns = {record for record in trusted if isinstance(record, Owns)}
    for record in records:
        if isinstance(record, Opened):
            if not has_trusted_root:
                yield _without_targets(record, run_id)
        elif isinstance(record, Members):
            yield Members(record.time, daemons=record.daemons)
        elif isinstance(record, Owns):
            if record not in trusted_owns:
                yield Owns(record.time, record.kind, record.id, NOWHERE)
        elif not isinstance(record, Job | Session | SessionEnd | Guarded):
            yield record


def has_hidden_jobs(records: Sequence[Record], trusted: Sequence[Record]) -> bool:
    """Whether only the squashed records know of a submission, and no reap has dealt with that."""
    submissions = {record for record in records if isinstance(record, Job | Session)}
    is_settled = any(isinstance(one, Reaped) and one.clean and one.covers >= len(submissions) for one in records)
    return not is_settled and not submissions.issubset(trusted)


def _without_targets(opening: Opened, run_id: str) -> Opened:
    living = procfs.living(opening.root)
    is_dead_or_marked = living is None or mark.read(living.pid)[1] == run_id
    root = opening.root if is_dead_or_marked else None
    without_paths = opening._replace(root=root, anchor=None, output="", copy="")
    return without_paths._replace(slurm_job="", slurm_alias="", slurm_components=())
