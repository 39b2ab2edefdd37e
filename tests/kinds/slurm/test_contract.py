"""What a reap does with recorded jobs, through each backend, on a real Slurm."""

import os
import shutil

import pytest

from tests.support.sandbox import NOBODY, wait_until

pytestmark = pytest.mark.usefixtures("backend")


def reap_jobs(box, *jobs, flags=(), **how):
    assert box.jobtrack("record-job", *jobs).code == 0
    return box.reap(*flags, **how)


def heterogeneous(slurm, *flags):
    return slurm.submit(*flags, "-n1", ":", "-n1", "--output=/dev/null")


def test_running_pending_held_hidden_and_finished_jobs(box, slurm):
    finished, neighbour = slurm.submit(script="true"), slurm.submit()
    jobs = [slurm.submit(*flags) for flags in [(), ("--begin=now+1hour",), ("--hold",), ("--hold", "-p", "hidden")]]
    slurm.wait_for(jobs[0]), slurm.wait_for(neighbour), slurm.wait_for(finished, None)

    result = reap_jobs(box, *jobs, finished, "9999999")

    assert result.code == 0
    assert slurm.queue() == {neighbour: "RUNNING"}
    assert result.outcomes("job") == dict.fromkeys(jobs, "ended") | {finished: "gone", "9999999": "gone"}
    assert [result.item(job)["detail"] for job in jobs[:2]] == ["was RUNNING", "was PENDING"]
    assert box.journals() == []
    assert box.reap().code == 0


def test_a_single_unknown_job_is_gone(box, slurm):
    assert reap_jobs(box, "9999999").outcomes("job") == {"9999999": "gone"}


def test_when_nothing_recorded_is_in_the_queue_nothing_is_cancelled(box, slurm):
    neighbour = slurm.submit("--hold")
    box.write("out/jobs.txt", f"9999999\n{int(neighbour) + 2**32}\nerror: limit {neighbour} reached\n")
    result = box.reap(env={"SCANCEL_USER": str(os.getuid())})
    assert result.code == 3
    assert list(slurm.queue()) == [neighbour]
    assert len(result.items(outcome="unknown")) == 2


def test_a_bare_jobs_txt_with_a_bad_line_is_reaped_in_every_form(box, slurm):
    jobs = [slurm.submit("--hold") for _ in range(4)]
    array = slurm.submit("--hold", "--array=1-9%2")
    lines = (
        f'Submitted batch job {jobs[0]} on cluster lab\r\nabc\r\n"{jobs[1]}" {jobs[2]};LAB\r\n{array}_[1-9%2] {jobs[3]}'
    )
    box.write("out/jobs.txt", lines.encode("utf-16"))
    result = box.reap()
    assert result.code == 3
    assert slurm.queue() == {}
    assert result.item(jobs[0])["evidence"] == "jobs.txt"
    assert result.items(outcome="unknown")[0]["id"].endswith("jobs.txt:2")


def test_a_whole_array_goes_with_its_running_and_waiting_tasks(box, slurm):
    array = slurm.submit("--array=0-19999%2")
    slurm.wait_for(f"{array}_1")
    assert reap_jobs(box, array).outcomes("job") == {array: "ended"}
    assert slurm.queue() == {}


@pytest.mark.parametrize("state", ["PENDING", "RUNNING"])
def test_only_the_named_tasks_of_an_array_go(box, slurm, state):
    left_by = {"2": [0, 1, 3], "0": [1, 2, 3], "[1-2%2]": [0, 3], "[1-3999999:2]": [0, 2], "9": [0, 1, 2, 3]}
    arrays = {tasks: slurm.submit("--array=0-3", *["--hold"] * (state == "PENDING")) for tasks in left_by}
    wait_until(lambda: list(slurm.queue().values()) == [state] * 20, 60)
    assert reap_jobs(box, *(f"{array}_{tasks}" for tasks, array in arrays.items())).code == 0
    assert slurm.queue() == {f"{array}_{task}": state for tasks, array in arrays.items() for task in left_by[tasks]}


def test_a_long_list_of_waiting_tasks_is_read_whole(box, slurm):
    tasks = [number * number for number in range(1, 60)]
    array = slurm.submit("--hold", "--array=" + ",".join(map(str, tasks)))
    assert reap_jobs(box, f"{array}_{tasks[-1]}").outcomes("job") == {f"{array}_{tasks[-1]}": "ended"}
    assert len(slurm.queue()) == len(tasks) - 1


