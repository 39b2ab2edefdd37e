"""The kinds that this release knows. A kind's module is loaded only when a reap has a use for it."""

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from jobtrack.base.deadline import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.interface import Kind, Request
from jobtrack.ledger.records import LOGIN
from jobtrack.ledger.run import Run
from jobtrack.results import ItemKind

if TYPE_CHECKING:
    from jobtrack.kinds.health import Check

REMOTE, PROCESSES, SLURM_JOBS = "remote", "processes", "slurm_jobs"
SSH_HOSTS, LOGIN_JOBS = "ssh_hosts", "login_jobs"
CONTAINERS, COMMANDS, PATHS = "containers", "commands", "paths"


class KindModule(Protocol):
    def open_kind(self, request: Request) -> Kind: ...

    def checks(self, options: Options, deadline: Deadline) -> "Mapping[str, Check]":
        """For `doctor`, by name."""


class Row(NamedTuple):
    name: str
    module: str
    # What its things are called in a report.
    item_kind: str
    # Whether a run may own something of this kind. The kind is also opened when a thing is inside one of its own.
    concerns: Callable[[Run, Request], bool]
    # The kinds of `Owns` record that it reads.
    reads: tuple[str, ...] = ()

    def load(self) -> KindModule:
        return cast(KindModule, importlib.import_module(self.module))


def _ran_in_a_job_elsewhere(run: Run, request: Request) -> bool:
    return request.view.needs_a_visit(run) and not request.caller.this_host_only


def _has_processes(run: Run, request: Request) -> bool:
    return run.has_processes


def _may_have_submitted(run: Run, request: Request) -> bool:
    return run.may_have_jobs and not request.caller.this_host_only


def _with_owns_records(name: str, item_kind: str, *more_kinds: str) -> Row:
    reads = (item_kind, *more_kinds)

    def concerns(run: Run, request: Request) -> bool:
        return any(count.kind in reads for count in run.owned_counts) and not run.finished

    return Row(name, f"jobtrack.kinds.{name}.kind", item_kind, concerns, reads)


def _over_ssh(row: Row) -> Row:
    return row._replace(concerns=lambda run, request: row.concerns(run, request) and not request.caller.this_host_only)


# A thing can come `after` only the kinds above its own.
KINDS = (
    Row(REMOTE, "jobtrack.kinds.remote", ItemKind.PROCESS, _ran_in_a_job_elsewhere),
    Row(PROCESSES, "jobtrack.kinds.processes.kind", ItemKind.PROCESS, _has_processes),
    Row(SLURM_JOBS, "jobtrack.kinds.slurm_jobs.kind", ItemKind.JOB, _may_have_submitted),
    _over_ssh(_with_owns_records(SSH_HOSTS, ItemKind.HOST)),
    _over_ssh(_with_owns_records(LOGIN_JOBS, ItemKind.JOB, LOGIN)._replace(module="jobtrack.kinds.slurm_jobs.login")),
    _with_owns_records(CONTAINERS, ItemKind.CONTAINER, ItemKind.ENGINE),
    _with_owns_records(COMMANDS, ItemKind.COMMAND),
    _with_owns_records(PATHS, ItemKind.PATH),
)


def row_named(name: str) -> Row:
    return next(row for row in KINDS if row.name == name)
