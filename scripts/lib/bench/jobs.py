"""Slurm jobs, on a private cluster."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from scripts.lib.bench.measure import Cost, compare, cost, median, report, sandbox, side_by_side
from tests.support import slurm
from tests.support.slurm import HELD


@contextlib.contextmanager
def cluster_and_box():
    with slurm.Cluster() as cluster, sandbox(cluster) as box:
        yield cluster, box


def submit(cluster, count):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: cluster.submit("--begin=now+1day"), range(count)))


def reap_jobs(count):
    with cluster_and_box() as (cluster, box):
        box.jobtrack("record-job", *submit(cluster, count))
        measured = cost(box, "jobtrack", "reap")
        assert not cluster.queue()
    return measured


def cancel_in_bulk(count):
    with cluster_and_box() as (cluster, box):
        measured = cost(box, "scancel", *submit(cluster, count))
        assert not cluster.queue()
    return measured


def cancelling():
    with cluster_and_box() as (cluster, _):
        version = cluster.version
    ours, theirs = side_by_side(7, lambda: reap_jobs(1000), lambda: cancel_in_bulk(1000))
    what = f"reap 1,000 pending jobs on {version[0]}.{version[1]:02}, beside one bulk scancel"
    compare(what, ours, theirs, most=1.25)
    report("  its peak memory", ours.megabytes, "MB", most=60)


def many_jobs():
    usual, tenfold = median([reap_jobs(1000)]), reap_jobs(10_000)
    report("reap 10,000 pending jobs", tenfold.seconds, "s", most=120)
    report("  its peak memory", tenfold.megabytes, "MB", most=100)
    report_growth("jobs (1,000)", usual, tenfold)


def report_growth(what, usual: Cost, tenfold: Cost):
    compare(f"ten times the {what}: time", tenfold, usual, most=12)
    report("  memory", tenfold.megabytes / usual.megabytes, "times", most=12)


def capture():
    loop = f"for n in $(seq 100); do sbatch {HELD}; done"
    timed = f"begin=$(date +%s%N); {loop} >/dev/null; echo $(($(date +%s%N) - begin))"
    with cluster_and_box() as (cluster, box):

        def per_sbatch(*flags):
            nanoseconds = int(box.jobtrack("run", *flags, "--", "bash", "-c", timed).out)
            cluster.clear()
            return Cost(nanoseconds / 1e11, 0)

        ours, bare = side_by_side(3, per_sbatch, lambda: per_sbatch("--no-capture"))
        report("capture adds to an sbatch", (ours.seconds - bare.seconds) * 1000, "ms", most=40)
        wrapped, alone = side_by_side(9, lambda: cost(box, "jobtrack", "run", "--", "true"), lambda: cost(box, "true"))
        report("run adds to a command where there is a Slurm to ask", wrapped.seconds - alone.seconds, "s", most=0.25)
