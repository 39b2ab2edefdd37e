"""A sweep and the runs of a host that it cannot see, in a state directory that both share."""

import os
import time
from datetime import datetime, timedelta, timezone

import pytest

from jobtrack.ci.gitlab import SYSTEM
from tests.support import history
from tests.support.sandbox import gitlab

SUBMIT = "sbatch --hold --parsable --output=/dev/null --wrap true | jobtrack record-job -"
HOUR = 3600


def lost_run(box, number, *, started_ago, timeout, recorded_ago=None):
    """Its processes are here, but its journal says that they are on another host."""
    started = datetime.fromtimestamp(time.time() - started_ago, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    env = gitlab(number, CI_JOB_STARTED_AT=started, CI_JOB_TIMEOUT=timeout, ROOT_SCRIPT=SUBMIT)
    run = box.start_run("double_fork", env=env)

    def move(record):
        if record["type"] == "run" and record["ci"]["job"] == str(number):
            record["place"]["host"] = "runner7"
            record["time"] -= started_ago if recorded_ago is None else recorded_ago

    box.rewrite_journals(move)
    return run


def sweep(box, *flags):
    return box.jobtrack("sweep", "--json", *flags or ["--include-recent"])


def test_past_the_timeout_its_slurm_jobs_are_cancelled_once_and_its_processes_stay_unknown(box, slurm):
    overdue = lost_run(box, 1, started_ago=2 * HOUR, timeout=HOUR)
    (its_job,) = slurm.queue()
    lost_run(box, 2, started_ago=HOUR, timeout=2 * HOUR)
    assert sweep(box, "--older-than=10m").items("job") == [], "it has recorded a job a moment ago"

    result = sweep(box)
    assert result.code == 3
    assert result.outcomes("job") == {str(its_job): "ended"}
    assert result.outcomes("process") == {str(overdue.pid("root")): "unknown"}
    assert overdue.left()
    assert len(slurm.queue()) == 1

    again = sweep(box)
    assert again.code == 0
    reasons = {run["ci"]["job"]: run["left"] for run in again.json["runs"]}
    assert reasons == {"1": "on another host", "2": "out of sight, and its job has not timed out"}
    assert len(box.journals()) == 2
    (entry,) = history.listed(box)
    assert (entry["host"], entry["unknown"]) == ("runner7", 1)


@pytest.mark.parametrize(
    "times",
    [
        {"started_ago": HOUR + 30, "timeout": HOUR},
        {"started_ago": 2 * HOUR, "timeout": "1h"},
        {"started_ago": 2 * HOUR, "timeout": HOUR, "recorded_ago": 0},
    ],
    ids=["within the clock skew", "a timeout that is no number", "the job went on after it"],
)
def test_without_proof_of_the_timeout_the_jobs_stay(box, slurm, times):
    lost_run(box, 1, **times)
    result = sweep(box, "--older-than=0")
    assert result.code == 0
    assert "time" in result.json["runs"][0]["left"]
    assert len(slurm.queue()) == 1


def test_a_job_that_is_seen_running_keeps_its_slurm_jobs_whatever_its_timeout(box, slurm):
    lost_run(box, 1, started_ago=2 * HOUR, timeout=HOUR)
    here = box.start_run(env=gitlab(1), via=["bash", "-c", '"$@"; exit', "bash"])
    assert {run["left"] for run in sweep(box).json["runs"]} == {"still going"}
    assert len(slurm.queue()) == 1
    assert here.process.poll() is None


def test_a_long_list_of_runs_that_were_passed_over_ends_with_their_reasons(box):
    box.start_run(env=gitlab(1))
    (journal,) = box.journals()
    for number in range(25):
        box.write(
            f"state/runs/{number:010x}00000.gpu07.{os.getuid()}.jsonl",
            journal.read_text().replace('"host":"', '"host":"x'),
        )
    journal.unlink()
    assert "and 5 more runs, each left alone: it is on another host" in box.jobtrack("sweep").out


@pytest.mark.parametrize("started", ["2026-01-01T10:00:00Z", "2026-01-01T11:00:00+01:00", "2026-01-01T10:00:00.000Z"])
def test_the_start_is_read_in_any_time_zone(started):
    expected = datetime(2026, 1, 1, 10, tzinfo=timezone.utc) + timedelta(seconds=90)
    assert SYSTEM.timeout_of({"CI_JOB_STARTED_AT": started, "CI_JOB_TIMEOUT": "90"}) == expected.timestamp()


@pytest.mark.parametrize(
    ("started", "timeout"), [("2026-01-01T10:00:00", "90"), ("today", "90"), ("2026-01-01T10:00:00Z", "0")]
)
def test_a_time_that_may_mean_anything_gives_no_timeout(started, timeout):
    assert SYSTEM.timeout_of({"CI_JOB_STARTED_AT": started, "CI_JOB_TIMEOUT": timeout}) == 0
