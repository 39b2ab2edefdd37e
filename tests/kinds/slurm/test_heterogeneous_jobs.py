"""A heterogeneous job has an ID for each component, but the tasks of all of them have the leader's."""

import shlex
import shutil

import pytest

from tests.support.node_runs import epilog_recipe, left, node_script, wait_for
from tests.support.sandbox import RUN, gitlab, wait_until
from tests.support.slurm import HELD, version
from tests.support.three_nodes import NODES

pytestmark = [pytest.mark.root, pytest.mark.slurm]
SBATCH = "sbatch --parsable -o /dev/null -w node1 : -w node2 : -w node3"


@pytest.fixture
def cluster_with_epilog(start_cluster, box):
    return start_cluster(Epilog=epilog_recipe(box))


def batch_script(box, task):
    """Runs the task in the script itself, and as a step in the other components."""
    command = shlex.join(task)
    return box.write("job.sh", f"#!/bin/bash\n{command} &\nsrun --het-group=1,2 {command} &\nsleep 600\n")


def by_batch_script(box, task):
    return [*SBATCH.split(), batch_script(box, task)]


def by_srun(box, task):
    return ["srun", "-w", "node1", *task, ":", "-w", "node2", *task, ":", "-w", "node3", *task]


@pytest.mark.parametrize("launch", [by_batch_script, by_srun])
def test_a_reap_on_the_login_host_visits_every_component(box, cluster, launch):
    task, workers = node_script(box)
    script = f"{shlex.join(map(str, launch(box, task)))}; sleep 600"
    box.start([*cluster.on("login"), "jobtrack", "run", "--no-watch-shell", "--", "sh", "-c", script], gitlab(1))
    wait_for(workers)

    result = box.reap(via=cluster.on("login"), env=gitlab(1))

    assert result.code == 0, result
    assert left(workers) == dict.fromkeys(NODES, 0), result
    assert cluster.queue() == []


def test_a_component_that_is_over_is_unknown_by_name_and_the_others_are_visited(box, cluster):
    task, workers = node_script(box)
    command = shlex.join(task)
    steps = box.write("job.sh", f"#!/bin/bash\nfor n in 0 1 2; do srun --het-group=$n {command} & done\nsleep 600\n")
    job = box.run([*cluster.on("login"), *SBATCH.split(), steps], gitlab(1)).out.strip()
    wait_for(workers)
    cluster.call("scancel", f"{job}+1")
    wait_until(lambda: len(cluster.queue()) == 2)

    result = box.reap(via=cluster.on("login"), env=gitlab(1))

    (item,) = result.items(outcome="unknown")
    assert item["detail"] == f"node2 cannot be reached: its job {job} is over there. Reap on that node"
    assert left(workers) == {"node1": 0, "node2": 3, "node3": 0}
    assert len(cluster.queue()) == 2, "the job that the runs merely ran in stays"


@pytest.mark.parametrize("launch", [by_batch_script, by_srun])
def test_the_epilog_of_each_component_ends_what_the_job_left_on_its_node(box, cluster_with_epilog, launch):
    cluster = cluster_with_epilog
    task, workers = node_script(box)
    box.start([*cluster.on("login"), *launch(box, task)])
    wait_for(workers)
    job = cluster.queue()[0].partition("+")[0]
    other_task, neighbours = node_script(box, nodes=["node2"])
    box.start([*cluster.on("login"), "srun", "-w", "node2", *other_task])
    wait_for(neighbours)

    cluster.call("scancel", job)
    wait_until(lambda: len(cluster.queue()) == 1, 60)

    assert left(workers) == dict.fromkeys(NODES, 0)
    assert left(neighbours) == {"node2": 3}


def test_the_epilog_of_one_component_leaves_the_others_alone(box, cluster_with_epilog):
    """Its step is started from outside the job, and so knows only the leader's ID."""
    cluster = cluster_with_epilog
    if version(cluster.env["SLURM_CONF"]) < (21, 8):
        pytest.skip("this Slurm does not tell the epilog the leader's ID")
    task, workers = node_script(box, nodes=["node1", "node2"])
    job = box.run([*cluster.on("login"), *SBATCH.split(), "--wrap", f"({task[2]}); sleep 600"]).out.strip()
    wait_for({"node1": workers["node1"]})
    box.start([*cluster.on("login"), "srun", f"--jobid={job}", "--het-group=1", *task])
    wait_for(workers)

    cluster.call("scancel", f"{job}+1")
    wait_until(lambda: len(cluster.queue()) == 2, 60)

    assert left(workers) == {"node1": 3, "node2": 0}


def test_what_a_component_submits_around_the_stand_ins_is_found_by_its_session(box, cluster):
    submit = f"env -i SLURM_CONF=$SLURM_CONF {shutil.which('sbatch')} {HELD}; touch submitted; sleep 600"
    driver = box.write("driver.sh", f"#!/bin/sh\nsrun --het-group=1 sh -c '{submit}'\n")
    script = f"{SBATCH} {driver}; until [ -e submitted ]; do sleep 0.02; done"
    result = box.run([*cluster.on("login"), *RUN, "sh", "-c", script])
    assert result.code == 0, result
    assert cluster.queue() == [], result


def test_sparing_a_component_by_its_own_id_spares_the_runs_on_all_nodes(box, cluster):
    task, workers = node_script(box)
    script = f"{shlex.join(by_srun(box, task))}; sleep 600"
    box.start([*cluster.on("login"), "jobtrack", "run", "--no-watch-shell", "--", "sh", "-c", script], gitlab(1))
    wait_for(workers)
    component = cluster.call("squeue", "-h", "-w", "node2", "-O", "JobID")
    box.jobtrack("spare", "--job", component, via=cluster.on("login"), env=gitlab(1))

    result = box.reap("--dry-run", via=cluster.on("login"), env=gitlab(1))

    assert set(result.outcomes("job").values()) == {"spared"}
    assert {item["host"] for item in result.items("process", "spared")} == set(NODES)
    assert {item["host"] for item in result.items("process", "planned")} == {"login"}
