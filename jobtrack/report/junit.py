"""What was left behind as a JUnit report: a failure for each leak, an error for each thing that is unknown.

A deferred command that has not failed is a case that passed. A file or a container that was left is a skipped one, and
so is what a cancel or a timeout has interrupted, unless it remains or its test had finished.
"""

import os
from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from jobtrack.base.text import inert
from jobtrack.ledger import files
from jobtrack.linux.mark import short
from jobtrack.report import item_lines, words
from jobtrack.results import INTERRUPTIONS, Item, ItemKind, LeftBecause, Outcome, Report

_PASSING = {Outcome.ENDED: "ran", Outcome.PLANNED: "would run"}


def write(report: Report, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError("it is not a regular file")
    files.replace(path, _render(report))


def _render(report: Report) -> bytes:
    findings = list(_findings(report))
    cases = findings + [
        _case(f"{_PASSING[item.outcome]}: {words.subject(item)}", item.test)
        for item in (*report.earlier_items, *report.items)
        if item.kind == ItemKind.COMMAND and item.outcome in _PASSING
    ]
    if not findings:
        cases.append(_case("nothing was left behind"))
    tags = Counter(case[0].tag for case in findings)
    counts = {"tests": str(len(cases)), "failures": str(tags["failure"]), "errors": str(tags["error"])}
    if tags["skipped"]:
        counts["skipped"] = str(tags["skipped"])
    suites = Element("testsuites")
    SubElement(suites, "testsuite", counts, name="jobtrack").extend(cases)
    indent(suites)
    return bytes(tostring(suites, encoding="utf-8", xml_declaration=True)) + b"\n"


def _findings(report: Report) -> Iterator[Element]:
    """The cases that do not pass."""
    endings = {run.id: run.ending.replace("_", " ") for run in report.runs if run.ending in INTERRUPTIONS}
    interrupted = dict.fromkeys(  # As a set that keeps their order.
        item
        for item in report.leaks
        if item.run in endings and item.outcome is not Outcome.REMAINS and not item.outlived_test
    )
    leaks = [item for item in report.leaks if item not in interrupted]
    latest = {item.key: item for item in (*report.earlier_items, *report.items)}
    yield from (_finding(item, "failure", "left behind") for item in leaks)
    yield from (_finding(item, "error", "not checked") for item in report.items if item.outcome is Outcome.UNKNOWN)
    for run in report.undecided:
        case = _case(f"not checked: run {short(run.id)}")
        SubElement(case, "error", message=words.REASONS[LeftBecause.NEEDS_CHOICE], type=Outcome.UNKNOWN.value)
        yield case
    yield from (_finding(item, "skipped", f"interrupted ({endings[item.run]})") for item in interrupted)
    yield from (_finding(item, "skipped", "left in place") for item in latest.values() if item.is_left_in_place)


def _finding(item: Item, tag: str, title: str) -> Element:
    # GitLab shows only the first of several cases with one name, so the name has the ID and the host.
    what = " ".join(filter(None, (words.subject(item), item.name, item.host and f"on {item.host}")))
    case = _case(f"{title}: {what}", item.test)
    line = inert(item_lines.of_item(item))
    SubElement(case, tag, message=line, type=item.outcome.value).text = line
    return case


def _case(name: str, test: str = "") -> Element:
    return Element("testcase", classname=inert(test or "jobtrack"), name=inert(name))
