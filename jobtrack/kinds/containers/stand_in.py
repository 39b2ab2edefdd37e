"""Stands in for docker, podman or docker-compose.

It writes down which engine the call goes to, adds the run's label, and becomes the real command.
"""

import os

from jobtrack.kinds.containers import address
from jobtrack.kinds.containers.address import CLIENT_LABEL, RUN_LABEL, TEST_LABEL, Address
from jobtrack.kinds.containers.calls import EngineCall
from jobtrack.kinds.containers.record import ONLY_LABELS, REMOVES, EngineUse, store_engine
from jobtrack.linux import label
from jobtrack.record.stand_in import RealCommand, Target, is_under_sudo, owns, warn
from jobtrack.results import ItemKind


def follow(command: RealCommand, targets: list[Target]) -> None:
    name = command.argv[0]
    # Rootless podman starts itself again through PATH, in a user namespace where it seems to be root.
    is_second_start = "_CONTAINERS_USERNS_CONFIGURED" in os.environ
    targets = [target for target in targets if os.path.exists(os.path.join(target.stand_ins, name))]
    if targets and not is_second_start:
        try:
            command.argv = _recorded(EngineCall(command.argv), command, targets)
        except Exception as error:  # The call goes ahead, whatever fails here.
            warn(f"this call of {name} is not followed: {error}")


def _recorded(call: EngineCall, command: RealCommand, targets: list[Target]) -> list[str]:
    """Returns the words to run."""
    if call.command == "commit" and not call.is_compose:
        # An image hands its labels on to every container, also to a neighbour's.
        return call.with_arguments_first(["--change", f'LABEL {RUN_LABEL}="" {TEST_LABEL}="" {CLIENT_LABEL}=""'])
    removing = list(filter(_removes, targets))
    if call.is_compose or call.command == "network create":
        targets = removing
    used = EngineUse(uses=tuple(call.containers_used()), networks=tuple(call.networks_used()))
    if not targets or not (call.creates or used.uses or used.networks):
        return call.argv
    engine, journal = address.of_call(call, command.path), (removing or targets)[0].journal
    client = os.getpid() if call.stays_attached else 0
    labels = {RUN_LABEL: journal.run_id, TEST_LABEL: label.for_a_record()[0], CLIENT_LABEL: client}
    own_labels = {name: str(value) for name, value in labels.items() if value}
    flags = [f"--label={name}={value}" for name, value in own_labels.items()]
    if not call.is_compose:
        _record(targets, engine, used._replace(client=0 if call.creates else client))
        return call.with_arguments_first(flags) if call.creates else call.argv

    from jobtrack.kinds.containers import compose

    try:
        project, argv = compose.labelled(call, command, engine, own_labels, journal.file())
    except Exception as reason:  # Whatever the cause, the reap must learn of it.
        _record(targets, engine, EngineUse(unlabelled=True))
        warn(f"what this call of Compose creates is not labelled: {reason}")
        return call.argv
    _record(targets, engine, EngineUse(project=project))
    # A container that `run` makes is new, also where its service has another run's label.
    return EngineCall(argv).with_arguments_first(flags) if call.command == "run" else argv


def _record(targets: list[Target], engine: Address, use: EngineUse) -> None:
    """Not root's engine, which the user's reap may be unable to reach."""
    record = owns(ItemKind.ENGINE, engine.id, use._replace(socket=engine.socket))
    for target in () if is_under_sudo() else targets:
        store_engine(engine, target.journal.directories, target.journal.run_id)
        target.journal.add(record if _removes(target) else record._replace(version=ONLY_LABELS))


def _removes(target: Target) -> bool:
    return os.path.exists(target.journal.file(REMOVES))
