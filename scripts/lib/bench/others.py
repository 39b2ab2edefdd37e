"""One figure each for containers, ssh and the history."""

import random
import time

from jobtrack.history.store import HistoryEntry, Things
from jobtrack.linux import mark
from scripts.lib.bench.measure import Cost, compare, cost, report, sandbox, side_by_side
from tests.support.engine import IMAGE, Engine
from tests.support.history import write as write_history
from tests.support.live_run import LiveRun
from tests.support.sandbox import gitlab
from tests.support.ssh_hosts import Hosts

START_CONTAINERS = f"for n in $(seq 100); do docker create --network=none {IMAGE} true; done"
SLOW_TO_STOP = (
    "setsid -f bash -c 'stop() { sleep 2; exit; }; trap stop TERM; touch up; sleep 600 & wait' >/dev/null 2>&1;"
    " until rm up 2>/dev/null; do sleep 0.01; done"
)
ENTRIES, PROJECTS = 100_000, 200


def _reap_containers(engine, box):
    LiveRun(box, gitlab(1), [f"{START_CONTAINERS} >/dev/null"], ["--containers"]).abandon()
    assert len(engine.names()) == 100
    measured = cost(box, "jobtrack", "reap", env=gitlab(1))
    assert not engine.names()
    return measured


def _remove_one_by_one(box):
    ids = box.shell(START_CONTAINERS, timeout=900).out.split()
    return cost(box, "sh", "-ec", 'for id; do docker rm -f "$id"; done', "sh", *ids)


def containers():
    with sandbox() as box:
        engine = Engine(box)
        ours, theirs = side_by_side(3, lambda: _reap_containers(engine, box), lambda: _remove_one_by_one(box))
    compare("reap 100 created containers, beside a docker rm -f for each", ours, theirs)


def _reap(hosts, names):
    hosts.abandon("\n".join(f'ssh {name} "{SLOW_TO_STOP}"' for name in names), env=gitlab(1))
    begin = time.perf_counter()
    result = hosts.reap(env=gitlab(1))
    seconds = time.perf_counter() - begin
    assert result.code == 0, result
    assert {item["host"] for item in result.items(outcome="ended")} >= set(names)
    return Cost(seconds, 0)


def ssh():
    with sandbox() as box:
        hosts = Hosts(box)
        names = [hosts.start(f"node{number}").name for number in range(8)]
        eight, one = side_by_side(5, lambda: _reap(hosts, names), lambda: _reap(hosts, names[:1]))
        assert one.seconds > 2
        compare("reap 8 hosts whose workers need 2 s to stop, beside one", eight, one, most=2)


def _entry(rng, number, now):
    """One in five has leaked workers and a GPU, and one in a hundred a Slurm job too."""
    project, test = f"group/project-{rng.randrange(PROJECTS)}", f"tests/test_serving.py::test_{rng.randrange(500)}"
    things = []
    if number % 5 == 0:
        things.append(Things("gpu", "", "ended", test, 1, ["0"], ["0"], 70 << 30))
        things.append(Things("process", "VLLM::Worker", "ended", test, 2, ["51200", "51201"], ["0"], 0))
    if number % 100 == 0:
        things.append(Things("job", "train", "ended", test, 1, ["881200"], [], 0))
    job = str(8_000_000 + number)
    return HistoryEntry(
        time=round(now - rng.uniform(0, 89 * 86400), 3),
        run=mark.new_id(rng.getrandbits(64)),
        number=1,
        by="guard",
        observed=False,
        counted_before=False,
        host=f"gpu{rng.randrange(20):02}",
        user="gitlab-runner",
        project=project,
        job=job,
        job_name="gpu-tests",
        branch="feature/faster-kernels",
        url=f"https://gitlab.example/{project}/-/jobs/{job}",
        ending=rng.choice(["exited"] * 9 + ["cancelled"]),
        result="clean",
        things=things,
    )


def history():
    rng, now = random.Random(1), time.time()
    with sandbox() as box:
        for number in range(ENTRIES):
            write_history(box, _entry(rng, number, now))
        groups = box.jobtrack("history", "--by", "project", "--json").json["groups"]
        assert sum(group["runs"] for group in groups) == ENTRIES
        (ours,) = side_by_side(5, lambda: cost(box, "jobtrack", "history", "--by", "project"))
    report("history --by project over 100,000 entries", ours.seconds, "s")
