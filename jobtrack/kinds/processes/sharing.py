"""Finds out which of a run's processes others depend on: by the list of daemons, and by who is connected."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from jobtrack.base import clock
from jobtrack.kinds.interface import Request
from jobtrack.kinds.processes.ownership import Claim, Verdict
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Daemon, Members
from jobtrack.ledger.run import Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import mark, open_files, procfs, programs, scan
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.sockets import Sockets

Claims = Mapping[int, Claim]
_KEEP_HELPERS = (Verdict.SHARED, Verdict.IN_USE, Verdict.SPARED, Verdict.OPTED_OUT)


class Sharing:
    """Each process is examined once, when it is first found."""

    def __init__(
        self, request: Request, files: Mapping[Identity, OpenFiles], record: Callable[[Sequence[Entry]], None]
    ) -> None:
        self.claimed: dict[Identity, Verdict] = {}
        self.unreachable: set[Identity] = set()
        # Those that this reap has found, each with its run.
        self.daemons: dict[Identity, tuple[Run, Daemon]] = {}
        self._request = request
        self._files = files
        self._record = record
        # For each process that is in use: when the oldest run that uses it began.
        self._used_since: dict[Identity, int] = {}

    def examine(
        self, new: Collection[int], claims: Claims, judge: Callable[[], Claims], ledger: Ledger, runs: Sequence[Run]
    ) -> None:
        """`judge` gives the claims again, with what has been found out."""
        sockets = Sockets()
        if self._find_unreachable(new, claims, sockets):
            claims = judge()
        if self._find_in_use(new, claims, sockets, ledger, runs):
            claims = judge()
        if self._find_helpers(new, claims, sockets):
            claims = judge()
        self._leave_to_others([claims[pid] for pid in new], claims)

    def _sockets_of(self, claim: Claim) -> frozenset[int]:
        return self._files[claim.process.identity].sockets

    def _find_unreachable(self, new: Collection[int], claims: Claims, sockets: Sockets) -> bool:
        """Not a daemon that has started something for another run, or since it was spared."""
        before = len(self.unreachable)
        for daemon in (claims[pid] for pid in new if self._is_listed(claims[pid])):
            work = _below(daemon, claims)
            own = all(
                mark.read(claim.process.pid) in ((mark.NONE, ""), (mark.RUN, daemon.trace.run.id)) for claim in work
            )
            if own and self._is_unreachable(daemon, sockets):
                self.unreachable.add(daemon.process.identity)
        return len(self.unreachable) > before

    def _is_unreachable(self, daemon: Claim, sockets: Sockets) -> bool:
        held = self._sockets_of(daemon)
        # With ControlMaster=auto, a master's clients have the same arguments as the master.
        is_ssh_client = daemon.process.name == "ssh" and sockets.is_only_a_client(held)
        return is_ssh_client or sockets.is_cut_off(daemon.process.pid, held)

    def _is_listed(self, claim: Claim) -> bool:
        if claim.verdict is not Verdict.SHARED:
            return False
        return programs.is_shared_daemon(claim.process.name, claim.details.argv, self._request.options.shared_daemons)

    def _find_in_use(
        self, new: Collection[int], claims: Claims, sockets: Sockets, ledger: Ledger, runs: Sequence[Run]
    ) -> bool:
        servers = [claims[pid] for pid in new if _may_serve(claims[pid]) and self._sockets_of(claims[pid])]
        if not servers:
            return False
        own = {socket for claim in claims.values() for socket in self._sockets_of(claim)}
        held = {socket for claim in servers for socket in self._sockets_of(claim)}
        connections = [connection for connection in sockets.connections_to(held) if connection.client not in own]
        clients = self._sockets_of_live_runs(ledger, runs) if connections else {}
        before = len(self._used_since)
        for server in servers:
            its_connections = (one for one in connections if one.server & self._sockets_of(server))
            since = min((clients[one.client] for one in its_connections if one.client in clients), default=None)
            if since is not None and not self._holds_a_gpu(server, claims, since):
                self._used_since[server.process.identity] = since
                self.claimed[server.process.identity] = Verdict.IN_USE
        return len(self._used_since) > before

    def _sockets_of_live_runs(self, ledger: Ledger, taken: Sequence[Run]) -> dict[int, int]:
        """For each socket, when its run began. A run whose ledger is not in reach may be alive."""
        by_run: dict[str, list[Process]] = defaultdict(list)
        for seen in map(scan.look_at, procfs.everyone()):
            if seen.run and seen.tag in (mark.NONE, mark.RUN):
                by_run[seen.run].append(seen.process)
        ids = {run.id for run in taken}
        found: dict[int, int] = {}
        for run_id, processes in by_run.items():
            known = ledger.named(run_id)
            is_over = known is not None and not self._request.view.state(known).may_be_alive
            if not is_over and not ids & {run_id, mark.outermost(run_id)} and not _is_around(run_id, taken):
                began = min(process.start for process in processes)
                found |= {socket: began for process in processes for socket in open_files.of(process).sockets}
        return found

    def _holds_a_gpu(self, server: Claim, claims: Claims, since: int) -> bool:
        """Itself, or through a worker that it had before the other run began."""
        workers = [claim for claim in _below(server, claims) if claim.process.start < since]
        return any(self._files[claim.process.identity].devices for claim in (server, *workers))

    def _find_helpers(self, new: Collection[int], claims: Claims, sockets: Sockets) -> bool:
        """A daemon talks to a helper by writing its input and reading its answers, as ssh does with a ProxyJump."""
        candidates = [claims[pid] for pid in new if _may_serve(claims[pid]) or claims[pid].verdict is Verdict.DOUBTFUL]
        keepers = [claim for claim in claims.values() if claim.verdict in _KEEP_HELPERS]
        if not candidates or not keepers:
            return False
        before = len(self.claimed)
        inputs = [(claim, procfs.link(f"/proc/{claim.process.pid}/fd/0")) for claim in candidates]
        for keeper in keepers:
            pipes = open_files.pipe_ends(keeper.process)
            peers = {f"socket:[{peer}]" for peer in sockets.peers_of(self._sockets_of(keeper))}
            for helper, its_input in inputs:
                if its_input in peers or ((its_input, True) in pipes and _answers(helper.process, pipes)):
                    self._keep_helper(helper, keeper)
        return len(self.claimed) > before

    def _keep_helper(self, helper: Claim, keeper: Claim) -> None:
        self.claimed[helper.process.identity] = keeper.verdict
        if since := self._used_since.get(keeper.process.identity):
            self._used_since[helper.process.identity] = since

    def _leave_to_others(self, new: Iterable[Claim], claims: Claims) -> None:
        """They are written down before they lose the mark. Else a reap that is killed here would spare them for ever."""
        left = [claim for claim in new if claim.verdict in (Verdict.SHARED, Verdict.IN_USE)]
        known = {daemon.process for claim in left for daemon in claim.trace.run.daemons}
        unknown = (claim for claim in left if claim.process.identity not in known)
        daemons = [(claim.trace.run, daemon) for claim in unknown if (daemon := self._as_daemon(claim, claims))]
        self._write_down(daemons)
        unmarked_at = {claim.process.identity: self._take_mark_off(claim) for claim in left}
        self._write_down([(run, daemon._replace(unmarked_at=unmarked_at[daemon.process])) for run, daemon in daemons])

    def _write_down(self, daemons: Sequence[tuple[Run, Daemon]]) -> None:
        self.daemons |= {daemon.process: (run, daemon) for run, daemon in daemons}
        self._record([(run, Members(clock.now(), daemons=(daemon,))) for run, daemon in daemons])

    def _take_mark_off(self, claim: Claim) -> int:
        """What it starts from now on does not carry the run's mark. Returns the time in ticks, or 0 on failure."""
        run, pid = claim.trace.run, claim.process.pid
        if self._request.options.dry_run or not run.is_recorded or claim.details.uid != run.uid:
            return 0
        tag, its_run = mark.read(pid)
        is_own = tag == mark.NONE or (tag in (mark.RUN, mark.SHARED) and mark.same_family(its_run, run.id))
        is_done = is_own and procfs.living(claim.process.identity) and mark.write(pid, mark.SHARED, run.id)
        return procfs.now() if is_done else 0

    def _as_daemon(self, claim: Claim, claims: Claims) -> Daemon | None:
        """None for a daemon's work, and for a daemon that starts nothing."""
        process = claim.process
        daemon = Daemon(process.identity, process.name, process.session, process.start)
        if claim.verdict is Verdict.SHARED:
            starts_commands = self._is_listed(claim) and programs.may_start_commands(process.name)
            return daemon if starts_commands and _has_had_children(claim, claims) else None
        since = self._since_when_in_use(claim, claims)
        if process.identity not in self._used_since and process.start >= since:
            return None
        return daemon._replace(serves_from=since if _has_had_children(claim, claims) else procfs.now() + 1, in_use=True)

    def _since_when_in_use(self, claim: Claim, claims: Claims) -> int:
        while claim.process.identity not in self._used_since and claim.process.parent in claims:
            claim = claims[claim.process.parent]
        return self._used_since.get(claim.process.identity, 0)


