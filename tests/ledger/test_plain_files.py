"""jobs.txt as people and shells write it."""

import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtrack.base.errors import WrongCall
from jobtrack.ledger import plain_files
from jobtrack.slurm import ids
from jobtrack.slurm.ids import JobId

ranges = st.builds(
    lambda first, length, step: range(first, first + length, step),
    st.integers(0, 40),
    st.integers(1, 40),
    st.integers(1, 7),
)
tasks = st.lists(ranges, min_size=1, max_size=3).map(tuple)
job_ids = st.builds(
    lambda number, cluster: JobId(number, cluster=cluster),
    st.integers(1, 2**32 - 17),
    st.sampled_from(["", "lab", "b-2"]),
).flatmap(
    lambda job: st.one_of(
        st.just(job),
        tasks.map(lambda some: job._replace(tasks=some)),
        st.integers(0, 9).map(lambda part: job._replace(component=part)),
        st.integers(0, 9).map(lambda step: job._replace(step=step)),
    )
)


def members(some):
    return {task for one in some for task in one}


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        (b"12\r\n13\r\n", "12 13"),
        (b"12\r13\r", "12 13"),
        (b"\xef\xbb\xbf12\n", "12"),
        ("12\r\n13".encode("utf-16"), "12 13"),
        ("12\n13\n".encode("utf-16-be"), "12 13"),
        ("12\n13\n".encode("utf-16-le"), "12 13"),
        (b"\n\n  12  \n\t\n", "12"),
        (b"# 99 is not ours\n12  # nor is 98\n# caf\xe9\n", "12"),
        (b'"12"\n\'13\'\n"14" "15"\n"16 17"', "12 13 14 15 16 17"),
        ("\u201c12\u201d\u00a013".encode(), "12 13"),
        (b"12\n12\n012\n", "12"),
        (b"12 13\t14,15, 16", "12 13 14 15 16"),
        (b"Submitted batch job 12\nSubmitted batch job 13 on cluster x\n", "12 13;x"),
        (b"12;x 12_[1-3%2] 12+1 12_4 12.0 12_4.1 12_[1,5-9:2]", "12;x 12_[1-3] 12+1 12_4 12.0 12_4.1 12_[1,5-9:2]"),
        (b"12_[100,200,300]", "12_[100,200,300]"),
        (b"", ""),
    ],
)
def test_every_form_reads_as_meant(content, meant):
    found, refused = plain_files.read_jobs(content)
    assert " ".join(map(str, found)) == meant
    assert refused == []


@pytest.mark.parametrize(
    "line",
    [
        *("error: limit 12 reached", "12 failed", "0", "-12", "4294967325", "12_", "12_[", "12_[5-1]", "1e3"),
        *("12,345", "--me", "\u0661\u0662", "12\0", "Submitted batch job 12 but not really", "9" * 5000, "12_[1-3].0"),
    ],
)
def test_any_other_line_is_named_and_gives_no_number(line):
    found, refused = plain_files.read_jobs(f"7\n{line}\n8\n".encode())
    assert [job.number for job in found] == [7, 8]
    assert [number for number, _ in refused] == [2]


@given(
    st.lists(job_ids, max_size=5),
    st.sampled_from(["\n", "\r\n", " ", " # note 5\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_is_written_is_read_back(jobs, separator, encoding):
    found, refused = plain_files.read_jobs(separator.join(map(str, jobs)).encode(encoding))
    assert [str(job) for job in found] == list(dict.fromkeys(map(str, jobs)))
    assert refused == []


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


@pytest.mark.parametrize("name", ["jobs.txt", "pytest.pid"])
@pytest.mark.parametrize("what", ["16 MiB", "a pipe", "a device", "a directory"])
def test_a_file_that_is_no_plain_file_is_refused_by_name_and_the_rest_is_reaped(box, name, what):
    run = box.start_run("double_fork")
    path = box.output / name
    path.unlink(missing_ok=True)
    if what == "16 MiB":
        path.touch()
        os.truncate(path, (16 << 20) + 1)
    else:
        {"a pipe": os.mkfifo, "a directory": os.mkdir, "a device": lambda link: os.symlink("/dev/zero", link)}[what](
            path
        )

    result = box.reap()

    assert result.code == 3
    assert run.left() == set()
    assert what in result.item(path)["detail"]
    assert box.jobtrack("record-job", "12").code == 0
