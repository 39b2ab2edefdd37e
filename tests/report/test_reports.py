"""One result as text, JSON and JUnit, in which others' text stays text."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from jobtrack.results import Caller, Earlier, Item, Outcome, Report
from tests.support.sandbox import gitlab

HOSTILE = "\x1b[31m\n::error::x\r##[error]y </failure><a b='&'>]]> \udcff \u202e"


def test_the_json_object_has_the_promised_shape(box):
    box.start_run("double_fork", env=gitlab(1))
    result = box.reap(env=gitlab(1, GITLAB_CI="true"))
    assert result.json["version"] == 1
    assert result.json["result"] == "clean"
    assert result.out.count("\n") == 1
    assert result.err == ""
    assert all({"kind", "id", "evidence", "outcome"} <= set(item) for item in result.items())


@pytest.mark.parametrize("now", [Outcome.REMAINS, Outcome.ENDED, Outcome.GONE])
def test_what_an_earlier_reap_could_not_end_is_one_leak(now):
    remained = Item(kind="path", id="/scratch", outcome=Outcome.REMAINS, evidence="recorded")
    report = Report(items=(remained._replace(outcome=now),), earlier=(Earlier("", Caller.RUN, 0, (remained,)),))
    assert len(report.leaks) == 1


def test_hostile_titles_and_names_stay_inert_and_tokens_are_masked_everywhere(box, slurm):
    sleeper = f'{sys.executable} -c "import time; time.sleep(600)" --api-key hunter2hunter2 HF=hf_{"a" * 30} $MY_SECRET'
    script = f'{sleeper} & sbatch --hold --wrap true -J "$WORKER_TITLE --token=hunter2" | jobtrack record-job -'
    env = {"WORKER_TITLE": HOSTILE, "WORKER_NAME": "a) R 1 (\n\udcff", "MY_SECRET": "correct-horse"}
    box.start_run("retitled", env=env | {"ROOT_SCRIPT": script}, stdout=subprocess.DEVNULL)

    log, as_json = box.jobtrack("status", env=env).out, box.reap("--junit", "junit.xml", env=env)

    cases = ElementTree.parse(box.path / "junit.xml")
    in_junit = "\t".join(
        value for element in cases.iter() for value in (*element.attrib.values(), (element.text or "").strip())
    )
    in_json = "\t".join(str(value) for item in as_json.items() for value in item.values())
    for shown in (log.replace("\n", "\t"), in_json, in_junit):
        assert shown.replace("\t", "").isprintable()
        assert not any(danger in shown for danger in ("::error::", "##[", "hunter2", "hf_aaa", "correct-horse"))
        assert ("--api-key ***" in shown) == (shown is not in_junit)
        assert shown.count("</failure><a b='&'>") >= 2


def test_junit_has_a_failure_for_each_leak_and_fail_on_leak_exits_1(box):
    run = box.start_run("retitled")
    run.kill_root()
    assert box.reap("--junit", "reports/leaks.xml", "--fail-on-leak").code == 1
    assert run.left() == set()
    (case,) = ElementTree.parse(box.path / "reports/leaks.xml").iter("testcase")
    assert f"pid {run.pid('retitled')}" in case.get("name")
    assert "VLLM::Worker" in case.find("failure").text

    assert box.reap("--junit", "reports/leaks.xml", "--fail-on-leak").code == 0
    assert ElementTree.parse(box.path / "reports/leaks.xml").find("testsuite").get("failures") == "0"


def test_junit_does_not_pass_a_run_that_still_needs_a_yes(box):
    box.start_run(env=gitlab(1))
    assert box.reap("--junit", "leaks.xml").code == 2
    (case,) = ElementTree.parse(box.path / "leaks.xml").iter("testcase")
    assert case.find("error").get("message") == "ending it needs your yes"


def test_a_junit_file_that_cannot_be_written_stops_no_clean_up(box):
    run = box.start_run("double_fork")
    result = box.reap("--junit", "/dev/null/x.xml")
    assert result.code == 3
    assert run.left() == set()
    assert "cannot write" in result.err


@pytest.mark.parametrize("log", ["| true", ">&-", ">/dev/full", "<&- >&- 2>&-"])
def test_a_log_that_takes_nothing_stops_no_clean_up(box, log):
    run = box.start_run("double_fork")
    assert box.shell(f"jobtrack reap {log}; echo ${{PIPESTATUS[0]}}").out == "0\n"
    assert run.left() == set()
