"""However a run's journal is cut or damaged, it is not taken for abandoned while it lives, nor for clean."""

import os
import subprocess
import sys

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.reap import choose
from jobtrack.reap.steps import reap
from jobtrack.rules.verdict import result_of
from tests.support.sandbox import JOB_SHELL, NOBODY, RUN, WHOLE_HOST, alive, gitlab, wait_until

fractions = st.floats(0, 1)
fillings = st.sampled_from([b"", b"\0", b"\xff", b"\n", b'{"v":3}'])


@st.composite
def damages(draw):
    """A function from a journal's bytes to what a crash, a full disk or a careless tool has made of them."""
    kind, filling = draw(st.sampled_from(["cut", "cut at a line", "beheaded", "line lost", "hole"])), draw(fillings)
    first, second = sorted((draw(fractions), draw(fractions)))

    def damage(data):
        lines = data.splitlines(keepends=True)
        line, start, end = int(first * len(lines)), int(first * len(data)), int(second * len(data))
        return {
            "cut": data[:start],
            "cut at a line": b"".join(lines[:line]),
            "beheaded": data[start:],
            "line lost": b"".join(lines[:line] + lines[line + 1 :]),
            "hole": data[:start] + (filling or b"\0") * (end - start) + data[end:],
        }[kind]

    return damage


def all_copies(box):
    return [*box.journals(), *box.journals(box.output / ".jobtrack")]


def empty_all_copies(box, size=0):
    for path in all_copies(box):
        os.truncate(path, size)


@pytest.mark.parametrize(
    ("via", "env", "root_lives"),
    [
        ((), {}, True),
        (JOB_SHELL, gitlab(1), False),
        ([*JOB_SHELL, *RUN], gitlab(1, JOBTRACK_OUTPUT_DIR=None), True),
    ],
    ids=["by hand", "between two steps of a job", "under run, with no output directory"],
)
def test_a_live_run_never_becomes_abandoned_and_what_it_has_left_never_clean(
    box, slurm, monkeypatch, via, env, root_lives
):
    monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
    monkeypatch.setenv("CI_JOB_ID", "")
    script = "sbatch --hold --output=/dev/null --wrap true | jobtrack record-job -"
    run = box.start_run(
        "double_fork", how="none" if RUN[0] in via else "api", via=via, env=env | {"ROOT_SCRIPT": script}
    )
    if not root_lives:
        os.kill(run.pid("root"), 9)
        wait_until(lambda: not alive(run.pid("root")))
    (job,), whole = slurm.queue(), {path: path.read_bytes() for path in all_copies(box)}
    directories = Directories(None if "JOBTRACK_OUTPUT_DIR" in env else str(box.output), str(box.state))

    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(damages(), st.none() | damages())
    def check(of_first_copy, of_second_copy):
        for (path, data), damage in zip(whole.items(), (of_first_copy, of_second_copy or of_first_copy), strict=False):
            path.write_bytes(damage(data))
        deadline = Deadline(30)
        ledger = Ledger.read(directories, deadline)
        (damaged,) = [one for one in ledger.runs.values() if one.is_recorded]
        assert ledger.lives.is_protected(damaged)

        report = reap(choose.by_rules(ledger, everything=True), Options(dry_run=True), deadline)
        named = {item.id for item in report.items if item.outcome in ("planned", "unknown")}
        assert result_of(report) != "clean"
        assert {job, str(run.pid("double_fork"))} <= named or damaged.has_newer_lines

    check()


@pytest.mark.parametrize("size", [0, 40], ids=["empty", "torn"])
def test_the_name_of_a_journal_gives_the_mark_and_the_processes_give_the_job(box, size):
    run = box.start_run("double_fork", "emptied_environment", via=JOB_SHELL, env=gitlab(1))
    os.kill(run.pid("root"), 9)
    empty_all_copies(box, size)
    box.reap(env=gitlab(2))
    box.jobtrack("sweep", "--all", "--older-than=0")
    assert len(run.left()) == 2
    assert box.reap(env=gitlab(1)).code == (3 if size else 0)
    assert run.left() == set()
    assert box.reap(env=gitlab(1)).code == 0
    assert box.journals() == []


@pytest.mark.parametrize("script", ["true", "jobtrack record-job 12"], ids=["stays empty", "written again"])
def test_an_emptied_journal_does_not_lose_the_anchor(box, script):
    emptied = f"truncate -s 0 state/runs/* out/.jobtrack/*; {script}"
    run = box.start_run(how="none", via=RUN, env={"ROOT_SCRIPT": emptied})
    (damaged,) = Ledger.read(Directories(str(box.output), str(box.state)), Deadline(30)).runs.values()
    assert damaged.opened.anchor.pid == psutil.Process(run.pid("root")).ppid()


