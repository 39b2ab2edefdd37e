"""Records Slurm jobs that are reached through a login host."""

from collections.abc import Sequence

from jobtrack.base import clock
from jobtrack.base.errors import cause
from jobtrack.base.log import warn
from jobtrack.ledger import ssh_records
from jobtrack.ledger.journal import Journal
from jobtrack.ledger.records import Released
from jobtrack.linux import place
from jobtrack.record import owning
from jobtrack.results import ItemKind
from jobtrack.slurm.ids import JobId
from jobtrack.ssh import destinations
from jobtrack.ssh.route import Route


def record_jobs(job_ids: Sequence[JobId], via: str, journal: Journal) -> bool:
    route = _route(via, journal)
    try:
        ssh_records.store(route, journal.directories, journal.run_id)
    except OSError as error:
        warn(f"cannot write down how {route.host} is reached: {cause(error)}")
    written = journal.add(*(owning.record(ItemKind.JOB, f"{job}@{route.id}") for job in job_ids))
    if not written:
        journal.note_loss()
    return written


def take_back(job_ids: Sequence[JobId], via: str, journal: Journal) -> None:
    """For numbers that have turned out not to be sbatch's."""
    route_id, now = _route(via, journal).id, clock.now()
    journal.add(*(Released(now, ItemKind.JOB, f"{job}@{route_id}", place.hostname(), now) for job in job_ids))
    warn(f"{' '.join(map(str, job_ids))} came before sbatch's own line, and is not taken for a job ID")


def _route(via: str, journal: Journal) -> Route:
    """If the run's ssh has been followed to that host, its options hold here too."""
    route = destinations.route_to(via)
    return ssh_records.latest_to(route.id, journal.directories, journal.run_id) or route
