"""Labels what a call of Compose creates. Compose has no flag for that, so it gets one more file."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jobtrack.base.clock import Deadline
from jobtrack.base.codec import digest
from jobtrack.base.helper_process import run_command
from jobtrack.kinds.containers import address
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.calls import EngineCall, value_of
from jobtrack.kinds.containers.client import PROJECT_LABEL, SERVICE_LABEL, Client, Container, Network
from jobtrack.ledger import files
from jobtrack.record.stand_in import RealCommand

_USUAL_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_OVERRIDE_NAMES = (
    *("compose.override.yml", "compose.override.yaml"),
    *("docker-compose.override.yml", "docker-compose.override.yaml"),
)
_ENGINE_TIMEOUT, _COMPOSE_TIMEOUT = 30.0, 120.0
_ONE_OFF_LABEL = "com.docker.compose.oneoff"

Labels = Mapping[str, str]


def _flags_for_default_files(call: EngineCall) -> list[str]:
    """Compose stops looking for files once it is given one. The caller checks that these lead to the same."""
    start = Path(value_of(call.compose_options, "--project-directory")).absolute()
    given_env_file = value_of(call.compose_options, "--env-file")
    env_file = given_env_file or str(start / ".env")
    settings = files.text_of(env_file).removeprefix("\ufeff") if os.path.isfile(env_file) else ""
    in_env_file = re.findall(r"""(?m)^\s*(?:export\s+)?COMPOSE_FILE\s*=\s*["']?([^"'#\r\n]*)""", settings)
    if named := os.environ.get("COMPOSE_FILE") or "".join(in_env_file[-1:]).strip():
        paths = named.split(os.environ.get("COMPOSE_PATH_SEPARATOR") or os.pathsep)
        # Compose would now look for .env beside the first of them.
        loses_env_file = not given_env_file and os.path.isfile(env_file) and Path(paths[0]).absolute().parent != start
        return [*([f"--env-file={env_file}"] if loses_env_file else []), *(f"--file={path}" for path in paths)]
    for folder in (start, *start.parents):
        if main := _first_in(folder, _USUAL_NAMES):
            return [f"--file={path}" for path in (*main, *_first_in(folder, _OVERRIDE_NAMES))]
    return []


def _first_in(folder: Path, names: tuple[str, ...]) -> list[str]:
    return [str(folder / name) for name in names if (folder / name).is_file()][:1]


class _Model:
    """What `config` prints. Both Composes print YAML in one fixed layout, with two spaces for each level."""

    def __init__(self, printed: str) -> None:
        self.printed = printed
        # By the keys that lead to each. The members of lists are left out.
        self._values: dict[tuple[str, ...], str] = {}
        keys: list[str] = []
        for indent, key, value in re.findall(r"(?m)^((?:  )*)([^\s-][^:\n]*):(.*)", printed):
            keys[len(indent) // 2 :] = [key.strip("'\"")]
            self._values[tuple(keys)] = value.strip().strip("'\"")
        # Compose 1 does not print the name, and Compose 2 not the version.
        self.project = self._values.get(("name",), "")
        self.version = self._values.get(("version",), "")

    def _names_in(self, section: str) -> list[str]:
        return [keys[1] for keys in self._values if keys[:-1] == (section,)]

    def services_to_label(self) -> list[str]:
        names = self._names_in("services")
        return [name for name in names if ("services", name, "labels", address.RUN_LABEL) not in self._values]

    def networks_to_label(self) -> dict[str, str]:
        """The name of each in the engine, where it is printed. Compose creates no external one."""
        # Compose 1 does not print the default network either.
        keys = self._names_in("networks") + ([] if self.project else ["default"])
        own = (key for key in keys if self._values.get(("networks", key, "external"), "false") == "false")
        return {key: self._values.get(("networks", key, "name"), "") for key in own}


class NotLabelled(Exception):
    """The call has to go ahead as it is."""


def labelled(
    call: EngineCall, command: RealCommand, engine: Address, own: Labels, folder: str
) -> tuple[str, list[str]]:
    """The project's name where that is known, and the words to run. The extra file goes into the folder."""
    given = [value for name, value in call.compose_options if name in ("-f", "--file")]
    if not all(os.path.isfile(path) and not path.startswith(("/dev/", "/proc/")) for path in given):
        raise NotLabelled("its file is missing, or can be read only once")
    model = _model(call, command, [])
    containers, networks = _existing(engine, _ask(call, command, ["ps", "--all", "--quiet"]).split())
    project = model.project or next((container.labels.get(PROJECT_LABEL, "") for container in containers), "")
    replaces_all = "--force-recreate" in call.arguments

    override = {
        "services": _for_services(model, [] if replaces_all else containers, own),
        "networks": _for_networks(model, project, networks, own),
    }
    content = json.dumps(override | ({"version": model.version} if model.version else {})).encode()
    path = os.path.join(folder, "compose", f"{digest(content):016x}.yaml")
    files.write_private(path, content)
    guessed = [] if given else _flags_for_default_files(call)
    if not given and (not guessed or _model(call, command, guessed).printed != model.printed):
        raise NotLabelled("it is not clear which files Compose reads: name them with -f")
    flags = [*guessed, f"--file={path}"]
    _model(call, command, flags)  # It raises if Compose would refuse the extra file.
    return project, [*call.argv[: call.command_at], *flags, *call.argv[call.command_at :]]


def _model(call: EngineCall, command: RealCommand, flags: Sequence[str]) -> _Model:
    """With all profiles, since a service that is named in the call starts whatever its profile."""
    all_profiles = ["--profile=*"] if value_of(call.compose_options, "--profile") else []
    try:
        return _Model(_ask(call, command, [*flags, *all_profiles, "config"], COMPOSE_PROFILES="*"))
    except NotLabelled:  # A profile that nobody asks for may lack a file.
        return _Model(_ask(call, command, [*flags, "config"]))


def _ask(call: EngineCall, command: RealCommand, words: Sequence[str], **variables: str) -> str:
    """Asks the real Compose, with the caller's own options. Raises OSError if it does not answer in time."""
    argv = [command.path, *call.argv[1 : call.command_at], *words]
    done = run_command(argv, Deadline(_COMPOSE_TIMEOUT), env=command.environ() | variables)
    if done.code:
        raise NotLabelled(done.complaint("Compose"))
    return os.fsdecode(done.output)


def _existing(engine: Address, ids: Sequence[str]) -> tuple[list[Container], list[Network]]:
    """The project's containers, and all networks. Raises EngineError."""
    client, deadline = Client(engine), Deadline(_ENGINE_TIMEOUT)
    containers = [one for one in client.containers(deadline) if one.id.startswith(tuple(ids))]
    return containers, client.networks(deadline)


def _for_services(model: _Model, containers: Sequence[Container], own: Labels) -> dict[str, object]:
    lasting = (one for one in containers if one.labels.get(_ONE_OFF_LABEL) != "True")
    existing = {one.labels.get(SERVICE_LABEL): _ours_among(one.labels) for one in lasting}
    wanted = {name: existing.get(name, own) for name in model.services_to_label()}
    return {name: {"labels": its_labels} for name, its_labels in wanted.items() if its_labels}


def _for_networks(model: _Model, project: str, networks: Sequence[Network], own: Labels) -> dict[str, object]:
    existing = {network.name: _ours_among(network.labels) for network in networks}
    wanted = {key: existing.get(name or f"{project}_{key}", own) for key, name in model.networks_to_label().items()}
    return {key: {"labels": its_labels} for key, its_labels in wanted.items() if its_labels}


def _ours_among(all_labels: Labels) -> Labels:
    """An empty one is from an image that was committed in a run."""
    return {name: all_labels[name] for name in (address.RUN_LABEL, address.TEST_LABEL) if all_labels.get(name)}
