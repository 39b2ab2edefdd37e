"""A job ID that is only written down loses to other runs, to a spare, and to having been seen gone."""

import os
import shutil
import time

import pytest

from jobtrack.ledger import records
from jobtrack.ledger.records import SUBMIT_SESSION, Session
from tests.support.sandbox import RUN, gitlab, wait_until
from tests.support.slurm import HELD

WAYS = {
    "captured": f"sbatch {HELD}",
    "session": f"{shutil.which('sbatch')} --hold --output=/dev/null --wrap 'sleep 600'",
    "typed": f"setsid -w {shutil.which('sbatch')} {HELD} | jobtrack record-job -",
}


def neighbours_job(box, slurm, way):
    run = box.start_run(how="none", via=RUN, env=gitlab(2, JOBTRACK_OUTPUT_DIR=box.folder(), ROOT_SCRIPT=WAYS[way]))
    (job,) = slurm.queue()
    return run, job


@pytest.mark.parametrize("way", WAYS)
def test_a_line_of_jobs_txt_loses_to_another_live_run(box, slurm, way):
    _, job = neighbours_job(box, slurm, way)
    box.write("out/jobs.txt", f"{job}\n")
    result = box.reap(env=gitlab(1))
    assert result.code == 0
    assert result.outcomes("job") == {job: "not_ours"}
    assert list(slurm.queue()) == [job]


@pytest.mark.parametrize("way", ["captured", "session"])
def test_a_typed_id_loses_to_another_live_runs_capture(box, slurm, way):
    _, job = neighbours_job(box, slurm, way)
    box.jobtrack("record-job", job, env=gitlab(1))
    assert box.reap(env=gitlab(1)).outcomes("job") == {job: "not_ours"}
    assert list(slurm.queue()) == [job]


def test_a_requeued_job_that_only_a_session_ties_to_another_run_is_unknown(box, slurm):
    _, job = neighbours_job(box, slurm, "session")
    slurm.call("scontrol", "release", job)
    slurm.wait_for(job)
    slurm.call("scontrol", "requeuehold", job)
    slurm.wait_for(job, "PENDING")
    # The requeue has reset the job's time. The other run's session is known to have lasted until then.
    box.rewrite_journals(
        lambda record: record["type"] == "session" and record.update(since=record["time"], time=time.time())
    )
    box.jobtrack("record-job", job, env=gitlab(1))
    result = box.reap(env=gitlab(1))
    assert result.code == 3
    assert "may have submitted it" in result.item(job)["detail"]
    assert list(slurm.queue()) == [job]


def test_a_line_of_jobs_txt_loses_to_a_run_that_recorded_a_component_by_its_own_id(box, slurm):
    component = str(int(slurm.submit("--hold", "-n1", ":", "-n1")) + 1)
    script = f"jobtrack record-job {component}"
    box.start_run(how="none", via=RUN, env=gitlab(2, JOBTRACK_OUTPUT_DIR=box.folder(), ROOT_SCRIPT=script))
    box.write("out/jobs.txt", f"{component}\n")
    assert box.reap(env=gitlab(1)).outcomes("job") == {component: "not_ours"}
    assert len(slurm.queue()) == 2


def test_a_line_of_jobs_txt_cancels_no_requeued_job(box, slurm):
    job = slurm.submit("--requeue")
    slurm.wait_for(job)
    slurm.call("scontrol", "requeuehold", job)
    slurm.wait_for(job, "PENDING")
    box.write("out/jobs.txt", f"{job}\n")
    assert box.reap().outcomes("job") == {job: "unknown"}
    assert list(slurm.queue()) == [job]
    box.jobtrack("record-job", job)
    assert box.reap().outcomes("job") == {job: "ended"}


def spared_job(box, slurm):
    box.run([*RUN, "bash", "-c", f"jobtrack spare --job $(sbatch --parsable {HELD})"], gitlab(1))
    box.reap(env=gitlab(1))
    assert box.journals() == []
    (job,) = slurm.queue()
    return job


@pytest.mark.parametrize("same_state", [True, False], ids=["only jobs.txt", "the plain files, to another runner"])
def test_a_copied_jobs_txt_loses_to_a_spare(box, slurm, same_state):
    job, copy = spared_job(box, slurm), box.folder()
    for path in box.output.glob("jobs.txt" if same_state else "[a-z]*"):
        shutil.copy(path, copy)
    env = gitlab(2, JOBTRACK_OUTPUT_DIR=copy, JOBTRACK_STATE_DIR=box.state if same_state else box.folder())
    assert box.reap(env=env).outcomes("job") == {job: "spared"}
    assert list(slurm.queue()) == [job]


@pytest.mark.parametrize("same_output", [True, False])
def test_a_later_record_job_overrules_the_spare(box, slurm, same_output):
    job, env = spared_job(box, slurm), gitlab(2) | ({} if same_output else {"JOBTRACK_OUTPUT_DIR": box.folder()})
    box.jobtrack("record-job", job, env=env)
    assert box.reap(env=env).outcomes("job") == {job: "ended"}


@pytest.mark.parametrize("with_another", [False, True], ids=["finished", "with a job that is still open"])
def test_an_id_that_was_seen_gone_cancels_no_later_job(box, own_slurm, with_another):
    box.env["JOBTRACK_SLURM_TRIES"] = "1"
    job = own_slurm.submit("--hold")
    box.jobtrack("record-job", job, *["77;elsewhere"] * with_another)
    assert box.reap().item(job)["outcome"] == "ended"
    with own_slurm.down(losing_state=True):
        pass
    own_slurm.wait_until_idle()
    assert own_slurm.submit("--requeue") == job
    own_slurm.wait_for(job)
    own_slurm.call("scontrol", "requeue", job)

    assert box.reap().item(job)["outcome"] == "not_ours"
    assert wait_until(lambda: own_slurm.queue()[job] == "PENDING")
    box.jobtrack("record-job", job)
    assert box.reap().item(job)["outcome"] == "ended"


def test_an_old_spare_does_not_hold_for_a_new_job_with_its_id(box, slurm):
    job = slurm.submit("--hold")
    box.write("state/spared.txt", f"{job} # 1700000000\n")
    box.write("out/jobs.txt", f"{job}\n")
    assert box.reap().outcomes("job") == {job: "ended"}


def test_a_job_that_a_neighbour_records_while_the_queue_is_listed_is_not_taken_by_its_session(box, slurm, wrapped):
    submit = "jobtrack record-pid $$; sbatch --hold --wrap true | jobtrack record-job -; touch submitted; sleep 600"
    script = f"until [ -e listing ]; do sleep 0.01; done; {submit}"
    neighbour = box.start(["bash", "-c", script], gitlab(2, JOBTRACK_OUTPUT_DIR=None))
    # An sbatch of this run has timed out, and the ID of its session has since gone to the neighbour.
    box.jobtrack("record-job", "9999999", env=gitlab(1))
    session = Session(time.time(), os.uname().nodename, neighbour.pid, SUBMIT_SESSION)
    with box.journals()[0].open("a") as journal:
        journal.write(records.to_line(session))
    wrapped("squeue", 'touch listing; until [ -e submitted ]; do sleep 0.01; done; exec $real "$@"')

    result = box.reap(env=gitlab(1, JOBTRACK_SLURM_BACKEND="cli"))

    assert len(slurm.queue()) == 1
    assert result.code == 0
