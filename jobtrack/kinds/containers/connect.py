"""Asks the engines that are in reach from here."""

import os
from typing import NamedTuple

from jobtrack.base import settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import WrongCall
from jobtrack.kinds.containers import address, calls
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.client import Client, Container, EngineError
from jobtrack.linux import search_path
from jobtrack.results import Health, Status

_LOOKUP_TIMEOUT = 10.0


def title(engine: Address) -> str:
    """For a report, and so for a journal: without a password."""
    where = engine.socket or engine.host or calls.value_of(engine.options, "--context")
    return "podman" if engine.is_podman else text.masked(f"the engine at {where}")


def usual_engines() -> list[Address]:
    """Those that a plain docker or podman reaches from this process."""
    found = address.named_by_environment()
    if search_path.which(calls.PODMAN):
        found.append(address.of_podman([], os.environ))
    return list({engine.id: engine for engine in found}.values())


def containers_on(engine: Address, deadline: Deadline) -> tuple[list[Container], str]:
    """With the reason if it did not answer."""
    try:
        return Client(engine).containers(deadline), ""
    except EngineError as error:
        return [], f"{title(engine)}: {error}"


class Lookup(NamedTuple):
    """Either the container with its engine, or the engines that did not answer, each with the reason."""

    found: tuple[Address, Container] | None = None
    silent: tuple[tuple[Address, str], ...] = ()


def look_up(reference: str) -> Lookup:
    """Asks the usual engines, one after the other. Raises WrongCall when it is certain that none has it."""
    if not calls.is_reference(reference):
        raise WrongCall(f"{text.shortened(reference, 80)!r} is not the name or ID of a container")
    engines, silent = usual_engines(), []
    for engine in engines:
        listed, failure = containers_on(engine, Deadline(_LOOKUP_TIMEOUT))
        if failure:
            silent.append((engine, failure))
        # As in docker, a name wins over the start of an ID.
        named = [container for container in listed if container.name == reference]
        if matches := named or [container for container in listed if container.has_id(reference)]:
            return Lookup(found=(engine, matches[0]))
    if not silent:
        asked = " or ".join(map(title, engines))
        raise WrongCall(f"there is no container {reference} in {asked}" if asked else "no container engine was found")
    return Lookup(silent=tuple(silent))


def check_engines(deadline: Deadline) -> Health:
    """For `doctor`. An engine is asked only where the variable says that runs follow it."""
    usual = usual_engines()
    titles = " and ".join(map(title, usual))
    if not settings.CONTAINERS.read():
        return Health(Status.OK, f"{titles}: containers are removed only with --containers" if usual else "no engine")
    if not usual:
        remedy = "set DOCKER_HOST, or let this user write to Docker's socket"
        return Health(Status.WARN, f"{settings.CONTAINERS.variable} is set, but no engine is in reach", remedy)
    for engine in usual:
        _, failure = containers_on(engine, deadline)
        if failure:
            remedy = "check `podman ps`" if engine.is_podman else "check `docker ps`"
            return Health(Status.FAIL, f"{failure}; its containers will be unknown", remedy)
    return Health(Status.OK, f"{titles}: answered")
