"""The raw files of a ledger. Each directory is read by a helper, so that a hung file system costs only itself."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed, HelperHung
from jobtrack.ledger import files, journal
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.records import NOWHERE, Guarded, Job, Members, Opened, Owns, Reaped, Record, Session, SessionEnd
from jobtrack.linux import mark, procfs, users

_LARGEST_PLAIN_FILE = 16 << 20
_READ_TIMEOUT = 15.0


class File(NamedTuple):
    path: str
    uid: int = -1
    changed: float = 0
    data: bytes = b""
    error: str = ""
    # Root has written it, but NFS has given it to this user. `uid` is then 0.
    squashed_to: int | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def host_and_user(self) -> tuple[str, str]:
        """Those who wrote a journal, by its name: RUN.HOST.UID.jsonl."""
        host, _, uid = self.name.removesuffix(files.LOST).removesuffix(".jsonl").partition(".")[2].rpartition(".")
        return host, uid

    @property
    def run_id(self) -> str:
        """Empty unless it is a journal."""
        return self.name.partition(".")[0] if self.path.endswith(".jsonl") else ""


class Folder(NamedTuple):
    files: tuple[File, ...] = ()
    exists: bool = False
    hung: bool = False


class Snapshot(NamedTuple):
    state: Folder = Folder()
    output: Folder = Folder()


def take(directories: Directories, deadline: Deadline, before: Snapshot | None = None) -> Snapshot:
    """A directory that hung before is not waited for again."""
    before = before or Snapshot()
    timeout = deadline.within(min(deadline.left / 4, _READ_TIMEOUT), at_least=1)
    state = _start(directories.state, partial(_read_state, directories), before.state, timeout)
    output = _start(directories.output, partial(_read_output, directories), before.output, timeout)
    return Snapshot(state(), output())


def take_as(user: users.User, state: str, deadline: Deadline) -> Snapshot:
    """For root: what that user has in this state directory, read with that user's rights."""

    def read() -> list[File]:
        users.become(user)
        return [file for file in _read_state(Directories(None, state)) if file.uid in (user.uid, -1)]

    return Snapshot(_start(state, read, Folder(), deadline.within(_READ_TIMEOUT), unsafe=True)())


def _start(
    path: str | None, read: Callable[[], list[File] | None], before: Folder, deadline: Deadline, *, unsafe: bool = False
) -> Callable[[], Folder]:
    """Begins to read a directory. The function that it returns waits for the result."""
    if path is None or before.hung:
        return lambda: before
    helper = Helper(read, unsafe=unsafe)

    def finish() -> Folder:
        try:
            found = helper.result(deadline)
        except HelperFailed as error:
            failure = File(path, error=str(error))
            return before._replace(files=(*before.files, failure), exists=True, hung=isinstance(error, HelperHung))
        return Folder() if found is None else Folder(tuple(found), exists=True)

    return finish


def _read_state(directories: Directories) -> list[File]:
    """With the copies beside a GitLab job's checkout, and the jobs.txt of each run that has no output directory."""
    paths = [os.path.join(directories.state, files.SPARED_FILE)]
    for run_id in sorted(filter(mark.is_run_id, files.names_in(directories.files_of("")))):
        paths.append(os.path.join(directories.files_of(run_id), files.JOBS_FILE))
    found = _read_plain_files(filter(os.path.isfile, paths))
    for folder in filter(None, (directories.state_journals, directories.builds)):
        found += _read_journals(folder)
    return [file for file in found if not _is_left_to_the_caller(file, directories.visited)]


def _is_left_to_the_caller(file: File, visited: tuple[str, ...]) -> bool:
    """In a shared state directory, the far end of a visit over ssh reads only what the run has recorded there."""
    if not visited:
        return False
    if not file.run_id:
        return os.path.basename(file.folder) in visited
    is_of_this_host = file.name.startswith(files.journal_name(file.run_id).removesuffix("jsonl"))
    is_of_the_family = mark.same_family(file.run_id, visited[0])
    if is_of_the_family and not is_of_this_host:
        return True
    return file.run_id in visited and b'"root":' in file.data


