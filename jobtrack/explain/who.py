"""`jobtrack who`: whose is this process, this port, or each holder of a GPU."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import psutil

from jobtrack.base import ci, clock, settings, text
from jobtrack.base.ci import CiJob
from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.base.settings import Options
from jobtrack.explain import containers
from jobtrack.gpu import attribution, nvml
from jobtrack.gpu.nvml import Reading
from jobtrack.kinds.interface import Request, Scene, Thing
from jobtrack.kinds.processes.kind import Processes
from jobtrack.kinds.processes.ownership import Claim, Verdict
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.linux import gpu_files, open_files, procfs, scan
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.place import Sight
from jobtrack.linux.procfs import Process
from jobtrack.results import Caller, Evidence, GpuUse, ItemKind, Outcome, Result

_LOOK_TIMEOUT = 20.0
_UNPROVED = (Verdict.OTHER_USER, Verdict.CLAIMED_BY_RIVAL, Verdict.MARKED_ELSEWHERE)
_ADOPTERS = ("systemd", "init", "tini", "dumb-init", "containerd-shim", "conmon")


class Holder(NamedTuple):
    id: str
    outcome: Outcome
    evidence: Evidence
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
    # The ID and the name of the container that it runs in.
    container: str = ""
    container_name: str = ""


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
    if not sockets:
        return Answer([])
    held = {process: files for process, files in _everything().items() if files.sockets & sockets}
    if not held:
        return Answer([], [f"port {port} is held by a process that this user may not look at"])
    return _describe(held, directories)


def about_gpus(directories: Directories) -> Answer:
    everything = _everything() if gpu_files.any_present() else {}
    reading = nvml.read(_LOOK_TIMEOUT) if gpu_files.nvidia_present() else Reading()
    listed = {pid for card in reading.cards for pid in card.clients} - attribution.strays(reading)
    held = {process: files for process, files in everything.items() if files.devices or process.pid in listed}
    answer = _describe(held, directories, reading)
    return answer._replace(holders=[*(holder for holder in answer.holders if holder.gpus), *_stray_entries(reading)])


def _everything() -> dict[Process, OpenFiles]:
    return {process: open_files.of(process) for process in procfs.everyone() if process.pid != os.getpid()}


def _stray_entries(reading: Reading) -> list[Holder]:
    detail = "the driver lists this PID, but no such process holds the card: a dead parent's, or another namespace's"
    strays = attribution.strays(reading)
    return [
        Holder(
            str(pid), Outcome.UNTRACKED, Evidence.NVML, ItemKind.GPU, gpus=(GpuUse(card.name, memory),), detail=detail
        )
        for card in reading.cards
        for pid, memory in card.clients.items()
        if pid in strays
    ]


def _describe(held: Mapping[Process, OpenFiles], directories: Directories, reading: Reading | None = None) -> Answer:
    if reading is None:
        needed = any(attribution.needs_nvml(files.devices) for files in held.values())
        reading = nvml.read(_LOOK_TIMEOUT) if needed else Reading()
    view, strays, ports = Viewpoint(), attribution.strays(reading), open_files.listening_ports()
    holders = {process: holder for process in held if (holder := _facts(process))}
    scenes = _scenes({holder.user for holder in holders.values()}, directories)
    tracked = _tracked(scenes, view)
    inside = _containers_of([process.pid for process in holders], tracked, scenes, view)
    found = []
    for process, holder in holders.items():
        forebears = (process.group, process.session)
        shares = attribution.shares(process.pid, held[process].devices, reading, strays, forebears)
        listening = sorted({ports[socket] for socket in held[process].sockets if socket in ports})
        holder = holder._replace(gpus=tuple(share.use for share in shares), ports=tuple(listening))
        if process.pid in tracked:
            holder = _with_run(holder, tracked[process.pid], view)
        else:
            holder = _without_ledger(holder, process)
        found.append(_in_container(holder, inside[process.pid], view) if process.pid in inside else holder)
    return Answer(found, sorted(reading.errors))


def _facts(process: Process) -> Holder | None:
    try:
        known = psutil.Process(process.pid)
        parent = known.parent()
        return Holder(
            str(process.pid),
            Outcome.UNTRACKED,
            Evidence.NONE,
            command=text.command_or_name(procfs.argv(process), process.name),
            user=known.username(),
            age=round(clock.now() - known.create_time(), 1),
            orphaned=parent is not None and (parent.pid == 1 or parent.name() in _ADOPTERS),
        )
    except psutil.Error:
        return None


def _scenes(users: Iterable[str], directories: Directories) -> list[Scene]:
    """Of the other users' own ledgers where those can be read, and last of the ledger at hand."""
    other_states = {settings.default_state_dir(user) for user in set(users) - {psutil.Process().username()}}
    places = [*(Directories(None, state) for state in sorted(other_states)), directories]
    ledgers = (Ledger.read(place, Deadline(_LOOK_TIMEOUT)) for place in places)
    return [Scene(list(ledger.runs.values()), ledger) for ledger in ledgers]


