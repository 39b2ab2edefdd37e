"""Reads a sandbox's history, and writes entries into it."""

import itertools
import os
import time

from prometheus_client.parser import text_string_to_metric_families

from jobtrack.history import store
from jobtrack.history.store import HistoryEntry, Things
from tests.support.sandbox import wait_until

DAY = 86400
_runs = itertools.count(1)


def listed(box, *flags, **how):
    return box.jobtrack("history", "--json", *flags, **how).json["entries"]


def awaited(box, count=1):
    """Once a guard has written them."""
    wait_until(lambda: sum(path.read_text().count("\n") for path in box.state.glob("history/*.jsonl")) >= count)
    return listed(box)


def ranked(box, by, *flags, **how):
    return {group[by]: group for group in box.jobtrack("history", "--json", "--by", by, *flags, **how).json["groups"]}


def samples_in(text):
    """By name and project."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, sample.labels.get("project")): sample.value for sample in samples}


def metrics(box, *flags, **how):
    return samples_in(box.jobtrack("history", "--prometheus", *flags, **how).out)


def things(number=1, kind="process", outcome="ended", test=""):
    return Things(kind, "worker", outcome, test, number, ["51"], [], 0)


def entry(project="a/b", *found, days_ago=0, **fields):
    job = {"job": "1", "job_name": "", "branch": "", "url": ""}
    usual = {
        "number": 1,
        "by": "reap",
        "observed": False,
        "counted_before": False,
        "host": "gpu01",
        "user": "ci",
        "ending": "exited",
    }
    usual |= {"run": f"{next(_runs):015x}", "result": "clean", "time": time.time() - days_ago * DAY}
    return HistoryEntry(project=project, things=list(found), **job | usual | fields)


def write(box, *added):
    """Returns the file of the last."""
    for one in added:
        path = box.folder("state/history") / f"{store.day_of(one.time)}.{one.host}.{os.geteuid()}.jsonl"
        with path.open("a") as file:
            file.write(store.to_line(one))
    return path
