"""What the next job needs back from a run's processes: GPU memory, ports and /dev/shm."""

from collections.abc import Mapping, Sequence

from jobtrack.base import helper_process, text
from jobtrack.base.deadline import Deadline
from jobtrack.gpu.watch import GpuWatch
from jobtrack.kinds.processes import bystanders, shm
from jobtrack.kinds.processes.finder import Finder
from jobtrack.kinds.processes.ownership import Claim, Verdict
from jobtrack.ledger.run import Origin, Run
from jobtrack.linux import gpu_files, mark, open_files, procfs
from jobtrack.linux.procfs import Identity
from jobtrack.linux.scan import SeenProcess
from jobtrack.results import GpuUse, Item, ItemKind, Outcome


class Held:
    def __init__(self, deadline: Deadline) -> None:
        self._gpus = GpuWatch(deadline)
        self._ports: dict[Identity, dict[int, int]] = {}
        self._segments: dict[shm.Key, Run] = {}

    def note(self, claims: Sequence[Claim]) -> None:
        with_segments = shm.any_exist()
        held = {claim.process.identity: open_files.of(claim.process, with_segments=with_segments) for claim in claims}
        sockets = {socket for one in held.values() for socket in one.sockets}
        ports = open_files.listening_ports(sockets) if sockets else {}
        for claim in claims:
            one = held[claim.process.identity]
            if listening := {socket: ports[socket] for socket in one.sockets if socket in ports}:
                self._ports[claim.process.identity] = listening
            if claim.verdict in (Verdict.OWNED, Verdict.FOLLOWS_JOB):
                self._segments.update(dict.fromkeys(one.segments, claim.trace.run))
        # A forked child keeps the group and the session of its dead parent, whose PID the driver still lists.
        forebears = {pid for claim in claims for pid in (claim.process.group, claim.process.session)}
        forebears |= {claim.trace.run.root.pid for claim in claims if claim.trace.run.root}
        self._gpus.note({identity: one.devices for identity, one in held.items()}, forebears)

    def gpus_of(self, identity: Identity) -> tuple[GpuUse, ...]:
        return tuple(share.use for share in self._gpus.shares.get(identity, ()))

    def with_ports(self, items: Mapping[Identity, Item]) -> dict[Identity, Item]:
        """A dead process is given only the ports that are now free."""
        still = open_files.listening_ports() if self._ports else {}
        updated = dict(items)
        for identity, listening in self._ports.items():
            dead = items[identity].outcome in (Outcome.ENDED, Outcome.GONE)
            ports = {port for socket, port in listening.items() if not (dead and socket in still)}
            updated[identity] = items[identity]._replace(ports=tuple(sorted(ports)))
        return updated

    def release(self, processes: Mapping[Identity, Item], runs: Sequence[Run], *, dry_run: bool) -> list[Item]:
        doomed = {identity.pid for identity, item in processes.items() if item.outcome is Outcome.PLANNED}
        gpus = self._gpus.items({identity: (item.run, item.outcome) for identity, item in processes.items()})
        for run in runs:
            if run.unfreed and not any(item.run == run.id for item in gpus):
                gpus += self._gpus.look_again(run.id, run.unfreed)
        return gpus + shm.release(self._segments, doomed, dry_run=dry_run)

    def untracked_holders(self, survey: Finder) -> list[Item]:
        """GPU holders of a run's user that were born during it and belong to no run."""
        if not gpu_files.any_present():
            return []
        own = bystanders.ancestors() | helper_process.pids()
        found = []
        for pid, sighting in survey.last_scan.sightings.items():
            process = sighting.process
            if pid in survey.present or pid in own or _has_a_run(sighting):
                continue
            during = [run for run in survey.sought.runs if _born_during(run, process.start)]
            if during and (status := procfs.status(pid)):
                run = next((run for run in during if run.uid == status.uid), None)
                if run and (held := open_files.of(process).devices):
                    found.append((process, run, held))
        self._gpus.note({process.identity: held for process, _, held in found})
        return [
            Item(
                ItemKind.PROCESS,
                str(process.pid),
                Outcome.UNTRACKED,
                "none",
                run.id,
                name=text.masked(process.name),
                command=text.command_line(procfs.argv(process), text.secret_values()),
                detail="born during the run, but nothing ties it to the run",
                gpus=gpus,
            )
            for process, run, _ in found
            if (gpus := self.gpus_of(process.identity))
        ]


def _has_a_run(sighting: SeenProcess) -> bool:
    return bool(sighting.variable or sighting.marked not in ("", mark.NO_RUN))


def _born_during(run: Run, start: int) -> bool:
    if run.origin not in (Origin.JOURNAL, Origin.PID_FILE) or not run.root:
        return False
    return run.root.start <= start and (run.root_ended is None or start <= run.root_ended)
