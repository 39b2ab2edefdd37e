"""`jobtrack who`: whose is this process, this port, or each holder of a GPU."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import psutil

from jobtrack import ci
from jobtrack.base import clock, text
from jobtrack.base.errors import WrongCall
from jobtrack.explain.holders import LOOK_TIMEOUT, Holder, HoldersFound, Ledgers
from jobtrack.kinds.containers.kind import Inside, container_ids_of, describe_containers
from jobtrack.kinds.processes.kind import Processes
from jobtrack.kinds.processes.ownership import Claim
from jobtrack.ledger.directories import Directories
from jobtrack.linux import label, open_files, place, procfs, programs, scan, users
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.place import Visibility
from jobtrack.linux.procfs import Process
from jobtrack.resources import gpu_watch
from jobtrack.resources.cards import Card, Reading
from jobtrack.results import Evidence, GpuUse, Item, ItemKind, Outcome
from jobtrack.rules.permission import Finding, Ground, Left

_UNPROVED = (Ground.ANOTHER_THING, Ground.OTHER_USER, Ground.CLAIMED, Ground.MAY_BE_CLAIMED)
_ADOPTERS = ("systemd", "init", "tini", "dumb-init", "containerd-shim", "conmon")


class Resource(NamedTuple):
    """What `who` and `reap` can both be asked about."""

    name: str
    flag: str
    if_free: str
    # Takes a new look.
    holders: Callable[[], HoldersFound]


def resource(ports: Sequence[int], gpus: Sequence[int], directories: Directories) -> Resource:
    """With neither a port nor a GPU, it is all GPUs."""
    of_ports = " or ".join(f"port {port}" for port in ports)
    of_gpus = " or ".join(f"GPU {gpu}" for gpu in gpus) if gpus or ports else "a GPU"
    if_free = (of_gpus and f"No process is seen to hold {of_gpus}", of_ports and f"Nothing listens on {of_ports}")

    def holders() -> HoldersFound:
        # A port comes last, since its holder is in the way also if it is idle on a card.
        each = [_about_gpus(gpus, directories)] if of_gpus else []
        each += [about_port(port, directories) for port in ports]
        distinct = {one.process or one.item: one for found in each for one in found.holders}
        return HoldersFound(list(distinct.values()), [problem for found in each for problem in found.problems])

    return Resource(
        name=" or ".join(filter(None, (of_gpus, of_ports))),
        flag=" ".join([*(f"--gpu {gpu}" for gpu in gpus), *(f"--port {port}" for port in ports)]),
        if_free=". ".join(filter(None, if_free)),
        holders=holders,
    )


def about_processes(pids: Sequence[int], directories: Directories) -> HoldersFound:
    files_of = {}
    for pid in pids:
        process = procfs.process(pid)
        if not process or process.dead:
            raise WrongCall(f"there is no process {pid}")
        files_of[process] = open_files.of(process)
    return _describe(files_of, directories)


def about_port(port: int, directories: Directories) -> HoldersFound:
    sockets = {socket for socket, number in open_files.listening_ports().items() if number == port}
    if not sockets:
        return HoldersFound([])
    listening = {process: files for process, files in _everything().items() if files.sockets & sockets}
    if not listening:
        return HoldersFound([], [f"port {port} is held by a process that this user may not look at"])
    return _describe(listening, directories)


def _about_gpus(numbers: Sequence[int], directories: Directories) -> HoldersFound:
    """Without numbers, it is about all cards."""
    reading = gpu_watch.read_cards(LOOK_TIMEOUT)
    cards = [card for number in numbers for card in cards_numbered(number, reading)] if numbers else reading.cards
    holders = [one for one in about_cards(reading, directories) if one.item.gpus]
    if numbers:
        holders = [one for one in holders if any(_is_card(use.gpu, n) for use in one.item.gpus for n in numbers)]
    problems = (reading.error, *(blind_spot(card) or card.unseen for card in cards))
    return HoldersFound(holders, list(filter(None, problems)))


def about_cards(reading: Reading, directories: Directories) -> list[Holder]:
    everything = _everything() if open_files.has_gpu() else {}
    listed = {pid for card in reading.cards for pid in card.clients} - gpu_watch.strays(reading)
    clients = {process: files for process, files in everything.items() if files.devices or process.pid in listed}
    return [*_describe(clients, directories, reading).holders, *_stray_entries(reading)]


def cards_numbered(number: int, reading: Reading) -> list[Card]:
    """A card, or its MIG instances."""
    cards = [card for card in reading.cards if _is_card(card.name, number)]
    if not cards and not reading.error:
        raise WrongCall(f"the driver lists no GPU {number} on this host")
    return cards


def _is_card(name: str, number: int) -> bool:
    """Where NVML has not answered, a card goes by its device file."""
    return re.match(rf"(nvidia)?{number}\b", name) is not None


def blind_spot(card: Card) -> str:
    """Why it cannot be known whether the card is free. Without the memory in use, that needs the whole host's list."""
    has_whole_list = card.lists_clients and (card.is_amd or place.here().sees_whole_host)
    if card.error or (card.used is None and not has_whole_list):
        return f"GPU {card.name}: {card.error or 'its driver does not say how much memory is in use'}"
    return ""


def _everything() -> dict[Process, OpenFiles]:
    return {process: open_files.of(process) for process in procfs.everyone() if process.pid != os.getpid()}


