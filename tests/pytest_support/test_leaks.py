"""The plugin names what outlives its test or fixture, and nothing else."""

import pytest

from tests.support.gpus import GIB

TWENTY = """
    @pytest.fixture(scope="session")
    def server():
        process = subprocess.Popen(["sh", "-c", "while :; do sleep 0.05; done"])
        yield
        process.kill()

    @pytest.mark.parametrize("number", range(14))
    def test_tidy(number, server):
        subprocess.run("true")
        subprocess.Popen(["sleep", "600"]).kill()

    def test_detached(server): leave("double_fork")
    def test_retitled(): leave("retitled")
    def test_job(): os.system("sbatch --hold --wrap true")
    def test_tidy_job(): os.system("scancel $(sbatch --parsable --hold --wrap true)")

    def test_pythons_own_helpers():
        import multiprocessing
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            assert pool.apply(abs, (-1,)) == 1

    def test_thread():
        import threading
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
"""
CULPRITS = [f"test_it.py::test_{name}" for name in ("detached", "job", "retitled")]


def test_of_twenty_tests_the_three_that_leak_are_named_and_nothing_is_ended(suite, slurm):
    result = suite.run(TWENTY, "--jobtrack", "-p", "xdist", "-n", "2")
    assert result.code == 0
    assert "20 passed" in result.out
    assert result.culprits == CULPRITS
    assert suite.workers.left() == {"double_fork", "retitled"}
    assert len(slurm.queue()) == 1


def test_fail_makes_each_leak_an_error_of_its_test(suite, slurm):
    result = suite.run(TWENTY, "--jobtrack-leaks=fail", "-rE", "--junitxml=junit.xml")
    errors = sorted(line.split()[1] for line in result.out.splitlines() if line.startswith("ERROR "))
    assert result.code == 1
    assert errors == CULPRITS


@pytest.mark.parametrize(
    "flags", [("-p", "pytest_forked", "--forked"), ("-p", "timeout", "--timeout=60", "--timeout-method=thread")]
)
def test_it_works_with_other_plugins(suite, flags):
    suite.mend_forked()
    result = suite.run(
        "def test_tidy(): pass\ndef test_it(): leave('retitled')\ndef test_later(): pass", "--jobtrack", *flags
    )
    assert result.code == 0, result
    assert result.culprits == ["test_it.py::test_it"], result


def test_off_looks_for_nothing(suite):
    assert suite.run("def test_it(): leave('retitled')", "--jobtrack", "--jobtrack-leaks=off").leaks == []


def test_a_fixture_answers_for_its_set_up_and_its_teardown(suite):
    test = """
        @pytest.fixture(scope="module")
        def wide():
            leave("double_fork")
            yield
            leave("retitled")

        @pytest.fixture
        def narrow(): leave("setsid")

        def test_first(wide, narrow): pass
        def test_last(): pass
    """
    expected = ["fixture narrow of test_it.py::test_first", "fixture wide", "fixture wide"]
    assert suite.run(test, "--jobtrack").culprits == expected


@pytest.mark.parametrize("tidy", [True, False])
def test_what_a_test_starts_through_a_wider_factory_is_no_leak_while_that_holds_it(suite, slurm, tidy):
    test = f"""
        @pytest.fixture(scope="session")
        def factory():
            processes, jobs = [], []
            def start():
                processes.append(leave("plain_child"))
                jobs.append(subprocess.getoutput("sbatch --parsable --hold --wrap true"))
            yield start
            if {tidy}:
                processes[0].kill()
                subprocess.run(["scancel", *jobs])

        def test_first(factory): factory()
        def test_last(): pass
    """
    assert suite.run(test, "--jobtrack").culprits == ([] if tidy else ["test_it.py::test_first"] * 2)


@pytest.mark.parametrize("tidy", [True, False])
def test_a_pool_that_an_xunit_set_up_has_stored_is_no_leak_until_its_teardown(suite, tidy):
    test = f"""
        import unittest
        from concurrent.futures import ProcessPoolExecutor

        def setup_module():
            global pool
            pool = ProcessPoolExecutor(1)

        def teardown_module():
            if {tidy}: pool.shutdown()

        def test_module(): pool.submit(abs, 1).result()

        class TestIt(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.pool = ProcessPoolExecutor(1)

            @classmethod
            def tearDownClass(cls):
                if {tidy}: cls.pool.shutdown()

            def test_class(self): self.pool.submit(abs, 1).result()
            def test_last(self): pass
    """
    untidy = ["test_it.py::TestIt::test_class", "test_it.py::test_module"]
    assert suite.run(test, "--jobtrack").culprits == ([] if tidy else untidy)


