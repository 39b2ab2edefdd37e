"""The text, the JSON and the JUnit file, to the letter. Programs and people rely on all three."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.golden import with_placeholders
from tests.support.gpus import GIB
from tests.support.sandbox import PROGRAMS, Workers, gitlab

# A test that runs at the same time must not pass for this job's after_script.
SERVER = f"gitlab{os.getpid()}.example"
JOB = gitlab(8812, CI_JOB_STATUS="canceled", CI_SERVER_HOST=SERVER, JOBTRACK_NO_STACKS="1")
OUTCOMES = ("ended", "gone", "requested", "planned", "spared", "not_ours", "untracked", "remains", "unknown")


def transcript(result, patterns):
    text, patterns = result.out, {r'"user": "[^"]+"': '"user": "USER"'} | patterns
    if text.startswith("{"):
        text = json.dumps(result.json, indent=1) + "\n"
    return with_placeholders(f"{text}{result.err}[exit {result.code}]\n", patterns)


@pytest.fixture
def cancelled_job(box, gpus, slurm):
    """A CI job whose root was killed, beside another job's run. Gives the patterns for all that varies."""
    segment = box.folder("shm") / "nccl-SEGMENT"
    program = [sys.executable, PROGRAMS / "named_workers.py", segment]
    root = box.start(program, JOB | gpus.add_card(), stdout=subprocess.PIPE)
    facts = json.loads(root.stdout.readline())
    (run,) = [journal.name[:15] for journal in box.journals()]
    gpus.add_client(Workers(box.path), "engine", 70 * GIB, pid=facts["engine"])
    jobs = {"held": slurm.submit("--hold", "-J", "train"), "kept": slurm.submit("--hold", "-J", "nightly")}
    in_run = JOB | {"JOBTRACK_RUN": run}
    box.jobtrack("record-job", *jobs.values(), "9999999", env=in_run)
    box.jobtrack("spare", "--job", jobs["kept"], env=in_run)
    box.jobtrack("spare", "--pid", facts["cache"], env=in_run)
    with (box.output / "jobs.txt").open("a") as lines:
        lines.write("sbatch: error\n")
    root.kill()
    root.wait()
    neighbour = box.start(["sleep", "600"])
    box.jobtrack("record-pid", neighbour.pid, env=gitlab(8813, JOBTRACK_STATE_DIR=box.folder()))
    (other_run,) = {journal.name[:15] for journal in box.journals(box.output / ".jobtrack")} - {run}

    port = facts.pop("port")
    patterns = {re.escape(str(segment)): "/dev/shm/nccl-SEGMENT", re.escape(str(box.path)): "/BOX"}
    patterns |= {SERVER: "gitlab.example"}
    patterns |= {f"{run}|{run[:8]}": "RUN", f"{other_run}|{other_run[:8]}": "OTHER_RUN"}
    patterns |= {rf"\b{re.escape(os.uname().nodename)}\b": "HOST", rf"(port |\[\s+){port}\b": r"\1PORT"}
    for name, job in jobs.items():
        patterns[rf"job {job} +"] = f"job {name.upper()}  "
        patterns[rf'("job",\s+"id": )"{job}"'] = rf'\1"{name.upper()}"'
    for name, pid in (facts | {"neighbour": neighbour.pid}).items():
        patterns[rf"pid {pid} +"] = f"pid {name.upper()}  "
        patterns[rf'(pid |"pid": |"process",\s+"id": "){pid}\b'] = rf"\1{name.upper()}"
    return patterns


def test_the_looks_at_a_cancelled_job_and_then_its_reap(box, golden, cancelled_job):
    varying = {r'"id": "\d+"': '"id": "PID"', r'"age": [\d.]+': '"age": AGE'}
    golden.check("who.json", transcript(box.jobtrack("who", "--json"), cancelled_job | varying))
    for flags, name in [
        ("--dry-run", "dry-run.txt"),
        ("--dry-run --json", "dry-run.json"),
        ("--junit leaks.xml", "reap.txt"),
    ]:
        golden.check(name, transcript(box.jobtrack("reap", *flags.split(), env=JOB), cancelled_job))
    golden.check("reap.xml", with_placeholders((box.path / "leaks.xml").read_text(), cancelled_job))


def test_the_json_of_a_cancelled_jobs_reap(box, golden, cancelled_job):
    golden.check("reap.json", transcript(box.reap(env=JOB), cancelled_job))


@pytest.fixture
def every_outcome(box):
    """A run on another host, whose guard has written down an item of each kind and outcome."""
    run = "73f2cca94b00000"
    items = [{"kind": "process", "id": "7", "outcome": outcome, "evidence": "marked"} for outcome in OUTCOMES]
    items += [{"kind": kind, "id": "1", "outcome": "ended", "evidence": "any"} for kind in ("job", "gpu", "shm")]
    items[0] |= {"name": "engine", "test": "test_a.py::test_b", "ports": [80, 81], "host": "gpu08", "detail": "SIGKILL"}
    items[0] |= {"gpus": [{"gpu": "0", "memory": 3 * GIB}, {"gpu": "1"}], "run": run}
    items[-2] |= {"memory": 1536, "pids": [7]}
    frames = [{"function": "all_reduce", "file": "/src/rank.py", "line": 8}]
    where = [
        {"kind": "process", "id": "7", "name": "engine", "state": "S", "waits_for": "do_poll", "host": "gpu08"}
        | {"rank": "3", "threads": [{"frames": frames, "is_main": True}]},
        {"kind": "process", "id": "8", "name": "python", "state": "D", "problem": "the kernel refused"},
        {"kind": "job", "id": "1", "name": "train", "state": "PENDING", "waits_for": "Resources", "seconds": 900},
    ]
    found = {"items": items, "whereabouts": [one | {"run": run} for one in where]}
    records = [
        {"type": "run", "place": {"host": "gpu07"}, "root": {"pid": 5, "start": 1}, "name": "pytest"},
        {"type": "reaped", "by": "guard", "processes_gone": False, "clean": False} | found,
    ]
    lines = "".join(json.dumps({"v": 1, "time": 1.5} | record, separators=(",", ":")) + "\n" for record in records)
    box.write(f"out/.jobtrack/{run}.gpu07.{os.getuid()}.jsonl", lines)
    return {r"\d+ d ago": "N d ago", re.escape(str(box.path)): "/BOX", r"section_(\w+):\d+:jobtrack_\d+": r"section_\1"}


@pytest.mark.parametrize(
    ("words", "env", "name"),
    [
        ("status", {}, "status.txt"),
        ("status --json", {}, "status.json"),
        ("reap", {"GITLAB_CI": "true"}, "folded.txt"),
    ],
)
def test_the_report_on_what_a_guard_wrote_down(box, golden, every_outcome, words, env, name):
    result = box.jobtrack(*words.split(), env=env)
    golden.check(name, transcript(result, every_outcome | {"\x1b": "<ESC>", "\r": "<CR>"}))


def test_the_junit_file_of_what_a_guard_wrote_down(box, golden, every_outcome):
    box.jobtrack("reap", "--junit", "leaks.xml")
    golden.check("earlier.xml", (box.path / "leaks.xml").read_text())


def test_the_junit_file_of_a_clean_job(box, golden):
    box.jobtrack("reap", "--junit", "leaks.xml", env=JOB)
    golden.check("clean.xml", (box.path / "leaks.xml").read_text())
