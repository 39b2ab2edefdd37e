"""Runs on other hosts, in a cluster where no host sees another's processes."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.sandbox import CHECKOUT, Workers, gitlab, wait_until
from tests.support.slurm import HELD
from tests.support.three_nodes import NODES, ThreeNodes

pytestmark = [pytest.mark.root, pytest.mark.slurm]
KINDS = ("double_fork", "emptied_environment", "ignores_sigterm")


@pytest.fixture
def cluster(slurm_installed, box):
    with ThreeNodes() as nodes:
        box.env["SLURM_CONF"] = nodes.env["SLURM_CONF"]
        yield nodes


def node_script(box, how="api"):
    """What to run on each node, and the workers that this leaves there."""
    folder = box.folder()
    workers = {node: Workers(box.folder(f"{folder.name}/{node}")) for node in NODES}
    root = " ".join(Workers(folder / "$SLURMD_NODENAME").root_command(how, *KINDS))
    return ["bash", "-c", f"exec {root} >/dev/null 2>&1"], workers


def wait_for(workers):
    for one in workers.values():
        for kind in ("root", *KINDS):
            one.ready(kind)


def left(workers):
    return {node: len(one.left()) for node, one in workers.items()}


def test_of_two_runs_that_span_the_nodes_one_is_reaped_and_the_other_is_whole(box, cluster):
    runs = {}
    for job in (1, 2):
        task, runs[job] = node_script(box)
        box.start(
            [*cluster.on("login"), "jobtrack", "run", "--no-watch-shell", "--", "srun", "-N3", *task], gitlab(job)
        )
        wait_for(runs[job])

    planned = box.reap("--dry-run", via=cluster.on("login"), env=gitlab(1))
    assert {item["host"] for item in planned.items("process", "planned")} == {"login", *NODES}
    result = box.reap(via=cluster.on("login"), env=gitlab(1))

    assert result.code == 0, result
    assert left(runs[1]) == dict.fromkeys(NODES, 0), result
    assert left(runs[2]) == dict.fromkeys(NODES, 3), result
    assert len(cluster.queue()) == 1


def test_after_script_on_the_login_node_reaps_a_pytest_that_is_all_of_its_job(box, cluster):
    task, workers = node_script(box)
    submitted = box.run([*cluster.on("login"), "sbatch", "-w", "node2", "--wrap", task[2]], gitlab(1))
    box.jobtrack("record-job", submitted.out, via=cluster.on("login"), env=gitlab(1))
    wait_for({"node2": workers["node2"]})

    result = box.reap(via=cluster.on("login"), env=gitlab(1))

    assert result.code == 0, result
    assert workers["node2"].left() == set(), result
    assert cluster.queue() == [], result
    assert {item["host"] for item in result.items("process", "ended")} == {"node2"}
    assert box.journals() == []


def test_only_the_recording_node_is_visited_and_the_allocation_stays(box, cluster, wrapped):
    task, workers = node_script(box)
    box.run([*cluster.on("login"), "sbatch", "-N3", "--wrap", f"({task[2]}); sleep 600"], gitlab(1))
    wait_for({"node1": workers["node1"]})
    wrapped("srun", f'echo "$@" >> {box.path}/visits; exec $real "$@"')
    result = box.reap(via=cluster.on("login"), env=gitlab(1))
    (visit,) = (box.path / "visits").read_text().splitlines()
    assert result.code == 0
    assert workers["node1"].left() == set()
    assert len(cluster.queue()) == 1
    assert "--nodelist=node1" in visit


def test_a_node_whose_job_is_over_is_unknown_by_name(box, cluster):
    task, workers = node_script(box)
    box.start([*cluster.on("login"), "srun", "-w", "node3", *task], gitlab(1))
    wait_for({"node3": workers["node3"]})
    cluster.call("scancel", *cluster.queue())
    wait_until(lambda: not cluster.queue())

    result = box.reap(via=cluster.on("login"), env=gitlab(1))

    (item,) = result.items(outcome="unknown")
    assert result.code == 3
    assert "node3 cannot be reached" in item["detail"]
    assert workers["node3"].left()
    assert box.reap(via=cluster.on("node3"), env=gitlab(1)).code == 0
    assert workers["node3"].left() == set()
    assert box.reap(via=cluster.on("login"), env=gitlab(1)).code == 0


def test_a_frozen_node_holds_up_neither_the_others_nor_the_deadline(box, cluster):
    task, workers = node_script(box, "command")
    box.start([*cluster.on("login"), "srun", "-N3", "bash", "-c", f"({task[2]}); sleep 600"], gitlab(1))
    wait_for(workers)
    node2 = box.run([*cluster.on("node2"), "cat", cluster.folder / "node2.pid"]).out.strip()
    box.run([*cluster.on("node2"), "bash", "-c", f"kill -{int(signal.SIGSTOP)} {node2}"])
    result = box.reap("--deadline", "9", via=cluster.on("login"), env=gitlab(1), timeout=30)
    assert result.code == 3
    assert left(workers) == {"node1": 0, "node2": 3, "node3": 0}
    assert [item["host"] for item in result.items(outcome="unknown")] == ["node2"]


def test_the_epilog_recipe_ends_just_that_jobs_leftovers_on_each_node(box, slurm_installed):
    # The recipe reads the ledger in the user's home, which for this test must be the sandbox's.
    program = box.write(
        "jobtrack", f'#!/bin/sh\nJOBTRACK_STATE_DIR={box.state} exec {Path(sys.executable).parent}/jobtrack "$@"\n'
    )
    recipe = shutil.copy(CHECKOUT / "docs/recipes/epilog.sh", box.path / "epilog.sh")
    recipe.write_text(recipe.read_text().replace("/usr/local/bin/jobtrack", str(program)).replace("5s", "0.5s"))
    os.chmod(program, 0o755)
    with ThreeNodes(Epilog=recipe) as cluster:
        box.env["SLURM_CONF"] = cluster.env["SLURM_CONF"]
        runs = {}
        for name, how in [("tracked", "api"), ("untracked", "none"), ("neighbour", "api")]:
            task, runs[name] = node_script(box, how)
            box.start([*cluster.on("login"), "srun", "-N3", "-J", name, *task])
            wait_for(runs[name])

        cluster.call("scancel", "--name=tracked"), cluster.call("scancel", "--name=untracked")
        wait_until(lambda: len(cluster.queue()) == 1, 60)

        assert left(runs["tracked"]) == dict.fromkeys(NODES, 0)
        assert left(runs["neighbour"]) == dict.fromkeys(NODES, 3)
        assert [one.left() for one in runs["untracked"].values()] == [{"emptied_environment"}] * 3


def test_what_a_job_submits_around_the_stand_ins_is_found_by_its_session_on_the_node(box, cluster):
    driver = box.write("driver.sh", f"#!/bin/sh\n{shutil.which('sbatch')} {HELD}\ntouch submitted\nsleep 600\n")
    script = f"sbatch -w node2 -o /dev/null {driver}; until [ -e go ]; do sleep 0.02; done"
    run = box.start([*cluster.on("login"), "jobtrack", "run", "--", "sh", "-c", script])
    wait_until((box.path / "submitted").exists)
    neighbour = cluster.call("sbatch", "--parsable", *HELD.split())
    (box.path / "go").touch()
    assert run.wait() == 0
    assert cluster.queue() == [neighbour]
