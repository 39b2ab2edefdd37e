"""How a stand-in adds to the ledger. It never fails its command, and standard output stays the user's.

This runs for every call, so it imports only modules that load at once: no json, re or typing.
"""

import os
import time

from jobtrack.ledger import files
from jobtrack.linux import label, mark, search_path


class Target:
    """A run that a stand-in records for."""

    def __init__(self, stand_ins: str, description: str) -> None:
        self.stand_ins = stand_ins
        # The folder of its plain files, and those of its journals.
        self.run_id, self.plain_files, *self.journals = description.split("\0")

    @property
    def captures_jobs(self) -> bool:
        return not os.path.exists(os.path.join(self.stand_ins, search_path.CAPTURE_NO_JOBS))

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
        return files.text_of(os.path.join(self.stand_ins, search_path.CAPTURE_HEADER))

    def note_loss(self) -> None:
        for path in self.journals:
            try:
                folder = files.open_folder(path)
                files.note_loss(self.run_id, folder)
                os.close(folder)
            except OSError:
                continue


def targets_before(command: str, folders: list[str]) -> list[Target]:
    """One for each run whose stand-ins come before the real command, the innermost first. None for what is spared."""
    tag, _ = mark.read(0)
    if tag in (mark.SPARED, mark.SHARED):
        return []
    targets = []
    for folder in folders:
        if os.path.join(folder, os.path.basename(command)) == command:
            break
        if description := files.text_of(os.path.join(folder, search_path.CAPTURE_TARGET)):
            targets.append(Target(folder, description))
    return targets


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
    from jobtrack.base.text import inert, masked

    try:
        os.write(2, f"jobtrack: {inert(masked(message))}\n".encode())
    except OSError:
        return


def _as_json(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f'"{name}":{_as_json(field)}' for name, field in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    units = memoryview(value.encode("utf-16", "surrogatepass")).cast("H")[1:]
    return '"' + "".join(chr(u) if 32 <= u < 127 and chr(u) not in '"\\' else f"\\u{u:04x}" for u in units) + '"'
