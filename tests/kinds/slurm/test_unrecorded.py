"""Jobs that go around the stand-ins: on a CI job's terminal, behind a wrapper, and from inside a job."""

import shutil
import time

import pytest

from jobtrack.kinds.slurm import matching
from jobtrack.kinds.slurm.client import QueuedJob
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.recorded import RecordedJob
from jobtrack.ledger import records
from jobtrack.ledger.records import SUBMIT_SESSION, Job, Session, SessionEnd
from jobtrack.results import Evidence
from tests.support.sandbox import RUN, gitlab, wait_until
from tests.support.slurm import HELD
from tests.support.terminal import Terminal

SBATCH = shutil.which("sbatch")
BUILDKITE = {"BUILDKITE_JOB_ID": "a1"}


def names(slurm):
    return sorted(slurm.call("squeue", "-h", "-o", "%j").split())


def driver(box, then):
    """A job that submits another with the PATH that a login shell leaves."""
    return box.write("driver.sh", f"#!/bin/sh\nPATH=/usr/bin:/bin\n{SBATCH} -J child {HELD}\ntouch submitted\n{then}\n")


def test_on_a_ci_jobs_terminal_the_runs_jobs_go_and_those_from_before_and_after_stay(box, slurm):
    inside = f"salloc --no-shell; {SBATCH} {HELD}; echo kept >/dev/tty"
    script = f"sbatch -J before {HELD}; jobtrack run -- bash -c '{inside}'; sbatch -J after {HELD}; jobtrack reap"
    with Terminal(box, ["bash", "-ec", script], BUILDKITE) as terminal:
        assert terminal.exit_code() == 0
    assert "kept" in terminal.screen
    assert names(slurm) == ["after", "before"]


@pytest.mark.parametrize("command", [f"jobtrack spare -- sbatch {HELD}", f"sh -c 'jobtrack spare -- sbatch {HELD}; :'"])
def test_on_a_ci_jobs_terminal_a_spared_commands_job_is_not_cancelled(box, slurm, command):
    with Terminal(box, ["bash", "-ec", f"jobtrack run -- {command}; :"], BUILDKITE) as terminal:
        assert terminal.exit_code() == 0
    assert len(slurm.queue()) == 1


def test_runs_that_follow_each_other_on_a_ci_jobs_terminal_each_take_their_own(box, slurm):
    script = f"for _ in 1 2 3; do jobtrack run -- {SBATCH} {HELD}; done; :"
    with Terminal(box, ["bash", "-ec", script], BUILDKITE) as terminal:
        assert terminal.exit_code() == 0
    assert slurm.queue() == {}


@pytest.mark.root
@pytest.mark.parametrize("command", [f"{SBATCH} {HELD}", f"sbatch --quiet {HELD}"], ids=["the run's", "a call's"])
@pytest.mark.parametrize("started", ["for the CI job", "by hand"])
def test_in_a_container_a_session_is_no_proof_but_an_id_from_sbatch_is(box, slurm, command, started):
    container, env = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"], gitlab(1)
    if started == "by hand":  # As under an engine, no other /proc lies below its own.
        own_proc = 'while umount --no-mtab --lazy /proc 2>/dev/null; do :; done; mount -t proc proc /proc && exec "$@"'
        container, env = [*container, "sh", "-c", own_proc, "sh"], {}
    result = box.run([*container, *RUN, "bash", "-c", f"sbatch -J captured {HELD}; {command}"], env)
    assert "another container may have" in result.err
    assert names(slurm) == ["wrap"]


def requeue_later(slurm, job):
    slurm.wait_for(job)
    time.sleep(2.1)  # Slurm keeps whole seconds, and the new submit time is to lie after the call.
    slurm.call("scontrol", "requeue", job)
    slurm.wait_for(job, "PENDING")


def test_a_job_that_a_wrapper_submitted_is_the_runs_after_a_requeue(box, slurm, wrapped):
    wrapped("sbatch", 'exec setsid -w $real "$@"')
    box.start_run(how="none", via=RUN, env={"ROOT_SCRIPT": "sbatch --requeue -o /dev/null --wrap 'sleep 600'"})
    requeue_later(slurm, *slurm.queue())
    assert box.reap().code == 0
    assert slurm.queue() == {}


@pytest.mark.parametrize("body", ['exec setsid -w $real "$@"', 'setsid -fw sh -c \'"$@"; exit $?\' sh $real "$@"'])
def test_a_job_that_a_wrapper_submitted_is_the_runs_after_its_sbatch_timed_out(box, own_slurm, wrapped, body):
    wrapped("sbatch", body)
    with own_slurm.frozen():
        box.start([*RUN, "bash", "-c", f"sbatch {HELD}; touch returned; sleep 600"])
        neighbour = box.start(["setsid", "-w", SBATCH, "--job-name=neighbour", *HELD.split()])
        wait_until((box.path / "returned").exists)
        neighbour.wait()
    wait_until(lambda: len(own_slurm.queue()) == 2)
    result = box.reap()
    assert (result.code, names(own_slurm)) == (0, ["neighbour"])
    assert [item["evidence"] for item in result.items("job", "ended")] == ["session"]


