"""Each transcript of the manual is what jobtrack prints, apart from numbers and names."""

import re
import subprocess
import sys

import pytest

from tests.support import history, manual
from tests.support.manual import shape
from tests.support.sandbox import CHECKOUT, gitlab, wait_until

LEAKS = "============================ jobtrack: left behind ============================="
CHECKED = {
    "README.md": ["$ jobtrack reap"],
    # tests/launchers/test_hang.py compares this one, since it needs PyTorch.
    "hangs.md": ["$ jobtrack run --idle-timeout 30s -- pytest -q >/dev/null"],
    "history.md": ["$ jobtrack history --project team/app"],
    # tests/explain/test_slurm_jobs.py compares the second.
    "manual-cleanup.md": ["$ jobtrack who --port 29500", "$ jobtrack who --jobs"],
    "pytest.md": [LEAKS],
    "reports.md": ["$ jobtrack reap", "$ jobtrack reap -v"],
}
TRAINING = """
    import pathlib, subprocess, time

    def test_train():
        subprocess.run("sbatch --hold --wrap true | jobtrack record-job -", shell=True)
        for seconds in ("600", "700"):
            subprocess.Popen(["sleep", seconds])
        pathlib.Path("up").touch()
        time.sleep(600)
"""


def shown(page, first_line):
    return shape(manual.transcripts(page)[first_line])


def test_this_file_knows_every_transcript():
    found = {page: list(manual.transcripts(page)) for page in manual.PAGES if manual.transcripts(page)}
    assert found == CHECKED


@pytest.mark.slurm
@pytest.mark.usefixtures("slurm_installed")
def test_the_readme_shows_the_reap_of_the_demo_which_leaves_nothing(box):
    result = box.run([sys.executable, "-m", "scripts.lib.demo"], cwd=CHECKOUT)
    assert result.code == 0, result
    report, _, left = result.out.partition("$ jobtrack reap\n")[2].partition("\n# Left:\n")
    assert shape(report) == shown("README.md", "$ jobtrack reap")
    assert left.startswith("nothing\n")
    assert re.search(r"rank 3\n +load_weights .*ranks 0, 1, 2\n +all_reduce .*# Exit 124\.", left, re.DOTALL), left


def test_who(box):
    script = f"jobtrack record-pid $$; {sys.executable} -u -m http.server --bind 127.0.0.1 0 >log &"
    box.shell(script, env=gitlab(8812, CI_SERVER_HOST="who.example"))  # Other tests are in job 8812's after_script.
    (port,) = wait_until(
        lambda: (box.path / "log").exists() and re.findall(r"port (\d+)", (box.path / "log").read_text())
    )
    output = box.jobtrack("who", "--port", port).out.replace("-u -m http.server --bind 127.0.0.1", "-m http.server")
    assert shape(output) == shown("manual-cleanup.md", "$ jobtrack who --port 29500")


def test_a_projects_history(box):
    def things(number, test, **more):
        return history.things(number, test=f"test_{test}.py::test_{test}")._replace(name="python", **more)

    gpu = things(1, "serve", kind="gpu", gpus=["0"], memory=70 << 30, outlived_test=True)
    server = things(1, "serve", gpus=["0"], ports=[8000], outlived_test=True)
    entry = history.entry("team/app", gpu, server, things(4, "train"), ending="cancelled", host="gpu07")
    entry = entry._replace(job_name="gpu-tests", branch="main", url="https://gitlab.example/8812")
    history.write(box, entry, history.entry("team/app"), history.entry("team/other", server))
    output = box.jobtrack("history", "--project", "team/app").out
    assert shape(output) == shown("history.md", "$ jobtrack history --project team/app")


def test_the_plugins_list_of_leaks(box, slurm):
    test = """
        import subprocess

        def test_submits():
            subprocess.run("sleep 600 & sbatch --hold --wrap true", shell=True)
    """
    output = box.run(["pytest", "-p", "jobtrack", "--jobtrack", box.write("test_sample.py", test)]).out
    assert shape(output.partition(f"{LEAKS}\n")[2].partition("=")[0]) == shown("pytest.md", LEAKS)


@pytest.fixture
def cancelled_training(box, slurm):
    box.env |= gitlab(8812, JOBTRACK_SLURM_BACKEND="cli", JOBTRACK_OUTPUT_DIR=None, JOBTRACK_GRACE=None)
    box.write("conftest.py", "from jobtrack import JobTracker; JobTracker.record_pid()")
    box.write("test_gpu.py", TRAINING)
    tests = box.start(["pytest", "-p", "jobtrack"], stdout=subprocess.DEVNULL)
    wait_until((box.path / "up").exists)
    tests.terminate()
    tests.wait()
    box.env["CI_JOB_STATUS"] = "canceled"


def test_a_report_with_slurm_down(box, slurm, cancelled_training):
    # The real squeue says this too, but only after many seconds.
    complaint = "slurm_load_jobs error: Unable to contact slurm controller (connect failure)"
    box.write("bin/squeue", f"#!/bin/sh\necho '{complaint}' >&2; exit 1\n").chmod(0o755)
    result = box.jobtrack("reap", env={"PATH": f"{box.path}/bin:{box.env['PATH']}"})
    assert shape(result.out) == shown("reports.md", "$ jobtrack reap")


def test_the_verbose_log(box, cancelled_training):
    box.start(["tail", "-f", "/dev/null"], {"CI_JOB_ID": ""})
    lines = shape(box.jobtrack("reap", "-v").err)
    assert [line for line in shown("reports.md", "$ jobtrack reap -v") if line not in lines] == []
