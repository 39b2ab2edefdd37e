"""The ledger on a real NFS mount with root_squash."""

import contextlib

import pytest

from tests.host.support.box import ROOT, daemon, never_signalled, stay
from tests.host.support.machine import call, wait_until
from tests.host.support.slurm import submit, submit_and_record
from tests.support.sandbox import NOBODY, RUN, alive, gist

both_versions = pytest.mark.parametrize("nfs", ["3", "4.2"], indirect=True)


@contextlib.contextmanager
def server_down():
    """The mount is hard, so its users hang until the server is back."""
    call("systemctl", "stop", "nfs-server")
    try:
        yield
    finally:
        call("systemctl", "start", "nfs-server")


def start_run(box, *lines, record="jobtrack record-pid $$", **how):
    root = box.start([box.script("tests", record, daemon("worker"), *lines, stay("root"))], **how)
    box.pid("root")
    return root


@both_versions
def test_a_user_records_and_reaps_with_both_directories_on_it(box, nfs, slurm):
    box.use_directories(nfs / "out", nfs / "state")
    start_run(box, submit_and_record("own", "--hold"))
    neighbour = box.witness()

    result = box.reap()

    assert result.code == 0, result
    assert not alive(box.pid("root"))
    assert not alive(box.pid("worker"))
    assert slurm.queue() == {}
    assert never_signalled(neighbour)
    assert box.run(["ls", "--almost-all", box.state / "runs"]).out == ""


@both_versions
def test_run_captures_jobs_with_both_directories_on_it(box, nfs, slurm):
    box.use_directories(nfs / "out", nfs / "state")

    result = box.run([*RUN, box.script("job", daemon("worker"), submit("own", "--hold"))])

    assert gist(result.err) == "jobtrack cancelled 1 Slurm job, and killed 1 process. Clean.", result
    assert "(submitted by this run)" in result.err
    assert not alive(box.pid("worker"))
    assert slurm.queue() == {}


def test_root_reaps_a_users_run_in_a_directory_that_it_may_only_read(box, nfs):
    box.use_directories(nfs / "out")
    start_run(box)

    result = box.reap(user=ROOT, env={"JOBTRACK_STATE_DIR": box.path / "roots-state"})

    assert result.code == 0, result
    assert not alive(box.pid("worker"))


def test_a_directory_that_root_may_not_read_is_unknown_to_root(box, nfs):
    box.use_directories(nfs / "out")
    start_run(box)
    box.run(["chmod", "700", box.output])

    result = box.reap(user=ROOT, env={"JOBTRACK_STATE_DIR": box.path / "roots-state"})

    assert result.code == 1, result
    assert any("cannot be read" in item["detail"] for item in result.items(outcome="unknown"))
    assert result.item(box.pid("worker"))["outcome"] == "remains", "its mark shows that it is this job's"
    assert alive(box.pid("worker"))


@both_versions
def test_roots_own_run_is_reaped_as_usual_with_its_state_directory_on_a_local_disk(box, nfs, slurm):
    box.use_directories(nfs / "out")
    start_run(box, submit_and_record("own", "--hold"), user=ROOT)
    assert (box.output / "jobs.txt").stat().st_uid == NOBODY

    result = box.reap(user=ROOT)

    assert result.code == 0, result
    assert not alive(box.pid("worker"))
    assert slurm.queue() == {}


@both_versions
def test_roots_squashed_journal_alone_leads_to_marked_processes_and_to_no_job(box, nfs, slurm):
    box.use_directories(nfs / "out")
    start_run(box, submit_and_record("own", "--hold"), user=ROOT)
    neighbour = box.witness(user=ROOT)

    result = box.reap(user=ROOT, env={"JOBTRACK_STATE_DIR": box.path / "another-state"})

    assert result.code == 3, result
    assert not alive(box.pid("root"))
    assert not alive(box.pid("worker"))
    assert slurm.queue() == {box.job("own"): "PENDING"}
    assert never_signalled(neighbour)


@pytest.mark.parametrize("state_is_on_it", [False, True], ids=["local state", "state on it"])
def test_run_works_for_root(box, nfs, slurm, state_is_on_it):
    box.use_directories(nfs / "out", nfs / "state" if state_is_on_it else None)

    result = box.run([*RUN, box.script("job", daemon("worker"), submit("own", "--hold"), "exit 7")], user=ROOT)

    assert result.code == 7, result
    assert not alive(box.pid("worker"))
    assert (slurm.queue() == {}) == ("Clean." in result.err), result
    assert slurm.queue() == {} or state_is_on_it


def test_with_the_server_down_a_reap_ends_the_run_from_the_state_directory(box, nfs):
    box.use_directories(nfs / "out")
    start_run(box)

    with server_down():
        result = box.reap("--deadline=60")

    assert result.code == 3, result
    assert str(box.output) in [item["id"] for item in result.items(outcome="unknown")], result
    assert not alive(box.pid("root"))
    assert not alive(box.pid("worker"))
    assert box.reap().code == 0


def test_a_worker_that_hangs_on_the_dead_server_is_ended(box, nfs):
    lines = ("until [ -e go ]; do sleep 0.1; done", f"echo $$ >writer.pid; echo late >{nfs}/result")
    start_run(box, f"setsid -f {box.script('writer', *lines)}")

    with server_down():
        (box.path / "go").touch()
        wait_until(lambda: call("ps", "--format=state=", box.pid("writer")) == "D")
        result = box.reap()

    assert result.code == 0, result
    assert not alive(box.pid("writer"))
