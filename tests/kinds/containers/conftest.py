import pytest

from tests.support.live_run import LiveRun


@pytest.fixture
def live_run(box):
    def start(env, *lines, via=()):
        return LiveRun(box, env, lines, ["--containers"], via)

    return start
