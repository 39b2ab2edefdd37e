"""What a finished test has left is its leak, also when the job is cancelled later."""

import pytest

from tests.support import history
from tests.support.gpus import GIB
from tests.support.sandbox import RUN, gitlab, wait_until

TESTS = """
    import pathlib, subprocess, time
    import joblib, pytest

    def start():
        return subprocess.Popen(["sleep", "600"], start_new_session=True)

    @pytest.fixture(scope="session")
    def servers():
        yield [start()]

    @pytest.fixture
    def careless(): start()

    def test_leaks(tmp_path): start()
    def test_fixture_leaks(careless): pass
    def test_hands_over(servers): servers.append(start())
    def test_pool(): joblib.Parallel(2)(joblib.delayed(abs)(n) for n in range(2))

    def test_hangs():
        start()
        pathlib.Path("up").touch()
        time.sleep(600)
"""


@pytest.mark.parametrize("flags", [[], ["--jobtrack"], ["--jobtrack", "--jobtrack-leaks=off"]], ids=str)
def test_only_what_nothing_else_would_have_ended_is_a_leak(box, flags):
    box.write("test_it.py", TESTS)
    wrapper = box.start([*RUN, "pytest", "-p", "jobtrack", *flags], gitlab(1, JOBTRACK_NO_STACKS="1"))
    wait_until((box.path / "up").exists, 60)
    wrapper.terminate()
    wrapper.wait()

    groups = history.ranked(box, "test")
    leaking = sorted(name.rpartition("::")[2] for name, group in groups.items() if group["leaks"])
    assert leaking == ["test_fixture_leaks", "test_leaks"]
    assert groups["test_it.py::test_hangs"]["interrupted"] >= 1
    box.reap("--junit=leaks.xml", env=gitlab(1, CI_JOB_STATUS="canceled"))
    assert (box.path / "leaks.xml").read_text().count("<failure") == 2


def test_the_card_that_a_leak_has_held_goes_with_it(box, gpus):
    workers = box.workers()
    leak = f"def test_leaks(): subprocess.run({workers.script('double_fork')!r}, shell=True)"
    box.write("test_it.py", f"import os, subprocess\n{leak}\ndef test_is_killed(): os.kill(os.getpid(), 9)")
    box.run(["sh", "-c", "jobtrack record-pid --no-guard $$; exec pytest -p jobtrack"], gpus.add_card())
    gpus.add_client(workers, "double_fork", GIB)
    box.reap()
    assert "leak  freed GPU 0 (1 GiB)" in box.jobtrack("history", "--project=(no project)").out
