"""The raw files of a ledger. Each directory is read by a helper, so that a hung file system costs only itself."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, cast

from jobtrack.base.deadline import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed, HelperHung
from jobtrack.ledger import files, journal, packing, set_aside
from jobtrack.ledger.journal import Directories
from jobtrack.ledger.packing import Block
from jobtrack.ledger.set_aside import Focus
from jobtrack.linux import mark, users

_LARGEST_PLAIN_FILE = 16 << 20
_READ_TIMEOUT = 15.0
_READERS = 4
# The fields of a File, as a helper can return them.
_Raw = tuple[str, int, float, bytes, str, int | None, tuple[tuple[int, bytes], ...]]
# Each block that is known, by itself. Equal blocks of several copies and readings share their memory.
_Blocks = dict[Block, Block]


class _Content(NamedTuple):
    """Of a directory."""

    raw: list[_Raw]
    aside: dict[str, bytes] | None = None
    # The names of the journals, if they are so many that some may be set aside.
    to_sort_out: Sequence[str] = ()


class File(NamedTuple):
    path: str
    uid: int
    changed: float
    # Of a long journal, only the text after its `blocks`.
    data: bytes
    error: str
    # Root has written it, but NFS has given it to this user. `uid` is then 0.
    squashed_to: int | None = None
    blocks: tuple[Block, ...] = ()

    @property
    def size(self) -> int:
        return len(self.data) + sum(block.size for block in self.blocks)

    def texts(self) -> Iterator[bytes]:
        """All its content, a part at a time. No line lies in two parts."""
        yield from (block.text() for block in self.blocks)
        yield self.data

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
    # By name, the journals that `set_aside.py` has taken. Each is read only once.
    set_aside: Mapping[str, bytes] = MappingProxyType({})


class Snapshot(NamedTuple):
    state: Folder = Folder()
    output: Folder = Folder()
    focus: Focus | None = None


def take(directories: Directories, deadline: Deadline, before: Snapshot | None = None) -> Snapshot:
    """A directory that hung before is not waited for again."""
    before = before or Snapshot()
    timeout = deadline.within(min(deadline.left / 4, _READ_TIMEOUT), at_least=1)
    sort_out = partial(_sort_out, directories, before.focus) if before.focus else None
    state = _start(directories.state, partial(_read_state, directories, before), before.state, timeout, sort_out)
    output = _start(directories.output, partial(_read_output, directories), before.output, timeout)
    blocks = {block: block for file in (*before.state.files, *before.output.files) for block in file.blocks}
    return _with_relatives(Snapshot(state(blocks), output(blocks), before.focus), directories)


def take_as(user: users.User, state: str, deadline: Deadline) -> Snapshot:
    """For root: what that user has in this state directory, read with that user's rights."""

    def read() -> _Content:
        users.become(user)
        found = _read_state(Directories(None, state), Snapshot()).raw
        return _Content([raw for raw in found if File._make(raw).uid in (user.uid, -1)])

    return Snapshot(_start(state, read, Folder(), deadline.within(_READ_TIMEOUT), unsafe=True)({}))


def as_files(journals: Mapping[str, bytes], names: Iterable[str], directories: Directories) -> tuple[File, ...]:
    """Turns these of the journals that were set aside into files, for parsing."""
    return tuple(File(f"{directories.state_journals}/{name}", os.geteuid(), 0, journals[name], "") for name in names)


def _with_relatives(taken: Snapshot, directories: Directories) -> Snapshot:
    state = taken.state
    if not taken.focus or not state.set_aside:
        return taken
    journals = (
        (file.run_id, text) for file in (*state.files, *taken.output.files) if file.run_id for text in file.texts()
    )
    if not (names := set_aside.relatives(state.set_aside, journals, taken.focus)):
        return taken
    rest = dict(state.set_aside)
    for name in names:
        del rest[name]
    with_them = (*state.files, *as_files(state.set_aside, names, directories))
    return taken._replace(state=state._replace(files=with_them, set_aside=rest))


def _start(
    path: str | None,
    read: Callable[[], _Content | None],
    before: Folder,
    deadline: Deadline,
    sort_out: Callable[[Sequence[str]], _Content] | None = None,
    *,
    unsafe: bool = False,
) -> Callable[[_Blocks], Folder]:
    """Begins to read a directory. The function that it returns waits for the result."""
    if path is None or before.hung:
        return lambda _: before
    helper = Helper(lambda: tuple(read() or ()), unsafe=unsafe)

    def finish(blocks: _Blocks) -> Folder:
        try:
            if not (fields := helper.result(deadline)):
                return Folder()
            content = _Content._make(fields)
            parts = _in_shares(sort_out, content.to_sort_out, deadline) if sort_out and content.to_sort_out else []
        except HelperFailed as error:
            failure = File._make(_unreadable(path, str(error)))
            return before._replace(files=(*before.files, failure), exists=True, hung=isinstance(error, HelperHung))
        aside = before.set_aside
        for part in parts:
            aside = {**aside, **part.aside} if part.aside else aside
        found = (_file(raw, blocks) for part in (content, *parts) for raw in part.raw)
        return Folder(tuple(found), exists=True, set_aside=aside)

    return finish


