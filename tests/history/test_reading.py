"""`jobtrack history`, its metrics, and the alert rules."""

import re
import shutil
import sys

import pytest

from jobtrack.history import counts, expiry
from jobtrack.linux import mark
from tests.support import history
from tests.support.history import entry, things
from tests.support.missing import cannot_run
from tests.support.sandbox import CHECKOUT, squeezed
from tests.support.terminal import Terminal

HOSTILE = 'a/"b"\\\n\x1b[31m[red] ::error::\udcff'


@pytest.fixture
def week(box):
    stuck = entry("a/stuck", things(2, outcome="remains", test="t.py::stuck"), host="gpu02", days_ago=2)
    history.write(
        box,
        entry("a/leaky", things(4, test="t.py::serve"), things(kind="gpu", test="t.py::serve"), days_ago=1),
        entry("a/leaky", things(2, test="t.py::train"), days_ago=8),
        entry("a/leaky"),
        entry("a/cancelled", things(9, test="t.py::serve"), ending="cancelled"),
        # The second reap comes from a host whose clock is behind.
        stuck,
        stuck._replace(
            number=2,
            time=stuck.time - 60,
            things=[things(test="t.py::stuck"), things(outcome="remains", test="t.py::stuck")],
        ),
    )


@pytest.fixture
def promtool():
    found = shutil.which("promtool", path=f"{sys.prefix}/prometheus/usr/bin") or shutil.which("promtool")
    return found or cannot_run("promtool is not installed")


def figures(groups, *keys):
    return [(name, *(group[key] for key in keys)) for name, group in groups.items()]


def test_the_rankings(box, week):
    keys = ("runs", "leaks", "interrupted", "gpus_freed", "unresolved")
    assert figures(history.ranked(box, "project"), *keys) == [
        ("a/leaky", 3, 6, 0, 1, 0),
        ("a/stuck", 1, 1, 0, 0, 1),
        ("a/cancelled", 1, 0, 9, 0, 0),
    ]
    groups = box.jobtrack("history", "--json", "--by=test", "--since=7d").json["groups"]
    assert [tuple(group[key] for key in ("test", "project", *keys)) for group in groups] == [
        ("t.py::serve", "a/leaky", 1, 4, 0, 1, 0),
        ("t.py::stuck", "a/stuck", 1, 1, 0, 0, 1),
        ("t.py::serve", "a/cancelled", 1, 0, 9, 0, 0),
    ]
    assert figures(history.ranked(box, "host"), *keys) == [("gpu01", 4, 6, 9, 1, 0), ("gpu02", 1, 1, 0, 0, 1)]


def test_the_list_has_the_newest_last(box, week):
    lines = squeezed(box.jobtrack("history", "--since", "7d").out).splitlines()
    assert [line.split()[3] for line in lines[1:]] == ["a/stuck", "a/stuck", "a/leaky", "a/leaky", "a/cancelled"]
    assert lines[1].endswith(
        "REMAINS: 1 process (worker) from t.py::stuck; ended 1 process (worker) from the same test"
    )


def test_projects_and_runs_can_be_chosen(box, week):
    assert list(history.ranked(box, "project", "--project=a/stuck", "--project=a/leaky")) == ["a/leaky", "a/stuck"]
    outer = entry("", run=mark.new_id(123456789))
    history.write(box, outer, entry("", things(), run=mark.new_id(987654321, outer.run)))
    assert len(history.listed(box, "--run", outer.run[:8])) == len(history.listed(box, "--project=(no project)")) == 2
    assert "no such project or run" in box.jobtrack("history", "--project=a/lea").out
    assert box.jobtrack("history", "--prometheus", "--project=a/leaky").code == 2


def test_on_a_terminal_the_bars_show_the_leaks(box, week):
    with Terminal(box, ["jobtrack", "history", "--by", "project"]) as terminal:
        assert terminal.exit_code() == 0
    assert [line.count("█") for line in terminal.screen.splitlines()[:4]] == [0, 12, 2, 0]


def test_on_a_narrow_terminal_an_entry_keeps_its_tests_name_whole(box, week):
    with Terminal(box, ["jobtrack", "history"], {"COLUMNS": "80"}) as terminal:
        assert terminal.exit_code() == 0
    assert "ended 4 processes (worker) from t.py::serve" in terminal.screen
    assert "█" * 12 in terminal.screen


def test_an_empty_history_and_wrong_calls(box):
    assert box.jobtrack("history").out == "The history has nothing for this time.\n"
    assert not box.state.exists()
    assert "not a duration" in box.jobtrack("history", "--since", "a week").err
    assert box.jobtrack("history", "--prometheus", "--since", "7d").code == 2


def test_names_stay_text(box):
    history.write(box, entry(HOSTILE, things(test=HOSTILE)))
    for words in ([], ["--by=test"], [f"--project={HOSTILE}"], ["--json"], ["--prometheus"]):
        result = box.jobtrack("history", *words)
        assert result.code == 0
        assert not re.search("\x1b|(?<!\\w)::error", result.out)


def test_promtool_accepts_the_metrics_and_they_have_all_that_the_rules_use(box, week, promtool):
    history.write(box, entry(HOSTILE), entry(""))
    box.jobtrack("sweep")
    text = box.jobtrack("history", "--prometheus").out
    assert box.run([promtool, "check", "metrics"], stdin=text.encode()).code == 0
    samples = history.samples_in(text)
    assert samples["jobtrack_remaining", "a/stuck"] == 1
    assert samples["jobtrack_runs_total", "a/stuck"] == 1
    assert samples["jobtrack_last_sweep_timestamp_seconds", None] > 0
    used = set(re.findall(r"jobtrack_\w+", (CHECKOUT / "docs/recipes/jobtrack-alerts.yml").read_text()))
    assert used <= {name for name, _ in samples}


def test_the_alert_rules_fire_when_they_should(box, promtool):
    result = box.run([promtool, "test", "rules", CHECKOUT / "tests/project/alert-cases.yml"])
    assert result.code == 0, result


def test_the_projects_are_bounded_and_keep_their_label_when_entries_expire(box):
    first = [entry(f"z/{number}", things(), days_ago=92) for number in range(counts.MOST_PROJECTS + 5)]
    history.write(box, *first, entry("a/new", things(outcome="remains")), entry("z/0", things()))
    before = history.metrics(box)
    assert len({project for name, project in before if name == "jobtrack_leaks_total"}) == counts.MOST_PROJECTS + 1
    assert before["jobtrack_runs_total", "(other)"] == 6
    assert before["jobtrack_remaining", "(other)"] == 1
    expiry.expire(str(box.state))
    assert len(list(box.state.glob("history/*.jsonl"))) == 1
    assert history.metrics(box) == before
