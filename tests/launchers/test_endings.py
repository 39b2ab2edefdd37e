"""However a launcher's job is ended, jobtrack leaves no process, and no sort of file that the job would not leave.

The control is the same job without jobtrack. With -rP, pytest shows what each of the two left.
"""

import pytest

from tests.launchers import leftovers
from tests.launchers.job import ENDINGS, GUARDED, TRACKED, UNTRACKED, Job
from tests.launchers.table import LAUNCHERS, cases
from tests.support.sandbox import wait_until

pytestmark = pytest.mark.timeout(400)


def play(node, launcher, tracking, ending):
    job = Job(node, launcher, tracking)
    job.wait_until_at_work()
    ending(job)
    job.wait()


def has_settled(node, launcher, ending):
    """Whether all that cleans up or ends by itself has done so."""
    survivors = launcher.survivors if ending in launcher.survive_after else ()
    return all(any(part in line for part in survivors) for line in node.processes())


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("launcher", cases(*LAUNCHERS), indirect=True)
def test_jobtrack_leaves_nothing_that_the_control_does_not(new_node, launcher, ending):
    node = new_node()
    play(node, launcher, UNTRACKED, ending)
    wait_until(lambda: has_settled(node, launcher, ending), seconds=60)
    control = leftovers.on(node)
    print(f"the control left {control}")

    for name, tracking in TRACKED.items():
        node = new_node()
        play(node, launcher, tracking, ending)
        reaped = node.box.reap(via=node.enter)
        left = leftovers.on(node)
        print(f"with {name}, jobtrack left {left}")
        assert reaped.code == 0, str(reaped)
        assert left.processes == []
        assert left.sorts <= control.sorts

    if ending is Job.cancel:  # A guard acts at that very moment.
        node = new_node()
        play(node, launcher, GUARDED, ending)
        wait_until(lambda: not node.processes(), seconds=60)
        assert leftovers.on(node).sorts <= control.sorts
