"""Ten times the usual size."""

import json

from scripts.lib.bench.jobs import report_growth
from scripts.lib.bench.measure import cost, crowd, sandbox, side_by_side, start_sleepers
from scripts.lib.bench.processes import reap_workers
from tests.support.sandbox import gitlab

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