def _file(raw: _Raw, known: _Blocks) -> File:
    file = File._make(raw)
    if not file.blocks:
        return file
    blocks = map(Block._make, file.blocks)
    return file._replace(blocks=tuple(known.setdefault(block, block) for block in blocks))


def _in_shares(read: Callable[[Sequence[str]], _Content], names: Sequence[str], deadline: Deadline) -> list[_Content]:
    """Several helpers at once, since nearly all the time goes to opening the files."""

    def read_share(start: int) -> tuple[Any, ...]:
        return tuple(read(names[start::_READERS]))

    helpers = [Helper(partial(read_share, start)) for start in range(_READERS)]
    return [_Content._make(helper.result(deadline)) for helper in helpers]


def _read_state(directories: Directories, before: Snapshot) -> _Content:
    """With the copies beside a GitLab job's checkout, and the jobs.txt of each run that has no output directory."""
    listed = files.names_in(directories.state_journals) if before.focus else []
    new = [name for name in listed if name not in before.state.set_aside]
    is_crowded = len(new) > set_aside.FEW
    found = _read_plain_file_if_any(os.path.join(directories.state, files.SPARED_FILE)) if directories.output else []
    if not is_crowded:
        found += _read_runs(directories, new if before.state.set_aside else None)
    if directories.builds:
        found += _read_journals(directories.builds)
    wanted = [raw for raw in found if not _is_left_to_the_caller(_file(raw, {}), directories.visited)]
    return _Content(wanted, to_sort_out=new if is_crowded else ())


def _read_runs(directories: Directories, only: Sequence[str] | None) -> list[_Raw]:
    """`only` are the names of journals."""
    run_ids = files.names_in(directories.files_of("")) if only is None else {name.partition(".")[0] for name in only}
    jobs_files = (
        os.path.join(directories.files_of(run_id), files.JOBS_FILE)
        for run_id in sorted(filter(mark.is_run_id, run_ids))
    )
    found = [raw for path in jobs_files for raw in _read_plain_file_if_any(path)]
    return found + _read_journals(directories.state_journals, only)


def _read_plain_file_if_any(path: str) -> list[_Raw]:
    return _read_plain_file(path) if os.path.isfile(path) else []


def _sort_out(directories: Directories, focus: Focus, names: Sequence[str]) -> _Content:
    with journal.opened_folder(directories.state_journals) as folder:
        aside = set_aside.read(filter(_is_journal, names), folder, focus)
    return _Content(_read_runs(directories, [name for name in names if name not in aside]), aside)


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
    return file.run_id in visited and any(b'"root":' in text for text in file.texts())


def _read_output(directories: Directories) -> _Content | None:
    assert directories.output and directories.output_journals
    try:
        os.close(os.open(directories.output, os.O_DIRECTORY | os.O_PATH))
    except (FileNotFoundError, NotADirectoryError):  # OUTPUT_PATH may name a file of the project's.
        return None
    # Writers do it in the other order, so no plain line is seen without its record.
    paths = (os.path.join(directories.output, name) for name in (files.PID_FILE, files.JOBS_FILE, files.SPARED_FILE))
    found = [raw for path in paths for raw in _read_plain_file(path)]
    return _Content(found + _read_journals(directories.output_journals))


def _read_journals(path: str, only: Sequence[str] | None = None) -> list[_Raw]:
    try:
        with journal.opened_folder(path) as folder:
            names = sorted(filter(_is_journal, os.listdir(folder) if only is None else only))
            return [raw for name in names for raw in _read_journal(os.path.join(path, name), name, folder)]
    except FileNotFoundError:
        return []
    except OSError as error:
        return [_unreadable(path, "it is a link" if os.path.islink(path) else cause(error))]


def _is_journal(name: str) -> bool:
    return name.endswith(".jsonl") and mark.is_run_id(name.partition(".")[0])


def _read_plain_file(path: str) -> list[_Raw]:
    def read() -> _Raw:
        uid, changed, data = files.read(path, _LARGEST_PLAIN_FILE)
        return path, uid, changed, data, "", None, ()

    return _read(path, read)


def _read_journal(path: str, name: str, folder: int) -> list[_Raw]:
    def read() -> _Raw:
        uid, changed, (blocks, rest) = journal.read(name, folder, packing.pack)
        return path, uid, changed, rest, "", None, tuple((size, compressed) for size, compressed in blocks)

    found = map(File._make, _read(path, read))
    as_meant = (file._replace(uid=0, squashed_to=file.uid) if _is_squashed(file, folder) else file for file in found)
    return [cast(_Raw, tuple(file)) for file in as_meant]


def _is_squashed(journal: File, folder: int) -> bool:
    _, writer = journal.host_and_user
    if writer != "0" or journal.uid == 0 or journal.error:
        return False
    return journal.uid in files.NOBODY or files.squashes_root_to(journal.uid, ".", folder)


def _read(path: str, read: Callable[[], _Raw]) -> list[_Raw]:
    """Empty when there is no such file."""
    try:
        return [read()]
    except FileNotFoundError:
        return []
    except OSError as error:
        return [_unreadable(path, cause(error))]


def _unreadable(path: str, reason: str) -> _Raw:
    return path, -1, 0, b"", reason, None, ()
