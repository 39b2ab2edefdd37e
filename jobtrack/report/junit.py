"""What was left behind as a JUnit report: a failure for each leak, an error for each thing that is unknown.

A deferred command that has not failed is a case that passed. A file or a container that was left is a skipped one, and
so is what a cancel or a timeout has interrupted, unless it remains.
"""

import os
from xml.etree import ElementTree

from jobtrack.base.text import inert
from jobtrack.ledger import files
from jobtrack.linux.mark import short
from jobtrack.report import item_lines, words
from jobtrack.results import INTERRUPTIONS, Item, ItemKind, LeftBecause, Outcome, Report

_PASSING = (Outcome.ENDED, Outcome.PLANNED)


def write(report: Report, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError("it is not a regular file")
    files.replace(path, render(report))


def render(report: Report) -> bytes:
    endings = {run.id: run.ending for run in report.runs if run.ending in INTERRUPTIONS}
    interrupted = [item for item in report.leaks if item.run in endings and item.outcome is not Outcome.REMAINS]
    leaks = [item for item in report.leaks if item.run not in endings or item.outcome is Outcome.REMAINS]
    unknown = [item for item in report.items if item.outcome is Outcome.UNKNOWN]
    all_items = (*report.earlier_items, *report.items)
    latest = {item.key: item for item in all_items}
    left = [item for item in latest.values() if item.is_left_in_place]
    commands = [item for item in all_items if item.kind == ItemKind.COMMAND and item.outcome in _PASSING]
    suites = ElementTree.Element("testsuites")
    skipped = len(left) + len(interrupted)
    errors = len(unknown) + len(report.undecided)
    cases = (len(leaks) + errors + skipped or 1) + len(commands)
    counts = {"tests": str(cases), "failures": str(len(leaks)), "errors": str(errors)}
    if skipped:
        counts["skipped"] = str(skipped)
    suite = ElementTree.SubElement(suites, "testsuite", counts, name="jobtrack")
    for item in leaks:
        _add_case(suite, item, "failure", "left behind")
    for item in unknown:
        _add_case(suite, item, "error", "not checked")
    for run in report.undecided:
        case = ElementTree.SubElement(
            suite, "testcase", classname="jobtrack", name=inert(f"not checked: run {short(run.id)}")
        )
        ElementTree.SubElement(
            case, "error", message=words.REASONS[LeftBecause.NEEDS_CHOICE], type=Outcome.UNKNOWN.value
        )
    for item in interrupted:
        _add_case(suite, item, "skipped", f"interrupted ({endings[item.run].replace('_', ' ')})")
    for item in left:
        _add_case(suite, item, "skipped", "left in place")
    for item in commands:
        name = f"{'ran' if item.outcome is Outcome.ENDED else 'would run'}: {words.subject(item)}"
        ElementTree.SubElement(suite, "testcase", classname=inert(item.test or "jobtrack"), name=inert(name))
    if not (leaks or errors or skipped):
        ElementTree.SubElement(suite, "testcase", classname="jobtrack", name="nothing was left behind")
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True)) + b"\n"


def _add_case(suite: ElementTree.Element, item: Item, tag: str, title: str) -> None:
    # GitLab shows only the first of several cases with one name, so the name has the ID and the host.
    what = " ".join(filter(None, (words.subject(item), item.name, item.host and f"on {item.host}")))
    name = f"{title}: {what}"
    case = ElementTree.SubElement(suite, "testcase", classname=inert(item.test or "jobtrack"), name=inert(name))
    line = inert(item_lines.of_item(item))
    ElementTree.SubElement(case, tag, message=line, type=item.outcome.value).text = line
