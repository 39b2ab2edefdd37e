"""A long journal reads just as a short one does."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtrack.base.clock import Deadline
from jobtrack.ledger import records
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.reader import Ledger
from jobtrack.ledger.records import Job, Scope
from jobtrack.ledger.run import Run
from jobtrack.linux import label
from tests.support.sandbox import gitlab

TESTS = 3000
JOB = gitlab(1)


def name_of(number):
    return f"test_{number}[{'x' * 1000}]"


def label_lines():
    return [records.to_line(Scope(1, label.make(7, number), name_of(number))) for number in range(1, TESTS + 1)]


def append(path, lines):
    with path.open("a") as file:
        file.writelines(lines)


def read(box):
    return Ledger.read(Directories(str(box.output), str(box.state)), Deadline(60))


@pytest.fixture
def copies(box):
    """Of a journal that has only its first line."""
    box.jobtrack("record-job", "12", env=JOB)
    (box.output / "jobs.txt").unlink()
    paths = [*box.journals(), *box.journals(box.output / ".jobtrack")]
    for path in paths:
        path.write_text(path.read_text().splitlines(keepends=True)[0])
    return paths


def test_copies_in_another_order_merge_and_what_is_added_later_is_seen(box, copies):
    lines = [line for number, text in enumerate(label_lines()) for line in (text, records.to_line(Job(2, str(number))))]
    append(copies[0], lines)
    append(copies[1], reversed(lines))
    ledger = read(box)
    assert ledger.again(Deadline(60)) is ledger
    append(copies[1], map(records.to_line, (Job(3, "late"), Scope(3, label.make(7, 1), "renamed"))))

    ledger = ledger.again(Deadline(60))

    (run,) = ledger.runs.values()
    assert ledger.problems == []
    assert sorted(job.id for job in run.all(Job)) == sorted([*map(str, range(TESTS)), "late"])
    names = [ledger.test_name(run, label.make(7, number)) for number in range(1, TESTS + 2)]
    assert names == ["renamed", *map(name_of, range(2, TESTS + 1)), ""]


def test_bad_lines_keep_their_numbers_and_the_other_copy_makes_up_for_a_torn_one(box, copies):
    lines = label_lines()
    append(copies[0], lines)
    lines[1500] = lines[1500][:200] + "\n"
    lines[1600] = '{"v":1,"type":"job","ti\n'
    lines[2500] = '{"v":3,"type":"job"}\n'
    append(copies[1], lines)

    problems = read(box).problems

    assert [problem.detail for problem in problems] == [
        "line 2502 is in a newer format: upgrade jobtrack",
        "line 1602 is torn or damaged, and no other copy has it",
    ]


def test_a_label_makes_a_run_younger(box, copies):
    append(copies[0], [records.to_line(Scope(4e9, 1, "test_late"))])
    (run,) = read(box).runs.values()
    assert run.last_record == 4e9


def test_a_long_journal_is_dropped_when_its_run_is_clean(box):
    run = box.start_run("double_fork")
    (journal,) = box.journals()
    append(journal, label_lines())
    assert box.reap().code == 0
    assert run.left() == set()
    assert not os.path.exists(journal)


names = st.text(max_size=8) | st.sampled_from(["a b\tc", "\n1 2.0 d", "\udcff", "\\n", ""])
labels = st.sampled_from([0, 1, -1, 11, 32749, 32750, 1 << 62])


@given(st.lists(st.builds(Scope, st.floats(0, 2e9), labels, names), max_size=8, unique=True), labels)
def test_a_label_stands_for_the_name_in_its_newest_record(scopes, wanted):
    newest = {scope.label: scope.name for scope in sorted(scopes, key=lambda scope: scope.time)}
    assert Run("0" * 15, 0, scopes).label_names.get(wanted) == newest.get(wanted)