def test_an_array_tasks_own_number_names_only_that_task(box, slurm):
    array = slurm.submit("--array=0-2")
    slurm.wait_for(f"{array}_2")
    own_number = slurm.call("squeue", "-h", "-j", f"{array}_0", "-O", "JobID")
    assert reap_jobs(box, own_number).code == 0
    assert sorted(slurm.queue()) == [f"{array}_1", f"{array}_2"]


def test_a_waiting_heterogeneous_job_goes_by_its_leader(box, slurm):
    jobs = [heterogeneous(slurm, "--hold") + suffix for suffix in ("", "+1")]
    assert reap_jobs(box, *jobs).outcomes("job") == dict.fromkeys(jobs, "ended")
    assert slurm.queue() == {}


def test_a_step_goes_and_its_job_stays(box, slurm):
    job = slurm.submit("-n2", script="srun -n1 --overlap sleep 600 & srun -n1 --overlap sleep 600 & sleep 600")

    def steps():
        return set(slurm.call("squeue", "-h", "-s", "-o", "%i").split()) - {f"{job}.batch"}

    wait_until(lambda: len(steps()) == 2)
    assert reap_jobs(box, f"{job}.0", f"{job}.7").outcomes("job") == {f"{job}.0": "ended", f"{job}.7": "gone"}
    assert steps() == {f"{job}.1"}
    assert slurm.queue() == {job: "RUNNING"}


def test_dependents_never_start(box, slurm):
    early = slurm.submit("--hold", script=f"touch {box.path}/started")
    jobs = [slurm.submit()]
    for _ in range(24):
        jobs.append(slurm.submit(f"--dependency=afterany:{jobs[-1]}", script=f"touch {box.path}/started"))
    slurm.call("scontrol", "update", f"job={early}", f"dependency=afterany:{jobs[0]}")
    slurm.call("scontrol", "release", early)
    slurm.wait_for(jobs[0])
    assert reap_jobs(box, early, *jobs).code == 0
    assert slurm.queue() == {}
    nodes = slurm.call("squeue", "-h", "-t", "all", "-j", ",".join([early, *jobs[1:]]), "-o", "%N")
    assert nodes == ""
    assert not (box.path / "started").exists()


@pytest.mark.root
def test_another_users_job_is_untouched_when_root_reaps(box, slurm):
    theirs, roots = slurm.submit("--hold", user=NOBODY), slurm.submit("--hold")
    assert reap_jobs(box, theirs).outcomes("job") == {theirs: "unknown"}
    box.jobtrack("spare", "--job", theirs)
    assert box.reap().code == 0
    shutil.rmtree(box.state)
    shutil.rmtree(box.output)
    os.chown(box.write("out/jobs.txt", f"{roots}\n"), NOBODY, NOBODY)
    assert box.reap().outcomes("job") == {roots: "unknown"}
    assert set(slurm.queue()) == {theirs, roots}
    (box.output / "jobs.txt").write_text(f"{theirs}\n")
    assert box.reap().code == 0
    assert list(slurm.queue()) == [roots]


def backdate(box, seconds):
    box.rewrite_journals(lambda record: record.update(time=record["time"] - seconds))


def test_an_id_that_a_restarted_slurm_has_reused_is_unknown_until_it_is_spared(box, own_slurm):
    job = own_slurm.submit("--hold")
    box.jobtrack("record-job", job)
    backdate(box, 600)
    with own_slurm.down(losing_state=True):
        pass
    assert own_slurm.submit("--hold") == job
    for result in (box.reap(), box.reap()):
        assert result.code == 3
        assert result.outcomes("job") == {job: "unknown"}
    box.jobtrack("spare", "--job", job)
    assert box.reap().code == 0
    assert list(own_slurm.queue()) == [job]


def test_a_little_clock_skew_and_a_requeue_do_not_disown_a_job(box, slurm):
    requeued = slurm.submit()
    box.jobtrack("record-job", requeued)
    backdate(box, 600)
    slurm.wait_for(requeued)
    slurm.call("scontrol", "requeue", requeued)
    slurm.wait_for(requeued, "PENDING")
    box.jobtrack("record-job", slurm.submit("--hold"))
    backdate(box, 30)
    assert box.reap().code == 0
    assert slurm.queue() == {}


