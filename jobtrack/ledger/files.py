"""File access that is safe in a directory where others can write: it follows none of their links, waits on no pipe,
and writes to no file of theirs.

Appending goes through `posix` itself, since it also happens between tests that may have mocked `os`.
"""

import contextlib
import errno
import io
import os
import posix
import stat
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from json import detect_encoding

from jobtrack.linux.libc import closing

JOURNALS = ".jobtrack"
JOBS_FILE, PID_FILE = "jobs.txt", "pytest.pid"
# Beside jobs.txt and in the state directory: the jobs that a bare line of jobs.txt must not cancel.
SPARED_FILE = "spared.txt"
# Ends the name of an empty file that says: this journal has lost a record.
LOST = ".lost.jsonl"
# Among a run's files: the copies of its stand-ins, and what tells those where to record.
STAND_INS, CAPTURE_TARGET = "bin", "capture"
# The user that NFS makes of root, unless its export names another: nobody, and the older nfsnobody.
NOBODY = (65534, 4294967294)
_PAGE = 4096
OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
_SAFELY = os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW


def journal_name(run_id: str) -> str:
    host = "".join(char if char.isalnum() or char in "-." else "_" for char in posix.uname().nodename)
    return f"{run_id}.{host}.{posix.geteuid()}.jsonl"


def open_folder(path: str, *, create: bool = False) -> int:
    """A directory of jobtrack's own, inside the output or the state directory."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        return posix.open(path, flags)
    except FileNotFoundError:
        if not create:
            raise
    parent = os.path.dirname(path)
    public = os.path.basename(path) == JOURNALS
    os.makedirs(parent, 0o777 if public else 0o700, exist_ok=True)
    try:
        os.mkdir(path, 0o755 if public else 0o700)
    except FileExistsError:
        return posix.open(path, flags)
    folder = posix.open(path, flags)
    mode = os.stat(parent).st_mode
    if public and mode & OTHERS_MAY_WRITE:
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            # Whoever may record in the directory may add a journal, but remove only their own.
            os.fchmod(folder, stat.S_IMODE(mode) | stat.S_ISVTX)
    return folder


def names_in(path: str) -> list[str]:
    return os.listdir(path) if os.access(path, os.R_OK) and os.path.isdir(path) else []


def open_regular(path: str, flags: int, folder: int | None = None) -> tuple[int, os.stat_result]:
    """A link is followed only to a file of the link's own owner."""
    link_owner = None
    try:
        fd = posix.open(path, flags | _SAFELY, 0o644, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        link_owner = os.lstat(path, dir_fd=folder).st_uid
        _check(os.stat(path, dir_fd=folder), link_owner)  # Merely opening a device can do something.
        fd = posix.open(path, (flags | _SAFELY) & ~(os.O_NOFOLLOW | os.O_CREAT), dir_fd=folder)
    try:
        info = posix.fstat(fd)
        _check(info, link_owner)
        if info.st_nlink > 1 and os.stat(os.path.dirname(path) or ".", dir_fd=folder).st_mode & OTHERS_MAY_WRITE:
            raise OSError("it is a hard link in a directory that others can write")
    except OSError:
        posix.close(fd)
        raise
    return fd, info


def _check(info: os.stat_result, link_owner: int | None) -> None:
    if not stat.S_ISREG(info.st_mode):
        kind = {stat.S_IFIFO: "a pipe", stat.S_IFDIR: "a directory"}.get(stat.S_IFMT(info.st_mode), "a device")
        raise OSError(f"it is {kind}, not a regular file")
    if link_owner not in (None, info.st_uid):
        raise OSError("it is a link to another user's file")


def read(
    path: str,
    limit: int,
    folder: int | None = None,
    content_of: Callable[[io.BufferedReader, int], bytes] = io.BufferedReader.read,
) -> tuple[int, float, bytes]:
    """The owner, the time of the last change, and the content. `content_of` gets the file and its size."""
    _check(os.stat(path, dir_fd=folder), None)
    fd, info = open_regular(path, os.O_RDONLY, folder)
    with open(fd, "rb") as file:
        if info.st_size > limit:
            raise OSError(f"it is larger than {limit >> 20} MiB")
        data = content_of(file, _size_between_writes(fd, info.st_size))
        return info.st_uid, posix.fstat(fd).st_mtime, data


def _size_between_writes(fd: int, size: int) -> int:
    """A file grows a page at a time, so in the middle of someone's write it can end in half a line."""
    while size and size % _PAGE == 0:
        try:
            posix.lseek(fd, 0, os.SEEK_DATA)  # Waits for a write that is under way.
            posix.lseek(fd, 0, os.SEEK_SET)
        except OSError:
            break
        before, size = size, posix.fstat(fd).st_size
        if size == before:
            break
    return size


def text_of(path: str) -> str:
    """Of a small file of jobtrack's own or of the kernel's. Empty when it cannot be read."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def text_encoding(start: bytes) -> str:
    """Of a file that begins like this. Zeros there are a hole that a crash has left, and say nothing."""
    return detect_encoding(start[:2] if any(start[:2]) else b"")


def append(path: str, lines: str, folder: int | None = None) -> None:
    """To a plain file, in the encoding that it already has."""
    with opened_to_append(path, folder) as (fd, size):
        start = posix.pread(fd, 2, 0)
        # The codec "utf-16" would add a second byte order mark, and in this machine's order.
        encoding = {BOM_UTF16_LE: "utf-16-le", BOM_UTF16_BE: "utf-16-be"}.get(start) or text_encoding(start)
        write_lines(fd, size, lines, encoding)


@contextlib.contextmanager
def opened_to_append(path: str, folder: int | None, *, create: bool = True) -> Iterator[tuple[int, int]]:
    """The descriptor, and the file's size."""
    fd, info = open_regular(path, os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0), folder)
    with closing(fd):
        if info.st_uid != posix.geteuid() and not squashes_root_to(info.st_uid, os.path.dirname(path), folder):
            raise OSError("it belongs to another user")
        yield fd, info.st_size


