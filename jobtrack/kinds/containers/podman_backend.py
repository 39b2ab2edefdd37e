"""podman's own commands. Local podman has no service to ask."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from jobtrack.base import log, thread
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import NO_ANSWER, finish_command
from jobtrack.kinds.containers.address import Address
from jobtrack.kinds.containers.client import Container, EngineError, Network, complaint_of, started_client, understood

# On one core podman works on four containers at a time. A fifth would get its signal only after the grace.
_STOPS_IN_A_CALL = 4
_MOST_CALLS_AT_ONCE = 32


class PodmanBackend:
    def __init__(self, address: Address) -> None:
        self._address = address

    @understood()
    def containers(self, deadline: Deadline) -> list[Container]:
        return [Container.of_row(row) for row in self._query(["ps", "--all", "--no-trunc"], deadline)]

    @understood()
    def networks(self, deadline: Deadline) -> list[Network]:
        return [Network.of_row(row) for row in self._query(["network", "ls"], deadline)]

    @understood()
    def labels_of_image(self, image_id: str, deadline: Deadline) -> Mapping[str, str]:
        if not image_id:  # It was started with --rootfs.
            return {}
        return self._query(["image", "inspect", image_id], deadline)[0]["Labels"] or {}

    def stop(self, ids: Sequence[str], grace: int, deadline: Deadline) -> dict[str, str]:
        batches = [tuple(ids[start : start + _STOPS_IN_A_CALL]) for start in range(0, len(ids), _STOPS_IN_A_CALL)]
        stop = partial(self._complaint, ["stop", "--ignore", f"--time={grace}"], deadline=deadline)
        complaints = thread.for_each(stop, batches, _MOST_CALLS_AT_ONCE, deadline)
        return {one: complaints.get(batch, NO_ANSWER) for batch in batches for one in batch}

    def remove(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        return dict.fromkeys(ids, self._complaint(["rm", "--force", "--ignore", "--volumes"], ids, deadline))

    def remove_networks(self, ids: Sequence[str], deadline: Deadline) -> dict[str, str]:
        return dict.fromkeys(ids, self._complaint(["network", "rm"], ids, deadline))

    def _query(self, words: Sequence[str], deadline: Deadline) -> Any:
        return json.loads(self._run([*words, "--format=json"], deadline))

    def _run(self, words: Sequence[str], deadline: Deadline) -> bytes:
        with started_client(self._address, words) as podman, log.timed_command([*self._address.argv, *words]):
            reply = finish_command(podman, deadline)
        if reply.code:
            raise EngineError(reply.complaint(self._address.program))
        return reply.output

    def _complaint(self, words: Sequence[str], ids: Sequence[str], deadline: Deadline) -> str:
        return complaint_of(partial(self._run, [*words, "--", *ids], deadline))
