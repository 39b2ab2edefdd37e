"""On NFS with root_squash, root's files belong to nobody. tests/host has a real mount; here the owner is changed."""

import os

import pytest

from tests.support.sandbox import NOBODY, alive, gitlab

pytestmark = pytest.mark.root


def squash(box, *, keep_state=False):
    for path in box.output.rglob("*"):
        os.chown(path, NOBODY, NOBODY)
    if not keep_state:
        box.env["JOBTRACK_STATE_DIR"] = box.folder()


def test_root_goes_on_writing_to_files_that_it_has_made_as_nobody(box):
    code = f"""
        import ctypes, os
        from jobtrack import JobTracker
        import loguru
        ctypes.CDLL(None).setfsuid({NOBODY})
        JobTracker.record_pid()
        JobTracker.record_job(12)
        JobTracker.record_job(13)
    """
    box.folder("out"), box.folder("state")
    assert box.python(code).err == ""
    assert [record["id"] for record in box.records("job", box.output / ".jobtrack")] == ["12", "13"]
    assert (box.output / "jobs.txt").read_text() == "12\n13\n"
    assert {path.stat().st_uid for path in box.output.rglob("*")} == {NOBODY}


def test_root_does_not_write_to_nobodys_file_where_it_is_not_squashed(box):
    planted = box.write("out/jobs.txt", "")
    os.chown(planted, NOBODY, NOBODY)
    assert "belongs to another user" in box.jobtrack("record-job", "12").err
    assert planted.read_text() == ""


def test_with_the_copy_in_the_state_directory_all_is_reaped_as_usual(box, slurm):
    script = "sbatch --hold --wrap true | jobtrack record-job -"
    run = box.start_run("double_fork", env=gitlab(1, ROOT_SCRIPT=script))
    squash(box, keep_state=True)
    result = box.reap(env=gitlab(1))
    assert result.code == 0
    assert len(result.json["runs"]) == 1
    assert run.left() == set()
    assert slurm.queue() == {}


@pytest.mark.parametrize("root_lives", [True, False])
def test_alone_they_lead_to_the_processes_with_the_mark(box, root_lives):
    run = box.start_run("double_fork", env=gitlab(1))
    neighbour = box.start_run("double_fork", env=gitlab(2))
    if not root_lives:
        run.kill_root()
    squash(box)
    assert box.reap(env=gitlab(1)).code == 0
    assert run.left() == set()
    assert not alive(run.process.pid)
    assert neighbour.left() == {"double_fork"}


@pytest.mark.parametrize("field", ["root", "anchor", "members"])
def test_they_name_no_bare_pid(box, field):
    box.start_run(env=gitlab(1))
    victim = box.start(["bash", "-c", "sleep 600 & wait"])
    box.jobtrack("record-pid", victim.pid, "-o", box.folder("elsewhere"), env={"JOBTRACK_STATE_DIR": box.folder()})
    identity = box.records("run", box.path / "elsewhere/.jobtrack")[0]["root"]
    box.run(["prlimit", "--locks=unlimited", f"--pid={victim.pid}"])
    forged = {"type": "members", "processes": [identity]} if field == "members" else {field: identity}
    (journal,) = box.journals(box.output / ".jobtrack")
    original = journal.read_text()
    box.rewrite_journals(lambda record: record.update(forged))
    if field == "members":
        journal.write_text(original + journal.read_text())
    (box.output / "pytest.pid").write_text(f"{victim.pid}\n")
    before = {process.pid for process in box.processes() if process.name() in ("bash", "sleep")}
    squash(box)

    box.reap("--all")

    assert before <= {process.pid for process in box.processes()}


@pytest.mark.parametrize("how", ["| jobtrack record-job -", ">> out/jobs.txt"], ids=["journal", "jobs.txt"])
def test_a_job_that_only_they_name_is_left_and_is_unknown(box, slurm, how):
    box.start_run(env=gitlab(1, ROOT_SCRIPT=f"sbatch --parsable --hold --wrap true {how}"))
    (job,) = slurm.queue()
    squash(box)
    result = box.reap(env=gitlab(1))
    assert result.code == 3
    assert list(slurm.queue()) == [job]
    assert any(job == item["id"] or item["detail"].endswith(f" {job}") for item in result.items(outcome="unknown"))


def test_they_name_no_directory_for_root_to_write_to(box):
    box.start_run(env=gitlab(1))
    elsewhere = box.folder()
    (elsewhere / ".jobtrack").mkdir()
    box.rewrite_journals(lambda record: record.update(output=str(elsewhere)))
    for journal in box.journals():
        os.chown(journal, NOBODY, NOBODY)
    assert box.reap(env=gitlab(1, JOBTRACK_OUTPUT_DIR=None)).items(outcome="ended")
    assert box.journals(elsewhere / ".jobtrack") == []
