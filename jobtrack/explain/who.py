"""`jobtrack who`: whose is this process, this port, or each holder of a GPU."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import psutil

from jobtrack.base import ci, clock, settings, text
from jobtrack.base.ci import CiJob
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.gpu import attribution, nvml
from jobtrack.gpu.nvml import Reading
from jobtrack.kinds.processes import items
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.ownership import Claim, Exemptions, RunIndex, Verdict
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import gpu_files, mark, open_files, procfs, scan
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.place import Sight
from jobtrack.linux.procfs import Process
from jobtrack.results import GpuUse, ItemKind, Outcome, Result

_PATIENCE = 20.0
_ADOPTERS = ("systemd", "init", "tini", "dumb-init", "containerd-shim", "conmon")


class Holder(NamedTuple):
    id: str
    outcome: Outcome
    evidence: str
    kind: ItemKind = ItemKind.PROCESS
    command: str = ""
    user: str = ""
    age: float | None = None
    orphaned: bool | None = None
    gpus: tuple[GpuUse, ...] = ()
    ports: tuple[int, ...] = ()
    run: str = ""
    ci: CiJob | None = None
    test: str = ""
    detail: str = ""


class Answer(NamedTuple):
    holders: Sequence[Holder]
    # What could not be looked at.
    problems: Sequence[str] = ()

    @property
    def result(self) -> Result:
        if self.problems:
            return Result.UNKNOWN
        return Result.REMAINS if self.holders else Result.CLEAN


def about_process(pid: int, directories: Directories) -> Answer:
    process = procfs.process(pid)
    if not process or process.dead:
        raise WrongCall(f"there is no process {pid}")
    return _describe({process: open_files.of(process)}, directories)


def about_port(port: int, directories: Directories) -> Answer:
    sockets = {socket for socket, number in open_files.listening_ports().items() if number == port}
    held = {process: one for process, one in (_everything() if sockets else {}).items() if one.sockets & sockets}
    if sockets and not held:
        return Answer([], [f"port {port} is held by a process that this user may not look at"])
    return _describe(held, directories)


def about_gpus(directories: Directories) -> Answer:
    everything = _everything() if gpu_files.any_present() else {}
    reading = nvml.read(Deadline(_PATIENCE)) if gpu_files.nvidia_present() else Reading()
    listed = {pid for card in reading.cards for pid in card.clients} - attribution.strays(reading)
    held = {process: one for process, one in everything.items() if one.devices or process.pid in listed}
    answer = _describe(held, directories, reading)
    return answer._replace(holders=[*(one for one in answer.holders if one.gpus), *_stray_entries(reading)])


def _everything() -> dict[Process, OpenFiles]:
    processes = filter(None, map(procfs.process, procfs.pids()))
    return {process: open_files.of(process) for process in processes if not process.dead and process.pid != os.getpid()}


def _stray_entries(reading: Reading) -> list[Holder]:
    detail = "the driver lists this PID, but no such process holds the card: a dead parent's, or another namespace's"
    unplaced = attribution.strays(reading)
    return [
        Holder(str(pid), Outcome.UNTRACKED, "NVML", ItemKind.GPU, gpus=(GpuUse(card.name, memory),), detail=detail)
        for card in reading.cards
        for pid, memory in card.clients.items()
        if pid in unplaced
    ]


def _describe(held: Mapping[Process, OpenFiles], directories: Directories, reading: Reading | None = None) -> Answer:
    if reading is None:
        needed = any(attribution.needs_nvml(one.devices) for one in held.values())
        reading = nvml.read(Deadline(_PATIENCE)) if needed else Reading()
    view, unplaced, ports = Viewpoint(), attribution.strays(reading), open_files.listening_ports()
    holders = {process: holder for process in held if (holder := _facts(process))}
    claims = _claims({holder.user for holder in holders.values()}, directories, view)
    found = []
    for process, holder in holders.items():
        shares = attribution.shares(
            process.pid, held[process].devices, reading, unplaced, (process.group, process.session)
        )
        listening = sorted({ports[socket] for socket in held[process].sockets if socket in ports})
        holder = holder._replace(gpus=tuple(share.use for share in shares), ports=tuple(listening))
        found.append(
            _owned(holder, *claims[process.pid], view) if process.pid in claims else _unrecorded(holder, process)
        )
    errors = {reading.error, *(f"GPU {card.name}: {card.error}" for card in reading.cards if card.error)}
    return Answer(found, sorted(errors - {""}))


def _facts(process: Process) -> Holder | None:
    try:
        known = psutil.Process(process.pid)
        parent = known.parent()
        return Holder(
            str(process.pid),
            Outcome.UNTRACKED,
            "none",
            command=text.command_line(procfs.argv(process), text.secret_values()) or text.masked(process.name),
            user=known.username(),
            age=round(clock.now() - known.create_time(), 1),
            orphaned=parent is not None and (parent.pid == 1 or parent.name() in _ADOPTERS),
        )
    except psutil.Error:
        return None


def _claims(users: Iterable[str], directories: Directories, view: Viewpoint) -> dict[int, tuple[Claim, Ledger]]:
    """From the ledger at hand, and from the other users' own where those can be read."""
    others = {settings.default_state_dir(user) for user in set(users) - {psutil.Process().username()}}
    found: dict[int, tuple[Claim, Ledger]] = {}
    for place in (*(Directories(None, state) for state in sorted(others)), directories):
        ledger = Ledger.read(place, Deadline(_PATIENCE))
        survey = Finder(Exemptions(shared_daemons=settings.shared_daemons()), lambda claims: None, dry_run=True)
        runs = [(run, view.sight(run)) for run in ledger.runs.values()]
        here = [run for run, sight in runs if sight is Sight.HERE]
        survey.seek(RunIndex(here, [run for run, sight in runs if sight.searchable and sight is not Sight.HERE]))
        survey.look()
        found |= {
            pid: (claim, ledger) for pid, claim in survey.present.items() if claim.verdict is not Verdict.OTHER_USER
        }
    return found


def _owned(holder: Holder, claim: Claim, ledger: Ledger, view: Viewpoint) -> Holder:
    run, spared = claim.trace.run, claim.verdict in (Verdict.SPARED, Verdict.SHARED)
    root_died = view.sight(run) is Sight.HERE and not view.root_lives(run)
    return holder._replace(
        outcome=Outcome.SPARED if spared else Outcome.PLANNED,
        evidence=claim.trace.evidence,
        orphaned=holder.orphaned or root_died,
        run=run.id,
        ci=run.ci,
        test=items.test_of(claim, ledger),
        detail=claim.verdict.value if spared else view.state(run).value,
    )


def _unrecorded(holder: Holder, process: Process) -> Holder:
    sighting = scan.sighting_of(process)
    if (run_id := sighting.marked or sighting.variable) in ("", mark.NO_RUN):
        return holder
    evidence, job = "marked" if sighting.marked else "environment", ci.job_of(procfs.environ(process))
    return holder._replace(outcome=Outcome.UNKNOWN, evidence=evidence, run=run_id, ci=job, detail="no ledger in reach")
