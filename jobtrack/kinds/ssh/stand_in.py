"""Stands in for ssh.

For a host that matches, it writes the host down, and puts the mark before the remote command. The real ssh runs under a
keeper, which hears the command's session there, and the IDs of any Slurm jobs.
"""

import fcntl
import math
import os
import select
import time
from collections.abc import Callable

from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import run_command
from jobtrack.kinds.slurm.record import JobCall, LoginSession
from jobtrack.kinds.slurm.stand_in import SbatchOutput, clusters_in
from jobtrack.kinds.ssh import calls
from jobtrack.kinds.ssh.calls import SshCall
from jobtrack.kinds.ssh.record import FAR_PATH, NO_JOBS, PATTERNS, HostUse, Route, store_route
from jobtrack.kinds.ssh.remote_command import RemoteCommand, announcing_prefix, marking_prefix
from jobtrack.ledger import files
from jobtrack.linux import label, title
from jobtrack.record import keeper
from jobtrack.record.stand_in import RealCommand, Target, add_for_all, is_under_sudo, owns, warn
from jobtrack.results import ItemKind
from jobtrack.table import LOGIN

# As `ssh -G` prints them. With one of these, the input is not a script that only a shell sees.
_OTHER_USES = (b"remotecommand ", b"requesttty force", b"stdinnull yes", b"sessiontype none", b"sessiontype subsystem")
_PAGE = 4096
# A task's output may be a column of numbers without end.
_MOST_PRINTED = 10_000


def follow(command: RealCommand, targets: list[Target]) -> None:
    call = SshCall(command.argv[1:])
    targets = [target for target in targets if _follows(target, call)]
    try:
        if targets and not is_under_sudo():  # The user's reap could not log in as root has.
            _follow(call, command, targets)
    except Exception as error:  # The call goes ahead, whatever fails here.
        warn(f"this call of ssh is not followed: {error}")


def _follows(target: Target, call: SshCall) -> bool:
    listed = files.text_of(target.journal.file(PATTERNS)).split()
    return call.starts_a_shell and calls.matches(listed, call.user, call.host)


def _follow(call: SshCall, command: RealCommand, targets: list[Target]) -> None:
    """Records the call, runs it and exits. It returns only if the call is to go ahead as it is.

    The announcement also stops a command whose client was ended during a slow login. A visit could miss that one.
    """
    remote = RemoteCommand(call.remote_command)
    needs_mark = remote.may_leave_processes or remote.sources_a_file
    capturing = [one for one in targets if not os.path.exists(one.journal.file(NO_JOBS))]
    if not needs_mark and not (remote.submissions and capturing):
        return
    if not calls.is_host_name(call.host):
        raise ValueError(f"{call.host[:60]!r} is not a host name")
    route = _route(call, command, remote)
    for target in targets:
        store_route(route, target.journal.directories, target.journal.run_id)
    token = f"jobtrack-{os.urandom(8).hex()}"
    marking = [marking_prefix(targets[0].journal.run_id, label.for_a_record()[0])] if needs_mark else []
    prefixes = [*marking, announcing_prefix(token)]
    if call.remote_command:
        if needs_mark:
            _record_host(route, targets, HostUse(only_sourced=not remote.may_leave_processes))
        words = ["exec", *call.command] if remote.needs_exec else call.command
        command.argv_without_keeper = [command.argv[0], *call.head, *marking, *words]
        command.argv = [command.argv[0], *call.head, *prefixes, *words]
    elif not _follow_without_command(call, command, " ".join(prefixes), route, targets):
        return
    os._exit(keeper.run(command, LoginSubmission(token.encode(), remote, route.id, capturing)))


def _route(call: SshCall, command: RealCommand, remote: RemoteCommand) -> Route:
    """Where sbatch is called by its path, squeue is not on PATH either."""
    route = Route.of_call(call, command.path)
    if folders := [os.path.dirname(words[0]) for words in remote.submissions if words[0].startswith("/")]:
        route.environ[FAR_PATH] = ":".join((route.environ.get(FAR_PATH, ""), *folders))
    return route


def _follow_without_command(
    call: SshCall, command: RealCommand, prefixes: str, route: Route, targets: list[Target]
) -> bool:
    """As in `ssh HOST <<EOF`. The prefixes become the first line of that script. False if there is none."""

    def first_line() -> bytes:
        if _is_read_by_a_shell(command):
            return f"{prefixes}\n".encode()
        _record_host(route, targets, HostUse(unmarked=True))
        return b""

    may_be_a_script = os.path.exists("/proc/self/fd/0") and not os.isatty(0) and not call.has("nf")
    _record_host(route, targets, HostUse(unmarked=not may_be_a_script))
    if may_be_a_script:
        _begin_with(first_line)
    return may_be_a_script


def _record_host(route: Route, targets: list[Target], data: HostUse) -> None:
    add_for_all(targets, owns(ItemKind.HOST, route.id, data))


