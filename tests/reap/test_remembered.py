"""What one reap has found or done reaches the later ones."""

import os
import shutil

import pytest

from jobtrack.ledger.records import Reaped
from jobtrack.ledger.run import Run
from jobtrack.results import Item, Outcome
from tests.support.gpus import GIB
from tests.support.sandbox import JOB_SHELL, NOBODY, RUN, gitlab, wait_until

ANOTHER_HOST = ["unshare", "--uts", "sh", "-c", 'hostname login1; exec "$@"', "sh"]
CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "bash", "-c", '"$@"; exit $?', "bash"]


def as_another_user(workers, kind):
    return f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups prlimit --locks=unlimited {workers.script(kind)}"


@pytest.mark.root
def test_pinned_memory_is_reported_from_every_host_until_it_is_seen_free(box, gpus):
    run, outsider = box.start_run("double_fork", env=gpus.add_card()), box.start_run("double_fork", how="none")
    gpus.add_client(outsider, "double_fork", 3 * GIB, pid=run.pid("double_fork"))
    assert box.reap("--deadline", "3").code == 1
    for via in (ANOTHER_HOST, ANOTHER_HOST, ()):
        result = box.reap("--all", via=via)
        assert result.code == 1
        assert result.item(0, "gpu")["memory"] == 3 * GIB
    box.reap("--pid", outsider.pid("double_fork"), "--yes")
    assert box.reap("--all", via=ANOTHER_HOST).code == 1
    assert box.reap().code == 0
    assert box.reap("--all", via=ANOTHER_HOST).code == 0


@pytest.mark.root
@pytest.mark.parametrize("how", ["api", "none"], ids=["recorded", "bare pytest.pid"])
def test_a_process_that_remains_is_named_again_after_it_has_lost_its_parent(box, how):
    other = box.workers()
    script = as_another_user(other, "setsid") + "; touch up; wait"
    run = box.workers()
    run.process = box.start(run.root_command(how), {"ROOT_SCRIPT": script, "JOBTRACK_RUN": None})
    wait_until((box.path / "up").exists)
    if how == "none":
        box.write("out/pytest.pid", f"{run.process.pid}\n")
    for via in ((), (), ANOTHER_HOST, ()):
        result = box.reap("--all", via=via)
        assert result.code == 1
        assert result.item(other.pid("setsid"))["outcome"] == "remains"
    os.kill(other.pid("setsid"), 9)
    wait_until(lambda: not other.left())
    assert box.reap().code == 0
    assert box.journals() == []


@pytest.mark.parametrize("output", ["kept", "erased", None])
def test_what_run_has_ended_reaches_the_jobs_reap_also_past_a_sweep(box, output):
    env, workers = gitlab(1) | ({} if output else {"JOBTRACK_OUTPUT_DIR": None}), box.workers()
    step = [*RUN, "sh", "-c", workers.script("double_fork")]
    box.start([*JOB_SHELL, "bash", "-c", '"$@"; touch over', "bash", *step], env)
    wait_until((box.path / "over").exists)
    if output == "erased":
        shutil.rmtree(box.output)
    box.jobtrack("sweep", "--older-than=0")

    assert box.reap("--junit", "leaks.xml", "--fail-on-leak", env=env).code == 1
    assert f"left behind: pid {workers.pid('double_fork')}" in (box.path / "leaks.xml").read_text()
    assert box.journals() == []


@pytest.mark.root
def test_a_gitlab_job_without_an_output_directory_survives_the_loss_of_its_home(box, slurm):
    checkout, beside = box.folder("app"), box.path / "app.tmp"
    env = gitlab(1, RUNNER_TEMP_PROJECT_DIR=beside, JOBTRACK_OUTPUT_DIR=None, JOBTRACK_STATE_DIR=None)
    script = f"jobtrack record-pid $$; jobtrack record-job {slurm.submit('--hold')}; :"
    box.run([*CONTAINER, "bash", "-c", script], env | {"HOME": box.folder()}, cwd=checkout)
    assert box.reap(via=CONTAINER, env=env | {"HOME": box.folder()}, cwd=checkout).code == 0
    assert slurm.queue() == {}
    assert list(checkout.iterdir()) == []


@pytest.mark.parametrize("in_the_job", [True, False], ids=["reap", "sweep"])
def test_the_copy_beside_the_checkout_goes_with_the_journal(box, in_the_job):
    env = gitlab(1, RUNNER_TEMP_PROJECT_DIR=box.path / "app.tmp", JOBTRACK_OUTPUT_DIR=None)
    box.start_run("double_fork", env=env).kill_root()
    assert len(list(box.path.glob("app.tmp/*/*.jsonl"))) == 1
    result = box.reap(env=env) if in_the_job else box.jobtrack("sweep", "--older-than=0")
    assert result.code == 0
    assert box.journals() == list(box.path.glob("app.tmp/*/*.jsonl")) == []


def test_a_look_on_the_runs_host_counts_though_it_knew_nothing_of_the_reaps_from_elsewhere():
    left = Item("process", "7", Outcome.REMAINS, "marked")
    seen_there = Reaped(1, "run", processes_gone=False, clean=False, number=1, looked=True, remaining=(left,))
    from_elsewhere = seen_there._replace(by="reap", number=5, looked=False)
    epilog = Reaped(3, "epilog", processes_gone=True, clean=True, number=2, looked=True)
    assert Run("0" * 15, 0, [seen_there, from_elsewhere]).remaining == [left]
    assert Run("0" * 15, 0, [seen_there, from_elsewhere, epilog]).finished