def test_the_same_number_on_another_cluster_is_not_cancelled_here(box, slurm):
    job = slurm.submit("--hold")
    result = reap_jobs(box, f"{job};far", env={"JOBTRACK_SLURM_TRIES": "1"})
    assert result.code == 3
    assert result.outcomes("job") == {f"{job};far": "unknown"}
    assert list(slurm.queue()) == [job]


def test_the_users_own_slurm_variables_change_nothing(box, slurm):
    job = slurm.submit("--hold", "--job-name=a|b\nc,d\udcff", "--comment=x|y\nz")
    steering = {
        "SCANCEL_PARTITION": "hidden",
        "SCANCEL_INTERACTIVE": "1",
        "SCANCEL_STATE": "RUNNING",
        "SLURM_CLUSTERS": "x",
    }
    steering |= {
        "SQUEUE_STATES": "RUNNING",
        "SQUEUE_PARTITION": "hidden",
        "SQUEUE_FORMAT2": "name",
        "SLURM_TIME_FORMAT": "relative",
    }
    result = reap_jobs(box, job, env=steering)
    assert result.code == 0
    assert slurm.queue() == {}
    assert result.item(job)["name"] == "a|b\\nc,d\\xff"


def test_a_dry_run_and_a_spared_job_cancel_nothing(box, slurm):
    job, kept, array = slurm.submit("--hold"), slurm.submit("--hold"), slurm.submit("--hold", "--array=0-9")
    box.jobtrack("spare", "--job", kept), box.jobtrack("spare", "--job", f"{array}_4")
    planned = reap_jobs(box, job, kept, array, flags=["--dry-run"]).outcomes("job")
    assert planned == {job: "planned", kept: "spared", array: "planned"}
    assert len(slurm.queue()) == 12
    assert box.reap().code == 0
    assert set(slurm.queue()) == {kept, f"{array}_4"}


@pytest.mark.parametrize("own_slurm", [{"KillWait": 600}], indirect=True)
def test_a_job_that_stays_completing_remains_with_its_node(box, own_slurm):
    script = f"trap '' TERM; touch {box.path}/up; until [ -e {box.path}/down ]; do sleep 0.1; done"
    job = own_slurm.submit(script=script)
    wait_until((box.path / "up").exists)

    requested = reap_jobs(box, job, flags=["--no-wait"])
    assert requested.code == 0
    assert requested.outcomes("job") == {job: "requested"}
    assert len(box.journals()) == 1
    result = box.reap("--deadline", "2")
    assert result.code == 1
    assert result.item(job)["detail"] == "still COMPLETING on n1"

    (box.path / "down").touch()
    assert box.reap().code == 0


@pytest.mark.parametrize("fault", ["down", "frozen"])
def test_an_unwell_controller_gives_3_holds_up_no_process_and_the_next_reap_finishes(box, own_slurm, fault):
    job = own_slurm.submit("--hold")
    run = box.start_run("double_fork", env={"ROOT_SCRIPT": f"jobtrack record-job {job}"})
    with getattr(own_slurm, fault)():
        reaper = box.start(["jobtrack", "reap", "--deadline", "1h"], {"JOBTRACK_SLURM_TRIES": "999"})
        wait_until(lambda: not run.left())
        assert reaper.poll() is None
        reaper.kill()
        result = box.reap("--deadline", "2")
    assert result.code == 3
    assert result.outcomes("job") == {job: "unknown"}
    assert len(box.journals()) == 1
    assert box.reap().code == 0
    assert own_slurm.queue() == {}
    assert box.journals() == []


def test_a_slurm_conf_that_names_no_file_is_refused_at_once(box, slurm):
    result = reap_jobs(box, "12", env={"SLURM_CONF": "/nowhere/slurm.conf"}, timeout=30)
    assert result.code == 3
    assert "/nowhere/slurm.conf" in result.item(12)["detail"]


def test_reaps_own_job_goes_last_and_after_the_report(box, slurm):
    others = [slurm.submit("--hold") for _ in range(40)]
    script = f"jobtrack record-job $SLURM_JOB_ID {' '.join(others)}; jobtrack reap; sleep 600"
    box.run(["sbatch", "--output=report", "--wrap", script])
    wait_until(lambda: not slurm.queue(), 60)
    report = (box.path / "report").read_text()
    assert "jobtrack cancelled 40 Slurm jobs, and asked to end 1 Slurm job." in report
    assert "cancelled last" in report


