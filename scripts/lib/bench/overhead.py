"""What tracking costs a run."""

import shutil
import sys

from scripts.lib.bench.measure import compare, cost, crowd, report, sandbox, side_by_side
from tests.support.sandbox import gitlab

RECORD_JOBS = """
    import statistics, time
    from jobtrack import JobTracker
    JobTracker.record_pid()
    times = []
    for job in range(1, 2001):
        begin = time.perf_counter()
        JobTracker.record_job(job)
        times.append(time.perf_counter() - begin)
    print(statistics.median(times))
"""
# pytest's own start varies by more than is to be measured, so the plugin's share is timed from inside.
PLUGIN_START = """
    import time, pytest
    from _pytest.config import get_config
    config = get_config()
    config.parse(["-p", "no:jobtrack"])
    begin = time.perf_counter()
    import jobtrack.pytest_plugin as plugin
    config.pluginmanager.register(plugin)
    list(plugin.pytest_load_initial_conftests(config))
    config.option.jobtrack = False
    plugin.pytest_configure(config)
    print(time.perf_counter() - begin)
"""
LEAKING_TESTS = """
    import subprocess, pytest
    @pytest.mark.parametrize("n", range(30))
    def test_it(n):
        subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""


def commands():
    with sandbox() as box:

        def record_pid():
            box.env["JOBTRACK_OUTPUT_DIR"] = box.folder()
            return cost(box, "jobtrack", "record-pid", box.start(["sleep", "600"]).pid)

        empty = {"JOBTRACK_OUTPUT_DIR": box.folder(), "JOBTRACK_STATE_DIR": box.folder()}
        measures = {
            "record-job": lambda: cost(box, "jobtrack", "record-job", "12", env=gitlab(1)),
            "record-pid": record_pid,
            "reap with nothing recorded": lambda: cost(box, "jobtrack", "reap", env=empty),
        }
        bare, *costs = side_by_side(41, lambda: cost(box, sys.executable, "-c", "import click"), *measures.values())
        for name, ours in zip(measures, costs, strict=True):
            compare(f'{name}, beside python -c "import click"', ours, bare, most=1.4)
        report("JobTracker.record_job", float(box.python(RECORD_JOBS).out) * 1000, "ms", most=0.3)


def wrapper():
    with sandbox() as box:
        wrapped, bare = side_by_side(15, lambda: cost(box, "jobtrack", "run", "--", "true"), lambda: cost(box, "true"))
        report("run adds to a command", wrapped.seconds - bare.seconds, "s", most=0.25)
        pipeline = "jobtrack run -- dd if=/dev/zero bs=64k count=32768 status=none | cat >/dev/null"
        (passing,) = side_by_side(3, lambda: cost(box, "sh", "-c", pipeline))
        report("run passes output at", 2147 / passing.seconds, "MB/s", least=500)


def plugin():
    with sandbox() as box:
        times = sorted(float(box.python(PLUGIN_START).out) for _ in range(11))
        report("the plugin, installed but not asked for, adds to pytest's start", times[5] * 1000, "ms", most=5)
    with crowd(5000), sandbox() as box:
        box.write("test_many.py", "import pytest\n@pytest.mark.parametrize('n', range(3000))\ndef test_it(n): pass")
        pytest = _pytest(box)

        def tracked():
            return cost(box, *pytest, "--jobtrack", env={"JOBTRACK_OUTPUT_DIR": box.folder()})

        ours, bare = side_by_side(5, tracked, lambda: cost(box, *pytest))
        report(
            "tracking adds to each of 3,000 tests, among 5,000 processes",
            (ours.seconds - bare.seconds) / 3,
            "ms",
            most=0.5,
        )


def leaking_tests():
    def whole_pytest(*flags):
        with sandbox() as box:
            box.write("test_leaking.py", LEAKING_TESTS)
            return cost(box, *_pytest(box), *flags)

    ours, bare = side_by_side(5, lambda: whole_pytest("--jobtrack"), whole_pytest)
    compare("30 tests that each leak a process, beside no --jobtrack", ours, bare, most=4)


def _pytest(box):
    return [shutil.which("pytest", path=box.env["PATH"]), "-q", "-p", "jobtrack", "-p", "no:cacheprovider"]
