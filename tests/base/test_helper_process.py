"""Helper processes."""

import sys

import pytest

from jobtrack.base import helper_process
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper
from tests.support.sandbox import PROGRAMS


def test_a_helper_has_no_start_of_its_parents_to_wait_for():
    assert Helper(lambda: len(helper_process._starts_under_way)).result(Deadline(30)) == 0


@pytest.mark.parametrize("stage", ["found", "run"])
def test_a_helper_can_import_what_another_thread_is_importing(box, stage):
    result = box.run([sys.executable, PROGRAMS / "fork_during_import.py", stage])
    assert result.out == "the whole module\n"
