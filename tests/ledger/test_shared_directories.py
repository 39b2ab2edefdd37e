"""In a directory that others can write, their files and links make jobtrack do nothing for them."""

import os
import subprocess
import sys

import pytest

from tests.support.sandbox import NOBODY, PROGRAMS, alive, gitlab, unfolded

pytestmark = pytest.mark.root


def plant_link(path, target):
    path.symlink_to(target)
    os.lchown(path, NOBODY, NOBODY)


@pytest.mark.parametrize("link", ["symbolic", "hard"])
def test_nothing_is_written_through_a_link(box, link):
    box.folder("out"), box.folder("out/.jobtrack")
    precious, child = box.write("precious", "precious\n"), box.start(["sleep", "600"])
    box.jobtrack("record-pid", child.pid, "-o", box.folder())
    for name in ("jobs.txt", "pytest.pid", f".jobtrack/{box.journals()[0].name}", "junit.xml"):
        plant_link(box.output / name, precious) if link == "symbolic" else os.link(precious, box.output / name)

    assert box.jobtrack("record-pid", child.pid).code == 0
    assert box.jobtrack("record-job", "12").code == 0
    box.reap("--junit", box.output / "junit.xml")

    assert precious.read_text() == "precious\n"


def test_a_link_in_place_of_the_journals_is_neither_read_nor_written(box):
    run = box.start_run("double_fork", env={"JOBTRACK_OUTPUT_DIR": box.folder("elsewhere")})
    plant_link(box.folder("out") / ".jobtrack", box.path / "elsewhere/.jobtrack")
    box.jobtrack("record-job", "12", env=gitlab(1))
    assert box.reap("--all").code == 3
    assert run.left() == {"double_fork"}
    assert len(box.journals(box.path / "elsewhere/.jobtrack")) == 1


@pytest.mark.parametrize("link", ["symbolic", "hard"])
def test_a_link_to_the_users_own_records_does_not_put_a_run_up_for_reaping(box, link):
    run = box.start_run("double_fork", env={"JOBTRACK_OUTPUT_DIR": box.folder("elsewhere")})
    box.folder("out"), box.folder("out/.jobtrack")
    (journal,) = box.journals(box.path / "elsewhere/.jobtrack")
    for path, target in [(f".jobtrack/{journal.name}", journal), ("pytest.pid", box.path / "elsewhere/pytest.pid")]:
        plant_link(box.output / path, target) if link == "symbolic" else os.link(target, box.output / path)
    assert box.reap("--all").code == 3
    assert run.left() == {"double_fork"}
    assert alive(run.process.pid)


def test_another_users_record_can_neither_spare_nor_finish_a_run(box):
    run = box.start_run("double_fork")
    (journal,) = box.journals(box.output / ".jobtrack")
    forged = journal.with_name(journal.name.replace(".0.jsonl", f".{NOBODY}.jsonl"))
    forged.write_text(
        journal.read_text() + '{"v":1,"type":"reaped","time":1,"by":"reap","processes_gone":true,"clean":true}\n'
    )
    os.chown(forged, NOBODY, NOBODY)
    box.reap("--all")
    assert run.left() == set()


def test_two_users_record_in_one_directory_and_each_reaps_their_own(box):
    box.folder("out")
    users = {user: gitlab(user, JOBTRACK_STATE_DIR=box.folder()) for user in (NOBODY, 12345)}
    runs = {user: box.start_run("double_fork", user=user, env=env) for user, env in users.items()}
    assert len(box.journals(box.output / ".jobtrack")) == 2
    assert box.reap(user=NOBODY, env=users[NOBODY]).code == 0
    assert runs[NOBODY].left() == set()
    assert runs[12345].left()


@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs FUSE")
def test_a_hung_output_directory_does_not_hold_reap_past_its_deadline(box):
    run = box.start_run("double_fork", env=gitlab(1))
    hung = ["unshare", "--mount", sys.executable, PROGRAMS / "hung_mount.py", box.output]
    reaper = box.start(
        [*hung, "jobtrack", "reap", "--deadline", "4", "--junit", "out/junit.xml"], gitlab(1), stdout=subprocess.PIPE
    )
    report = unfolded(reaper.communicate(timeout=60)[0].decode())
    assert reaper.returncode == 3
    assert run.left() == set()
    assert f"{box.output}  cannot be read: no answer in time" in report