def _request(view: Viewpoint) -> Request:
    options = Options(dry_run=True, shared_daemons=settings.shared_daemons())
    return Request(Caller.REAP, options, view, Deadline(_LOOK_TIMEOUT))


def _tracked(scenes: Iterable[Scene], view: Viewpoint) -> dict[int, Thing]:
    """By PID."""
    found: dict[int, Thing] = {}
    for scene in scenes:
        request = _request(view)
        for thing in Processes(request, note_holdings=False).look(scene, request.deadline).things:
            if thing.handle and thing.handle.verdict not in _UNPROVED:
                found[thing.handle.process.pid] = thing
    return found


def _containers_of(
    pids: Sequence[int], tracked: Mapping[int, Thing], scenes: Sequence[Scene], view: Viewpoint
) -> dict[int, containers.Inside]:
    """Rootless podman may make no cgroup, but then its conmon is among the run's processes."""
    by_conmon = {pid: tracked[pid].handle.container for pid in pids if pid in tracked and tracked[pid].handle.container}
    ids = containers.ids_of(pids) | by_conmon
    described = containers.describe(set(ids.values()), scenes, _request(view)) if ids else {}
    return {pid: described[container_id] for pid, container_id in ids.items()}


def _in_container(holder: Holder, inside: containers.Inside, view: Viewpoint) -> Holder:
    holder = holder._replace(container=inside.id, container_name=inside.name)
    if inside.run and inside.item:
        item, run = inside.item, inside.run
        detail = item.detail if item.outcome is Outcome.SPARED else view.state(run).value
        owner = holder._replace(run=run.id, ci=run.ci, test=item.test, detail=detail)
        return owner._replace(outcome=item.outcome, evidence=Evidence(item.evidence))
    if inside.labelled and not holder.run:
        return holder._replace(
            outcome=Outcome.UNKNOWN, evidence=Evidence.LABELLED, run=inside.labelled, detail="no ledger in reach"
        )
    return holder


def _with_run(holder: Holder, thing: Thing, view: Viewpoint) -> Holder:
    claim: Claim = thing.handle
    run = claim.trace.run
    is_spared = claim.verdict in (Verdict.SPARED, Verdict.SHARED, Verdict.OPTED_OUT)
    root_died = view.sight(run) is Sight.HERE and not view.root_lives(run)
    anchor = run.opened.anchor
    is_adopted = anchor is not None and claim.process.parent == anchor.pid and claim.process.identity != run.root
    return holder._replace(
        outcome=Outcome.SPARED if is_spared else Outcome.PLANNED,
        evidence=claim.trace.evidence,
        orphaned=holder.orphaned or root_died or is_adopted,
        run=run.id,
        ci=run.ci,
        test=thing.item.test,
        detail=claim.verdict.value if is_spared else view.state(run).value,
    )


def _without_ledger(holder: Holder, process: Process) -> Holder:
    """It may still name a run."""
    seen = scan.look_at(process)
    if not seen.run:
        return holder
    return holder._replace(
        outcome=Outcome.UNKNOWN,
        evidence=Evidence.MARKED if seen.marked else Evidence.ENVIRONMENT,
        run=seen.run,
        ci=ci.job_of(procfs.environ(process)),
        detail="no ledger in reach",
    )
