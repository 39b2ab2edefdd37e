"""No process of the run may pass for one that was there before it."""

import pytest

OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc"]
END_THE_OLD_ONE = "kill $old; while [ -e /proc/$old ]; do :; done; sleep 0.01"
# The worker has only the variable. Afterwards the PID counter is where it was, as after a full circle.
TAKE_A_PID = """
    counter=/proc/sys/kernel/ns_last_pid
    read before <$counter
    echo $(($1 - 1)) >$counter
    prlimit --locks=unlimited setsid sleep 600 >/dev/null 2>&1 &
    echo $before >$counter
    [ $! = $1 ]
    until [ "$(cat /proc/$1/comm)" = sleep ]; do :; done
"""


@pytest.mark.root
@pytest.mark.parametrize(
    "free_the_pid",
    [END_THE_OLD_ONE, "old=$gap"],
    ids=["an older process's PID", "a free PID between theirs"],
)
def test_a_worker_with_a_pid_among_those_of_older_processes_is_ended(box, free_the_pid):
    box.write("take.sh", TAKE_A_PID)
    box.write("job.sh", f"{free_the_pid}\nbash -e take.sh $old\necho $old >worker")
    script = """
        sleep 600 & export old=$!
        true & export gap=$!
        wait $gap
        sleep 600 & neighbour=$!
        sleep 0.02  # Start times count in ticks.
        python -c 'import os, jobtrack; jobtrack.JobTracker.record_pid(); os.system("bash -e job.sh")'
        jobtrack reap --json
        kill -0 $neighbour
    """
    result = box.run([*OWN_PIDS, "bash", "-ec", script])
    worker = (box.path / "worker").read_text().strip()
    assert result.code == 0, result
    assert result.item(worker)["outcome"] == "ended"


@pytest.mark.root
def test_run_ends_a_worker_that_has_the_pid_of_an_older_process(box):
    box.write("take.sh", TAKE_A_PID)
    box.write("job.sh", f"{END_THE_OLD_ONE}\nbash -e take.sh $old")
    script = """
        sleep 600 & export old=$!
        jobtrack run -- bash -e job.sh
        [ ! -e /proc/$old ]
    """
    result = box.run([*OWN_PIDS, "bash", "-ec", script])
    assert result.code == 0, result


def test_a_journal_with_the_fingerprint_that_0_2_0_wrote_is_reaped(box):
    def add_fingerprint(record):
        if record["type"] == "run":
            record["older"] = "1-412:9f4ed602c995504a 413-977:73f2cca94b07db21"

    run = box.start_run("double_fork", "early_child")
    box.rewrite_journals(add_fingerprint)
    assert box.reap().code == 0
    assert run.left() == set()
