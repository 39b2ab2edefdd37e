"""Finds out which of a run's processes others depend on: by the list of daemons, and by who is connected."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import takewhile

from jobtrack.base import clock, text
from jobtrack.kinds.processes.ownership import Claim, Shared, Verdict
from jobtrack.kinds.processes.sockets import Sockets
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Daemon, Members
from jobtrack.ledger.run import Run
from jobtrack.ledger.run_state import Viewpoint
from jobtrack.ledger.updates import Entry
from jobtrack.linux import mark, open_files, procfs, programs, scan
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.procfs import Identity, Process
from jobtrack.reap.interface import Request

Claims = Mapping[int, Claim]
_KEEP_HELPERS = (Verdict.SHARED, Verdict.IN_USE, Verdict.SPARED, Verdict.OPTED_OUT)


class Sharing:
    """Each process is examined once, when it is first found."""

    def __init__(
        self,
        request: Request,
        files: Mapping[Identity, OpenFiles],
        found: Shared,
        record: Callable[[Sequence[Entry]], None],
    ) -> None:
        self._found = found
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
        clients = cache(partial(sockets_of_live_runs, ledger, runs, self._request.view))
        if self._find_unreachable(new, claims, sockets):
            claims = judge()
        # What is kept may itself depend on more.
        while self._find_in_use(new, claims, sockets, clients) or self._find_helpers(new, claims, sockets):
            claims = judge()
        self._leave_to_others([claims[pid] for pid in new], claims)

    def _files_of(self, claim: Claim) -> OpenFiles:
        return self._files[claim.process.identity]

    def _find_unreachable(self, new: Collection[int], claims: Claims, sockets: Sockets) -> bool:
        listed = (claims[pid] for pid in new if self._is_listed(claims[pid]))
        found = [one for one in listed if is_unreachable(one, _below(one, claims), self._files_of(one), sockets)]
        self._found.unreachable.update(daemon.process.identity for daemon in found)
        return bool(found)

    def _is_listed(self, claim: Claim) -> bool:
        if claim.verdict is not Verdict.SHARED:
            return False
        return programs.is_shared_daemon(claim.process.name, claim.details.argv, self._request.options.shared_daemons)

    def _find_in_use(
        self, new: Collection[int], claims: Claims, sockets: Sockets, clients: Callable[[], Mapping[int, int]]
    ) -> bool:
        """By another live run, or by a process that is itself in use."""
        servers = [claims[pid] for pid in new if self._may_be_kept(claims[pid]) and self._files_of(claims[pid]).sockets]
        held = {socket for claim in servers for socket in self._files_of(claim).sockets}
        connections = sockets.connections_to(held) if held else []
        if not connections:
            return False
        own = {socket: claim for claim in claims.values() for socket in self._files_of(claim).sockets}

        def used_since(client: int) -> int | None:
            if client not in own:
                return clients().get(client)
            return self._since_when_in_use(own[client], claims) if own[client].verdict is Verdict.IN_USE else None

        before = len(self._found.claimed)
        for server in servers:
            times = (used_since(one.client) for one in connections if one.server & self._files_of(server).sockets)
            since = min((time for time in times if time is not None), default=None)
            if since is not None and not self._holds_a_gpu(server, claims, since):
                for claim in (server, *takewhile(self._may_be_kept, wrappers_of(server, claims))):
                    self._keep(claim, Verdict.IN_USE, since)
        return len(self._found.claimed) > before

    def _holds_a_gpu(self, server: Claim, claims: Claims, since: int) -> bool:
        """Itself, or through a worker that it had before the other run began."""
        workers = [claim for claim in _below(server, claims) if claim.process.start < since]
        return any(self._files_of(claim).devices for claim in (server, *workers))

    def _find_helpers(self, new: Collection[int], claims: Claims, sockets: Sockets) -> bool:
        keepers = [claim for claim in claims.values() if claim.verdict in _KEEP_HELPERS]
        candidates = [claims[pid] for pid in new if keepers and self._may_be_kept(claims[pid])]
        candidates = [claim for claim in candidates if not self._files_of(claim).devices]
        if not candidates:
            return False
        before = len(self._found.claimed)
        for keeper in keepers:
            for helper in fed_by(keeper, self._files_of(keeper).sockets, candidates, sockets):
                self._keep(helper, keeper.verdict, self._since_when_in_use(keeper, claims))
        return len(self._found.claimed) > before

    def _may_be_kept(self, claim: Claim) -> bool:
        """A root is ended whoever uses it, and so is a process that a person has named."""
        run, identity = claim.trace.run, claim.process.identity
        is_undecided = claim.verdict in (Verdict.OWNED, Verdict.DOUBTFUL) and identity not in self._found.claimed
        return is_undecided and run.is_recorded and identity != run.root

    def _keep(self, claim: Claim, verdict: Verdict, used_since: int) -> None:
        self._found.claimed[claim.process.identity] = verdict
        if verdict is Verdict.IN_USE:
            self._used_since[claim.process.identity] = used_since

    def _leave_to_others(self, new: Iterable[Claim], claims: Claims) -> None:
        """They are written down before they lose the mark. Else a reap that is killed here spares them for ever."""
        left = [claim for claim in new if claim.verdict in (Verdict.SHARED, Verdict.IN_USE)]
        # Known ones too: a reap that was killed may have told only one copy of the journal.
        known = {daemon.process: daemon for claim in left for daemon in claim.trace.run.daemons}
        found = ((claim, known.get(claim.process.identity) or self._as_daemon(claim, claims)) for claim in left)
        daemons = [(claim.trace.run, daemon) for claim, daemon in found if daemon]
        self._write_down(daemons)
        unmarked_at = {claim.process.identity: self._take_mark_off(claim) for claim in left}
        still_marked = ((run, daemon) for run, daemon in daemons if not daemon.unmarked_at)
        self._write_down([(run, one._replace(unmarked_at=unmarked_at[one.process])) for run, one in still_marked])

    def _write_down(self, daemons: Sequence[tuple[Run, Daemon]]) -> None:
        self._found.daemons |= {daemon.process: (run, daemon) for run, daemon in daemons}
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
        daemon = Daemon(process.identity, text.title(process.name), process.session, process.start)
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


def _below(top: Claim, claims: Claims) -> list[Claim]:
    pids = {top.process.pid}
    for pid, claim in claims.items():  # Parents come first.
        if claim.process.parent in pids:
            pids.add(pid)
    return [claims[pid] for pid in pids - {top.process.pid}]


def _has_had_children(claim: Claim, claims: Claims) -> bool:
    """If not, no orphan can come from it. The last look is for zombies, which no scan lists."""
    pid = claim.process.pid
    return bool(_below(claim, claims)) or procfs.has_collected_a_child(pid) or bool(procfs.descendants(pid))


# Finds the sockets through which other live runs may be using a run's processes.


def sockets_of_live_runs(ledger: Ledger, taken: Sequence[Run], view: Viewpoint) -> dict[int, int]:
    """For each socket, when its run began, in ticks. A run whose ledger is not in reach may be alive."""
    by_run: dict[str, list[Process]] = defaultdict(list)
    for seen in map(scan.look_at, procfs.everyone()):
        if seen.run and seen.tag in (mark.NONE, mark.RUN):
            by_run[seen.run].append(seen.process)
    found: dict[int, int] = {}
    for run_id, processes in by_run.items():
        known = ledger.named(run_id)
        is_over = known is not None and not view.state(known).may_be_alive
        if not is_over and not any(_is_related(run_id, run) for run in taken):
            began = min(process.start for process in processes)
            found |= {socket: began for process in processes for socket in open_files.of(process).sockets}
    return found


def _is_related(run_id: str, taken: Run) -> bool:
    """It goes with the taken run, or is around it. A run may be connected to a nested one, and still want it ended."""
    return taken.id in (run_id, mark.outermost(run_id)) or run_id in (taken.opened.parent, taken.family)


# The processes without which a spared daemon cannot work, though they are not below it.


def fed_by(daemon: Claim, held: Collection[int], candidates: Sequence[Claim], sockets: Sockets) -> Iterator[Claim]:
    """Those whose input it writes: ssh's ProxyJump, which answers, or the `tee` behind a shared daemon's log."""
    pipes = open_files.pipe_ends(daemon.process)
    peers = {f"socket:[{peer}]" for peer in sockets.peers_of(held)}
    is_shared = daemon.verdict in (Verdict.SHARED, Verdict.IN_USE)
    logs = {_target(daemon.process, 1), _target(daemon.process, 2)} if is_shared else set()
    for helper in candidates:
        its_input = _target(helper.process, 0)
        is_fed = (its_input, True) in pipes
        if its_input in peers or (is_fed and (its_input in logs or _answers(helper.process, pipes))):
            yield helper


def wrappers_of(daemon: Claim, claims: Mapping[int, Claim]) -> Iterator[Claim]:
    """Those above it that do nothing but wait for it. They would pass a signal on."""
    while (parent := claims.get(daemon.process.parent)) and _is_wrapper(parent):
        if any(other.process.parent == parent.process.pid and other is not daemon for other in claims.values()):
            return
        yield parent
        daemon = parent


def _is_wrapper(claim: Claim) -> bool:
    return programs.is_shell(claim.details.argv) or programs.is_wrapper(claim.details.argv)


def _target(process: Process, fd: int) -> str:
    return procfs.link(f"/proc/{process.pid}/fd/{fd}")


def _answers(helper: Process, daemons_pipes: Collection[tuple[str, bool]]) -> bool:
    """Whether it writes to a pipe that the daemon only reads."""
    written = (pipe for pipe, writes in open_files.pipe_ends(helper) if writes)
    return any((pipe, False) in daemons_pipes and (pipe, True) not in daemons_pipes for pipe in written)


# Whether a listed daemon can still be of use to anyone. One that cannot is the run's.


def is_unreachable(daemon: Claim, work: Sequence[Claim], files: OpenFiles, sockets: Sockets) -> bool:
    """`work` is its subtree."""
    if not all(_is_for_its_own_run(claim, daemon) for claim in work):
        return False
    held = files.sockets if files.devices is not None else _hidden_sockets(daemon, sockets)
    # With ControlMaster=auto, a master's clients have the same arguments as the master.
    is_ssh_client = daemon.process.name == "ssh" and sockets.is_only_a_client(held)
    return is_ssh_client or sockets.is_cut_off(daemon.process.pid, held)


def _is_for_its_own_run(work: Claim, daemon: Claim) -> bool:
    """All that it starts has the run's mark, for whomever. Only a server's first window is surely its starter's."""
    if mark.read(work.process.pid) not in ((mark.NONE, ""), (mark.RUN, daemon.trace.run.id)):
        return False
    if work.process.parent != daemon.process.pid or not programs.may_start_commands(daemon.process.name):
        return True
    return programs.is_first_window(daemon.process.name, work.details.environ)


def _hidden_sockets(daemon: Claim, sockets: Sockets) -> Collection[int]:
    """ssh-agent lets nobody see its descriptors. Its socket is the one in its arguments, or one that no other has."""
    if programs.may_start_commands(daemon.process.name):
        return ()
    of_user = [found for found in sockets.unix.values() if found.uid == daemon.details.uid]
    if named := [found.inode for found in of_user if found.path and found.path in daemon.details.argv]:
        return named
    seen_held = {socket for process in procfs.everyone() for socket in open_files.of(process).sockets}
    listening = (found.inode for found in sockets.tcp if found.uid == daemon.details.uid)
    return {*(found.inode for found in of_user), *listening} - seen_held