def squashes_root_to(uid: int, path: str, folder: int | None = None) -> bool:
    """Whether this is root, and its new files in that directory become that user's, as on NFS with root_squash."""
    if posix.geteuid() != 0:
        return False
    probe = _temporary_in(path)
    try:
        with closing(posix.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)) as fd:
            owner = posix.fstat(fd).st_uid
        os.unlink(probe, dir_fd=folder)
    except OSError:
        return False
    return owner == uid


def is_in_a_users_folder(path: str) -> bool:
    """For root: whether the path, or the nearest folder above it that exists, is another user's."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    owner = os.stat(path).st_uid
    return owner != 0 and not (owner in NOBODY and squashes_root_to(owner, path))


def _temporary_in(path: str) -> str:
    return f"{path or '.'}/.{os.urandom(8).hex()}.tmp"


def write_lines(fd: int, size: int, lines: str, encoding: str = "utf-8") -> None:
    """Whole lines with one write."""
    newline = "\n".encode(encoding)
    data = lines.encode(encoding)
    size = _size_between_writes(fd, size)
    if size >= len(newline) and posix.pread(fd, len(newline), size - len(newline)) != newline:
        data = newline + data
    if (written := posix.write(fd, data)) < len(data):
        # What is left of "1234" must not be read as job 12.
        end = posix.lseek(fd, 0, os.SEEK_CUR)
        if posix.fstat(fd).st_size == end:
            posix.ftruncate(fd, end - written)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def note_loss(run_id: str, folder: int) -> None:
    """An empty file needs no room on a full disk."""
    name = journal_name(run_id).removesuffix(".jsonl") + LOST
    posix.close(open_regular(name, os.O_WRONLY | os.O_CREAT, folder)[0])


def write_private(path: str, data: bytes) -> None:
    """For what must be known to nobody else, and must come from nobody else."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    replace(path, data, 0o600)


def open_private(path: str, flags: int) -> int:
    """Refuses a file that another user may have written."""
    fd, info = open_regular(path, flags)
    if info.st_uid != posix.geteuid() or info.st_mode & OTHERS_MAY_WRITE:
        posix.close(fd)
        raise OSError("another user may have written it")
    return fd


def private_text(path: str) -> str:
    with open(open_private(path, os.O_RDONLY), "rb") as file:
        return os.fsdecode(file.read())


def replace(path: str, data: bytes, mode: int = 0o644) -> None:
    """Readers see the old content or the new. A link at `path` is replaced, never followed."""
    temporary = _temporary_in(os.path.dirname(path))
    fd = posix.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(fd, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise
