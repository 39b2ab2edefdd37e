"""Root on a node that several users share."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import history
from tests.support.gpus import GIB
from tests.support.node import ANN, BOB, UNLISTED, Node
from tests.support.sandbox import CHECKOUT, NOBODY, gitlab

pytestmark = pytest.mark.root
SWEEP = ("sweep", "--all-users", "--older-than=0", "--json")


@pytest.fixture
def node(box):
    return Node(box)


def line_of(unit):
    service = (CHECKOUT / "docs/recipes" / unit).read_text()
    (command,) = re.findall(r"^ExecStart=(.+)$", service, re.MULTILINE)
    return command.replace("/usr/local/bin/", f"{Path(sys.executable).parent}/")


def test_root_sees_and_frees_the_node_and_leaves_a_live_job(node):
    anns, bobs = (node.abandoned_job(uid, "double_fork", env=gitlab(uid)) for uid in (ANN, BOB))
    live = node.start_job(ANN, "double_fork", env=gitlab(3))

    status = node.jobtrack("status", "--all-users", "--json")
    states = sorted((run["user"], run["state"]) for run in status.json["runs"])
    assert states == [("ann", "abandoned"), ("ann", "running"), ("bob", "abandoned")]
    verbose = node.jobtrack("status", "--all-users", "-v")
    assert "user bob" in verbose.out
    assert "note:" not in verbose.out
    assert re.search(r"user bob: .*: chosen", verbose.err)
    assert bobs.left()

    result = node.jobtrack(*SWEEP)
    assert result.code == 0, result
    assert anns.left() == bobs.left() == set()
    assert live.left()
    assert [run["left"] for run in result.json["runs"] if run["left"]] == ["still going"]
    assert node.files_of_root_in_homes() == []
    assert [entry["user"] for entry in history.listed(node.box, via=node.via(BOB))] == ["bob"]
    assert history.ranked(node.box, "project", "--all-users", via=node.via())["a/b"]["runs"] == 2


def test_the_lines_of_the_shipped_services_sweep_and_write_the_metrics(node, box):
    job = node.abandoned_job(ANN, "double_fork", env=gitlab(1))
    for unit in ("jobtrack-sweep.service", "jobtrack-metrics.service"):
        assert box.run([*node.via(), "sh", "-c", line_of(unit)], {"JOBTRACK_OLDER_THAN": 0}).code == 0
    assert job.left() == set()
    samples = history.samples_in((box.path / "jobtrack.prom").read_text())
    assert samples["jobtrack_runs_total", "a/b"] == 1
    assert samples["jobtrack_last_sweep_timestamp_seconds", None] > 0


def test_a_ledger_gets_only_its_users_rights_and_none_of_roots_variables(node, box):
    seen, protected = box.folder() / "seen", box.write("roots/file", "kept")
    script = (
        f"jobtrack defer -- sh -c 'id -u >{seen}; cat /proc/$PPID/environ >>{seen}'; jobtrack record-path {protected}"
    )
    node.abandoned_job(ANN, env=gitlab(1, ROOT_SCRIPT=script + " || true"))
    node.jobtrack(*SWEEP, env={"ROOTS_OWN": "private"})
    assert seen.read_text().split("\n")[0] == str(ANN)
    assert "JOBTRACK_STATE_DIR" in seen.read_text()
    assert "ROOTS_OWN" not in seen.read_text()
    assert protected.exists()


def test_a_journal_that_names_another_users_process_does_not_end_it(node):
    bobs = node.start_job(BOB, "double_fork", env=gitlab(2))
    shutil.copytree(node.state_of(BOB), node.state_of(ANN))
    for path in node.homes[ANN].rglob("*"):
        os.chown(path, ANN, ANN)
    (journal,) = node.state_of(ANN).glob("runs/*")
    journal.write_text(re.sub(r'"shell":\{"pid":\d+', '"shell":{"pid":99999', journal.read_text()))
    assert node.jobtrack(*SWEEP).items("process", "ended") == []
    assert bobs.left()


@pytest.mark.parametrize("ledger", ["in the home", "moved by a variable", "of an unlisted user", "erased"])
def test_root_reaps_the_run_that_who_names(node, box, gpus, ledger):
    uid = UNLISTED if ledger == "of an unlisted user" else ANN
    moved = {"JOBTRACK_STATE_DIR": node.homes[uid] / "moved"} if ledger == "moved by a variable" else {}
    job = node.abandoned_job(uid, "double_fork", env=gitlab(1) | gpus.add_card() | moved)
    gpus.add_client(job, "double_fork", GIB)
    if ledger == "erased":
        shutil.rmtree(node.state_of(uid))

    answer = node.jobtrack("who", "--gpu", 0, "--json")
    (holder,) = answer.items()
    command = f"jobtrack reap --run {holder['run'][:8]}"
    assert answer.json["next"] == ["jobtrack reap --gpu 0" if ledger == "erased" else command]
    result = node.jobtrack(*command.split()[1:], "--json")
    assert result.code == 0, result
    assert result.item(0, "gpu")["outcome"] == "ended"
    assert job.left() == set()
    assert list(node.homes[uid].rglob("runs/*")) == []
    assert node.files_of_root_in_homes() == []


def test_root_frees_a_gpu_that_two_users_hold_and_a_user_is_sent_to_root(node, gpus):
    holding = gpus.add_card()
    jobs = [node.abandoned_job(uid, "double_fork", env=gitlab(uid) | holding) for uid in (ANN, BOB)]
    for job in jobs:
        gpus.add_client(job, "double_fork", GIB)
    assert node.jobtrack("who", "--gpu", 0, "--json", uid=UNLISTED).json["next"] == ["sudo jobtrack who --gpu 0"]
    refused = node.jobtrack("reap", "--gpu", 0, "--yes", uid=UNLISTED)
    assert refused.code == 3
    assert "sudo jobtrack reap --gpu 0" in refused.out

    assert node.jobtrack("reap", "--gpu", 0).code == 0
    assert [job.left() for job in jobs] == [set(), set()]


def test_a_moved_state_directory_with_no_process_left_is_found_by_its_variable(node):
    node.abandoned_job(ANN, env=gitlab(1, JOBTRACK_STATE_DIR=node.homes[ANN] / "moved"))
    assert node.jobtrack(*SWEEP).json["runs"] == []
    named = {"JOBTRACK_OTHER_STATE_DIRS": f"/nowhere:{node.box.path}/home/*/moved"}
    assert len(node.jobtrack(*SWEEP, env=named).json["runs"]) == 1
    assert len(history.listed(node.box, "--all-users", via=node.via(), env=named)) == 1


def test_one_users_broken_ledger_costs_only_itself(node):
    job = node.abandoned_job(BOB, "double_fork", env=gitlab(1))
    node.abandoned_job(ANN, env=gitlab(2))
    (node.state_of(ANN) / "runs").chmod(0)
    result = node.jobtrack(*SWEEP)
    assert result.code == 3
    assert [item["id"] for item in result.items(outcome="unknown")] == [str(node.state_of(ANN) / "runs")]
    assert job.left() == set()


def test_root_with_a_users_home_leaves_no_files_there(node, box):
    job = node.abandoned_job(ANN, "double_fork", env=gitlab(1))
    for words in (["sweep"], SWEEP):
        box.run([*node.via(), "env", f"HOME={node.homes[ANN]}", "jobtrack", *words])
    assert job.left() == set()
    assert node.files_of_root_in_homes() == []


@pytest.mark.parametrize("command", ["status", "sweep", "history"])
def test_only_root_may_ask_for_all_users(box, command):
    result = box.jobtrack(command, "--all-users", user=NOBODY)
    assert result.code == 2
    assert "only root" in result.err


def test_roots_own_answers_name_all_users(node):
    node.abandoned_job(ANN, "double_fork", env=gitlab(1))
    for command in ("status", "sweep", "reap", "history"):
        assert "--all-users" in str(node.jobtrack(command))
        assert "--all-users" not in str(node.jobtrack(command, uid=BOB))
    assert "--all-users" not in str(node.jobtrack("reap", env=gitlab(2)))


def test_a_look_at_all_users_gives_no_verdict(node):
    node.start_job(ANN, "double_fork", env=gitlab(1))
    assert "clean" not in node.jobtrack("status", "--all-users").out.lower()
    node.abandoned_job(BOB, "double_fork", env=gitlab(2))
    dry_run = node.jobtrack("sweep", "--all-users", "--older-than=0", "--dry-run").out
    assert dry_run.startswith("jobtrack would kill 1 process.")
    assert dry_run.endswith("this is a dry run.\n")