def _is_read_by_a_shell(command: RealCommand) -> bool:
    """And only by that: a terminal at the far end would show the line."""
    try:
        configuration = run_command([command.path, "-G", *command.argv[1:]], Deadline(math.inf), env=command.environ())
    except OSError:  # The input is passed on all the same.
        return False
    settings = configuration.output.splitlines()
    return bool(settings) and not any(setting.startswith(_OTHER_USES) for setting in settings)


def _begin_with(first_line: Callable[[], bytes]) -> None:
    """From now on, standard input is this line and then what it was. A child sees to that while ssh logs in."""
    reader, writer = os.pipe()
    # With room for one page, the pipe is writable again only when ssh has taken the line.
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PAGE)
    if os.fork() == 0:
        try:
            title.show_as("ssh input")
            os.close(reader)
            null = os.open(os.devnull, os.O_WRONLY)
            for stream in (1, 2):
                os.dup2(null, stream)
            os.write(writer, first_line())
            _pass_input_on(writer)
        finally:
            os._exit(0)
    os.dup2(reader, 0)
    os.close(reader)
    os.close(writer)


def _pass_input_on(writer: int) -> None:
    """It reads nothing before ssh does, and nothing once ssh is gone."""
    select.select([], [writer], [])
    poller = select.poll()
    poller.register(0, select.POLLIN)
    poller.register(writer, 0)
    while writer not in dict(poller.poll()) and (data := os.read(0, _PAGE)):
        os.write(writer, data)


class LoginSubmission(keeper.Listener):
    """The remote command begins by announcing its session, in a line that is taken out of the output again."""

    may_detach = True

    def __init__(self, token: bytes, remote: RemoteCommand, route_id: str, targets: list[Target]) -> None:
        self.names_its_job = any(os.path.basename(words[0]) == "sbatch" for words in remote.submissions)
        self._token = token
        self._remote = remote
        self._printed: set[str] = set()
        self._route_id = route_id
        self._targets = targets
        self._output = SbatchOutput([word for words in remote.submissions for word in words])
        # What may be the start of the announcement.
        self._unfinished = b""
        self._is_announced = False
        self._session = LoginSession(sid=0, host="", since=time.time(), is_script=not remote.submissions)

    def begin(self) -> None:
        """ssh may have to ask for a password, so it stays with its terminal if it has one."""
        try:
            os.close(os.open("/dev/tty", os.O_RDONLY))
        except OSError:
            os.setsid()

    def heard(self, data: bytes) -> bytes:
        of_start_up = b""
        if not self._is_announced:
            of_start_up, data = self._around_announcement(data)
        if self.names_its_job and self._session.sid and (jobs := self._output.jobs_in(data)):
            self._heard_of(jobs)
        return of_start_up + data

    def _heard_of(self, jobs: list[tuple[str, str]]) -> None:
        if self._remote.only_sbatch_prints:
            ids = (f"{number};{cluster}" if cluster else number for number, cluster in jobs)
            call = JobCall(self._session.sid, self._session.since)
            add_for_all(self._targets, *(owns(ItemKind.JOB, f"{job}@{self._route_id}", call) for job in ids))
        else:
            self._note_as_printed([number for number, _ in jobs])
        self.has_job = True

    def _note_as_printed(self, numbers: list[str]) -> None:
        """They may be anyone's, so the reap takes only those whose job came from this session."""
        room = _MOST_PRINTED - len(self._printed)
        if new := [number for number in numbers if number not in self._printed][:room]:
            self._printed.update(new)
            add_for_all(self._targets, owns(LOGIN, self._route_id, self._session._replace(printed=tuple(new))))

    def ended(self, *, has_succeeded: bool) -> None:
        """The session stays to be searched: a pipe or a variable there may have taken some of the IDs."""
        if self._session.sid:
            add_for_all(self._targets, owns(LOGIN, self._route_id, self._session._replace(is_over=has_succeeded)))

    def _around_announcement(self, data: bytes) -> tuple[bytes, bytes]:
        """What came before it and after it."""
        text, self._unfinished = self._unfinished + data, b""
        before, token, rest = text.partition(self._token)
        if not data:
            return before, b""
        if not token:
            beginnings = (self._token[:length] for length in range(len(self._token)))
            self._unfinished = max(filter(text.endswith, beginnings), key=len)
            return text.removesuffix(self._unfinished), b""
        announcement, newline, after = rest.partition(b"\n")
        if newline:
            self._announced(os.fsdecode(announcement).split())
        else:
            self._unfinished = token + rest
        return before, after

    def _announced(self, words: list[str]) -> None:
        self._is_announced = self.may_stop_reading = True
        if len(words) == 2 and words[0].isdecimal():
            clusters = sorted({"", *(cluster for argv in self._remote.submissions for cluster in clusters_in(argv))})
            self._session = self._session._replace(sid=int(words[0]), host=words[1], clusters=tuple(clusters))
            add_for_all(self._targets, owns(LOGIN, self._route_id, self._session))
