"""The two ends of a visit may be different releases."""

import pytest

from jobtrack.kinds.ssh.visit import VISIT_VERSION, VisitAnswer, answer_in
from jobtrack.results import Item, Outcome

ITEM = Item("process", "7", Outcome.ENDED, "marked", label=3, in_job="2", log="/a", worth_retrying=True)


def test_an_outcome_of_a_later_release_costs_only_its_item():
    answer = VisitAnswer(VISIT_VERSION, "node", (ITEM._replace(outcome=Outcome.SPARED), ITEM))
    line = answer.to_line().replace('"spared"', '"paused"')
    assert answer_in(line.encode()).items == (ITEM._replace(outcome=Outcome.UNKNOWN), ITEM)


@pytest.mark.parametrize("text", ["[]", "7", '{"version": 1, "host": "a", "items": 7}', '{"items": [7]}'])
def test_another_shape_is_no_answer(text):
    assert answer_in(f"\njobtrack visit: {text}\n".encode()) is None
