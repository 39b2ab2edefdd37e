"""The commands of 0.1.0's docs, against the ledger that 0.1.0 wrote for a job that was still going."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.sandbox import CHECKOUT, alive, gitlab, squeezed

SAMPLE = CHECKOUT / "tests/ledger/samples/v1"
SAMPLE_RUN = "73f2cca94b00000"
IN_THE_JOB = gitlab(8812)
BY_HAND = {}


class Leftovers(NamedTuple):
    run: str
    pid: int
    port: int
    job: str


def this_place():
    return {
        "host": os.uname().nodename,
        "boot": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "namespace": os.stat("/proc/self/ns/pid").st_ino,
    }


def moved_here(record, box, job, dead_pid):
    """Changes only what ties a record to the machine, the moment and the cluster that it was written on."""
    record["time"] = time.time()
    if record["type"] == "run":
        record |= {"place": this_place(), "output": str(box.output)}
        record["root"] = record["shell"] = {"pid": dead_pid, "start": 1}
    if record["type"] == "job":
        record |= {"id": job, "since": record["time"] - 60}
    return record


def mark_in_0_1_0(outermost_run):
    return 0b101 << 60 | int(outermost_run, 16)


@pytest.fixture
def leftovers(box, slurm):
    """The sample's run up to the moment when it was superseded, with a real server and a real job that it left.

    The run gets a new ID, so that no other test's reap takes the server for its own.
    """
    run, job, workers = f"{os.urandom(5).hex()}00000", slurm.submit("--hold"), box.workers()
    launcher = box.start(["prlimit", f"--locks={mark_in_0_1_0(run)}:", *workers.command("listening")])
    launcher.wait()
    written = (SAMPLE / f".jobtrack/{SAMPLE_RUN}.gpu07.0.jsonl").read_text()
    lines = written.partition('{"v":1,"type":"superseded"')[0].splitlines()
    records = [moved_here(json.loads(line), box, job, launcher.pid) for line in lines]
    journal = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    for folder in ("out/.jobtrack", "state/runs"):
        box.write(f"{folder}/{run}.{os.uname().nodename}.{os.getuid()}.jsonl", journal)
    box.write("out/pytest.pid", f"{launcher.pid}\n")
    box.write("out/jobs.txt", f"{job}\n")
    pid, port = map(int, workers.ready("listening").split())
    return Leftovers(run, pid, port, job)


@pytest.mark.parametrize(
    ("command", "env", "code"),
    [
        ("jobtrack reap", IN_THE_JOB, 0),
        ('jobtrack reap --grace 5s --json --junit "$JOBTRACK_OUTPUT_DIR/leaks.xml"', IN_THE_JOB, 0),
        ("jobtrack reap --junit leaks.xml --fail-on-leak", IN_THE_JOB, 1),
        ("jobtrack reap --run {run:.8}", BY_HAND, 0),
        ("jobtrack reap -o out", {"JOBTRACK_OUTPUT_DIR": None}, 0),
        ("jobtrack sweep --all --older-than 0", BY_HAND, 0),
        ('jobtrack run --supersede "main" -- true', gitlab(8813), 0),
    ],
)
def test_what_ended_the_run_still_does(box, slurm, leftovers, command, env, code):
    result = box.shell(command.format(**leftovers._asdict()), env=env)
    assert result.code == code, result
    assert not alive(leftovers.pid)
    assert slurm.queue() == {}
    assert box.journals() == []


SHOWN_BY = {
    "jobtrack status": "holds  Slurm job {job}",
    "jobtrack reap --run {run:.8} --dry-run": "from test_sample.py::test_submits",
    "jobtrack who {pid}": "run {run:.8}  (started by this run)  abandoned  https://gitlab.example/a/b/-/jobs/8812",
    "jobtrack who --port {port}": "pid {pid}  port {port}",
    "jobtrack who": "No process is seen to hold a GPU.",
    "jobtrack sweep": "its last record is younger than --older-than",
    "jobtrack doctor": "this user has 1 in the queue",
}


def test_what_only_looked_still_does(box, slurm, leftovers):
    for command, shown in SHOWN_BY.items():
        result = box.shell(command.format(**leftovers._asdict()))
        assert result.code == 0, (command, result)
        assert shown.format(**leftovers._asdict()) in squeezed(result.out)
    assert alive(leftovers.pid)
    assert list(slurm.queue()) == [leftovers.job]


def test_the_run_can_still_be_added_to_and_spared_from(box, slurm, leftovers):
    script = f"""
        sbatch --hold --output=/dev/null --wrap true | jobtrack record-job -
        jobtrack spare --job "{leftovers.job}"
        jobtrack spare --pid {leftovers.pid}
    """
    assert box.shell(script, env=IN_THE_JOB | {"JOBTRACK_RUN": leftovers.run}).code == 0
    assert box.reap(env=IN_THE_JOB).code == 0
    assert alive(leftovers.pid)
    assert list(slurm.queue()) == [leftovers.job]
    assert box.shell(f"jobtrack reap --pid {leftovers.pid} --yes").code == 0
    assert not alive(leftovers.pid)


def test_a_program_that_calls_main_gets_the_exit_code_and_goes_on(box):
    program = """
import sys
from jobtrack.cli import main
sys.argv[1:] = ["record-job", "no-such-id"]
try:
    main()
except SystemExit as exit:
    print("the code is", exit.code)
"""
    result = box.python(program)

    assert result.out == "the code is 2\n"
    assert result.code == 0
