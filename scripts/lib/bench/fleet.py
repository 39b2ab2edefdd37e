"""What a whole fleet asks of the hook, the history and a shared state directory."""

import json
import os
import random
import subprocess
import time

from jobtrack.history.store import HistoryEntry, Things
from jobtrack.linux import mark
from scripts.lib.bench.measure import compare, cost, crowd, report, sandbox, side_by_side, start_sleepers
from tests.support.guards import guards
from tests.support.history import write as write_history
from tests.support.sandbox import gitlab, wait_until
from tests.support.slurm import Cluster

OTHER_RUNS, ENTRIES, PROJECTS = 10_000, 100_000, 200
JOB = 'begin=$EPOCHREALTIME; eval "$(jobtrack hook)"; echo "$begin $EPOCHREALTIME $JOBTRACK_RUN"'


def _hook_time(box, number, **variables):
    """From inside the job's shell. The state directory has seen the jobs before it."""
    result = box.run(
        ["bash", "-eu", box.write("job.sh", JOB)], gitlab(number, JOBTRACK_AFTER_SCRIPT_WAIT=0, **variables)
    )
    begin, end, _ = result.out.split()
    wait_until(lambda: not guards(box))
    return float(end) - float(begin)


def _report_hook(what, cluster=None, measure=_hook_time):
    with sandbox(cluster) as box:
        times = sorted(measure(box, number) for number in range(1, 16))
    report(what, times[len(times) // 2], "s", most=0.3)


def _hook_after_a_killed_job(box, number):
    box.shell("jobtrack record-pid $$; for _ in {1..8}; do setsid -f sleep 600; done", env=gitlab(1000 + number))
    seconds = _hook_time(box, number)
    assert "sleep 600" not in box.command_lines().values()
    return seconds


def hook():
    _report_hook("the hook adds to a job")
    _report_hook("the same when it has to sweep 8 workers", measure=_hook_after_a_killed_job)
    with crowd(5000):
        _report_hook("the same among 5,000 processes")
    with sandbox() as box:
        _add_other_runs(box, None, host="gpu07")
        times = sorted(_hook_time(box, number) for number in range(5))
        report("the same beside 10,000 runs of other hosts", times[2], "s")


def _entry(rng, number, now):
    """One in five has leaked workers and a GPU, and one in a hundred a Slurm job too."""
    project, test = f"group/project-{rng.randrange(PROJECTS)}", f"tests/test_serving.py::test_{rng.randrange(500)}"
    things = []
    if number % 5 == 0:
        things.append(Things("gpu", "", "ended", test, 1, ["0"], ["0"], 70 << 30))
        things.append(Things("process", "VLLM::Worker", "ended", test, 2, ["51200", "51201"], ["0"], 0))
    if number % 100 == 0:
        things.append(Things("job", "train", "ended", test, 1, ["881200"], [], 0))
    job = str(8_000_000 + number)
    return HistoryEntry(
        time=round(now - rng.uniform(0, 89 * 86400), 3),
        run=mark.new_id(rng.getrandbits(64)),
        number=1,
        by="guard",
        observed=False,
        counted_before=False,
        host=f"gpu{rng.randrange(20):02}",
        user="gitlab-runner",
        project=project,
        job=job,
        job_name="gpu-tests",
        branch="feature/faster-kernels",
        url=f"https://gitlab.example/{project}/-/jobs/{job}",
        ending=rng.choice(["exited"] * 9 + ["cancelled"]),
        result="clean",
        things=things,
    )


def history():
    rng, now = random.Random(1), time.time()
    with sandbox() as box:
        for number in range(ENTRIES):
            write_history(box, _entry(rng, number, now))
        groups = box.jobtrack("history", "--by", "project", "--json").json["groups"]
        assert sum(group["runs"] for group in groups) == ENTRIES
        for words in (["--by", "project"], ["--prometheus"]):
            (ours,) = side_by_side(5, lambda words=words: cost(box, "jobtrack", "history", *words))
            goals = ({"most": 2}, {"most": 100}) if "--by" in words else ({}, {})
            report(f"history {' '.join(words)} over 100,000 entries", ours.seconds, "s", **goals[0])
            report("its memory", ours.megabytes, "MB", **goals[1])


def _add_other_runs(box, cluster, host=None):
    """Copies of a real run's journal, each with another ID and another CI job. With Slurm, each has a job."""
    script = "sbatch --hold --output=/dev/null --wrap true; " * bool(cluster) + "echo; exec sleep 600"
    with sandbox(cluster) as other:
        other.start(["jobtrack", "run", "--", "sh", "-c", script], gitlab(7), stdout=subprocess.PIPE).stdout.readline()
        records = other.records_in(other.journals()[0])
    rng, folder, host = random.Random(1), box.folder("state/runs"), host or os.uname().nodename
    records[0]["place"]["host"], records[0]["times_out"] = host, time.time() + 3600
    for number in range(1_000_000, 1_000_000 + OTHER_RUNS):
        records[0]["ci"]["job"] = str(number)
        for record in records:
            record.update({key: type(record[key])(number) for key in ("id", "sid") if key in record})
        run_id = mark.new_id(rng.getrandbits(64))
        lines = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
        (folder / f"{run_id}.{host}.{os.geteuid()}.jsonl").write_text(lines)
        box.folder(f"state/files/{run_id}")


def _reap_a_job(box, cluster):
    env = gitlab(1, JOBTRACK_OUTPUT_DIR=None)
    start_sleepers(box, 8, "plain", env)
    if cluster:
        box.jobtrack("record-job", cluster.submit("--hold"), env=env)
    return cost(box, "jobtrack", "reap", env=env)


def _report_crowded(what, cluster=None):
    with sandbox(cluster) as crowded, sandbox(cluster) as alone:
        _add_other_runs(crowded, cluster)
        ours, theirs = side_by_side(15, lambda: _reap_a_job(crowded, cluster), lambda: _reap_a_job(alone, cluster))
        assert len(crowded.journals()) == OTHER_RUNS
    compare(what, ours, theirs, most=None)


def crowded_ledger():
    _report_crowded("a job's reap beside 10,000 other runs, and beside none")


def with_slurm():
    with Cluster() as cluster:
        _report_hook("the hook adds to a job, with Slurm", cluster)
        _report_crowded("a job's reap beside 10,000 runs, all with a Slurm job", cluster)
