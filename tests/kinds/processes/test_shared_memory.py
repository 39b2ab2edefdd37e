"""Only the run's unused IPC segments leave /dev/shm."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.sandbox import NOBODY


@pytest.fixture
def segment():
    made = []

    def name(prefix):
        made.append(Path(f"/dev/shm/{prefix}{uuid.uuid4().hex}"))
        return made[-1]

    yield name
    for path in made:
        path.unlink(missing_ok=True)


def opening(*paths):
    return {"WORKER_OPENS": ":".join(map(str, paths))}


def test_known_names_made_during_the_run_go_and_all_else_stays(box, segment):
    leaked = [segment(prefix) for prefix in ("nccl-", "torch_1_", "psm_", "sem.mp-")]
    older, shared, weights, unrelated = segment("nccl-"), segment("nccl-"), segment("weights-"), segment("nccl-")
    older.touch()
    box.start_run(how="none")  # So that some time has passed.
    box.start_run("double_fork", env=opening(*leaked, older, shared, weights))
    older.write_bytes(older.read_bytes() + b"written during the run")
    unrelated.touch()
    box.start_run("plain_child", how="none", env=opening(shared))
    assert len(box.reap("--dry-run").items("shm", "planned")) == 4
    assert all(map(Path.exists, leaked))

    result = box.reap()

    kept = dict.fromkeys(map(str, (older, shared, weights)), "spared")
    assert result.code == 0
    assert result.outcomes("shm") == dict.fromkeys(map(str, leaked), "ended") | kept
    assert not any(map(Path.exists, leaked))
    assert all(map(Path.exists, (older, shared, weights, unrelated)))


def test_a_segment_that_is_only_mapped_under_another_name_is_found(box, segment):
    semaphore = segment("sem.mp-")
    code = f"""
        import ctypes, os, time
        from jobtrack import JobTracker
        JobTracker.record_pid()
        ctypes.CDLL(None).sem_open(b"/{semaphore.name[4:]}", os.O_CREAT, 0o600, 1)
        print(flush=True)
        time.sleep(600)
    """
    box.start([sys.executable, box.write("job.py", code)], stdout=subprocess.PIPE).stdout.readline()
    assert semaphore.exists()
    assert box.reap().outcomes("shm") == {str(semaphore): "ended"}
    assert not semaphore.exists()


@pytest.mark.root
def test_another_users_segment_stays(box, segment):
    theirs = segment("nccl-")
    box.start_run("double_fork", env=opening(theirs))
    os.chown(theirs, NOBODY, NOBODY)
    assert box.reap().outcomes("shm") == {str(theirs): "spared"}
    assert theirs.exists()
