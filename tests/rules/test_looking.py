"""A look changes nothing."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.sandbox import JOB_SHELL, PROGRAMS, RUN, alive, gitlab, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
DAEMON = [sys.executable, str(PROGRAMS / "daemon.py")]


def pid_in(path):
    return int(wait_until(lambda: path.exists() and path.read_text()))


def limits_of(pid):
    """The mark is among them."""
    return Path(f"/proc/{pid}/limits").read_text()


def files_in(box):
    return {path: path.is_file() and path.read_bytes() for path in box.path.rglob("*")}


@pytest.mark.parametrize("state", ["running", "abandoned"])
def test_status_who_and_dry_runs_leave_every_thing_mark_and_file_as_it_was(box, state):
    segment, scratch = box.folder("shm") / "nccl-a", box.path / "work/scratch"
    script = [
        f"tmux -S {box.path}/tmux.sock new-session -dP -F '#{{pid}}' sleep 600 >{box.path}/tmux.pid",
        f"env -u WORKER_OPENS {' '.join(DAEMON)} serve {box.path}",
        "mkdir scratch",
        "jobtrack record-path scratch",
        "jobtrack defer -- touch undone",
    ]
    job = gitlab(1, CI_PROJECT_DIR=scratch.parent)
    env = job | {"ROOT_SCRIPT": "\n".join(script), "WORKER_OPENS": segment}
    run = box.start_run("listening", via=JOB_SHELL, env=env, cwd=box.folder("work"))
    worker, port = map(int, run.ready("listening").split())
    # Both are shared: tmux by its name, and the other because a neighbour uses it.
    daemons = [pid_in(box.path / "tmux.pid"), pid_in(box.path / "daemon.pid")]
    box.start([*RUN, *DAEMON, "use", box.path], gitlab(2))
    pid_in(box.path / "work.pid")
    wait_until(lambda: box.records("guarded"))
    if state == "abandoned":
        run.kill_root()
    processes = [run.pid("root"), worker, *daemons]
    limits, files = list(map(limits_of, processes)), files_in(box)

    looks = [
        (["status"], {}),
        (["who", "--port", port], {}),
        *((["who", daemon], {}) for daemon in daemons),
        (["reap", "--dry-run", "--all"], {}),
        (["reap", "--dry-run", "--port", port], {}),
        (["sweep", "--dry-run", "--older-than=0"], {}),
        (["reap", "--dry-run"], job),
    ]
    for words, its_env in looks:
        result = box.jobtrack(*words, "--json", env=its_env)
        assert result.code == 0, result
        assert all(map(alive, processes)), words
        assert list(map(limits_of, processes)) == limits, words
        assert files_in(box) == files, words

    # All of that was at stake: a real reap changes it.
    assert {item["kind"] for item in result.items(outcome="planned")} == {"process", "shm", "path", "command"}
    box.reap(env=job)
    assert not alive(worker)
    assert not segment.exists()
    assert (scratch.parent / "undone").exists()
    assert all(limits_of(daemon) not in limits for daemon in daemons)