def test_the_allocation_that_a_run_merely_ran_in_stays(box, slurm):
    workers = box.workers()
    root = " ".join(workers.root_command("api", "double_fork"))
    script = f"{root} & until [ -e {workers.folder}/double_fork.ready ]; do sleep 0.02; done"
    job = box.run(["sbatch", "--parsable", "--wrap", f"{script}; jobtrack reap; echo $? > code; sleep 600"]).out.strip()
    wait_until(lambda: (box.path / "code").exists() and (box.path / "code").read_text())
    assert (box.path / "code").read_text() == "0\n"
    assert workers.left() == set()
    assert slurm.queue() == {job: "RUNNING"}


def test_workers_that_outlive_their_job_are_ended_but_not_those_of_a_job_that_stays(box, slurm):
    inside = {name: box.workers() for name in ("recorded", "spared", "unrecorded")}
    submit = {
        name: f"sbatch --parsable --wrap '{' '.join(one.command('double_fork'))}; sleep 600'"
        for name, one in inside.items()
    }
    script = f"""{submit["recorded"]} | jobtrack record-job -; {submit["unrecorded"]}
        jobtrack spare --job $({submit["spared"]} | jobtrack record-job -)"""
    box.start_run(env={"ROOT_SCRIPT": script})
    pids = {name: one.pid("double_fork") for name, one in inside.items()}

    result = box.reap()

    outcomes = {name: result.item(pid, "process")["outcome"] for name, pid in pids.items()}
    assert outcomes == {"recorded": "ended", "spared": "spared", "unrecorded": "remains"}
    assert [bool(one.left()) for one in inside.values()] == [False, True, True]
    assert len(slurm.queue()) == 2
    assert result.code == 1


def test_a_job_that_is_recorded_during_the_teardown_is_cancelled_too(box, slurm):
    late = "sbatch --hold --wrap true | jobtrack record-job -; exit"
    box.start(["bash", "-c", f"jobtrack record-pid $$; trap '{late}' TERM; touch up; sleep 600 & wait"])
    wait_until((box.path / "up").exists)
    result = box.reap("--grace", "30")
    assert list(result.outcomes("job").values()) == ["ended"]
    assert slurm.queue() == {}


@pytest.mark.parametrize("spared", ["", "_1"], ids=["the array", "one task"])
def test_a_run_inside_a_task_of_a_spared_array_stays(box, slurm, spared):
    workers = box.workers()
    task = f"[ $SLURM_ARRAY_TASK_ID = 2 ] || {' '.join(workers.root_command('api', 'double_fork'))}"
    box.start_run(env={"ROOT_SCRIPT": f"sbatch --parsable --array=1-2 --wrap '{task}' | jobtrack record-job - > id"})
    workers.ready("root"), workers.ready("double_fork")
    array = (box.path / "id").read_text().strip()
    box.jobtrack("spare", "--job", array + spared)
    assert box.reap().code == 0
    assert workers.left() == {"double_fork"}
    assert slurm.queue() == {f"{array}_1": "RUNNING"}


def test_sparing_one_component_spares_the_heterogeneous_job(box, slurm):
    job = heterogeneous(slurm, "--hold")
    box.jobtrack("spare", "--job", f"{job}+1")
    assert reap_jobs(box, job).outcomes("job") == {job: "spared"}
    assert len(slurm.queue()) == 2


def test_no_wait_cancels_a_job_that_is_being_requeued(box, slurm):
    job = slurm.submit(script=f"trap '' TERM; touch {box.path}/up; while :; do sleep 0.1; done")
    wait_until((box.path / "up").exists)
    slurm.call("scontrol", "requeue", job)
    assert reap_jobs(box, job, flags=["--no-wait"]).code == 0
    wait_until(lambda: slurm.queue().get(job) != "COMPLETING")
    assert slurm.queue() == {}


def test_a_job_that_is_recorded_under_a_frozen_clock_is_still_the_runs(box, slurm):
    job = slurm.submit("--hold")
    box.python(f"import time; time.time = lambda: 0.0; from jobtrack import JobTracker; JobTracker.record_job({job})")
    assert box.reap().outcomes("job") == {job: "ended"}
    assert slurm.queue() == {}
