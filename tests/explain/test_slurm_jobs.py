"""`jobtrack who --job` and `--jobs`."""

import os
import shutil

import pytest

from tests.support import manual
from tests.support.node import ANN, BOB, Node
from tests.support.runner import HookedJob
from tests.support.sandbox import RUN, gitlab, wait_until

SUBMIT = "sbatch --hold --parsable --output=/dev/null -J train --wrap true"


def abandoned(box, flags="", then=""):
    job = gitlab(f"71{os.getpid()}", CI_SERVER_HOST="queue.example")
    script = f"jobtrack record-pid --no-guard $$; id=$({SUBMIT} {flags}); jobtrack record-job $id; {then} echo $id"
    return box.shell(script, env=job).out.split()[-1]


def live(box):
    box.start([*RUN, "sh", "-c", f"{SUBMIT} >live.tmp; mv live.tmp live; sleep 600"], gitlab(f"72{os.getpid()}"))
    wait_until((box.path / "live").exists)
    return (box.path / "live").read_text().strip()


def test_the_queue_by_owner_ends_with_the_safest_command(box, slurm):
    old, array, going = slurm.submit("--hold"), abandoned(box, "--array=1-3"), live(box)
    listed = box.jobtrack("who", "--jobs", "--json")
    assert [(item["id"], item["outcome"], item["detail"]) for item in listed.items()] == [
        (old, "untracked", ""),
        (array, "planned", "abandoned"),
        (going, "planned", "running"),
    ]
    assert listed.item(going)["directory"] == str(box.path)
    named = box.jobtrack("who", "--job", old, "--job", "9999999", "--job", going, "--json")
    assert (len(named.items()), named.err) == (2, "jobtrack: job 9999999 is not in the queue\n")

    (reap,) = listed.json["next"]
    assert box.shell(reap).code == 0
    assert box.jobtrack("who", "--jobs", "--json").json["next"] == [f"scancel {old}"]
    slurm.call("scancel", old)
    answer = box.jobtrack("who", "--jobs").out
    assert "  live  " in answer
    assert answer.splitlines()[-1].startswith("Next: jobtrack status")
    assert list(slurm.queue()) == [going]


def test_the_manuals_transcript(box, slurm):
    box.shell(SUBMIT), abandoned(box)
    shown = manual.transcripts("manual-cleanup.md")["$ jobtrack who --jobs"].replace("team/old", "team/app")
    assert manual.shape(box.jobtrack("who", "--jobs").out.replace(str(box.path), "/builds/team/app")) == manual.shape(
        shown
    )


def test_a_spared_job_is_called_that_also_after_its_runs_reap(box, slurm):
    box.env["JOBTRACK_OUTPUT_DIR"] = None
    job = abandoned(box, then="jobtrack spare --job $id;")
    for _ in range(2):
        assert "  spared  " in box.jobtrack("who", "--job", job).out
        assert "scancel" not in box.jobtrack("who", "--jobs").out
        box.jobtrack("reap", "--all")
    assert box.journals() == []


def test_of_a_job_without_a_record_it_warns_that_it_may_be_spared(box, slurm):
    job = box.shell(f"jobtrack spare -- {SUBMIT}").out.strip()
    assert f"scancel {job}  # only if you are sure: it may be spared" in box.jobtrack("who", "--job", job).out


@pytest.mark.parametrize("set_up", ["hook", "run"])
def test_a_live_run_owns_what_it_submits_around_the_stand_ins_however_late(box, slurm, set_up):
    box.env["JOBTRACK_OUTPUT_DIR"] = None
    script = f"{SUBMIT.replace('sbatch', shutil.which('sbatch'))}; sleep 600"
    if set_up == "hook":
        HookedJob(box, 1).start(script)
    else:
        box.start([*RUN, "sh", "-c", script], gitlab(1))
    (job,) = wait_until(slurm.queue)
    box.rewrite_journals(lambda record: record.update(time=record["time"] - 30))
    for question in (["who", "--jobs"], ["status"]):
        answer = box.jobtrack(*question, "--json")
        assert answer.code == 0, answer
        assert answer.outcomes("job") == {job: "planned"}


def test_with_a_ledger_that_cannot_be_read_it_cannot_tell(box, slurm):
    job = slurm.submit("--hold")
    box.write("state/runs", "")
    for question in (["--job", job], ["--jobs"]):
        answer = box.jobtrack("who", *question)
        assert answer.code == 3
        assert "cannot tell whose it is" in answer.out
        assert "scancel" not in answer.out


def test_a_job_that_may_be_a_runs_is_not_given_to_it(box, slurm):
    job = abandoned(box)
    box.rewrite_journals(lambda record: record.update(time=record["time"] - 3600))
    answer = box.jobtrack("who", "--job", job, "--json")
    assert (answer.code, answer.item(job)["ci"]) == (3, None)
    assert box.shell(*answer.json["next"]).out.startswith(f"JobId={job} ")


def test_an_empty_queue_and_no_slurm(box, slurm):
    subject = "You have no" if os.geteuid() else "No user with a ledger has a"
    assert box.jobtrack("who", "--jobs").out == f"{subject} job in the queue.\n"
    result = box.jobtrack("who", "--jobs", env={"SLURM_CONF": box.path / "none.conf"})
    assert (result.code, result.out) == (3, "")


@pytest.mark.root
def test_another_user_is_sent_to_root_who_sees_every_user_with_a_ledger(box, slurm):
    node = Node(box)
    node.start_job(ANN, env=gitlab(1, ROOT_SCRIPT=f"jobtrack record-job $({SUBMIT})"))
    (job,) = slurm.queue()
    assert box.run([*node.via(BOB), "sh", "-c", SUBMIT]).code == 0

    answer = node.jobtrack("who", "--job", job, uid=BOB)
    assert answer.code == 3
    assert "only ann and root can read its records" in answer.out
    assert answer.out.splitlines()[-1].startswith(f"Next: sudo jobtrack who --job {job} ")
    listed = node.jobtrack("who", "--jobs", "--json").items()
    assert [(item["id"], item["user"], item["detail"]) for item in listed] == [(job, "ann", "running")]
