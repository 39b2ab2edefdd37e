"""Which files Compose reads, and the little that jobtrack needs of what they say."""

import os
import re
from pathlib import Path

from jobtrack.engine import labels
from jobtrack.engine.calls import Call, value_of
from jobtrack.ledger import files

_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDE_NAMES = (
    *("compose.override.yml", "compose.override.yaml"),
    *("docker-compose.override.yml", "docker-compose.override.yaml"),
)


def flags_for_default_files(call: Call) -> list[str]:
    """Compose stops looking for files once it is given one. The caller checks that these lead to the same."""
    start = Path(value_of(call.compose_options, "--project-directory")).absolute()
    given_env_file = value_of(call.compose_options, "--env-file")
    env_file = given_env_file or str(start / ".env")
    in_env_file = re.findall(r"""(?m)^\s*(?:export\s+)?COMPOSE_FILE\s*=\s*["']?([^"'#\r\n]*)""", _text_of(env_file))
    if named := os.environ.get("COMPOSE_FILE") or "".join(in_env_file[-1:]).strip():
        paths = named.split(os.environ.get("COMPOSE_PATH_SEPARATOR") or os.pathsep)
        # Compose would now look for .env beside the first of them.
        loses_env_file = not given_env_file and os.path.isfile(env_file) and Path(paths[0]).absolute().parent != start
        return [*([f"--env-file={env_file}"] if loses_env_file else []), *(f"--file={path}" for path in paths)]
    for folder in (start, *start.parents):
        if main := _first_in(folder, _USUAL_NAMES):
            return [f"--file={path}" for path in (*main, *_first_in(folder, _OVERRIDE_NAMES))]
    return []


def _text_of(path: str) -> str:
    return files.text_of(path).removeprefix("\ufeff") if os.path.isfile(path) else ""


def _first_in(folder: Path, names: tuple[str, ...]) -> list[str]:
    return [str(folder / name) for name in names if (folder / name).is_file()][:1]


class Model:
    """What `config` prints. Both Composes print YAML in one fixed layout, with two spaces for each level."""

    def __init__(self, printed: str) -> None:
        self.printed = printed
        self._sections = _entries(printed.split("\n"))
        # Compose 1 does not print the name, and Compose 2 not the version.
        self.project = _value(self._sections, "name")
        self.version = _value(self._sections, "version")

    def services_to_label(self) -> list[str]:
        services = _children(self._sections, "services")
        return [name for name in services if labels.RUN not in _children(_children(services, name), "labels")]

    def networks_to_label(self) -> dict[str, str]:
        """The name of each in the engine, where it is printed. Compose creates no external one."""
        networks = _children(self._sections, "networks")
        settings = {key: _children(networks, key) for key in networks}
        if not self.project:  # Compose 1 does not print the default network either.
            settings.setdefault("default", {})
        own = (
            key for key in settings if "external" not in settings[key] or _value(settings[key], "external") == "false"
        )
        return {key: _value(settings[key], "name") for key in own}


# For each key of a mapping: the rest of its line, and then the lines below it, moved out by one level.
_Entries = dict[str, list[str]]


def _entries(lines: list[str]) -> _Entries:
    entries: _Entries = {}
    current: list[str] = []
    for line in lines:
        if line.startswith((" ", "-")) or not line:
            current.append(line.removeprefix("  "))
        else:
            key, _, rest = line.partition(":")
            current = entries[key.strip("'\"")] = [rest]
    return entries


def _children(entries: _Entries, key: str) -> _Entries:
    return _entries(entries.get(key, [])[1:])


def _value(entries: _Entries, key: str) -> str:
    return entries.get(key, [""])[0].strip().strip("'\"")