def test_a_torn_line_of_a_finished_run_is_named_only_once(box):
    box.run([*RUN, "setsid", "-f", "sleep", "600"], gitlab(1))
    with box.journals()[0].open("a") as journal:
        journal.write('{"v":1,"type":"sc\n')
    assert [box.jobtrack("sweep", "--older-than=0").code for _ in range(2)] == [3, 0]
    assert box.journals() == []


def test_a_job_whose_record_is_lost_keeps_the_run_unknown_until_it_leaves_the_queue(box, slurm):
    job = slurm.submit("--hold")
    box.start_run("double_fork", env=gitlab(1, ROOT_SCRIPT=f"jobtrack record-job {job}")).kill_root()
    empty_all_copies(box)
    (box.output / "jobs.txt").unlink()
    for _ in range(2):
        result = box.reap(env=gitlab(1))
        assert result.code == 3
        assert result.item(job, "job")["outcome"] == "unknown"
    slurm.clear()
    assert box.reap(env=gitlab(1)).code == 0
    assert box.journals() == []


@pytest.mark.parametrize(
    ("via", "script", "size"),
    [((), "jobtrack record-job 12", 0), (RUN, "sbatch --hold --wrap true", 40)],
    ids=["typed, empty", "captured, torn"],
)
def test_the_next_write_gives_a_journal_its_first_record(box, slurm, via, script, size):
    damage = f"truncate -s {size} state/runs/* out/.jobtrack/*"
    run = box.start_run(how="none" if via else "api", via=via, env={"ROOT_SCRIPT": f"{damage}; {script}"})
    for journal in (path for path in all_copies(box) if ".lost." not in path.name):
        assert f'"root":{{"pid":{run.pid("root")},' in journal.read_text()


@pytest.fixture
def small_disk(box):
    disk = box.folder("disk")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k,mode=777", "none", disk], check=True)
    box.env |= {"JOBTRACK_OUTPUT_DIR": disk / "out", "JOBTRACK_STATE_DIR": disk / "state"}
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.root
def test_a_job_that_a_full_disk_kept_out_of_the_ledger_is_not_clean(box, slurm, small_disk):
    job = slurm.submit("--hold")
    script = f"""
        for journal in disk/state/runs/* disk/out/.jobtrack/*; do truncate -s 4096 $journal; done
        cat /dev/zero > disk/filler || jobtrack record-job {job}
        rm disk/filler
    """
    box.start_run(env=gitlab(1, ROOT_SCRIPT=script)).kill_root()
    result = box.reap(env=gitlab(1))
    assert result.code == 3
    assert result.item(job, "job")["outcome"] == "unknown"


@pytest.mark.root
def test_another_users_empty_journal_is_nothing_to_a_job_that_recorded_nothing(box):
    box.folder("out")
    run = box.start_run("double_fork", user=1, env=gitlab(2, JOBTRACK_STATE_DIR=box.folder()))
    empty_all_copies(box)
    assert box.reap(user=NOBODY, env=gitlab(1, JOBTRACK_STATE_DIR=box.folder())).code == 0
    assert run.left()


def test_an_empty_journal_is_kept_where_the_whole_host_cannot_be_seen(box):
    if os.stat("/proc/self/ns/pid").st_ino == WHOLE_HOST:
        pytest.skip("needs a private PID namespace")
    box.start_run().kill_root()
    empty_all_copies(box)
    assert box.reap("--all").code == 3
    assert box.reap(env=gitlab(1)).code == 3
    box.jobtrack("sweep", "--all", "--older-than=0")
    assert box.journals()


@pytest.mark.root
def test_run_on_a_full_disk_says_what_it_could_not_hand_on_and_leaves_no_unknown_journal(box, small_disk):
    box.shell("cat /dev/zero > disk/filler || true")
    assert box.run([*RUN, "true"], gitlab(1)).code == 0
    assert [path for path in box.files_apart_from_history(small_disk) if path.suffix == ".jsonl"] == []
    result = box.run([*RUN, "setsid", "-f", "sleep", "600"], gitlab(2))
    assert "a later reap may not show it" in result.err


ROOT_DIES_MEANWHILE = """
import os, time
from jobtrack import ci, cli

def after_its_death(process, real=ci.job_of_process):
    if process.pid == {root}:
        os.kill(process.pid, 9)
        while os.path.exists(f"/proc/{root}/exe"):
            time.sleep(0.01)
    return real(process)

ci.job_of_process = after_its_death
cli.main()
"""


@pytest.mark.parametrize("reaper", [gitlab(2), {}], ids=["another job", "by hand"])
def test_a_root_that_dies_before_its_job_is_read_does_not_give_its_run_to_others(box, reaper):
    run = box.start_run("retitled", env=gitlab(1))
    for journal in (*box.journals(), *box.journals(box.output / ".jobtrack")):
        journal.write_text("")
    program = box.write("reap.py", ROOT_DIES_MEANWHILE.format(root=run.pid("root")))
    result = box.run([sys.executable, program, "reap"], reaper)
    assert not alive(run.pid("root"))
    assert run.left() == {"retitled"}, result
