"""What scripts/demo runs."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.support import hangs, slurm
from tests.support.sandbox import Sandbox, gitlab, wait_until

CONFTEST = 'import subprocess\nsubprocess.run(["jobtrack", "record-pid"])\n'
ENGINE = """
    import os, pathlib, setproctitle, socket, sys, time
    if os.fork() == 0:
        setproctitle.setproctitle(sys.argv[1])
        server = socket.create_server(("127.0.0.1", 0)) if "Core" in sys.argv[1] else None
        pathlib.Path(f"{os.getpid()}.up").touch()
        time.sleep(600)
"""
TEST = """
    import pathlib, subprocess, sys, time

    def test_engine():
        for title in ("VLLM::EngineCore", "VLLM::Worker_TP0", "VLLM::Worker_TP1"):
            subprocess.run([sys.executable, "engine.py", title], start_new_session=True)
        for flags in {jobs}:
            subprocess.run(f"sbatch {{flags}} --wrap 'sleep 600' | jobtrack record-job -", shell=True)
        pathlib.Path("test.up").touch()
        time.sleep(600)
"""


def show_what_is_left(box, cluster):
    processes = {process.pid: title.strip() for process, title in box.command_lines().items() if "VLLM" in title}
    jobs = cluster.queue() if cluster else {}
    lines = [f"pid {pid}  {title}" for pid, title in processes.items()] + [
        f"job {job}  {state}" for job, state in jobs.items()
    ]
    print(*lines or ["nothing"], sep="\n")
    return len(lines)


def demonstrate(box, cluster):
    box.env |= gitlab(8812) | (cluster.env | {"PATH": box.env["PATH"]} if cluster else {})
    box.env["PYTEST_PLUGINS"] = "jobtrack.pytest_plugin"  # The sandbox keeps pytest from loading it by itself.
    box.env["JOBTRACK_GRACE"] = None
    box.write("conftest.py", CONFTEST), box.write("engine.py", ENGINE)
    box.write("test_engine.py", TEST.format(jobs=["-J train", "-J evaluate --hold"] if cluster else []))

    print("# A CI job runs pytest, whose test starts detached workers" + (" and Slurm jobs." if cluster else "."))
    job = box.start(["bash", "-c", "pytest -q; exit $?"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_until(lambda: len(list(box.path.glob("*.up"))) == 4)
    wait_until(lambda: not cluster or "RUNNING" in cluster.queue().values())

    print("# The job is cancelled: the runner sends SIGTERM to its process group. Left:")
    os.killpg(job.pid, signal.SIGTERM)
    job.wait()
    show_what_is_left(box, cluster)

    print("\n$ jobtrack reap")
    result = box.jobtrack("reap", env={"CI_JOB_STATUS": "canceled"})
    print(result.out_as_printed + result.err_as_printed)
    print("# Left:")
    return show_what_is_left(box, cluster) or result.code


def demonstrate_a_hang(box):
    hangs.write_job(box)
    print("\n# Another job hangs: three ranks wait in a collective for a fourth, which is stuck in loading.")
    print("\n$ jobtrack run --idle-timeout 5s -- pytest -q", flush=True)
    result = box.jobtrack("run", "--idle-timeout", "5s", "--", "pytest", "-q", env=gitlab(8813))
    print(f"{result.err_as_printed.lstrip()}# Exit {result.code}.")
    return result.code != 124


def main():
    if reason := slurm.missing():
        print(f"# No Slurm jobs in this demo: {reason}.")
    with contextlib.nullcontext() if reason else slurm.Cluster() as cluster, contextlib.closing(Sandbox()) as box:
        has_failed = demonstrate(box, cluster)
    with contextlib.closing(Sandbox()) as box:
        return demonstrate_a_hang(box) or has_failed


if __name__ == "__main__":
    sys.exit(main())
