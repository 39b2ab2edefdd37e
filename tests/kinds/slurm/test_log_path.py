"""The log that a job's item names is the file that a real Slurm has written to."""

import os
from pathlib import Path

import pytest

from jobtrack.kinds.slurm.client import QueuedJob, log_path
from jobtrack.ledger import records
from jobtrack.results import Item, Outcome
from tests.support.sandbox import wait_until

SCRIPT = "echo job $SLURM_JOB_ID; exec sleep 600"
ODD_NAME = "a b|c\nd\udcff"


def logs_after_a_run(box, *jobs):
    """By job, as `jobtrack run` stores them for a later report."""
    result = box.jobtrack("run", "--", "jobtrack", "record-job", *jobs)
    assert result.code == 0, result
    (reaped,) = box.records("reaped", box.output / ".jobtrack")
    return {item["id"]: item.get("log") for item in reaped["items"] if item["kind"] == "job"}


def submit(slurm, folder, *flags):
    return slurm.call("sbatch", "--parsable", f"--chdir={folder}", *flags, "--wrap", SCRIPT)


def wait_for_logs(folder, count):
    wait_until(lambda: sum(path.is_file() and path.stat().st_size > 0 for path in folder.rglob("*")) == count)


def first_line(path):
    return Path(path).read_text(errors="replace").partition("\n")[0]


@pytest.mark.usefixtures("backend")
def test_each_started_job_names_the_file_that_it_writes_to(box, slurm):
    folder = box.path / "my work"
    (folder / "100%j").mkdir(parents=True)
    plain = [
        submit(slurm, folder / "100%j"),
        submit(slurm, folder, "--job-name=train", "--output=100%%j/%x-%j-%J-%A-%a-%n-%t-%8j-%%j.log"),
        submit(slurm, folder, f"--output={ODD_NAME}.%j"),
        submit(slurm, folder, f"--job-name={ODD_NAME}", "--output=%x.out"),
        submit(slurm, "/", f"--output={folder}/absolute-%j"),
    ]
    array = submit(slurm, folder, "--array=3-9%2")
    padded = submit(slurm, folder, "--array=0-1", "--output=%A.%3a")
    wait_for_logs(folder, len(plain) + 4)

    logs = logs_after_a_run(box, *plain, array, f"{padded}_1")

    assert {job: first_line(logs[job]) for job in plain} == {job: f"job {job}" for job in plain}
    assert logs[array] == f"{folder}/slurm-{array}_3.out"
    assert logs[f"{padded}_1"] == f"{folder}/{padded}.001"
    assert all(map(os.path.isfile, logs.values()))


@pytest.mark.usefixtures("local_backend")  # The tests' login host has another name for an ordinary user.
def test_the_users_name_is_filled_in(box, slurm):
    folder = box.folder()
    job = submit(slurm, folder, "--output=%u.out")
    wait_for_logs(folder, 1)
    assert first_line(logs_after_a_run(box, job)[job]) == f"job {job}"


def test_no_log_is_named_where_there_is_none_and_a_secret_is_masked(box, slurm):
    folder = box.path / "work"
    folder.mkdir()
    without = [
        submit(slurm, folder, "--hold"),
        submit(slurm, folder, "--output=/dev/null"),
        submit(slurm, folder, "--output=on-%N"),
    ]
    secret = submit(slurm, folder, "--output=token=hunter2")
    box.start(["srun", "--job-name=interactive", "sleep", "600"])
    without.append(wait_until(lambda: slurm.call("squeue", "-h", "-t", "R", "--name=interactive", "-o", "%i")))
    slurm.wait_for(without[1])
    wait_for_logs(folder, 2)

    logs = logs_after_a_run(box, *without, secret)

    assert logs == dict.fromkeys(without) | {secret: f"{folder}/token=***"}


def test_only_the_first_component_of_a_heterogeneous_job_has_a_log():
    first = QueuedJob(7, 0, "RUNNING", 0, leader=7, component=0, directory="/work")
    assert log_path(first, "slurm-%j.out", "ann") == "/work/slurm-7.out"
    assert log_path(first._replace(number=8, component=1), "slurm-%j.out", "ann") == ""


def test_a_later_report_gets_the_log_back():
    item = Item(kind="job", id="12", outcome=Outcome.ENDED, evidence="recorded", log=f"/work/{ODD_NAME}")
    line = records.to_line(records.Reaped(1.5, "run", True, True, items=(records.stored_item(item),)))
    (reaped,) = records.from_lines(line.encode()).records
    assert reaped.items[0] == item
