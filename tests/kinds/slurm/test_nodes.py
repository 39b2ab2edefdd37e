"""Runs on other hosts, in a cluster where no host sees another's processes."""

import shutil
import signal
import sys

import pytest

from tests.support.hangs import innermost, write_job
from tests.support.node_runs import epilog_recipe, left, node_script, wait_for
from tests.support.sandbox import gitlab, wait_until
from tests.support.slurm import HELD, version
from tests.support.three_nodes import NODES

pytestmark = [pytest.mark.root, pytest.mark.slurm]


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
    wrapped("srun", f'[ $1 = --version ] || echo "$@" >> {box.path}/visits; exec $real "$@"')
    result = box.reap(via=cluster.on("login"), env=gitlab(1))
    (visit,) = (box.path / "visits").read_text().splitlines()
    assert result.code == 0
    assert workers["node1"].left() == set()
    assert len(cluster.queue()) == 1
    assert "--nodelist=node1" in visit


@pytest.mark.parametrize("claimed_release", ["", "21.08.5"], ids=["as installed", "as before 22.05"])
def test_a_node_is_visited_while_a_step_holds_all_its_memory_and_gpus(box, start_cluster, wrapped, claimed_release):
    cluster = start_cluster(SelectTypeParameters="CR_CPU_Memory")
    task, workers = node_script(box, nodes=["node2"])
    box.start([*cluster.on("login"), "srun", "-w", "node2", "-c4", "--mem=1000", "--gres=gpu:1", *task], gitlab(1))
    wait_for(workers)
    is_old = bool(claimed_release) or version(cluster.env["SLURM_CONF"]) < (22, 5)
    claim = f"[ $1 != --version ] || exec echo slurm {claimed_release}" if claimed_release else ""
    wrapped("srun", f'{claim}\necho "$@" >> {box.path}/calls; exec $real "$@"')

    result = box.reap(via=cluster.on("login"), env=gitlab(1))

    assert result.code == 0, result
    assert left(workers) == {"node2": 0}
    assert ("--mem=0 --gres=none" in (box.path / "calls").read_text()) is is_old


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


def test_the_epilog_recipe_ends_just_that_jobs_leftovers_on_each_node(box, start_cluster):
    cluster = start_cluster(Epilog=epilog_recipe(box))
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


def test_what_a_job_submits_from_a_node_that_lacks_the_stand_ins_is_captured(box, cluster):
    """The nodes share this host's disk, so the job deletes the folder."""
    box.write("job.sh", f"#!/bin/sh\nrm -r {box.path}/local/*; setsid -w sbatch {HELD}\n")
    result = box.run([*cluster.on("login"), "jobtrack", "run", "--", "sbatch", "--wait", "-w", "node2", "job.sh"])
    assert "cancelled 1 Slurm job" in result.err
    assert "(submitted by this run)" in result.err
    assert cluster.queue() == []


def test_the_stacks_of_a_run_on_another_node_are_shown(box, cluster):
    write_job(box)
    rank = f"jobtrack record-pid --no-guard $$; RANK=3 {sys.executable} rank.py"
    submitted = box.run([*cluster.on("login"), "sbatch", "-w", "node2", "--wrap", rank], gitlab(1))
    box.jobtrack("record-job", submitted.out, via=cluster.on("login"), env=gitlab(1))
    wait_until(lambda: list(box.path.glob("*.up")))

    live = box.jobtrack("status", "--stacks", "--json", via=cluster.on("login"))
    ended = box.reap(via=cluster.on("login"), env=gitlab(1, CI_JOB_STATUS="canceled"))

    for found in (live.json["whereabouts"], ended.json["whereabouts"]):
        assert innermost([one for one in found if one["host"] == "node2"]) == ["load_weights"]
        assert [one["nodes"] for one in found if one["kind"] == "job"] == ["node2"]
    assert ended.code == 0, ended