def _read_output(directories: Directories) -> list[File] | None:
    assert directories.output and directories.output_journals
    try:
        os.close(os.open(directories.output, os.O_DIRECTORY | os.O_PATH))
    except (FileNotFoundError, NotADirectoryError):  # OUTPUT_PATH may name a file of the project's.
        return None
    # Writers do it in the other order, so no plain line is seen without its record.
    paths = (os.path.join(directories.output, name) for name in (files.PID_FILE, files.JOBS_FILE, files.SPARED_FILE))
    return _read_plain_files(paths) + _read_journals(directories.output_journals)


def _read_journals(path: str) -> list[File]:
    try:
        with journal.opened_folder(path) as folder:
            names = sorted(filter(_is_journal, os.listdir(folder)))
            found = (_read(os.path.join(path, name), partial(journal.read, name, folder)) for name in names)
            return [_as_meant(file, folder) for file in found if file]
    except FileNotFoundError:
        return []
    except OSError as error:
        return [File(path, error="it is a link" if os.path.islink(path) else cause(error))]


def _is_journal(name: str) -> bool:
    return name.endswith(".jsonl") and mark.is_run_id(name.partition(".")[0])


def _read_plain_files(paths: Iterable[str]) -> list[File]:
    return [file for path in paths if (file := _read(path, partial(files.read, path, _LARGEST_PLAIN_FILE)))]


def _as_meant(journal: File, folder: int) -> File:
    """NFS may have given root's journal to another user."""
    _, writer = journal.host_and_user
    if writer != "0" or journal.uid == 0 or journal.error:
        return journal
    is_squashed = journal.uid in files.NOBODY or files.squashes_root_to(journal.uid, ".", folder)
    return journal._replace(uid=0, squashed_to=journal.uid) if is_squashed else journal


def _read(path: str, read: Callable[[], tuple[int, float, bytes]]) -> File | None:
    """None when there is no such file."""
    try:
        return File(path, *read())
    except FileNotFoundError:
        return None
    except OSError as error:
        return File(path, error=cause(error))


# What may be used of root's journals on NFS with root_squash.


def usable_of_squashed(records: Iterable[Record], run_id: str, trusted: Sequence[Record]) -> Iterator[Record]:
    """Root's journals on NFS with root_squash belong to nobody, so root on any client could have written them.

    `trusted` are the records of the run's other copies, which win.
    """
    has_trusted_root = any(isinstance(record, Opened) and record.root for record in trusted)
    trusted_owns = {record for record in trusted if isinstance(record, Owns)}
    for record in records:
        if isinstance(record, Opened):
            if not has_trusted_root:
                yield _without_targets(record, run_id)
        elif isinstance(record, Members):
            yield Members(record.time, daemons=record.daemons)
        elif isinstance(record, Owns):
            if record not in trusted_owns:
                yield Owns(record.time, record.kind, record.id, NOWHERE)
        elif not isinstance(record, Job | Session | SessionEnd | Guarded):
            yield record


def has_hidden_jobs(records: Sequence[Record], trusted: Sequence[Record]) -> bool:
    """Whether only the squashed records know of a submission, and no reap has dealt with that."""
    submissions = {record for record in records if isinstance(record, Job | Session)}
    is_settled = any(isinstance(one, Reaped) and one.clean and one.covers >= len(submissions) for one in records)
    return not is_settled and not submissions.issubset(trusted)


def _without_targets(opening: Opened, run_id: str) -> Opened:
    living = procfs.living(opening.root)
    is_dead_or_marked = living is None or mark.read(living.pid)[1] == run_id
    root = opening.root if is_dead_or_marked else None
    without_paths = opening._replace(root=root, anchor=None, output="", copy="")
    return without_paths._replace(slurm_job="", slurm_alias="", slurm_components=())
