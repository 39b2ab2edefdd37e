"""The history's files: damage, expiry, and the released format."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtrack.history import expiry, store
from jobtrack.ledger.records import NewerFormat
from tests.support import history
from tests.support.history import entry, things

SAMPLE = Path(__file__).parents[1] / "ledger/samples/history-v1"
LINE = store.to_line(entry("a/b", things())).encode()
DAMAGE = {
    "torn": LINE[:90],
    "torn, with its newline": LINE[:90] + b"\n",
    "other bytes": b"\xff\xfe\x00garbage\n",
    "a wrong type": LINE.replace(b'"number":1,"ids"', b'"number":"1","ids"'),
    "a negative count": LINE.replace(b'"number":1,"ids"', b'"number":-5,"ids"'),
    "a missing key": LINE.replace(b'"gpus":[],', b""),
    "a number among the IDs": LINE.replace(b'["51"]', b"[51]"),
    "no time": LINE.replace(b'"time":', b'"time":1e999,"was":'),
    "other JSON": b"[1]\n",
    "deep": b"[" * 100_000 + b"\n",
    "long": b"x" * (3 << 20) + b"\n",
}


def read_all(box):
    reader = store.Reader(str(box.state))
    return list(map(store.to_line, reader.entries_since(0))), reader


def counters(box):
    return {key: value for key, value in history.metrics(box).items() if key[0].endswith("_total")}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("is_first", [True, False], ids=["first", "between"])
def test_a_damaged_line_costs_only_itself(box, damage, is_first):
    before, after = [] if is_first else [entry()], entry()
    store.append(str(box.state), before)
    (path,) = box.state.glob("history/*.jsonl")
    path.write_bytes(path.read_bytes() + DAMAGE[damage])
    store.append(str(box.state), [after])
    found, reader = read_all(box)
    assert found == list(map(store.to_line, [*before, after]))
    assert reader.notes
    assert not reader.problems


@given(st.integers(0, len(LINE)), st.binary(max_size=8))
def test_any_change_to_a_line_gives_an_entry_or_a_refusal(place, inserted):
    try:
        found = store.from_line(LINE[:place] + inserted + LINE[place + 1 :])
    except (ValueError, NewerFormat):
        return
    assert store.from_line(store.to_line(found).encode()) == found


def test_a_file_as_an_editor_or_a_crash_leaves_it_gives_the_same_entries(box):
    written = [entry(), entry("ü/b", things())]
    path = history.write(box, *written)
    lines = [json.dumps(json.loads(line), ensure_ascii=False).encode() for line in path.read_bytes().splitlines()]
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n\0\0\0".join(lines))
    found, reader = read_all(box)
    assert found == list(map(store.to_line, written))
    assert reader.notes == []


def test_a_newer_format_is_named_and_never_expired(box):
    path = history.write(box, entry(days_ago=100))
    path.write_text(path.read_text() + '{"v":2}\n')
    expiry.expire(str(box.state))
    result = box.jobtrack("history", "--prometheus")
    assert result.code == 3
    assert "newer format" in result.err
    assert history.samples_in(result.out)["jobtrack_history_errors", None] == 1
    assert "_total" not in result.out


def test_the_first_reap_of_a_day_drops_what_is_older_than_90_days_and_no_counter_falls(box):
    old = history.write(box, entry("a/old", things(3), days_ago=92), entry("a/b", things(2), days_ago=92, host="gone"))
    kept = history.write(box, entry("a/b", things(1), days_ago=89))
    before = counters(box)
    assert before["jobtrack_leaks_total", "a/b"] == 3
    assert list(history.ranked(box, "project")) == ["a/b"]
    box.run(["jobtrack", "run", "--", "true"])
    assert not old.exists()
    assert kept.exists()
    assert counters(box).items() > before.items()


def test_an_expiry_that_was_cut_off_counts_nothing_twice(box):
    old = history.write(box, entry("a/b", things(2), days_ago=92))
    content, before = old.read_bytes(), counters(box)
    expiry.expire(str(box.state))
    old.write_bytes(content)
    assert counters(box) == before
    expiry.expire(str(box.state))
    assert not old.exists()
    assert counters(box) == before


def test_only_one_host_expires_at_a_time_and_a_dead_ones_lock_runs_out(box):
    old = history.write(box, entry(days_ago=92))
    lock = box.write(f"state/history/expiring.{os.geteuid()}", "")
    expiry.expire(str(box.state))
    assert old.exists()
    os.utime(lock, (time.time() - 3600,) * 2)
    expiry.expire(str(box.state))
    assert not old.exists()
    assert not lock.exists()


def test_past_the_size_limit_the_oldest_days_go(box, monkeypatch):
    paths = [history.write(box, entry("a/b", things(), days_ago=days)) for days in (3, 2, 1, 0)]
    before = counters(box)
    monkeypatch.setattr(expiry, "LARGEST_HISTORY", paths[0].stat().st_size * 2 + 20)
    expiry.expire(str(box.state))
    assert [path.exists() for path in paths] == [False, False, True, True]
    assert counters(box) == before


def test_a_days_file_does_not_grow_past_its_limit(box, monkeypatch):
    monkeypatch.setattr(store, "LARGEST_FILE", len(LINE) + 100)
    store.append(str(box.state), [entry()])
    with pytest.raises(OSError, match="has reached"):
        store.append(str(box.state), [entry()])


def test_the_sample_of_version_1_opens_whole(box):
    folder = box.folder("state/history")
    for path in SAMPLE.iterdir():
        shutil.copy(path, folder / path.name.replace(".1000.", f".{os.geteuid()}."))
    found, reader = read_all(box)
    (day,) = SAMPLE.glob("*.jsonl")
    assert "".join(found).replace(',"ports":[],"outlived_test":false', "") == day.read_text()
    assert [*reader.notes, *reader.problems] == []
    samples = history.metrics(box)
    assert samples["jobtrack_runs_total", "team/app"] == 42
    assert samples["jobtrack_leaks_total", "team/app"] == 9
    assert samples["jobtrack_gpus_freed_total", "team/app"] == 4
