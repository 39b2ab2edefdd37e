"""Finds out which of a run's processes others depend on: listed daemons, servers in use, and other CI jobs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import takewhile

from jobtrack import ci
from jobtrack.base import clock, text
from jobtrack.kinds.processes.ownership import DOUBTFUL, IN_USE, OPTED_OUT, SHARED, Claim, Claims, subtrees
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Daemon, Members
from jobtrack.ledger.run import Origin, Run
from jobtrack.ledger.updates import Entry
from jobtrack.linux import mark, open_files, procfs, programs
from jobtrack.linux.open_files import OpenFiles
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.sockets import Sockets
from jobtrack.reap.interface import Request
from jobtrack.resources.clients import is_another_job, sockets_of_neighbours
from jobtrack.rules.permission import SPARED_ON_REQUEST, Objection, Permit

_NEED_WHAT_THEY_FEED = (SHARED, IN_USE, SPARED_ON_REQUEST, OPTED_OUT)


class Sharing:
    """Each process is examined once, when it is first found."""

    def __init__(
        self, request: Request, files: Mapping[Identity, OpenFiles], note: Callable[[Sequence[Entry]], None]
    ) -> None:
        self.claimed: dict[Identity, Objection] = {}
        self.unreachable: set[Identity] = set()
        self.daemons: dict[Identity, tuple[Run, Daemon]] = {}
        # The processes that are yet to lose the run's mark.
        self.marked: dict[Identity, Claim] = {}
        self._request = request
        self._files = files
        self._note_entries = note
        # For each process that is in use: when the oldest run or job that uses it began.
        self._used_since: dict[Identity, int] = {}

    def examine(self, new: Collection[int], judge: Callable[[], Claims], ledger: Ledger, runs: Sequence[Run]) -> Claims:
        """`judge` gives the claims, with what has been found out so far. This returns the last of them."""
        claims = judge()
        sockets = Sockets()
        clients = cache(partial(sockets_of_neighbours, ledger, runs, sockets))
        listed = (claims[pid] for pid in new if self._is_listed(claims[pid]))
        if unreachable := [one for one in listed if _is_unreachable(one, claims, self._files_of(one), sockets)]:
            self.unreachable.update(daemon.process.identity for daemon in unreachable)
            claims = judge()
        if self._find_other_jobs(new, claims, ledger):
            claims = judge()
        # What is kept may itself depend on more.
        while self._find_in_use(new, claims, sockets, clients) or self._find_fed(new, claims, sockets):
            claims = judge()
        if left := [claims[pid] for pid in new if claims[pid].objection in (SHARED, IN_USE)]:
            self._leave_to_others(left, claims)
            claims = judge()
        return claims

    def _files_of(self, claim: Claim) -> OpenFiles:
        return self._files[claim.process.identity]

    def _is_listed(self, claim: Claim) -> bool:
        patterns = self._request.options.shared_daemons
        return claim.objection is SHARED and programs.is_shared_daemon(claim.process.name, claim.details.argv, patterns)

    def _find_in_use(
        self, new: Collection[int], claims: Claims, sockets: Sockets, clients: Callable[[], Mapping[int, int]]
    ) -> bool:
        """By another live run or CI job, or by a process that is itself in use."""
        servers = [claims[pid] for pid in new if self._may_be_left(claims[pid]) and self._files_of(claims[pid]).sockets]
        connections = sockets.connections_to({socket for claim in servers for socket in self._files_of(claim).sockets})
        own = {socket: claim for claim in claims.values() for socket in self._files_of(claim).sockets}

        def used_since(client: int) -> int | None:
            if client not in own:
                return clients().get(client)
            return self._since_when_in_use(own[client], claims) if own[client].objection is IN_USE else None

        before = len(self.claimed)
        for server in servers:
            times = (used_since(one.client) for one in connections if one.server & self._files_of(server).sockets)
            since = min((time for time in times if time is not None), default=None)
            if since is not None:
                for claim in (server, *takewhile(self._may_be_left, _wrappers_of(server, claims))):
                    self._leave(claim, IN_USE, since)
        return len(self.claimed) > before

    def _find_other_jobs(self, new: Collection[int], claims: Claims, ledger: Ledger) -> bool:
        """A run may have started a runner, or a daemon that works for other jobs. Those inherit its mark."""
        before = len(self.claimed)
        for claim in (claims[pid] for pid in new):
            job = ci.job_of(claim.details.environ, claim.process.pid)
            if not job or not is_another_job(job, [claim.trace.run], ledger):
                continue
            step = ci.step_of(job, claim.process)
            if not step and claim.trace.run.origin is Origin.SLURM_JOB:
                continue  # sbatch has copied the variables of the CI job that called it.
            if at_work := step or next(ledger.living.at_work_for(job), None):
                # A signal to the runner would cancel its job.
                pids = [claim.process.pid, *([step.pid, step.parent] if step else ())]
                for needed in filter(self._may_be_left, filter(None, map(claims.get, pids))):
                    self._leave(needed, IN_USE, at_work.start)
        return len(self.claimed) > before

    def _find_fed(self, new: Collection[int], claims: Claims, sockets: Sockets) -> bool:
        """The processes without which a daemon that stays cannot work, though they are not below it."""
        candidates = [
            claims[pid] for pid in new if self._may_be_left(claims[pid]) and not self._files_of(claims[pid]).devices
        ]
        before = len(self.claimed)
        for daemon in claims.values():
            if candidates and daemon.objection and daemon.objection in _NEED_WHAT_THEY_FEED:
                for reader in _fed_by(daemon, self._files_of(daemon).sockets, candidates, sockets):
                    self._leave(reader, daemon.objection, self._since_when_in_use(daemon, claims))
        return len(self.claimed) > before

    def _may_be_left(self, claim: Claim) -> bool:
        """A root is ended whoever uses it, and so is a process that a person has named."""
        run, identity = claim.trace.run, claim.process.identity
        is_undecided = (claim.is_due or claim.objection is DOUBTFUL) and identity not in self.claimed
        return is_undecided and run.origin is not Origin.NAMED_PID and identity != run.root

    def _leave(self, claim: Claim, objection: Objection, used_since: int) -> None:
        self.claimed[claim.process.identity] = objection
        if objection is IN_USE:
            self._used_since[claim.process.identity] = used_since

    def _leave_to_others(self, left: Sequence[Claim], claims: Claims) -> None:
        """They are written down before they lose the mark. Else a reap that is killed between spares them for ever."""
        # Known ones too: a reap that was killed may have told only one copy of the journal.
        known = {daemon.process: daemon for claim in left for daemon in claim.trace.run.daemons}
        for claim in left:
            run, identity = claim.trace.run, claim.process.identity
            if daemon := known.get(identity) or self._as_daemon(claim, claims):
                self._note(run, daemon)
            is_done = daemon.unmarked_at if daemon else mark.read(identity.pid) == (mark.SHARED, run.id)
            if run.is_recorded and claim.details.uid == run.uid and not is_done and not self._request.options.dry_run:
                self.marked[identity] = claim

    def _note(self, run: Run, daemon: Daemon) -> None:
        self.daemons[daemon.process] = run, daemon
        self._note_entries([(run, Members(clock.now(), daemons=(daemon,)))])

    def take_mark_off(self, permit: Permit) -> None:
        """What it starts from now on does not carry the run's mark."""
        identity = permit.finding.handle
        run = self.marked.pop(identity).trace.run
        tag, its_run = mark.read(identity.pid)
        is_own = tag == mark.NONE or (tag in (mark.RUN, mark.SHARED) and mark.same_family(its_run, run.id))
        is_done = is_own and procfs.living(identity) and mark.write(identity.pid, mark.SHARED, run.id)
        if is_done and identity in self.daemons and not (daemon := self.daemons[identity][1]).unmarked_at:
            self._note(run, daemon._replace(unmarked_at=procfs.now()))

    def _as_daemon(self, claim: Claim, claims: Claims) -> Daemon | None:
        """None for a daemon's work, and for a daemon that starts nothing."""
        process = claim.process
        daemon = Daemon(process.identity, text.title(process.name), process.session, process.start)
        if claim.objection is SHARED:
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
    return subtrees(claims.values(), lambda claim: claim.process.parent == top.process.pid)


