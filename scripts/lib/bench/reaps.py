"""Large reaps, and what ten times their size costs."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

from scripts.lib.bench.measure import compare, cost, crowd, report, sandbox, side_by_side, start_sleepers
from tests.support import slurm
from tests.support.sandbox import gitlab

MANY_RUNS = """
    import subprocess
    from jobtrack.ledger.directories import Directories
    from jobtrack.record import runs
    for _ in range({count}):
        child = subprocess.Popen(["sleep", "600"])
        runs.record_process(child.pid, Directories.from_settings(), becomes="sleep")
"""


def reap_workers(box, count=200):
    box.env["JOBTRACK_OUTPUT_DIR"] = box.folder()
    start_sleepers(box, count, record=True, env=gitlab(1))
    return cost(box, "jobtrack", "reap", env=gitlab(1))


def workers():
    with crowd(5000), sandbox() as box:

        def pgrep():
            start_sleepers(box, 200, record=True, env=gitlab(1))
            measured = cost(box, "pgrep", "-f", "^no such command", code=1)
            box.reap(env=gitlab(1))
            return measured

        ours, theirs = side_by_side(9, lambda: reap_workers(box), pgrep)
        compare("reap 200 workers among 5,000 processes, beside one pgrep -f", ours, theirs, most=1)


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


def jobs():
    ours, theirs = side_by_side(7, lambda: reap_jobs(1000), lambda: cancel_in_bulk(1000))
    compare("reap and confirm 1,000 pending jobs, beside one bulk scancel", ours, theirs, most=2)


def many_jobs():
    report_growth("jobs (1,000)", reap_jobs(1000), reap_jobs(10_000))


def report_growth(what, usual, tenfold):
    compare(f"ten times the {what}: time", tenfold, usual, most=12)
    report("  memory", tenfold.megabytes / usual.megabytes, "times", most=12)


def _processes(scale):
    with crowd(500 * scale), sandbox() as box:
        return side_by_side(3, lambda: reap_workers(box, 200 * scale))[0]


def _runs(count):
    with sandbox() as box:
        assert box.python(MANY_RUNS.format(count=count), env=gitlab(1)).code == 0
        return cost(box, "jobtrack", "reap", env=gitlab(1))


def _add_to_journals(box, records):
    lines = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    for path in (*box.journals(), *box.journals(box.output / ".jobtrack")):
        with path.open("a") as journal:
            journal.write(lines)


def _lines(count):
    with sandbox() as box:
        start_sleepers(box, 1, record=True)
        scopes = (
            {"v": 1, "type": "scope", "time": 1.0 + n, "label": n, "name": f"test_a.py::test_{n}"} for n in range(count)
        )
        _add_to_journals(box, scopes)
        return cost(box, "jobtrack", "reap")


def growth():
    report_growth("processes (200 among 500)", _processes(1), _processes(10))
    report_growth("runs (100)", *side_by_side(3, lambda: _runs(100), lambda: _runs(1000)))
    report_growth("journal lines (10,000)", *side_by_side(3, lambda: _lines(10_000), lambda: _lines(100_000)))
