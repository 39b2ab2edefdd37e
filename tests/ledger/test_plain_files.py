"""jobs.txt as people and shells write it."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtrack.ledger import files, plain_files
from tests.support.job_ids import job_ids


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        (b"12\r\n13\r\n", "12 13"),
        (b"12\r13\r", "12 13"),
        (b"\xef\xbb\xbf12\n", "12"),
        ("12\r\n13".encode("utf-16"), "12 13"),
        ("12\n13\n".encode("utf-16-be"), "12 13"),
        ("12\n13\n".encode("utf-16-le"), "12 13"),
        (b"\xfe\xff" + "12\n13\n".encode("utf-16-be"), "12 13"),
        ("7".encode("utf-16-le"), "7"),
        (b"7", "7"),
        (b"\xff\xfe", ""),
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


def make_too_large(path):
    path.touch()
    os.truncate(path, (16 << 20) + 1)


NO_PLAIN_FILES = {
    "16 MiB": make_too_large,
    "a pipe": os.mkfifo,
    "a device": lambda link: os.symlink("/dev/zero", link),
    "a directory": os.mkdir,
}


@pytest.mark.parametrize("what", NO_PLAIN_FILES)
def test_a_file_that_is_no_plain_file_is_refused_by_name_and_the_rest_is_reaped(box, what):
    run = box.start_run("double_fork")
    paths = [box.output / "jobs.txt", box.output / "pytest.pid"]
    for path in paths:
        path.unlink(missing_ok=True)
        NO_PLAIN_FILES[what](path)

    result = box.reap()

    assert result.code == 3
    assert run.left() == set()
    assert all(what in result.item(path)["detail"] for path in paths)
    assert box.jobtrack("record-job", "12").code == 0


@pytest.mark.parametrize("zeros", [2, 3, 4, 4096])
def test_zeros_that_a_crash_left_at_the_start_cost_only_their_line(zeros):
    found, refused = plain_files.read_jobs(bytes(zeros) + b"12\n13\n")
    assert [job.number for job in found] == [13]
    assert [number for number, _ in refused] == [1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", ["\ufeff", "\ufeff7\r\n", "\ufeff# \u4e2d", "7", "# \xe9"])
def test_what_is_appended_is_in_the_files_own_encoding(tmp_path, start, encoding):
    path = tmp_path / "jobs.txt"
    path.write_bytes(start.encode(encoding))
    files.append(str(path), "9\n")
    assert path.read_bytes().decode(encoding) == start.removesuffix("\n") + "\n9\n"


def test_a_line_that_arrives_during_the_reap_and_is_not_understood_is_unknown(box):
    box.start_run_with_trap("echo Submitted job 12 >> out/jobs.txt; exit")
    result = box.reap("--grace", "30")
    assert result.code == 3
    assert result.items(outcome="unknown")[0]["id"].endswith("jobs.txt:1")
