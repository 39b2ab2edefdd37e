"""A log that has got into one of the ledger's files is refused by name, and everything else is still reaped."""

import pytest

from jobtrack.ledger import plain_files
from tests.support.sandbox import gitlab

PIECES = {
    "short lines": b"x\n",
    "one line": b"x",
    "words": b"x " * 500_000 + b"\n",
    "not UTF-8": b"\xf0\x9f\x98\x80\xff\n",
}


def fifteen_megabytes_of(text):
    """Made on demand: what pytest holds in memory slows every fork of the suite."""
    return PIECES[text] * round(15_000_000 / len(PIECES[text]))


def journal_of(box):
    (journal,) = box.journals(box.output / ".jobtrack")
    return journal


@pytest.mark.parametrize("text", PIECES)
def test_it_is_named_in_a_few_lines_and_the_run_is_reaped(box, text):
    run = box.start_run("double_fork")
    paths = [box.output / "jobs.txt", box.output / "pytest.pid", journal_of(box)]
    for path in paths:
        with path.open("ab") as file:
            file.write(fifteen_megabytes_of(text))

    result = box.reap()

    unknown = result.items(outcome="unknown")
    assert result.code == 3
    assert run.left() == set()
    for path in paths:
        assert 0 < sum(item["id"].startswith(str(path)) for item in unknown) <= 16


def test_a_number_in_a_log_cancels_nothing_but_the_ids_before_the_log_do(box, slurm):
    ours, neighbours = slurm.submit("--hold"), slurm.submit("--hold")
    box.write("out/jobs.txt", f"{ours}\nepoch\n{neighbours}\n" + "loss went down\n" * 1000 + f"{neighbours}\n")
    result = box.reap()
    assert result.code == 3
    assert list(slurm.queue()) == [neighbours]
    assert [item["id"].rpartition("/")[2] for item in result.items(outcome="unknown")] == [
        *(f"jobs.txt:{line}" for line in (2, 4, 5, 6, 7)),
        "jobs.txt",
    ]


def test_up_to_the_limit_a_bad_line_costs_only_itself():
    found, refused = plain_files.read_jobs(b"x\n" * 1000 + b"12\n")
    assert [job.number for job in found] == [12]
    assert len(refused) == 1000


def test_a_column_of_numbers_that_no_run_can_have_submitted_is_refused_whole():
    found, refused = plain_files.read_jobs("\n".join(map(str, range(1, 100_002))).encode())
    assert not found
    assert refused == [(0, "is not used: it has more than 100,000 lines or job IDs")]


def test_the_end_of_a_line_that_is_too_long_is_no_line_of_its_own():
    found, refused = plain_files.read_jobs(b"x" * ((1 << 20) + 1) + b"12\n13\n")
    assert [job.number for job in found] == [13]
    assert [number for number, _ in refused] == [1]


def test_a_list_of_spared_jobs_that_cannot_be_read_keeps_bare_lines_from_cancelling(box, slurm):
    job = slurm.submit("--hold")
    box.write("out/jobs.txt", f"{job}\n")
    box.write("out/spared.txt", "x\n" * 2000 + f"{job}\n")
    assert box.reap().code == 3
    assert list(slurm.queue()) == [job]


def test_the_records_after_a_log_in_a_journal_still_count(box, slurm):
    job = slurm.submit("--hold")
    env = gitlab(1, JOBTRACK_STATE_DIR="/dev/null/state")
    box.jobtrack("record-job", "4000000", env=env)
    with journal_of(box).open("ab") as file:
        file.write(fifteen_megabytes_of("short lines"))
    box.jobtrack("record-job", job, env=env)
    (box.output / "jobs.txt").unlink()
    box.reap(env=env)
    assert slurm.queue() == {}
