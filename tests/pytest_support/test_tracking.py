"""The plugin records the run, and says which test started what."""

import os
import signal

import pytest

from tests.support.sandbox import refusing, wait_until

XDIST = ("-p", "xdist", "-n", "2")


def test_unless_asked_for_it_does_nothing_and_imports_nothing(box, suite):
    test = """
        def test_it():
            ours = ("jobtrack", "click", "psutil", "loguru", "rich")
            loaded = {name for name in sys.modules if name.startswith(ours)}
            assert loaded == {"jobtrack", "jobtrack.pytest_plugin"} and "JOBTRACK_RUN" not in os.environ
    """
    assert suite.run(test).code == 0
    assert not box.output.exists()
    assert not box.state.exists()


@pytest.mark.parametrize(
    ("flags", "ini", "folder"),
    [
        (["--jobtrack-dir=there", *XDIST], "", "there"),
        ([], "jobtrack = true", "out"),
        ([], "jobtrack_dir = there", "there"),
        ([], "addopts = --jobtrack", "out"),
    ],
)
def test_it_records_before_a_conftest_can_start_a_process(box, suite, flags, ini, folder):
    box.write("pytest.ini", f"[pytest]\n{ini}")
    box.write("conftest.py", "from helpers import *\nleave('emptied_environment')\nos.system('jobtrack record-pid')")
    result = suite.run("def test_it(): pass", *flags)
    assert result.code == 0
    assert result.leaks == []
    assert len(box.journals()) == 1
    reaped = box.reap("-o", folder)
    assert suite.workers.left() == set()
    assert {item["test"] for item in reaped.items()} == {""}


@pytest.mark.parametrize("flags", [(), XDIST], ids=["alone", "xdist"])
def test_reap_status_and_who_name_the_test_or_fixture_after_pytest_was_killed(box, suite, slurm, flags):
    test = """
        @pytest.fixture(scope="session")
        def server(): leave("double_fork")

        @pytest.fixture
        def engine(server): leave("emptied_environment")

        def test_tp2(engine, jobtrack):
            leave("retitled")
            os.system("sbatch --hold --wrap true")
            jobtrack.record_job(subprocess.check_output([os.environ["SBATCH"], "--hold", "--wrap", "true"]))
            leave("plain_child")
            time.sleep(600)
    """
    process = box.start(suite.command(test, "--jobtrack", *flags), {"SBATCH": box.shell("which sbatch").out.strip()})
    suite.workers.ready("plain_child")
    assert box.jobtrack("status", "--json").item(process.pid, "process")["test"] == ""
    os.killpg(process.pid, signal.SIGKILL)

    assert "from test_it.py::test_tp2" in box.jobtrack("who", suite.workers.pid("retitled")).out
    for result in (box.jobtrack("status", "--json"), box.reap()):
        names = [
            result.item(suite.workers.pid(kind), "process")["test"]
            for kind in ("double_fork", "emptied_environment", "retitled")
        ]
        assert names == ["fixture server", "fixture engine of test_it.py::test_tp2", "test_it.py::test_tp2"]
        assert [item["test"] for item in result.items("job")] == ["test_it.py::test_tp2"] * 2


def test_the_guard_reaps_after_pytest_timeout_has_ended_the_process(box, suite):
    test = "def test_it():\n    leave('retitled')\n    time.sleep(600)"
    suite.run(test, "--jobtrack-guard", "-p", "timeout", "--timeout=2", "--timeout-method=thread")
    wait_until(lambda: not box.processes())
    assert "from test_it.py::test_it" in box.jobtrack("reap").out


def test_a_nested_pytest_is_a_run_of_its_own_and_names_its_own_tests(box, suite):
    box.write("inner.py", "from helpers import *\ndef test_inner(): leave('retitled')")
    box.write("untracked.py", "from helpers import *\ndef test_inner(): leave('double_fork')")
    test = """
        def test_tracked(): subprocess.run("pytest -p jobtrack --jobtrack inner.py".split(), check=True)
        def test_untracked(): subprocess.run("pytest -p jobtrack untracked.py".split(), check=True)
    """
    assert suite.run(test, "--jobtrack", *XDIST).code == 0
    assert len(box.journals()) == 2
    result = box.reap()
    names = [result.item(suite.workers.pid(kind))["test"] for kind in ("retitled", "double_fork")]
    assert names == ["inner.py::test_inner", "test_it.py::test_untracked"]


def test_where_limits_are_refused_the_variable_names_the_test(box, suite):
    refused = [*refusing("mark"), "prlimit", "--rttime=200000:200000"]
    result = box.run([*refused, *suite.command("def test_it(): leave('double_fork')", "--jobtrack")])
    assert "from test_it.py::test_it" in result.out
    assert box.reap().item(suite.workers.pid("double_fork"))["test"] == "test_it.py::test_it"


def test_a_ledger_that_cannot_be_written_changes_no_result(suite):
    env = {"JOBTRACK_OUTPUT_DIR": "/dev/null/x", "JOBTRACK_STATE_DIR": "/dev/null/y"}
    result = suite.run("def test_it(): pass", "--jobtrack", "-W", "error", env=env)
    assert result.code == 0
    assert "could not be recorded" in result.out


def test_the_fixture_records_and_spares(box, suite, slurm):
    outsider = box.start_run("plain_child", how="none")
    test = f"""
        def test_it(jobtrack):
            jobtrack.spare_pid(leave("setsid"))
            jobtrack.spare_job(subprocess.check_output("sbatch --parsable --hold --wrap true", shell=True, text=True))
            jobtrack.record_pid({outsider.process.pid})
            time.sleep(2)  # After so long, the leak check looks at every process, and not only at the new ones.
    """
    result = suite.run(test, "--jobtrack-leaks=fail")
    assert result.code == 0
    assert result.leaks == []
    result = box.reap()
    assert result.code == 0
    assert suite.workers.left() == {"setsid"}
    assert outsider.left() == set()
    assert len(slurm.queue()) == 1
    assert result.item(outsider.process.pid, "process")["test"] == "test_it.py::test_it"


def test_it_uses_none_of_a_tests_mocks(suite):
    test = """
        from unittest import mock

        @pytest.fixture
        def mocks():
            with mock.patch("os.open") as opening, mock.patch("time.time", side_effect=[1, 2]):
                yield opening

        @pytest.fixture
        def later(mocks): pass

        def test_it(mocks, later):
            assert [time.time(), time.time()] == [1, 2]
            assert not mocks.called
    """
    assert suite.run(test, "--jobtrack").code == 0


def test_a_session_inside_the_same_process_renames_nothing(box, suite):
    box.write("inner.py", "def test_clean(): pass")
    test = """
        def test_guilty(): leave("retitled")
        def test_later(): assert pytest.main(["-p", "jobtrack", "--jobtrack", "inner.py"]) == 0
    """
    assert suite.run(test, "--jobtrack").code == 0
    assert box.reap().item(suite.workers.pid("retitled"))["test"] == "test_it.py::test_guilty"