def _stray_entries(reading: Reading) -> list[Holder]:
    detail = "the driver lists this PID, but no such process holds the card: a dead parent's, or another namespace's"
    strays = gpu_watch.strays(reading)
    return [
        Holder(
            Item(
                ItemKind.GPU,
                str(pid),
                Outcome.UNTRACKED,
                Evidence.NVML,
                detail=detail,
                gpus=(GpuUse(card.name, memory),),
            )
        )
        for card in reading.cards
        for pid, memory in card.clients.items()
        if pid in strays
    ]


def _describe(
    files_of: Mapping[Process, OpenFiles], directories: Directories, reading: Reading | None = None
) -> HoldersFound:
    """A `reading` is given when the question is about GPUs."""
    may_be_idle = reading is not None and any(card.lists_clients for card in reading.cards)
    if reading is None:
        needed = any(gpu_watch.may_hold_a_card(files.devices) for files in files_of.values())
        reading = gpu_watch.read_cards(LOOK_TIMEOUT) if needed else Reading()
    strays, ports = gpu_watch.strays(reading), open_files.listening_ports()
    holders = {process: holder for process in files_of if (holder := _facts(process))}
    ledgers = Ledgers(_users_behind(holders), directories)
    tracked = _tracked(ledgers)
    inside = _containers_of([process.pid for process in holders], tracked, ledgers)
    found = []
    for process, holder in holders.items():
        finding = tracked.get(process.pid)
        root = finding.handle.trace.run.root if finding else None
        forebears = (process.group, process.session, *([root.pid] if root else ()))
        shares = gpu_watch.shares(process.pid, files_of[process].devices, reading, strays, forebears)
        listening = sorted({ports[socket] for socket in files_of[process].sockets if socket in ports})
        holder = holder._replace(
            item=holder.item._replace(gpus=tuple(share.use for share in shares), ports=tuple(listening)),
            is_idle=may_be_idle and not any(share.entries or share.error for share in shares),
        )
        holder = _with_run(holder, finding, ledgers) if finding else _without_ledger(holder, process)
        found.append(_in_container(holder, inside[process.pid], ledgers) if process.pid in inside else holder)
    return HoldersFound(found, sorted(reading.errors))


def _users_behind(holders: Mapping[Process, Holder]) -> set[int]:
    """A container's process does not run as the user whose run has started it."""
    uids = {holder.uid for holder in holders.values()}
    if os.geteuid() == 0 and container_ids_of(process.pid for process in holders):
        uids.update(user.uid for user in users.listed())
    return uids


def _facts(process: Process) -> Holder | None:
    try:
        known = psutil.Process(process.pid)
        parent, argv = known.parent(), procfs.argv(process)
        return Holder(
            Item(
                ItemKind.PROCESS,
                str(process.pid),
                Outcome.UNTRACKED,
                Evidence.NONE,
                command=programs.public_command(argv, process.name),
                full_command=text.command_line(argv, text.secret_values()),
            ),
            user=known.username(),
            age=round(clock.now() - known.create_time(), 1),
            orphaned=parent is not None and (parent.pid == 1 or parent.name() in _ADOPTERS),
            uid=known.uids().real,
            process=process.identity,
        )
    except psutil.Error:
        return None


def _tracked(ledgers: Ledgers) -> dict[int, Finding]:
    """By PID."""
    found: dict[int, Finding] = {}
    for scene in ledgers.scenes:
        request = ledgers.request()
        for finding in Processes(request, note_holdings=False).look(scene, request.deadline).findings:
            if finding.handle and (not finding.handle.objection or finding.handle.objection.ground not in _UNPROVED):
                found[finding.handle.process.pid] = finding
    return found


def _containers_of(pids: Sequence[int], tracked: Mapping[int, Finding], ledgers: Ledgers) -> dict[int, Inside]:
    """Rootless podman may make no cgroup, but then its conmon is among the run's processes."""
    by_conmon = {pid: tracked[pid].handle.container for pid in pids if pid in tracked and tracked[pid].handle.container}
    id_of = container_ids_of(pids) | by_conmon
    described = describe_containers(set(id_of.values()), ledgers.scenes, ledgers.request()) if id_of else {}
    return {pid: described[container_id] for pid, container_id in id_of.items()}


def _in_container(holder: Holder, inside: Inside, ledgers: Ledgers) -> Holder:
    holder = holder._replace(container=inside.id, container_name=inside.name)
    if inside.run and inside.item:
        return holder.of_run(ledgers.owner(inside.run), inside.item)
    if inside.labelled and not holder.item.run:
        return holder.of_unknown_run(inside.labelled, Evidence.LABELLED)
    return holder


def _with_run(holder: Holder, finding: Finding, ledgers: Ledgers) -> Holder:
    claim: Claim = finding.handle
    run, anchor = claim.trace.run, claim.trace.run.opened.anchor
    found = finding.item._replace(outcome=Outcome.PLANNED)
    if isinstance(claim.decision, Left):
        found = found._replace(outcome=claim.decision.outcome, detail=claim.decision.detail)
    root_died = ledgers.view.visibility(run) is Visibility.HERE and not ledgers.view.root_lives(run)
    is_adopted = anchor is not None and claim.process.parent == anchor.pid and claim.process.identity != run.root
    return holder.of_run(ledgers.owner(run), found)._replace(orphaned=holder.orphaned or root_died or is_adopted)


def _without_ledger(holder: Holder, process: Process) -> Holder:
    """It may still name a run."""
    seen = scan.look_at(process)
    environ = procfs.environ(process)
    item = holder.item._replace(test=label.test_in(environ.get(label.TEST_VARIABLE, "")))
    holder = holder._replace(item=item, ci=ci.job_of(environ))
    evidence = Evidence.MARKED if seen.marked else Evidence.ENVIRONMENT
    return holder.of_unknown_run(seen.run, evidence) if seen.run else holder
