"""How a stand-in adds to the ledger. It never fails its command, and standard output stays the user's."""

import contextlib
import json
import os
import time
from collections.abc import Iterable

from jobtrack.base import hung
from jobtrack.base.text import inert, masked
from jobtrack.ledger import files
from jobtrack.linux import label, mark, procfs, search_path
from jobtrack.record import stand_in_folder

# Bound now, since a test may mock `json.dumps` while the plugin writes with this.
_as_json = json.JSONEncoder(separators=(",", ":")).encode


class Target:
    """A run that a stand-in records for."""

    def __init__(self, stand_ins: str, its_files: str, description: str) -> None:
        self.stand_ins, self.files = stand_ins, its_files
        # The folder of its plain files, and those of its journals.
        self.run_id, self.plain_files, *self.journals = description.split("\0")

    @property
    def captures_jobs(self) -> bool:
        return not os.path.exists(os.path.join(self.files, files.CAPTURE_NO_JOBS))

    def add(self, lines: str) -> bool:
        """Whether any copy took them."""
        its_label, test = label.for_a_record()
        if test:
            lines = line("scope", time.time(), {"label": its_label, "name": test}) + lines
        written = [self._add_to(path, lines) for path in self.journals]
        return any(written)

    def _add_to(self, path: str, lines: str) -> bool:
        try:
            folder = files.open_folder(path)
            files.append_to_journal(self.run_id, lines, folder, self._header)
            os.close(folder)
        except OSError:
            return False
        return True

    def _header(self) -> str:
        return files.text_of(os.path.join(self.files, files.CAPTURE_HEADER))

    def note_loss(self) -> None:
        for path in self.journals:
            with contextlib.suppress(OSError):
                folder = files.open_folder(path)
                files.note_loss(self.run_id, folder)
                os.close(folder)


def targets_of_call(script: str) -> list[Target]:
    """The runs whose stand-ins are on PATH, the innermost first. None for what is spared."""
    tag, own_run = mark.read(0)
    if tag in mark.LEFT_ALONE:
        return []
    # The caller may have looked the script up, and called it with another PATH. Another job may have remembered it.
    called = map(os.path.dirname, (script, procfs.link(script)))
    own = [folder for folder in called if mark.same_family(stand_in_folder.run_of(folder), own_run)]
    return targets_in([*os.get_exec_path(), *own])


def targets_in(folders: Iterable[str]) -> list[Target]:
    """Each run once, and without the directories that hang."""
    by_files: dict[str, str] = {}
    for folder in filter(search_path.holds_stand_ins, folders):
        by_files.setdefault(stand_in_folder.files_of(folder), folder)
    targets = []
    for its_files in _answering(filter(None, by_files)):
        if description := files.text_of(os.path.join(its_files, files.CAPTURE_TARGET)):
            targets.append(Target(by_files[its_files], its_files, description))
    for target in targets:
        answering = _answering([target.plain_files, *target.journals])
        target.journals = [path for path in target.journals if path in answering]
        target.plain_files = target.plain_files if target.plain_files in answering else ""
    return targets


def _answering(paths: Iterable[str]) -> list[str]:
    paths = list(paths)
    if found := hung.find(paths):
        warn(f"{', '.join(found)} does not answer, so this call is not recorded there")
    return [path for path in paths if not hung.is_known(path)]


def add_or_note_loss(targets: list[Target], lines: str) -> None:
    for target in targets:
        if not target.add(lines):
            target.note_loss()


def line(record_type: str, when: float, fields: dict[str, object], format_version: int = 1) -> str:
    return _as_json({"v": format_version, "type": record_type, "time": when} | fields) + "\n"


def own_label() -> int:
    """`Target.add` writes down what it stands for."""
    return label.for_a_record()[0]


def owns_line(kind: str, thing_id: str, data: dict[str, object]) -> str:
    place = {"host": os.uname().nodename, "boot": files.text_of("/proc/sys/kernel/random/boot_id").strip()}
    fields = {"kind": kind, "id": thing_id, "place": place, "data": data, "label": own_label()}
    return line("owns", time.time(), fields, format_version=2)


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"jobtrack: {inert(masked(message))}\n".encode())
