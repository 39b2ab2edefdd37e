"""A reap that starts from an awkward place: with children of its own, or with no room for another process."""

import os
import sys

import pytest

from tests.support.sandbox import NOBODY, refusing
from tests.support.terminal import Terminal

NO_ROOM = ["prlimit", "--nproc=1"]


@pytest.mark.parametrize("via", [(), refusing("mark")], ids=["marked", "tree only"])
def test_a_child_that_the_reaper_inherited_is_ended(box, via):
    workers = box.workers()
    script = f"jobtrack record-pid $$ >&2; {workers.script('plain_child')}; exec jobtrack reap --json"
    result = box.run([*via, "bash", "-c", script])
    assert result.item(workers.pid("plain_child"))["outcome"] == "ended"
    assert workers.left() == set()


def test_the_reapers_own_helpers_are_not_taken_for_the_runs(box, slurm, wrapped):
    """Without the mark, only their being listed as helpers tells them from inherited children."""
    wrapped("squeue", 'touch asked; until [ -e answer ]; do sleep 0.02; done; exec $real "$@"')
    worker = "trap 'until [ -e asked ]; do sleep 0.02; done' TERM; touch up; while :; do sleep 0.02; done"
    script = f"""
        jobtrack record-pid $$ >&2; jobtrack record-job {slurm.submit("--hold")}
        mkfifo alive; (exec 3>alive; {worker}) &
        setsid -f sh -c 'cat alive; touch answer' >&2
        until [ -e up ]; do sleep 0.02; done
        exec jobtrack reap --json
    """
    result = box.run([*refusing("mark"), "bash", "-c", script], {"JOBTRACK_SLURM_TRIES": "1"})
    assert result.code == 0, result
    assert slurm.queue() == {}
    assert "squeue" not in {item["name"] for item in result.items()}


@pytest.fixture
def limited_user(box):
    """Root is exempt from the limit on processes."""
    box.folder("out"), box.folder("state")
    return NOBODY if os.getuid() == 0 else None


def test_at_the_process_limit_all_is_ended_and_written_down(box, limited_user):
    run = box.start_run("main_thread_ended", "ignores_sigterm", user=limited_user)
    assert box.python("import os; os.fork()", via=NO_ROOM, user=limited_user).code == 1

    result = box.reap("--junit", "out/leaks.xml", via=NO_ROOM, user=limited_user)

    assert result.code == 0, result
    assert run.left() == set()
    assert box.journals() == []
    assert (box.output / "leaks.xml").exists()


def test_at_the_process_limit_a_terminal_does_without_its_spinner(box, limited_user):
    run = box.start_run("double_fork", user=limited_user)
    as_user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"] if limited_user else []
    with Terminal(box, [*as_user, *NO_ROOM, "jobtrack", "reap", "--yes"]) as terminal:
        assert terminal.exit_code() == 0, terminal.screen
    assert run.left() == set()


def test_at_the_process_limit_jobs_are_unknown_and_stay_in_the_ledger(box, slurm, limited_user):
    job = slurm.submit("--hold", user=limited_user)
    run = box.start_run("double_fork", env={"ROOT_SCRIPT": f"jobtrack record-job {job}"}, user=limited_user)
    result = box.reap(via=NO_ROOM, user=limited_user)
    assert result.item(job, "job")["outcome"] == "unknown"
    assert run.left() == set()
    assert box.reap(user=limited_user).code == 0
    assert slurm.queue() == {}


def test_jobs_are_cancelled_once_the_ended_processes_have_made_room(box, slurm):
    """The limit counts all of a user's processes, so the fault is made for as long as one worker lives."""
    job = slurm.submit("--hold")
    run = box.start_run("ignores_sigterm", env={"ROOT_SCRIPT": f"jobtrack record-job {job}"})
    reap_with_no_room = f"""
        import fcntl, sys
        from jobtrack import cli
        def refuse_while_the_worker_lives(event, arguments):
            if event in ("os.fork", "subprocess.Popen"):
                with open("{run.folder}/ignores_sigterm.lock") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises EAGAIN, as fork does.
        sys.addaudithook(refuse_while_the_worker_lives)
        cli.main()
    """
    program = box.write("reap.py", reap_with_no_room)
    result = box.run([sys.executable, program, "reap"], {"JOBTRACK_SLURM_TRIES": "1"})
    assert result.code == 0, result
    assert slurm.queue() == {}
