"""Only the run's unused IPC segments leave /dev/shm."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.live_run import LiveRun
from tests.support.sandbox import NOBODY, gitlab, squeezed

NAMES = {
    "vLLM": "vllm_shm_",
    "vLLM's object store": "VLLM_OBJECT_STORAGE_SHM_BUFFER_",
    "SGLang": "sgl_shm_mm_",
    "SGLang's tokenizers": "multi_tokenizer_args_",
    "CUDA": "cuda.shm.0.",
    "Open MPI 4": "vader_segment.host.",
    "Open MPI 5": "sm_segment.host.",
    "joblib": "sem.loky-",
}


@pytest.fixture
def segment(box):
    """Gives new names in the directory that the box has in place of /dev/shm."""
    folder = box.folder("shm")
    return lambda prefix: folder / f"{prefix}{uuid.uuid4().hex}"


@pytest.fixture
def semaphore(box):
    """The C library knows no other place for it than the real /dev/shm."""
    del box.env["JOBTRACK_SHM_DIR"]
    path = Path(f"/dev/shm/sem.mp-{uuid.uuid4().hex}")
    yield path
    path.unlink(missing_ok=True)


def opening(*paths):
    return {"WORKER_OPENS": ":".join(map(str, paths))}


def test_known_names_made_during_the_run_go_and_all_else_stays(box, segment):
    leaked = [segment(prefix) for prefix in ("nccl-", "torch_1_", "psm_", "sem.mp-", *NAMES.values())]
    older, shared, weights, unrelated = segment("nccl-"), segment("nccl-"), segment("weights-"), segment("nccl-")
    older.touch()
    box.start_run(how="none")  # So that some time has passed.
    box.start_run("double_fork", env=opening(*leaked, older, shared, weights))
    older.write_bytes(older.read_bytes() + b"written during the run")
    unrelated.touch()
    box.start_run("plain_child", how="none", env=opening(shared))
    assert len(box.reap("--dry-run").items("shm", "planned")) == len(leaked)
    assert all(map(Path.exists, leaked))

    result = box.reap()

    kept = dict.fromkeys(map(str, (older, shared, weights)), "spared")
    assert result.code == 0
    assert result.outcomes("shm") == dict.fromkeys(map(str, leaked), "ended") | kept | {str(unrelated): "untracked"}
    assert not any(map(Path.exists, leaked))
    assert all(map(Path.exists, (older, shared, weights, unrelated)))


def test_a_spared_segment_stays(box, segment):
    path = segment("torch_")
    script = f"exec 3>{path}; sleep 600 & jobtrack spare --path {path}"
    assert box.jobtrack("run", "--", "bash", "-ec", script).code == 0
    assert path.exists()


@pytest.mark.parametrize("sparer", [{}, gitlab(2)], ids=["by hand", "by another job"])
def test_anyone_can_spare_a_segment_that_a_run_holds(box, segment, sparer):
    path = segment("psm_")
    box.start_run("double_fork", env=gitlab(1) | opening(path))
    assert box.jobtrack("spare", "--path", path, env=sparer).code == 0
    assert "spared on request" in box.reap(env=gitlab(1)).item(path)["detail"]
    assert path.exists()


def test_a_segment_that_another_live_run_has_recorded_stays(box, segment):
    path = segment("psm_")
    box.start_run("double_fork", env=gitlab(1) | opening(path))
    LiveRun(box, gitlab(2), [f"jobtrack record-path {path}"])
    assert "has recorded it too" in box.reap(env=gitlab(1)).item(path)["detail"]
    assert path.exists()


def test_the_jobs_reap_names_the_files_that_an_earlier_one_has_left(box, segment):
    weights = segment("weights-")
    script = f"exec 3>{weights}; sleep 600 & mkdir own; jobtrack record-path own; rmdir own; mkdir own"
    box.jobtrack("run", "--", "bash", "-ec", script, env=gitlab(1))
    report = squeezed(box.jobtrack("reap", env=gitlab(1)).out)
    assert f"spared  shm {weights}" in report
    assert f"not ours  path {box.path}/own" in report


def test_joblibs_folder_goes_with_its_last_segment(box, segment):
    folder = segment("joblib_memmapping_folder_")
    script = f"jobtrack record-pid $$; mkdir {folder}; exec 3>{folder}/array.pkl; echo; exec sleep 600"
    box.start(["bash", "-c", script], stdout=subprocess.PIPE).stdout.readline()
    assert box.reap().outcomes("shm") == {f"{folder}/array.pkl": "ended"}
    assert not folder.exists()


@pytest.mark.parametrize("names", ["other-*, plasma-*,", " /plasma-*\r\n"])
def test_a_variable_adds_names(box, segment, names):
    added, usual, weights = segment("plasma-"), segment("nccl-"), segment("weights-")
    box.start_run("double_fork", env=opening(added, usual, weights))
    result = box.reap(env={"JOBTRACK_SHM_NAMES": names})
    assert result.outcomes("shm") == {str(added): "ended", str(usual): "ended", str(weights): "spared"}


def test_a_pattern_is_no_proof(box, segment):
    older, unused = segment("weights-"), segment("weights-")
    older.touch()
    box.start_run(how="none")  # So that some time has passed.
    box.start_run("double_fork", env=opening(older))
    unused.touch()
    assert box.reap(env={"JOBTRACK_SHM_NAMES": "*"}).code == 0
    assert older.exists()
    assert unused.exists()


def test_what_stays_is_named_with_its_size(box, segment):
    weights, unused = segment("weights-"), segment("psm_")
    box.start_run("double_fork", env=opening(weights))
    os.truncate(weights, 3 << 30)
    unused.write_bytes(b"x" * 2048)
    shown = box.jobtrack("reap", "--dry-run").out
    assert f"{weights}  3 GiB" in shown
    assert f"{unused}  2 KiB" in shown

    result = box.reap("--fail-on-leak")
    assert {item["id"]: item["memory"] for item in result.items("shm")} == {str(weights): 3 << 30, str(unused): 2048}
    assert weights.exists()
    assert unused.exists()


def test_what_is_older_than_the_run_or_in_use_or_podmans_is_not_named(box, segment):
    segment("psm_").touch()
    box.start_run(how="none")  # So that some time has passed.
    box.start_run("double_fork")
    box.start_run("plain_child", how="none", env=opening(segment("psm_")))
    segment("libpod_rootless_lock_").touch()
    assert box.reap().items("shm") == []


def test_a_segment_that_is_only_mapped_under_another_name_is_found(box, semaphore):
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
    assert box.reap().item(semaphore)["outcome"] == "ended"
    assert not semaphore.exists()


@pytest.mark.root
def test_another_users_segment_stays(box, segment):
    theirs = segment("nccl-")
    box.start_run("double_fork", env=opening(theirs))
    os.chown(theirs, NOBODY, NOBODY)
    assert box.reap().outcomes("shm") == {str(theirs): "spared"}
    assert theirs.exists()
