"""A reap does not read the processes that were there before the run. No process of the run may pass for one of them."""

import re

import pytest

from jobtrack.linux import older, procfs
from tests.support.sandbox import NOBODY, alive

KINDS = ("double_fork", "early_child")
OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc"]
REAP_AND_LIST_READS = """
    import sys
    from jobtrack.cli import run_command
    sys.addaudithook(lambda event, arguments: event == "open" and print(arguments[0], file=sys.stderr))
    sys.argv[1:] = ["reap"]
    sys.exit(run_command())
"""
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


def test_only_the_range_that_has_changed_is_not_recognized(box):
    children = [box.start(["sleep", "600"]) for _ in range(48)]
    pids = sorted(child.pid for child in children)

    def listed():
        return {pid: inode for pid, inode in procfs.inodes().items() if pid in pids}

    fingerprint = older.fingerprint(listed())
    assert list(older.recognized(fingerprint, listed())) == pids
    (in_the_middle,) = [child for child in children if child.pid == pids[20]]
    in_the_middle.kill()
    in_the_middle.wait()
    assert list(older.recognized(fingerprint, listed())) == pids[:16] + pids[32:]


@pytest.mark.root
@pytest.mark.parametrize("same_proc", [True, False], ids=["the same /proc", "another mount of /proc"])
def test_older_processes_are_read_only_where_their_inodes_have_changed(box, same_proc):
    box.write("reap.py", REAP_AND_LIST_READS)
    script = f"""
        for _ in $(seq 40); do sleep 600 & done
        sleep 0.02  # Start times count in ticks.
        sleep 600 & root=$!
        jobtrack record-pid $root
        {"" if same_proc else "unshare --mount --mount-proc"} python reap.py
        [ ! -e /proc/$root ]
    """
    result = box.run([*OWN_PIDS, "bash", "-ec", script])
    read = set(map(int, re.findall(r"^/proc/(\d+)/stat$", result.err, re.MULTILINE)))
    crowd = set(range(3, 43))
    assert result.code == 0, result
    assert read & crowd == (set() if same_proc else crowd)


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


@pytest.mark.parametrize("fingerprint", [None, "1-4194304:0 9-1:x 1-2-3 -"], ids=["of an earlier release", "damaged"])
def test_without_a_usable_fingerprint_all_processes_are_read(box, fingerprint):
    def replace_fingerprint(record):
        if record["type"] == "run":
            del record["older"]
            record.update({"older": fingerprint} if fingerprint else {})

    run = box.start_run(*KINDS)
    box.rewrite_journals(replace_fingerprint)
    assert box.reap().code == 0
    assert run.left() == set()


def test_a_later_runs_fingerprint_hides_nothing_of_an_earlier_run(box):
    earlier, later = box.start_run(*KINDS), box.start_run(*KINDS)
    assert box.reap("--all").code == 0
    assert earlier.left() == set()
    assert later.left() == set()


@pytest.mark.root
def test_one_users_fingerprint_hides_nothing_of_another_users_run(box):
    box.folder("out/.jobtrack")
    box.output.chmod(0o777)
    theirs = box.start_run(user=NOBODY, env={"JOBTRACK_STATE_DIR": box.folder()})
    ours = box.start_run(*KINDS)
    of_everything = older.fingerprint(procfs.inodes())
    (journal,) = [path for path in box.journals(box.output / ".jobtrack") if path.stat().st_uid == NOBODY]
    journal.write_text(re.sub(r'"older":"[^"]*"', f'"older":"{of_everything}"', journal.read_text()))
    assert box.reap("--all").code == 0
    assert ours.left() == set()
    assert not alive(theirs.process.pid)
