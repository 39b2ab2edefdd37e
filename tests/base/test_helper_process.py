"""Helper processes."""

from jobtrack.base import helper_process
from jobtrack.base.clock import Deadline
from jobtrack.base.helper_process import Helper


def test_a_helper_has_no_start_of_its_parents_to_wait_for():
    assert Helper(lambda: len(helper_process._starts_under_way)).result(Deadline(30)) == 0
