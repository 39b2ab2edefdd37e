"""The text report's words and folding, from made-up results. test_first_reading.py has real ones."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobtrack.report import logs, plain, words
from jobtrack.results import (
    ALARMING,
    Caller,
    CiJob,
    Earlier,
    Evidence,
    GpuUse,
    Item,
    LeftBecause,
    Life,
    OpenTest,
    Outcome,
    Report,
    RunEnd,
    RunState,
    RunSummary,
    unchecked,
)
from jobtrack.rules.verdict import result_of
from tests.support.sandbox import squeezed

RUN = RunSummary("7f3a91c20000000", Life.OVER, "gpu07", CiJob("GitLab", "git.example", "8812"))
GIB = 1 << 30


def process(pid, name="worker", outcome=Outcome.ENDED, **more):
    return Item("process", str(pid), outcome, Evidence.MARKED, RUN.id, "gpu07", name)._replace(**more)


def job(number, outcome=Outcome.ENDED, **more):
    return Item("job", str(number), outcome, Evidence.CAPTURED, RUN.id, name="train")._replace(**more)


def lines(*items, runs=(RUN,), status=False, **report):
    text = plain.text_of(Report(runs=runs, items=items, **report), status=status)
    return [squeezed(line.text).strip() for line in text.lines]


def by_guard(*items):
    return (Earlier(RUN.id, Caller.GUARD, 0, items),)


def test_one_process_on_a_gpu_is_counted_as_one():
    holder = process(7, gpus=(GpuUse("1", GIB),), ports=(80,))
    card = Item("gpu", "1", Outcome.ENDED, Evidence.NVML, RUN.id, memory=GIB)
    assert lines(holder, card)[0] == "jobtrack killed 1 process, and freed 1 GiB on GPU 1 and port 80."
    planned = lines(*(item._replace(outcome=Outcome.PLANNED) for item in (holder, card)), dry_run=True)
    assert planned[0] == "jobtrack would kill 1 process, and free 1 GiB on GPU 1 and port 80."
    assert "would free  GPU 1  1 GiB  (held by this run)" in planned
    assert planned[-1] == "Nothing was ended: this is a dry run."


def test_like_workers_share_a_line_that_keeps_their_pids_and_what_they_held():
    ranks = [process(40 + rank, f"Worker_TP{rank} v2", gpus=(GpuUse(str(rank // 2), GIB),)) for rank in range(4)]
    assert lines(*ranks, process(50, "Worker_TP9 v2", detail="SIGKILL"))[2:4] == [
        "killed  4 processes  Worker_TP* v2  GPU 0, 2 GiB; GPU 1, 2 GiB  (started by this run)  pids 40, 41, 42, 43",
        "killed  pid 50  Worker_TP9 v2  SIGKILL  (started by this run)",
    ]


@pytest.mark.parametrize(
    "difference", [{"test": "t.py::a"}, {"host": "gpu08"}, {"outcome": Outcome.SPARED}, {"name": "server"}]
)
def test_workers_that_differ_in_more_than_numbers_keep_their_own_lines(difference):
    assert not any("2 processes  " in line for line in lines(process(1), process(2)._replace(**difference)))


@pytest.mark.parametrize(
    ("host", "inside"),
    [
        (job(2), {"in_job": "2"}),
        (Item("container", "c" * 64, Outcome.ENDED, "labelled", RUN.id), {"in_container": "c" * 64}),
    ],
)
def test_processes_go_into_the_line_of_what_they_ran_in(host, inside):
    shown = lines(host, process(7, outcome=Outcome.GONE, ports=(80,), **inside), process(8, **inside))
    assert "1 Slurm job, and freed port 80." in shown[0] or "1 container, and freed port 80." in shown[0]
    assert len(shown) == 4
    assert "freed port 80  with 2 processes inside  killed pid 8 in it" in shown[2]


def test_a_process_that_has_outlived_its_job_or_cannot_be_ended_keeps_its_line():
    escaped = lines(job(2, Outcome.GONE), process(7, in_job="2", detail="SIGTERM"))
    assert "killed  pid 7  worker  left behind by Slurm job 2  SIGTERM  (started by this run)" in escaped
    detail = "inside Slurm job 2, which has not ended. If the job is this run's, scancel it"
    stuck = lines(job(2), process(7, outcome=Outcome.REMAINS, in_job="2", detail="inside Slurm job 2;lab"))
    assert stuck[2] == f"REMAINS  pid 7  worker  {detail}  (started by this run)"


def test_runs_that_could_not_be_checked_are_not_taken_for_workers():
    shown = lines(*(unchecked(run_id, "it is another user's") for run_id in ("7f3a91c2", "1b3a91c2")))
    assert shown[1:3] == ["UNKNOWN  7f3a91c2  it is another user's", "UNKNOWN  1b3a91c2  it is another user's"]


def test_a_queue_that_could_not_be_searched_is_not_counted_as_a_job_and_is_forgotten_once_it_was():
    unsearched = job("unrecorded", Outcome.UNKNOWN, name="", evidence=Evidence.SESSION, detail="Slurm is down")
    shown = lines(job(2, Outcome.UNKNOWN), unsearched)
    assert shown[0] == "jobtrack is not sure about 1 Slurm job, and could not check everything:"
    assert shown[3] == "UNKNOWN  unrecorded Slurm jobs  Slurm is down"
    assert lines(earlier=by_guard(unsearched)) == ["jobtrack found nothing left to end.", "Clean."]


def test_status_does_not_call_a_live_run_clean():
    shown = lines(process(7, outcome=Outcome.SPARED), runs=(RUN._replace(life=Life.RUNNING),), status=True)
    assert not any("Clean" in line for line in shown)


def test_what_a_guard_has_ended_is_listed_once():
    shown = lines(process(7, outcome=Outcome.GONE), job(2, Outcome.GONE), earlier=by_guard(process(7), job(2)))
    assert shown[1] == "Earlier, jobtrack killed 1 process, and cancelled 1 Slurm job."
    assert [line.split()[0] for line in shown[4:]] == ["killed", "cancelled", "Clean."]


@pytest.mark.parametrize(("now", "verb"), [(Outcome.ENDED, "killed"), (Outcome.REMAINS, "REMAINS"), (None, "remained")])
def test_what_a_guard_could_not_end_is_shown_as_it_is_now(now, verb):
    shown = lines(*[process(7, outcome=now)] * bool(now), earlier=by_guard(process(7, outcome=Outcome.REMAINS)))
    assert [line.split()[0] for line in shown if "pid 7" in line] == [verb]


def test_a_helper_is_shown_only_if_it_keeps_the_run_from_being_clean():
    assert lines(process(7, is_helper=True)) == ["jobtrack found nothing left to end.", "Clean."]
    assert lines(process(7, outcome=Outcome.REMAINS, is_helper=True))[2].startswith("REMAINS  pid 7")


def test_what_needs_attention_comes_first_and_stays_outside_gitlabs_fold(monkeypatch):
    monkeypatch.setenv("GITLAB_CI", "true")
    warned = Item("gpu", "0", Outcome.ENDED, Evidence.NVML, RUN.id, detail="warning: MPS", has_warning=True)
    items = (process(1), process(2, outcome=Outcome.REMAINS), job(3, Outcome.UNKNOWN), warned)
    items += (process(4, "stranger", Outcome.UNTRACKED),)
    run = RUN._replace(ending=RunEnd.TIMED_OUT, tests=(OpenTest("t.py::slow", 300),))
    logs.show(Report((run,), items, notes=("less evidence",), retry="jobtrack reap"), log := io.StringIO())
    lead, _, folded = log.getvalue().partition("section_start")
    assert lead.startswith("jobtrack could not end 1 process, and is not sure about 1 Slurm job:\n")
    for words_in_lead in (
        "pid 2",
        "job 3",
        "MPS",
        "pid 4",
        "Try again",
        "did not finish: t.py::slow (5 min)",
        "less evidence",
    ):
        assert words_in_lead in lead
        assert words_in_lead not in folded
    assert "pid 1" in folded
    assert folded.endswith("\nNot clean.\n")


@pytest.mark.parametrize(
    ("ending", "is_named"), [(RunEnd.CANCELLED, True), (RunEnd.UNKNOWN, True), (RunEnd.EXITED, False)]
)
def test_each_log_is_named_unless_the_run_has_ended_by_itself(ending, is_named):
    shown = "\n".join(lines(job(1, log="/a/1.out"), job(2, log="/a/2.out"), runs=(RUN._replace(ending=ending),)))
    assert ("log: /a/1.out" in shown) == is_named
    assert ("log: /a/2.out" in shown) == is_named


def test_a_reap_that_ends_nothing_says_why():
    running = RUN._replace(life=Life.RUNNING, left=LeftBecause.NEEDS_CHOICE)
    shown = lines(runs=(running,))
    assert shown[0] == "Nothing was ended: the one run here belongs to GitLab job 8812, which is still running."
    assert shown[-1] == "To end that run, repeat this command with --yes."
    assert lines(runs=(RUN._replace(left=LeftBecause.OTHER_HOST),))[0].endswith("because it is on another host.")


def test_every_value_has_its_words():
    assert set(words.REASONS) == set(LeftBecause)
    assert set(words.STATES) == set(RunState)
    without_words = [found for found in Evidence if words.evidence("job", found) == f"({found})"]
    assert without_words == []


def test_the_lines_and_the_ids_of_a_line_are_limited():
    paths = [Item("path", f"/a/{number}", Outcome.ENDED, Evidence.RECORDED, RUN.id) for number in range(1005)]
    shown = lines(*map(job, range(1, 1004)), *paths)
    assert sum(line.endswith(" 1000 and 3 more, which --json lists") for line in shown) == 1
    assert shown[-2] == "and 6 more lines: --json lists all"


ITEMS = st.builds(
    Item,
    kind=st.sampled_from(["process", "job", "gpu", "later kind"]),
    id=st.sampled_from("123"),
    outcome=st.sampled_from(Outcome),
    evidence=st.sampled_from(Evidence),
    run=st.sampled_from([RUN.id, ""]),
    name=st.text("a1*\n", max_size=3),
    in_job=st.sampled_from(["", "1"]),
    is_helper=st.booleans(),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(ITEMS, max_size=5), st.lists(ITEMS, max_size=3), st.booleans())
def test_no_folding_hides_that_something_is_open(items, earlier, dry_run):
    report = Report((RUN,), tuple(items), earlier=by_guard(*earlier), dry_run=dry_run)
    text = plain.text_of(report)
    in_lead = {line.outcome for line in text.lead}
    assert {outcome for outcome in ALARMING if report.has(outcome)} == in_lead.intersection(ALARMING)
    assert text.verdict[0].text.startswith("Clean") == (result_of(report) == "clean")
    assert all(line.text.isprintable() for line in text.lines)