def test_a_marker_allows_all_or_what_matches(suite):
    test = """
        @pytest.mark.jobtrack_allow_leaks
        def test_all(): leave("double_fork")

        @pytest.mark.jobtrack_allow_leaks("VLLM*")
        def test_some(): leave("retitled"), leave("setsid")
    """
    (leak,) = suite.run(test, "--jobtrack").leaks
    assert f"pid {suite.workers.pid('setsid')} " in leak


def test_a_fork_servers_child_is_the_asking_tests(suite):
    test = """
        import multiprocessing
        context = multiprocessing.get_context("forkserver")

        def test_starts_the_server():
            process = context.Process(target=abs, args=(1,))
            process.start(), process.join()

        def test_leaks(): context.Process(target=time.sleep, args=(600,), daemon=True).start()
    """
    assert suite.run(test, "--jobtrack").culprits == ["test_it.py::test_leaks"]


def test_a_leak_is_listed_with_its_gpu_memory(box, suite, gpus):
    test = f"""
        def test_it():
            leave("retitled", **{gpus.add_card()!r})
            pid = open("{suite.workers.folder}/retitled.ready").read()
            with open(os.environ["STAND_IN_GPUS"], "a") as cards:
                print("client 0 -1 compute", pid, {71 * GIB}, "{suite.workers.folder}/retitled.lock", file=cards)
    """
    assert "VLLM::Worker  GPU 0, 71 GiB  from test_it.py::test_it" in suite.run(test, "--jobtrack").leaks[0]


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_the_wait_for_a_leak_is_not_counted_against_the_tests_timeout(suite, method):
    test = """
        @pytest.mark.timeout(1)
        def test_it():
            subprocess.Popen(["sleep", "600"])
            time.sleep(0.6)
    """
    result = suite.run(test, "--jobtrack-leaks=fail", "-p", "timeout", f"--timeout-method={method}")
    assert "1 passed, 1 error" in result.out
    assert "Timeout" not in result.out
    assert result.culprits == ["test_it.py::test_it"]


def test_each_instance_of_a_parametrised_fixture_answers_for_its_own(suite):
    test = """
        @pytest.fixture(scope="module", params=["leaks", "tidy"])
        def server(request):
            process = subprocess.Popen(["sleep", "601" if request.param == "leaks" else "602"])
            yield
            if request.param == "tidy":
                process.kill()

        def test_first(server): pass
        def test_second(server): pass
    """
    (leak,) = suite.run(test, "--jobtrack").leaks
    assert "sleep 601  from fixture server" in leak


def test_an_interrupted_tests_leak_is_listed(suite):
    test = "def test_it():\n    leave('retitled')\n    raise KeyboardInterrupt"
    assert suite.run(test, "--jobtrack").culprits == ["test_it.py::test_it"]


def test_a_forked_test_does_not_answer_for_its_parents_fixture(suite):
    suite.mend_forked()
    test = """
        @pytest.fixture(scope="module")
        def server():
            process = leave("plain_child")
            yield
            process.kill()

        def test_first(server): pass
        @pytest.mark.forked
        def test_forked(): pass
        def test_last(server): pass
    """
    result = suite.run(test, "--jobtrack-leaks=fail", "-p", "pytest_forked")
    assert result.code == 0
    assert result.leaks == []


def test_joblibs_waiting_workers_are_no_leak_but_what_they_leave_is_that_of_the_test_that_asked(suite):
    tests = """
        from joblib import Parallel, delayed

        def test_tidy():
            assert Parallel(n_jobs=2)(delayed(abs)(-n) for n in range(4)) == [0, 1, 2, 3]

        def test_untidy():
            Parallel(n_jobs=2)([delayed(os.system)("setsid -f sleep 600")])
    """
    result = suite.run(tests, "--jobtrack-leaks=fail")
    assert "2 passed, 1 error" in result.out
    assert result.culprits == ["test_it.py::test_untidy"]
