"""Ten times the usual size, and journals of a million records."""

import json
import os
import time

from jobtrack.linux import label
from scripts.lib.bench.jobs import cluster_and_box, report_growth
from scripts.lib.bench.measure import cost, crowd, report, sandbox, side_by_side, start_sleepers
from scripts.lib.bench.processes import reap_workers
from tests.support.sandbox import gitlab

MILLION = 1_000_000
FIRST_JOB = 5_000_000
MANY_RUNS = """
    import subprocess
    from jobtrack.record import runs
    from jobtrack.ledger.journal import Directories
    for _ in range({count}):
        child = subprocess.Popen(["sleep", "600"])
        runs.record_process(child.pid, Directories.from_settings(), becomes="sleep")
"""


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
        start_sleepers(box, 1, "plain")
        scopes = (
            {"v": 1, "type": "scope", "time": 1.0 + n, "label": n, "name": f"test_a.py::test_{n}"} for n in range(count)
        )
        _add_to_journals(box, scopes)
        return cost(box, "jobtrack", "reap")


def growth():
    report_growth("processes (200 among 500)", _processes(1), _processes(10))
    report_growth("runs (100)", *side_by_side(3, lambda: _runs(100), lambda: _runs(1000)))
    report_growth("journal lines (10,000)", *side_by_side(3, lambda: _lines(10_000), lambda: _lines(100_000)))


def _record(record_type, when, **fields):
    return {"v": 1, "type": record_type, "time": when, **fields}


def _moments(count):
    """Numbers, each with a time in the last hour."""
    begin = time.time() - 3600
    return ((number, begin + number * 3599 / count) for number in range(count))


def _test_labels(count):
    """As the plugin writes them."""
    for number, when in _moments(count):
        name = f"tests/test_models.py::test_shape[{number}]"
        yield _record("scope", when, label=label.make(4321, number + 1), name=name)


def _recorded_jobs(count):
    """As record-job writes them."""
    for number, when in _moments(count):
        yield _record("job", when, id=str(FIRST_JOB + number), cluster="lab")


def _captured_jobs(count):
    """As the stand-in for sbatch writes them: three records for each job."""
    for number, when in _moments(count):
        sid, job = 10_000 + 3 * number, str(FIRST_JOB + number)
        yield _record("session", when, host=os.uname().nodename, sid=sid, kind="submit", cluster="lab")
        yield _record("job", when + 0.001, id=job, cluster="lab", sid=sid, since=when, last_pid=sid + 1)
        yield _record("session_end", when + 0.002, sid=sid, since=when, job=True)


def _reap_finished_jobs(records, jobs):
    """It exits 3, since jobs.txt then has more lines than a reap accepts."""
    with cluster_and_box() as (_, box):
        start_sleepers(box, 1, "plain")
        _add_to_journals(box, records)
        box.write("out/jobs.txt", "".join(f"{FIRST_JOB + number}\n" for number in range(jobs)))
        return cost(box, "jobtrack", "reap", "--deadline", "10m", code=3)


def _report_million(what, measured):
    detail = f"in {measured.seconds:.1f} s"
    report(f"peak memory for 1,000,000 records: {what}", measured.megabytes, "MB", most=200, detail=detail)


def million_labels():
    with sandbox() as box:
        start_sleepers(box, 1, "plain")
        _add_to_journals(box, _test_labels(MILLION))
        _report_million("test labels", cost(box, "jobtrack", "reap", "--deadline", "10m"))


def million_jobs():
    _report_million("recorded jobs", _reap_finished_jobs(_recorded_jobs(MILLION), MILLION))
    _report_million("captured jobs", _reap_finished_jobs(_captured_jobs(MILLION // 3), MILLION // 3))