def _may_serve(claim: Claim) -> bool:
    """A root is ended whoever uses it, and so is a process that a person has named."""
    run = claim.trace.run
    return claim.verdict is Verdict.OWNED and run.is_recorded and claim.process.identity != run.root


def _is_around(run_id: str, taken: Sequence[Run]) -> bool:
    """A run that has started a nested one may well be connected to it, and still wants it ended."""
    return any(run_id in (run.opened.parent, run.family) for run in taken)


def _below(top: Claim, claims: Claims) -> list[Claim]:
    pids = {top.process.pid}
    for pid, claim in claims.items():  # Parents come first.
        if claim.process.parent in pids:
            pids.add(pid)
    return [claims[pid] for pid in pids - {top.process.pid}]


def _has_had_children(claim: Claim, claims: Claims) -> bool:
    """If not, no orphan can come from it. A child that it has not collected yet is a zombie, which no scan lists."""
    pid = claim.process.pid
    return bool(_below(claim, claims)) or procfs.has_collected_a_child(pid) or bool(procfs.descendants(pid))


def _answers(helper: Process, daemons_pipes: Collection[tuple[str, bool]]) -> bool:
    """Whether it writes to a pipe that the daemon only reads."""
    written = (pipe for pipe, writes in open_files.pipe_ends(helper) if writes)
    return any((pipe, False) in daemons_pipes and (pipe, True) not in daemons_pipes for pipe in written)
