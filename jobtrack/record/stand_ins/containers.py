"""Stands in for docker, podman or docker-compose.

It writes down which engine the call goes to, adds the run's label, and becomes the real command.
"""

import os

from jobtrack.engine import address, labels
from jobtrack.engine.address import Address
from jobtrack.engine.calls import Call
from jobtrack.ledger import files
from jobtrack.record.real_command import Command
from jobtrack.record.stand_in_ledger import Target, own_label, owns_line, warn


def record(command: Command, targets: list[Target]) -> None:
    name = command.argv[0]
    # Rootless podman starts itself again through PATH, in a user namespace where it seems to be root.
    is_second_start = "_CONTAINERS_USERNS_CONFIGURED" in os.environ
    in_reach = [] if is_second_start else targets
    if targets := [target for target in in_reach if os.path.exists(os.path.join(target.stand_ins, name))]:
        try:
            command.argv = _recorded(Call(command.argv), command, targets)
        except Exception as error:  # The call goes ahead, whatever fails here.
            warn(f"this call of {name} is not followed: {error}")


def _recorded(call: Call, command: Command, targets: list[Target]) -> list[str]:
    """Returns the words to run."""
    if call.command == "commit" and not call.is_compose:
        # An image hands its labels on to every container, also to a neighbour's.
        return call.with_arguments_first(["--change", f'LABEL {labels.RUN}="" {labels.TEST}=""'])
    used = {"uses": call.containers_used(), "networks": call.networks_used()}
    if not call.creates and not any(used.values()):
        return call.argv
    engine = address.of_call(call, command.path)
    own_labels = {labels.RUN: targets[0].run_id} | ({labels.TEST: str(test)} if (test := own_label()) else {})
    flags = [f"--label={name}={value}" for name, value in own_labels.items()]
    if not call.is_compose:
        _record(targets, engine, {key: names for key, names in used.items() if names})
        return call.with_arguments_first(flags) if call.creates else call.argv

    from jobtrack.record import compose

    try:
        project, argv = compose.labelled(call, command, engine, own_labels, targets[0].files)
    except Exception as reason:  # Whatever the cause, the reap must learn of it.
        _record(targets, engine, {"unlabelled": True})
        warn(f"what this call of Compose creates is not labelled: {reason}")
        return call.argv
    _record(targets, engine, {"project": project})
    # A container that `run` makes is new, also where its service has another run's label.
    return Call(argv).with_arguments_first(flags) if call.command == "run" else argv


def _record(targets: list[Target], engine: Address, data: dict[str, object]) -> None:
    """As an `Owns` record with `EngineUse` for its data."""
    line = owns_line("engine", engine.id, data | {"socket": engine.socket})
    for target in targets:
        path = os.path.join(target.files, files.ENGINES, engine.id)
        if not engine.socket and not os.path.exists(path):
            files.write_private(path, os.fsencode(engine.to_text()))
        target.add(line)