def _has_had_children(claim: Claim, claims: Claims) -> bool:
    """If not, no orphan can come from it. The last look is for zombies, which no scan lists."""
    pid = claim.process.pid
    return bool(_below(claim, claims)) or procfs.has_collected_a_child(pid) or bool(procfs.descendants(pid))


def _fed_by(daemon: Claim, inodes: Collection[int], candidates: Sequence[Claim], sockets: Sockets) -> Iterator[Claim]:
    """Those whose input it writes: ssh's ProxyJump, which answers, or the `tee` behind a shared daemon's log."""
    pipes = open_files.pipe_ends(daemon.process)
    peers = {f"socket:[{peer}]" for peer in sockets.peers_of(inodes)}
    is_shared = daemon.objection in (SHARED, IN_USE)
    logs = {open_files.pipe_at(daemon.process, fd) for fd in (1, 2) if is_shared}
    for reader in candidates:
        its_input = procfs.link(f"/proc/{reader.process.pid}/fd/0")
        is_fed = (its_input, True) in pipes
        if its_input in peers or (is_fed and (its_input in logs or _answers(reader.process, pipes))):
            yield reader


def _wrappers_of(daemon: Claim, claims: Mapping[int, Claim]) -> Iterator[Claim]:
    """Those above it that do nothing but wait for it. They would pass a signal on."""
    while parent := claims.get(daemon.process.parent):
        only_waits = programs.is_shell(parent.details.argv) or programs.is_wrapper(parent.details.argv)
        if not only_waits or any(
            one.process.parent == parent.process.pid and one is not daemon for one in claims.values()
        ):
            return
        yield parent
        daemon = parent


def _answers(reader: Process, daemons_pipes: Collection[tuple[str, bool]]) -> bool:
    """Whether it writes to a pipe that the daemon only reads."""
    written = (pipe for pipe, writes in open_files.pipe_ends(reader) if writes)
    return any((pipe, False) in daemons_pipes and (pipe, True) not in daemons_pipes for pipe in written)


def _is_unreachable(daemon: Claim, claims: Claims, files: OpenFiles, sockets: Sockets) -> bool:
    """Whether a listed daemon can no longer be of use to anyone. It is then the run's."""
    if not all(_is_for_its_own_run(claim, daemon) for claim in _below(daemon, claims)):
        return False
    inodes = files.sockets if files.devices is not None else _hidden_sockets(daemon, sockets)
    # With ControlMaster=auto, a master's clients have the same arguments as the master.
    is_ssh_client = daemon.process.name == "ssh" and sockets.is_only_a_client(inodes)
    return is_ssh_client or sockets.is_cut_off(daemon.process.pid, inodes)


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
    of_user = sockets.of_user(daemon.details.uid)
    with_path = (found for found in sockets.unix.values() if found.inode in of_user and found.path)
    if named := [found.inode for found in with_path if found.path in daemon.details.argv]:
        return named
    seen_open = {socket for process in procfs.everyone() for socket in open_files.of(process).sockets}
    return of_user - seen_open
