"""The tables of docs/rules.md are those of jobtrack/rules/, row by row."""

import re

import pytest

from jobtrack.rules import liveness, selection, verdict
from jobtrack.rules.permission import EFFECTS, Ground, Proof
from tests.support.manual import PAGES


def tables_on_the_page():
    """The rows of each, by its first heading."""
    found = re.findall(r"^\| (.*?) \|.*\n\|-.*\n((?:\|.*\n)+)", PAGES["rules.md"].read_text(), re.MULTILINE)
    return [(heading, [cells_of(row) for row in rows.splitlines()]) for heading, rows in found]


def cells_of(row):
    return tuple(cell.strip() for cell in row.split("|")[1:-1])


def rows_of(cases):
    return [(words, "**taken**" if answer is selection.TAKE else answer.value) for words, _, answer in cases]


def row_of(ground):
    effect = EFFECTS[ground]
    if effect.yields_to_owner:
        overruled_by = "the owner"
    else:
        overruled_by = "" if effect.yields_to is None else f"{effect.yields_to.name.lower()} proof"
    return ground.value, f"`{effect.outcome.value}`", "yes" if effect.postpones else "", overruled_by


TABLES = {
    "the run": rows_of(liveness.CASES),
    "the run's stage": [(words, life.value if life else "the reap's own") for words, _, life in liveness.OF_STAGE],
    "the run, in a reap": rows_of(selection.OF_REAP),
    "the run, in a sweep": rows_of(selection.OF_SWEEP),
    "proof": [(proof.name.lower(),) for proof in Proof],
    "objection": [row_of(ground) for ground in Ground],
    "the report": rows_of(verdict.RESULTS),
}


def test_the_page_has_these_tables_and_no_other():
    assert [heading for heading, _ in tables_on_the_page()] == list(TABLES)


@pytest.mark.parametrize("heading", TABLES)
def test_a_table_has_the_rows_of_the_code(heading):
    rows = dict(tables_on_the_page())[heading]
    if heading == "proof":  # The code has no words for these.
        rows = [row[:1] for row in rows]
    assert rows == TABLES[heading]
