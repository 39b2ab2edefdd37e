"""Calls that fail."""

import pytest

from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.kinds.slurm import config, connect
from jobtrack.kinds.slurm.client import SlurmError, SlurmNotCalled


class NoRoomAtFirst:
    """The limit on processes is reached for one call."""

    has_room = False

    def _call(self, answer):
        had_room, self.has_room = self.has_room, True
        if not had_room:
            raise SlurmNotCalled("no room")
        return answer

    def cluster_name(self, deadline):
        return self._call("lab")

    def jobs_of(self, uids, cluster, deadline, ended):
        return self._call([])


@pytest.fixture
def connection(monkeypatch):
    monkeypatch.setattr(connect, "connect", lambda backend: NoRoomAtFirst())
    monkeypatch.setattr(config, "local_cluster", lambda: "")
    return connect.SlurmConnection(Options(slurm_tries=1), Deadline(30))


def test_a_call_that_could_not_be_made_does_not_give_the_cluster_up(connection):
    with pytest.raises(SlurmNotCalled):
        connection.jobs_of([0], "", glance=False)
    assert connection.jobs_of([0], "", glance=False) == []


def test_a_job_whose_cluster_could_not_be_placed_is_never_looked_for_on_the_local_one(connection):
    with pytest.raises(SlurmError):
        connection.jobs_of([0], connection.target("far"), glance=False)
