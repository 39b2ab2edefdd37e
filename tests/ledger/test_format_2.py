"""The sample of format 2: its reap removed a path and ran one command, but failed at another and at the engine."""

import json
import os
from pathlib import Path

import pytest

from jobtrack.ledger import records
from jobtrack.linux import file_identity, place
from tests.support.sandbox import gitlab

SAMPLE = Path(__file__).parent / "samples/v2"
SAMPLE_RUN = "37a16440df00000"
JOURNAL = SAMPLE / f".jobtrack/{SAMPLE_RUN}.gpu07.0.jsonl"
FAILED = "c995504a"


def moved_here(record, dead_pid):
    """Changes only what ties a record to the machine that it was written on."""
    if "place" in record:
        record["place"] = place.here()._asdict()
    for process in {"root", "shell", "anchor", "guard"} & record.keys():
        record[process] = {"pid": dead_pid, "start": 1}
    if record["type"] == "owns" and record["kind"] == "path":
        record["data"] = {"identity": file_identity.of_path(record["id"])._asdict()}
    return record


@pytest.fixture
def install(box, engine):
    """The run gets a new ID, so that no other test takes it for its own."""
    run, host = f"{os.urandom(5).hex()}00000", os.uname().nodename
    names = {"/mnt/job": box.path, "/mnt/engine.sock": engine.socket, "gpu07": host, SAMPLE_RUN: run}
    (dead := box.start(["true"])).wait()
    for name in ("scratch/file", "cache/file", "mended"):
        box.write(name, "")
    engine.create("labelled", f"--label=jobtrack.run={run}")

    def renamed(text):
        for old, new in names.items():
            text = text.replace(old, str(new))
        return text

    def up_to(end):
        lines = renamed(JOURNAL.read_text()).partition(end)[0].splitlines()
        journal = "".join(json.dumps(moved_here(json.loads(line), dead.pid)) + "\n" for line in lines)
        box.write(f"state/runs/{run}.{host}.{os.getuid()}.jsonl", journal)
        for command in SAMPLE.rglob("deferred/*.json"):
            box.write(renamed(str(command.relative_to(SAMPLE))), renamed(command.read_text())).chmod(0o600)

    return up_to


def test_every_line_is_read_and_would_be_written_the_same():
    found, bad = records.from_lines(JOURNAL.read_bytes())
    assert bad == []
    assert "".join(map(records.to_line, found)) == JOURNAL.read_text()


@pytest.mark.parametrize(("end", "is_scratch_left"), [('{"v":2,"type":"released"', False), ("no such line", True)])
def test_a_reap_does_what_was_still_open(box, engine, install, end, is_scratch_left):
    install(end)
    result = box.reap(env=gitlab(8812))
    assert result.code == 0, result
    assert result.item(FAILED)["outcome"] == "ended"
    assert (box.path / "undone").exists()
    assert not (box.path / "done-once").exists()
    assert engine.names() == set()
    assert (box.path / "cache/file").exists()
    # Once it is released, the record says nothing about what has that name.
    assert (box.path / "scratch").exists() == is_scratch_left
    assert box.journals() == []
