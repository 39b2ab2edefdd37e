"""Job IDs and their ranges of tasks."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from jobtrack.base.errors import WrongCall
from jobtrack.kinds.slurm import ids
from jobtrack.ledger import plain_files
from tests.support.job_ids import tasks


def members(some):
    return {task for one in some for task in one}


@given(st.text('0123456789_[]-,:%+.; #"ab', max_size=20))
def test_any_text_gives_ids_that_scancel_can_take_or_a_refusal(text):
    try:
        found = ids.parse_line(text)
    except WrongCall:
        return
    assert all(0 < job.number < 2**32 and ids.parse(str(job)) == job for job in found)


@given(tasks, tasks)
def test_ranges_meet_and_part_as_their_members_do(some, others):
    assert members(ids.common(some, others)) == members(some) & members(others)
    assert members(ids.without(some, others)) == members(some) - members(others)


def test_no_range_is_expanded():
    tracemalloc.start()
    try:
        (job,), _ = plain_files.read_jobs(b"12_[0-4000000000]")
        both = ids.common(job.tasks, ids.parse_tasks("5-3999999999:5"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(both[0]) == 799_999_999
    assert peak < 1 << 20
