"""Journals that are torn, damaged, old or new."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtrack.base.clock import Deadline
from jobtrack.ledger import journal, records
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job, Opened, Owns, Released, Scope, Spared
from jobtrack.ledger.run import Run
from jobtrack.linux.place import Place
from jobtrack.linux.procfs import Identity
from tests.support.sandbox import gitlab, squeezed

SAMPLES = Path(__file__).parent / "samples"
times, numbers = st.floats(0, 2e9), st.integers(0, 2**40)
texts = st.one_of(st.text(max_size=12), st.sampled_from(['{"v":1}', "a\nb", "\udcff"]))
identities = st.builds(Identity, numbers, numbers)
any_record = st.one_of(
    st.builds(Job, times, texts, texts, numbers, numbers, times, numbers, times),
    st.builds(Scope, times, numbers, texts),
    st.builds(Spared, times, st.just("process"), st.just(""), identities),
    st.builds(Spared, times, st.sampled_from(["job", "path"]), texts.filter(bool), st.none()),
    st.tuples(times, st.builds(Place, texts, texts, numbers, numbers, numbers), st.none() | identities, texts).map(
        lambda fields: Opened(*fields)
    ),
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["pid", "start", "host"]), inner),
    max_leaves=4,
)


def as_bytes(some):
    return "".join(map(records.to_line, some)).encode()


@given(st.lists(any_record, max_size=4), any_record, st.lists(any_record, max_size=4), st.data())
def test_a_torn_line_costs_only_itself(before, torn, after, data):
    line = as_bytes([torn])
    found, bad = records.from_lines(
        as_bytes(before) + line[: data.draw(st.integers(1, len(line) - 2))] + as_bytes(after)
    )
    assert found == [*before, *after]
    assert len(bad) == 1


@given(st.binary(max_size=60), any_record)
def test_rubbish_hides_no_record(rubbish, record):
    assert records.from_lines(rubbish + as_bytes([record]))[0][-1] == record


@given(any_record, json_values, st.data())
def test_a_field_of_any_other_type_is_refused_or_usable(record, value, data):
    fields = json.loads(as_bytes([record]))
    fields[data.draw(st.sampled_from(sorted(fields)))] = value
    found = records.from_lines(json.dumps(fields).encode()).records
    assert Run("0" * 15, 0, found).records == records.from_lines(as_bytes(found))[0]


@given(st.lists(any_record, max_size=6), st.randoms())
def test_copies_merge_by_union(some, random):
    copies = [*random.sample(some, len(some)), *some[::2]]
    assert set(Run("0" * 15, 0, copies).records) == set(some)


def test_a_record_is_appended_as_utf_8_after_any_rubbish_and_uses_no_mock_of_os(tmp_path):
    opened, job = Opened(1, Place("gpu07")), Job(2, "12")
    journal.append(str(tmp_path), "0" * 15, [opened], opened)
    (path,) = tmp_path.iterdir()
    path.write_bytes(b"\xff\xfe\n" + path.read_bytes())
    with mock.patch.multiple(os, open=None, fstat=None, pread=None, write=None, close=None):
        journal.append(str(tmp_path), "0" * 15, [job], opened)
    assert records.from_lines(path.read_bytes()).records == [opened, job]


def test_a_line_torn_in_one_copy_is_read_from_the_other(box):
    run = box.start_run("double_fork")
    os.truncate(box.journals()[0], 40)
    assert box.reap().code == 0
    assert run.left() == set()


def test_a_line_torn_in_both_copies_is_named_and_hides_nothing(box):
    run = box.start_run("double_fork")
    for path in (*box.journals(), *box.journals(box.output / ".jobtrack")):
        path.write_bytes(b'{"v":1,"type":"job","ti' + path.read_bytes())
    result = box.reap()
    assert result.code == 3
    assert run.left() == set()
    assert result.items(outcome="unknown")[0]["id"].endswith(".jsonl:1")


def test_a_newer_format_is_unknown_and_is_kept(box):
    box.start_run()
    with box.journals()[0].open("a") as file:
        file.write('{"v":1,"type":"from the future","time":1}\n{"v":3,"type":"job"}\n')
    result = box.reap()
    assert result.code == 3
    assert len(box.journals()) == 1
    assert [item["detail"] for item in result.items(outcome="unknown")] == [
        "line 3 is in a newer format: upgrade jobtrack"
    ]


def test_a_run_with_a_newer_line_is_not_written_down_as_clean(box):
    box.start_run()
    with box.journals()[0].open("a") as file:
        file.write('{"v":3,"type":"owns"}\n')
    box.reap()
    assert [record["clean"] for record in box.records("reaped", box.output / ".jobtrack")] == [False]
    assert box.jobtrack("status", "--json").json["runs"][0]["state"] != "finished"


@pytest.mark.parametrize("output", ["out", "other", None])
def test_a_journal_that_is_wholly_newer_may_be_anyones_and_is_unknown(box, output):
    run = box.start_run("double_fork", env=gitlab(7))
    run.kill_root()
    box.rewrite_journals(lambda record: record.update(v=99))

    for words in ("status", "reap", "reap --all", "sweep --older-than=0", "sweep --older-than=0 --all"):
        result = box.jobtrack(*words.split(), env=gitlab(7, JOBTRACK_OUTPUT_DIR=output))
        assert result.code == 3, (words, result)
        assert "upgrade jobtrack" in result.out

    assert run.left() == {"double_fork"}
    assert len(box.journals()) == 1
    assert not any(record["clean"] for record in box.records("reaped"))


def install(box, sample):
    shutil.copytree(SAMPLES / sample, box.output)
    # Root wrote the sample. Under that name, a copy that belongs to nobody would count as squashed by NFS.
    for path in box.journals(box.output / ".jobtrack"):
        path.rename(path.with_name(path.name.replace(".0.jsonl", f".{os.getuid()}.jsonl")))


@pytest.mark.parametrize(("sample", "run_id"), [("v1", "73f2cca94b00000"), ("v2", "37a16440df00000")])
def test_status_opens_each_sample_also_with_the_key_that_only_0_2_0_wrote(box, sample, run_id):
    install(box, sample)
    as_stored = box.jobtrack("status", "--json").json
    assert [run["ci"]["job"] for run in as_stored["runs"] if run["id"] == run_id] == ["8812"]
    assert not [item for item in as_stored["items"] if ".jsonl" in item["id"]]
    box.rewrite_journals(lambda record: record["type"] == "run" and record.update(older="1-412:9f4ed602c995504a"))
    with_older = box.jobtrack("status", "--json").json
    assert (with_older["runs"], with_older["items"]) == (as_stored["runs"], as_stored["items"])


def test_the_sample_of_version_1_opens_whole(box):
    install(box, "v1")
    ledger = Ledger.read(Directories(str(box.output), str(box.state)), Deadline(30))
    found = [record for run in ledger.runs.values() for record in run.records]
    lines = {line for path in box.journals(box.output / ".jobtrack") for line in path.read_text().splitlines()}
    assert ledger.problems == []
    assert ledger.pid_file is None
    scopes = [record for record in map(json.loads, lines) if record["type"] == "scope"]
    assert len(found) == len(lines)
    for scope in scopes:
        assert scope["name"] in {run.label_names.get(scope["label"]) for run in ledger.runs.values()}
    of_later_releases = {records.Ended, records.Leaked, Owns, Released}
    assert set(map(type, found)) == set(records.Record.__args__) - of_later_releases
    (run,) = [run for run in ledger.runs.values() if run.ci and not run.opened.parent]
    assert run.ci.job == "8812"
    assert run.root.pid == int((box.output / "pytest.pid").read_text())
    assert ledger.test_name(run, run.all(Job)[0].label) == "test_sample.py::test_submits"


def test_a_newer_line_that_arrives_during_the_reap_is_unknown_too(box):
    box.start_run_with_trap('echo {\\"v\\":3} | tee -a state/runs/*; exit')
    result = box.reap("--grace", "30")
    assert result.code == 3
    assert "newer format" in result.items(outcome="unknown")[0]["detail"]


def test_a_stored_item_of_a_later_release_is_still_shown(box):
    box.start_run().kill_root()
    item = {"kind": "container", "id": "web", "outcome": "ended", "evidence": "label", "image": "nginx"}
    reaped = {"v": 1, "type": "reaped", "time": 1, "by": "guard", "processes_gone": True, "clean": False}
    with box.journals()[0].open("a") as file:
        print(json.dumps(reaped | {"items": [item, item | {"id": "db", "outcome": "paused"}]}), file=file)
    shown = squeezed(box.jobtrack("status").out)
    assert "ended  container web  (label)" in shown
    assert "unchecked  container db  (label)" in shown


def test_a_runs_files_are_removed_without_following_a_link(box):
    box.env["JOBTRACK_OUTPUT_DIR"] = None
    box.start_run(env=gitlab(1)).kill_root()
    (folder,) = (box.state / "files").iterdir()
    precious = box.write("elsewhere/precious", "kept")
    (folder / "link").symlink_to(precious.parent)
    assert box.reap(env=gitlab(1)).code == 0
    assert not folder.exists()
    assert precious.read_text() == "kept"


def test_the_epilog_does_not_call_a_job_clean_whose_journal_is_newer(box):
    box.start_run("emptied_environment", env={"SLURM_JOB_ID": "52"}).kill_root()
    box.rewrite_journals(lambda record: record.update(v=3))
    result = box.jobtrack("epilog", "52")
    assert result.code == 3
    assert "upgrade jobtrack" in result.out