def test_a_slow_wrappers_session_is_closed_once_its_job_is_known(box, slurm, wrapped):
    noted = f"grep -qs '\"sid\":'$$, {box.state}/runs/*.jsonl"
    waiting = box.write("wait.sh", f'until {noted}; do sleep 0.05; done; exec "$@"')
    wrapped("sbatch", f'exec setsid -w sh {waiting} $real "$@"')
    box.start_run(how="none", via=RUN, env={"ROOT_SCRIPT": f"sbatch {HELD}"})
    (journal,) = box.state.glob("runs/*.jsonl")
    written = records.from_lines(journal.read_bytes()).records
    begun = {(one.sid, one.time) for one in written if isinstance(one, Session) and one.kind == SUBMIT_SESSION}
    ended = {(one.sid, one.since) for one in written if isinstance(one, SessionEnd) and one.job}
    assert len(begun) == 2
    assert ended == begun


@pytest.mark.parametrize(
    ("last_pid", "session", "expected"),
    [
        (905, 903, True),
        (905, 906, False),
        (905, 899, False),
        (302, 950, True),
        (302, 301, True),
        (302, 500, False),
        (0, 903, False),
    ],
)
def test_a_wrappers_session_began_during_the_call_also_when_the_pids_wrap(last_pid, session, expected):
    job = RecordedJob(None, JobId(1), 10, Evidence.CAPTURED, call=Job(10, "1", sid=900, since=9, last_pid=last_pid))
    requeued = QueuedJob(1, 0, "PENDING", submitted=99, restarts=1, session=session)
    assert matching.came_from_the_call(job, requeued) is expected


def test_a_spared_commands_job_is_not_suspected_of_coming_from_a_job(box, slurm):
    script = f"""
        sbatch --wait -o /dev/null --wrap 'touch up; until [ -e done ]; do sleep 0.02; done' &
        until [ -e up ]; do sleep 0.02; done
        jobtrack spare -- sbatch {HELD}; touch done; wait
    """
    box.run([*RUN, "bash", "-c", script], gitlab(1))
    assert box.reap(env=gitlab(1)).code == 0
    assert len(slurm.queue()) == 1


def test_a_requeued_job_whose_id_a_mock_has_printed_is_left_as_unknown(box, slurm, wrapped):
    job = slurm.submit("--requeue")
    wrapped("sbatch", f"echo Submitted batch job {job}")
    box.start_run(how="none", via=RUN, env={"ROOT_SCRIPT": "sbatch job.sh"})
    requeue_later(slurm, job)
    assert box.reap().outcomes("job") == {job: "unknown"}
    assert list(slurm.queue()) == [job]


@pytest.mark.usefixtures("local_backend")
def test_what_a_running_job_submits_around_the_stand_ins_goes_with_it(box, slurm):
    script = f"sbatch -o /dev/null {driver(box, 'sleep 600')}; until [ -e submitted ]; do sleep 0.02; done"
    box.start_run(how="none", via=RUN, env=gitlab(1, ROOT_SCRIPT=script))
    box.shell(f"sbatch -J neighbour {HELD}")
    assert box.reap(env=gitlab(1)).code == 0
    assert names(slurm) == ["neighbour"]


@pytest.mark.usefixtures("local_backend")
def test_what_an_ended_job_has_submitted_is_unknown_for_as_long_as_it_is_queued(box, slurm):
    result = box.run([*RUN, "sbatch", "--wait", "-o", "/dev/null", driver(box, "")], gitlab(1))
    assert "UNKNOWN" in result.err
    assert box.reap(env=gitlab(1)).code == 3
    assert names(slurm) == ["child"]
    box.jobtrack("spare", "--job", *slurm.queue())
    assert box.reap(env=gitlab(1)).code == 0


def test_once_a_reap_has_seen_a_job_gone_its_sessions_id_is_free_for_a_neighbour(box, slurm):
    run = box.start_run()
    box.jobtrack("record-job", job := slurm.submit(), env={"JOBTRACK_RUN": box.journals()[0].name[:15]})
    slurm.wait_for(job)
    run.kill_root()
    assert box.reap().item(job, "job")["outcome"] == "ended"
    neighbour = box.start(["sh", "-c", f"{SBATCH} -J neighbour {HELD}"])
    assert neighbour.wait() == 0
    assert any(record["kind"] == "job" for record in box.records("session", box.output / ".jobtrack"))
    box.rewrite_journals(lambda record: record.get("kind") == "job" and record.update(sid=neighbour.pid))

    assert box.reap().code == 0

    assert names(slurm) == ["neighbour"]
