"""The sample of a run that has used ssh: a host with options, a captured job and a recorded one, and no reap yet."""

import json
import os
import time
from pathlib import Path

from jobtrack.kinds.ssh.remote_command import marking_prefix
from jobtrack.ledger import records
from jobtrack.linux import place
from tests.support.sandbox import gitlab
from tests.support.ssh_hosts import detached

SAMPLE = Path(__file__).parent / "samples/v2-ssh"
(JOURNAL,) = SAMPLE.glob("state/runs/*.jsonl")
SAMPLE_RUN = JOURNAL.name.partition(".")[0]


def test_every_line_is_read():
    found, bad = records.from_lines(JOURNAL.read_bytes())
    assert bad == []
    assert len(found) == len(JOURNAL.read_text().splitlines())


def test_a_reap_ends_the_worker_and_both_jobs(box, slurm, hosts):
    """The run gets a new ID, so that no other test takes it for its own."""
    run, workers = f"{os.urandom(5).hex()}00000", box.workers()
    hosts.start("login"), hosts.start("node")
    box.run(["ssh", "node", marking_prefix(run), detached(workers, "double_fork").strip('"')])
    began = time.time()
    jobs = {"2@login": slurm.submit("--hold"), "1@ci@login": slurm.submit("--hold")}
    (dead := box.start(["true"])).wait()

    def moved_here(record):
        record |= {"time": time.time()} | ({"place": place.here()._asdict()} if "place" in record else {})
        record |= {process: {"pid": dead.pid, "start": 1} for process in {"root", "anchor", "guard"} & record.keys()}
        if "since" in record.get("data", ()):
            record["data"]["since"] = began
        if record.get("kind") == "job":
            record["id"] = jobs[record["id"]] + record["id"][1:]
        return json.dumps(record) + "\n"

    lines = JOURNAL.read_text().replace("/mnt/job", str(box.path)).splitlines()
    journal = "".join(moved_here(json.loads(line)) for line in lines)
    box.write(f"state/runs/{run}.{place.hostname()}.{os.getuid()}.jsonl", journal)
    for route in SAMPLE.glob(f"state/files/{SAMPLE_RUN}/ssh/*"):
        stored = route.read_bytes().replace(b"/mnt/job", bytes(box.path))
        box.write(f"state/files/{run}/ssh/{route.name}", stored).chmod(0o600)

    result = hosts.reap(env=gitlab(8812))

    assert result.outcomes("job") == dict.fromkeys(jobs.values(), "ended")
    assert [item["host"] for item in result.items("process", "ended")] == ["node"]
    assert workers.left() == set()
