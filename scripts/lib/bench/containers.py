"""Containers, on a private podman service and a private Docker daemon."""

import contextlib
import os

from scripts.lib.bench.measure import Cost, compare, cost, report, sandbox, side_by_side
from tests.support.docker_engine import DockerEngine
from tests.support.engine import IMAGE, Engine
from tests.support.live_run import LiveRun
from tests.support.sandbox import gitlab

ENDS_WHEN_ASKED = "sh -c 'trap exit TERM; sleep 600 & wait'"
STARTS = {
    "created": f"docker create --network=none {IMAGE} true",
    "running": f"docker run -d --network=none {IMAGE} {ENDS_WHEN_ASKED}",
}


@contextlib.contextmanager
def engine_and_box(engine_class=Engine):
    with sandbox() as box:
        yield engine_class(box), box


def _added_to(box, command, times):
    """In milliseconds, for each call."""
    timed = f"begin=$(date +%s%N); for n in $(seq {times}); do {command}; done >&2; echo $(($(date +%s%N) - begin))"

    def per_call(*flags):
        return Cost(int(box.jobtrack("run", *flags, "--", "bash", "-ec", timed, timeout=900).out) / 1e9 / times, 0)

    ours, bare = side_by_side(5, lambda: per_call("--containers"), per_call)
    return (ours.seconds - bare.seconds) * 1000, f"to {bare.seconds * 1000:.0f} ms"


def labelling():
    with engine_and_box() as (_, box):
        # With --help the stand-in does all its work, and the engine's own varying time does not hide that.
        added, detail = _added_to(box, "docker create --help", 40)
        report("the stand-in adds to a docker create", added, "ms", most=40, detail=detail)
        box.write("compose.yaml", f"services: {{web: {{image: {IMAGE}, command: 'true'}}}}")
        added, detail = _added_to(box, "docker compose -p ci up --no-start", 5)
        report("  to a docker compose up", added, "ms", most=40, detail=detail)


def _reap(engine, box, start):
    LiveRun(box, gitlab(1), [f"for n in $(seq 100); do {start}; done >/dev/null"], ["--containers"]).abandon()
    assert len(engine.names()) == 100
    measured = cost(box, "jobtrack", "reap", env=gitlab(1))
    assert not engine.names()
    return measured


def _remove_one_by_one(box, start):
    ids = box.shell(f"for n in $(seq 100); do {start}; done", timeout=900).out.split()
    return cost(box, "sh", "-ec", 'for id; do docker rm -f "$id"; done', "sh", *ids)


def _compare_removal(engine_class, state):
    start = STARTS[state]
    with engine_and_box(engine_class) as (engine, box):
        ours, theirs = side_by_side(3, lambda: _reap(engine, box, start), lambda: _remove_one_by_one(box, start))
    compare(f"reap 100 {state} containers, faster than a docker rm -f for each", ours, theirs, least=3)


def removing():
    print("With podman's service:")
    _compare_removal(Engine, "created")
    if os.getuid() == 0:
        _compare_removal(Engine, "running")
    else:
        print("running containers: not measured: the private engine runs only root's")


def removing_on_docker():
    print("With Docker's daemon:")
    for state in STARTS:
        _compare_removal(DockerEngine, state)
