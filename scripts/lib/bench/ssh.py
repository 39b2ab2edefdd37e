"""ssh, on private hosts that share this machine's cores."""

import time

from scripts.lib.bench.jobs import cluster_and_box, submit
from scripts.lib.bench.measure import Cost, compare, cost, report, sandbox, side_by_side
from tests.support.sandbox import gitlab
from tests.support.slurm import HELD
from tests.support.ssh_hosts import Hosts

SLOW_TO_STOP = (
    "setsid -f bash -c 'stop() { sleep 2; exit; }; trap stop TERM; touch up; sleep 600 & wait' >/dev/null 2>&1;"
    " until rm up 2>/dev/null; do sleep 0.01; done"
)


def _added_to(hosts, command, times=30):
    """In milliseconds, for each call."""
    timed = f"begin=$(date +%s%N); for n in $(seq {times}); do {command}; done >&2; echo $(($(date +%s%N) - begin))"

    def per_call(patterns):
        return Cost(int(hosts.run(timed, patterns=patterns).out) / 1e9 / times, 0)

    ours, bare = side_by_side(5, lambda: per_call("node"), lambda: per_call(""))
    return (ours.seconds - bare.seconds) * 1000, f"to {bare.seconds * 1000:.0f} ms"


def following():
    with sandbox() as box:
        hosts = Hosts(box)
        hosts.start("node")
        added, detail = _added_to(hosts, "ssh node true")
        report("the stand-in adds to an ssh", added, "ms", most=40, detail=detail)
        added, detail = _added_to(hosts, "echo true | ssh -T node")
        report("  to one that gets its script as input", added, "ms", most=40, detail=detail)


def login_jobs():
    with cluster_and_box() as (cluster, box):
        hosts = Hosts(box)
        login = hosts.start("node", with_jobtrack=False)
        box.jobtrack("record-job", "--via", "node", *submit(cluster, 1000))
        measured = cost(box, "jobtrack", "reap")
        assert not cluster.queue()
        detail = f"{measured.seconds * 1000:.0f} ms"
        report("connections to reap 1,000 jobs through a login host", login.logins, "", most=5, detail=detail)
        added, detail = _added_to(hosts, f"ssh node sbatch {HELD}")
        report("the stand-in adds to an ssh that submits", added, "ms", most=40, detail=detail)


def _reap(hosts, names):
    hosts.abandon("\n".join(f'ssh {name} "{SLOW_TO_STOP}"' for name in names), env=gitlab(1))
    begin = time.perf_counter()
    result = hosts.reap(env=gitlab(1))
    seconds = time.perf_counter() - begin
    assert result.code == 0, result
    assert {item["host"] for item in result.items(outcome="ended")} >= set(names)
    return Cost(seconds, 0)


def visits():
    with sandbox() as box:
        hosts = Hosts(box)
        names = [hosts.start(f"node{number}").name for number in range(8)]
        eight, one = side_by_side(5, lambda: _reap(hosts, names), lambda: _reap(hosts, names[:1]))
        assert one.seconds > 2
        compare("reap 8 hosts whose workers need 2 s to stop, beside one", eight, one, most=2)
