"""Labels what a call of Compose creates. Compose has no flag for that, so it gets one more file.

To Compose, a changed label is a reason to replace a container or a network. So whatever exists keeps the labels that
it has, and is reused as it would be without jobtrack.
"""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial

from jobtrack.base.deadline import Deadline
from jobtrack.base.digest import digest
from jobtrack.base.thread import Task
from jobtrack.engine import labels
from jobtrack.engine.address import Address
from jobtrack.engine.calls import Call, value_of
from jobtrack.engine.client import PROJECT_LABEL, SERVICE_LABEL, Container, EngineError, Network
from jobtrack.engine.connect import connect
from jobtrack.ledger import files
from jobtrack.record import compose_files
from jobtrack.record.compose_files import Model
from jobtrack.record.real_command import Command

_ENGINE_TIMEOUT, _COMPOSE_TIMEOUT = 30.0, 120.0
_ONE_OFF_LABEL = "com.docker.compose.oneoff"
Labels = Mapping[str, str]


class NotLabelled(Exception):
    """The call has to go ahead as it is."""


def labelled(call: Call, command: Command, engine: Address, own: Labels, folder: str) -> tuple[str, list[str]]:
    """The project's name where that is known, and the words to run. The extra file goes into the folder."""
    given = [value for name, value in call.compose_options if name in ("-f", "--file")]
    if not all(os.path.isfile(path) and not path.startswith(("/dev/", "/proc/")) for path in given):
        raise NotLabelled("its file is missing, or can be read only once")
    compose = _Compose(call, command)
    listing = Task(partial(compose.ask, ["ps", "--all", "--quiet"]))
    model = compose.first_model()
    listed = listing.result(Deadline(_COMPOSE_TIMEOUT))
    if listed is None:
        raise NotLabelled("Compose has not listed the project's containers in time")
    containers, networks = _existing(engine, listed.split())
    project = model.project or next((container.labels.get(PROJECT_LABEL, "") for container in containers), "")
    replaces_all = "--force-recreate" in call.arguments

    override = {
        "services": _for_services(model, [] if replaces_all else containers, own),
        "networks": _for_networks(model, project, networks, own),
    }
    content = json.dumps(override | ({"version": model.version} if model.version else {})).encode()
    path = os.path.join(folder, "compose", f"{digest(content):016x}.yaml")
    files.write_private(path, content)
    guessed = [] if given else compose_files.flags_for_default_files(call)
    flags = [*guessed, f"--file={path}"]
    with_labels = Task(partial(compose.model, flags))  # It raises if Compose would refuse the extra file.
    if not given and (not guessed or compose.model(guessed).printed != model.printed):
        raise NotLabelled("it is not clear which files Compose reads: name them with -f")
    if not with_labels.result(Deadline(_COMPOSE_TIMEOUT)):
        raise NotLabelled("Compose has not read its files in time")
    return project, [*call.argv[: call.command_at], *flags, *call.argv[call.command_at :]]


class _Compose:
    """Asks the real Compose, with the caller's own options."""

    def __init__(self, call: Call, command: Command) -> None:
        self._start = [command.path, *call.argv[1 : call.command_at]]
        self._environ = command.environ()
        # A service that is named in the call starts whatever its profile.
        self._profile_flags = ["--profile=*"] if value_of(call.compose_options, "--profile") else []
        self._with_all_profiles = True

    def first_model(self) -> Model:
        try:
            return self.model([])
        except NotLabelled:  # A profile that nobody asks for may lack a file.
            self._with_all_profiles = False
            return self.model([])

    def model(self, flags: Sequence[str]) -> Model:
        if self._with_all_profiles:
            return Model(self.ask([*flags, *self._profile_flags, "config"], {"COMPOSE_PROFILES": "*"}))
        return Model(self.ask([*flags, "config"]))

    def ask(self, words: Sequence[str], variables: Mapping[str, str] | None = None) -> str:
        environ = {**self._environ, **(variables or {})}
        done = subprocess.run([*self._start, *words], stdin=subprocess.DEVNULL, capture_output=True, env=environ)
        if done.returncode != 0:
            complaint = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
            raise NotLabelled(complaint or f"Compose exited with {done.returncode}")
        return os.fsdecode(done.stdout)


def _existing(engine: Address, ids: Sequence[str]) -> tuple[list[Container], list[Network]]:
    """The project's containers, and all networks."""
    client, deadline = connect(engine), Deadline(_ENGINE_TIMEOUT)
    try:
        containers = [one for one in client.containers(deadline) if one.id.startswith(tuple(ids))] if ids else []
        return containers, client.networks(deadline)
    except EngineError as error:
        raise NotLabelled(f"the engine cannot be asked what exists: {error}") from None


def _for_services(model: Model, containers: Sequence[Container], own: Labels) -> dict[str, object]:
    lasting = (one for one in containers if one.labels.get(_ONE_OFF_LABEL) != "True")
    existing = {one.labels.get(SERVICE_LABEL): _ours_among(one.labels) for one in lasting}
    wanted = {name: existing.get(name, own) for name in model.services_to_label()}
    return {name: {"labels": its_labels} for name, its_labels in wanted.items() if its_labels}


def _for_networks(model: Model, project: str, networks: Sequence[Network], own: Labels) -> dict[str, object]:
    existing = {network.name: _ours_among(network.labels) for network in networks}
    wanted = {key: existing.get(name or f"{project}_{key}", own) for key, name in model.networks_to_label().items()}
    return {key: {"labels": its_labels} for key, its_labels in wanted.items() if its_labels}


def _ours_among(all_labels: Labels) -> Labels:
    """An empty one is from an image that was committed in a run."""
    return {name: all_labels[name] for name in (labels.RUN, labels.TEST) if all_labels.get(name)}
