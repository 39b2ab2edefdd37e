"""`--jobtrack-reap`. The tests inside assert what the next test finds."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.support import history
from tests.support.engine import IMAGE
from tests.support.gpus import GIB
from tests.support.sandbox import RUN, gitlab, wait_until
from tests.support.ssh_hosts import detached

REAP = "--jobtrack-reap"
WHAT_STAYS = """
    @pytest.fixture(scope="session")
    def server(): yield leave("setsid")

    @pytest.fixture(scope="module")
    def factory():
        made = []
        return lambda kind: made.append(leave(kind))

    @pytest.mark.jobtrack_allow_leaks("respawning")
    def test_leaks(server, factory, jobtrack):
        factory("plain_child"), jobtrack.spare_pid(leave("early_child")), leave("respawning")
        leave("emptied_environment"), leave("retitled"), leave("ignores_sigterm"), leave("listening")

    def test_next(server, factory):
        assert alive() == {"setsid", "plain_child", "early_child", "respawning"}
        __import__("socket").create_server(("127.0.0.1", int(said("listening").split()[1]))).close()
"""


def fates(result):
    return sorted(line.rpartition("  from ")[0].rpartition("  ")[2] for line in result.leaks)


def test_the_next_test_finds_the_leaks_gone_and_all_else_alive(suite):
    result = suite.run(WHAT_STAYS, REAP)
    assert result.code == 0, result
    assert result.culprits.count("test_it.py::test_leaks") == 6, "with the factory's, and the allowed one's child"
    assert fates(result) == [*["killed"] * 6, "spared: spared on request"]
    assert suite.workers.left() == {"early_child", "respawning"}, "the fixtures' leaks go when those end"


def test_fail_blames_the_test_and_the_history_and_the_jobs_reap_count_each_leak_once(suite, box):
    box.env |= gitlab(f"73{os.getpid()}")
    box.write("pytest.ini", "[pytest]\njobtrack_reap = true\njobtrack_leaks = fail\n")
    suite.via = RUN
    result = suite.run(
        'def test_one(): leave("setsid")\ndef test_tidy(): pass\ndef test_two(): leave("retitled")', "-rE"
    )
    errors = [line.split()[1] for line in result.out.splitlines() if line.startswith("ERROR ")]
    assert errors == ["test_it.py::test_one", "test_it.py::test_two"]

    reap = box.jobtrack("reap", "--fail-on-leak", "--junit", "leaks.xml")

    assert "--fail-on-leak: 2 left behind" in reap.err
    assert "reaped by pytest --jobtrack-reap" in reap.out
    assert (box.path / "leaks.xml").read_text().count("<failure") == 2
    assert {test: group["leaks"] for test, group in history.ranked(box, "test").items()} == dict.fromkeys(errors, 1)
    assert history.metrics(box)["jobtrack_runs_total", "a/b"] == 1
    assert box.journals() == []


def test_what_a_leak_starts_while_it_is_ended_goes_too(suite):
    trap = f"trap '{suite.workers.script('double_fork')}; exit' TERM; touch up; sleep 600 & wait"
    tests = f"""
        def test_leaks():
            subprocess.Popen(["bash", "-c", {trap!r}])
            while not os.path.exists("up"): time.sleep(0.01)
        def test_next(): assert said("double_fork") and not alive()
    """
    result = suite.run(tests, REAP, "--jobtrack-leaks=off", env={"JOBTRACK_GRACE": 10})
    assert (result.code, result.leaks) == (0, []), result


def test_a_fixtures_leak_is_gone_before_its_next_parameter_and_a_failed_one_at_once(suite):
    tests = """
        @pytest.fixture(scope="module", params=["setsid", "retitled"])
        def model(request):
            assert not alive()
            leave(request.param)

        @pytest.fixture(scope="session")
        def tidy(request):
            request.addfinalizer(leave("plain_child").kill)
            pytest.skip()

        @pytest.fixture(scope="session")
        def unhealthy():
            leave("double_fork")
            pytest.skip()

        class TestModels:
            def test_it(self, model): assert len(alive()) == 1
        def test_unhealthy(unhealthy): pass
        def test_tidy(tidy): pass
        def test_last(): assert alive() == {"retitled", "plain_child"}
    """
    result = suite.run(tests, REAP)
    assert result.code == 0, result
    assert result.culprits == ["fixture model", "fixture model", "fixture unhealthy"]


def test_another_xdist_workers_test_keeps_its_process_and_its_paths(suite, box):
    tests = """
        def wait_for(path):
            while not os.path.exists(path): time.sleep(0.01)

        @pytest.mark.xdist_group("one")
        def test_busy(jobtrack):
            worker = leave("setsid")
            os.makedirs("outer/inner"), os.mkdir("both"), jobtrack.record_path("outer/inner", "both"), os.mkdir("up")
            wait_for("done")
            assert alive() == {"setsid"}
            worker.kill(), worker.wait(), os.rmdir("outer/inner"), os.rmdir("both")

        @pytest.mark.xdist_group("two")
        def test_leaks(jobtrack):
            wait_for("up"), leave("retitled"), os.mkdir("own"), jobtrack.record_path("outer", "both", "own")

        @pytest.mark.xdist_group("two")
        def test_next(): os.mkdir("done"); assert not os.path.exists("own")
    """
    result = suite.run(tests, REAP, "-p", "xdist", "-n", "2", "--dist=loadgroup")
    assert result.code == 0, result
    assert [fate.partition(":")[0] for fate in fates(result)] == ["killed", "removed", "spared", "spared"]
    assert box.reap().item(box.path / "outer")["outcome"] == "ended"


def test_a_path_goes_unless_a_deferred_command_needs_it_and_a_fixtures_is_still_the_reaps(suite, box):
    tests = """
        @pytest.fixture(scope="session")
        def work():
            os.mkdir("work"), __import__("jobtrack").JobTracker.record_path("work")

        def test_first(work, jobtrack): os.mkdir("work/left"), jobtrack.record_path("work/left")

        def test_leaks(work, jobtrack):
            os.mkdir("work/left"), os.mkdir("needed"), jobtrack.record_path("work/left", "needed")
            jobtrack.defer("touch", "needed", "undone")

        def test_dies(work):
            assert os.listdir("work") == [] and os.path.exists("needed") and not os.path.exists("undone")
            os._exit(7)
    """
    assert suite.run(tests, REAP).code == 7
    assert box.reap().code == 0
    assert [(box.path / name).exists() for name in ("work", "needed", "undone")] == [False, False, True]


def test_a_leaked_job_goes_with_its_escaped_worker_and_other_jobs_stay(suite, box, slurm):
    script = box.write("job.sh", f"#!/bin/sh\n{suite.workers.script('double_fork')}\nsleep 600\n")
    tests = f"""
        def submit(name): return subprocess.check_output(["sbatch", "--hold", "-J", name, "{script}"])

        @pytest.fixture(scope="session")
        def cluster(): submit("fixture")

        @pytest.mark.jobtrack_allow_leaks("warm")
        def test_leaks(cluster, jobtrack):
            submit("warm"), jobtrack.spare_job(submit("spared")), os.system("sbatch -o /dev/null {script}")
            said("double_fork")

        def test_next(cluster):
            assert sorted(subprocess.getoutput("squeue -h -o %j").split()) == ["fixture", "spared", "warm"]
            assert not alive()
    """
    result = suite.run(tests, REAP)
    assert result.code == 0, result
    assert fates(result) == ["cancelled"] * 2
    assert len(box.reap().items("job", "ended")) == 1
    assert len(slurm.queue()) == 1


def test_a_leaked_container_goes_and_a_fixtures_stays(suite, box, engine):
    tests = f"""
        def docker(words): return subprocess.check_output(["docker", *words.split()], text=True)

        @pytest.fixture(scope="session")
        def database(): docker("create --name database {IMAGE} true")

        def test_leaks(database): docker("create --name leaked {IMAGE} true"), docker("network create net")
        def test_dies(database):
            assert docker("ps --all --format {{{{.Names}}}}").split() == ["database"]
            assert "net" not in docker("network ls").split()
            os._exit(7)
    """
    assert suite.run(tests, REAP, "--jobtrack-containers").code == 7
    engine.stop()
    assert box.reap().code == 3, "the engine's records are not settled"


def test_behind_ssh_only_the_leaks_go(suite, hosts, slurm):
    hosts.start("node")
    tests = f"""
        def ssh(command): return subprocess.check_output("ssh node " + command, shell=True, text=True)

        @pytest.fixture(scope="session")
        def server(): ssh({detached(suite.workers, "retitled")!r}), ssh("sbatch --hold -J fixture --wrap true")

        def test_leaks(server): ssh({detached(suite.workers, "double_fork")!r}), ssh("sbatch --hold --wrap true")
        def test_next(server):
            assert alive() == {{"retitled"}}
            assert ssh("squeue -h -o %j").split() == ["fixture"]
    """
    suite.via = hosts.agent
    result = suite.run(tests, REAP, "--jobtrack-ssh=node")
    assert result.code == 0, result
    assert fates(result) == ["cancelled", "cancelled", "killed", "killed"]
    assert hosts.reap().code == 0


def test_an_ended_client_whose_command_may_live_on_is_an_error_and_the_run_is_not_clean(suite, box, hosts):
    hosts.start("node")
    tests = f"""
        def test_leaks():
            subprocess.Popen(["ssh", "node", "exec " + {" ".join(suite.workers.command("plain_child"))!r}])
            said("plain_child")
    """
    suite.via = hosts.agent
    result = suite.run(tests, REAP)
    assert result.code == 1
    assert "UNKNOWN: its command may live on" in result.out
    assert hosts.reap().code == 3


GPU_TESTS = """
    def test_leaks():
        leave("double_fork", **{card!r})
        with open(os.environ["STAND_IN_GPUS"], "a") as file:
            print("client 0 -1 compute", said("double_fork"), {size}, "{lock}", file=file)
    def test_next(): leave("setsid"), os.mkdir("next")
"""


def with_pinned_memory(box, suite, gpus):
    """The leak's memory stays listed for as long as an outsider lives."""
    outsider = box.start_run("double_fork", how="none")
    return outsider, GPU_TESTS.format(card=gpus.add_card(), size=GIB, lock=outsider.folder / "double_fork.lock")


def test_the_next_test_waits_for_the_memory(suite, box, gpus):
    outsider, tests = with_pinned_memory(box, suite, gpus)
    process = box.start(suite.command(tests, REAP), stdout=subprocess.DEVNULL)
    suite.workers.ready("double_fork")
    wait_until(lambda: not suite.workers.left())
    assert not (box.path / "next").exists()
    os.kill(outsider.pid("double_fork"), signal.SIGKILL)
    assert process.wait() == 0
    assert history.ranked(box, "test")["test_it.py::test_leaks"]["gpus_freed"] == 1


def test_memory_that_stays_is_an_error_of_that_test_alone_and_the_reap_looks_again(suite, box, gpus):
    result = suite.run(with_pinned_memory(box, suite, gpus)[1], REAP, "-rE", env={"JOBTRACK_DEADLINE": 2})
    assert [line.split()[1] for line in result.out.splitlines() if line.startswith("ERROR ")] == [
        "test_it.py::test_leaks"
    ]
    assert "leaked GPU 0  1 GiB  REMAINS: still listed under dead pid" in result.out
    assert box.reap().item(0, "gpu")["outcome"] == "remains"


def test_the_workers_of_torch_compile_stay(suite, box):
    script = box.write("torch/_inductor/compile_worker/__main__.py", "import os; os.system('echo; sleep 600')")
    tests = f"""
        pool = []
        def test_compiles():
            pool.append(subprocess.Popen([sys.executable, "{script}"], stdout=-1))
            pool[0].stdout.readline()
        def test_next(): assert pool[0].poll() is None
    """
    result = suite.run(tests, REAP)
    assert (result.code, result.leaks) == (0, []), result


@pytest.mark.parametrize(("ending", "left"), [("raise KeyboardInterrupt", {"setsid"}), ("assert 0", set())])
def test_an_interrupted_pytest_leaves_the_rest_to_the_reap_and_one_that_stops_early_does_not(suite, ending, left):
    tests = f"""
        @pytest.fixture(scope="session")
        def server(): leave("setsid")
        def test_it(server): {ending}
        def test_later(server): pass
    """
    assert suite.run(tests, REAP, "-x").culprits == ["fixture server"]
    assert suite.workers.left() == left


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_leaked_pool_neither_replaces_its_workers_nor_hangs_pytest(suite, method):
    tests = f"""
        import multiprocessing
        pools = []

        def test_leaks():
            pools.append(multiprocessing.get_context("{method}").Pool(2))
            pools[0].apply(abs, [1]), pools[0].apply_async(time.sleep, [600])

        def test_next():
            assert not multiprocessing.active_children()
            pytest.raises(ValueError, pools[0].apply, abs, [1])
            pools.pop().terminate()
    """
    result = suite.run(tests, REAP, "-rA")
    assert result.code == 0, result
    assert fates(result) == ["killed"] * 2
    assert "KeyboardInterrupt" not in result.out


def test_what_a_fixtures_teardown_or_its_class_refers_to_stays(suite):
    tests = """
        @pytest.fixture(scope="module")
        def start(request):
            def start(kind):
                process = leave(kind)
                request.addfinalizer(lambda process=process: process.kill())
            return start

        def test_starts(start): start("setsid")

        class TestServer(__import__("unittest").TestCase):
            @classmethod
            def setUpClass(cls): cls.server = leave("early_child")
            @classmethod
            def tearDownClass(cls): cls.server.kill(), cls.late.kill()
            def test_0_adds(self): type(self).late = leave("late")
            def test_1_restarts(self): self.server.kill(); self.server.wait(); type(self).server = leave("plain_child")
            def test_2_next(self): assert alive() == {"setsid", "plain_child", "late"}
    """
    result = suite.run(tests, REAP)
    assert (result.code, result.leaks) == (0, []), result


def test_under_xdist_what_a_sessions_fixture_leaves_is_only_named(suite):
    tests = '@pytest.fixture(scope="session")\ndef server(): leave("setsid")\ndef test_it(server): pass'
    assert suite.run(tests, REAP, "-p", "xdist", "-n", "1").culprits == ["fixture server"]
    assert suite.workers.left() == {"setsid"}


def test_shared_memory_that_is_older_than_the_leak_stays(suite, box):
    shm = box.folder("shm")
    tests = f"""
        @pytest.fixture(scope="module")
        def weights(): open("{shm}/psm_weights", "w")
        def test_leaks(weights):
            script = "sleep 0.05; exec 3<psm_weights 4>psm_own; echo; exec sleep 600"
            subprocess.Popen(["sh", "-c", script], cwd="{shm}", stdout=subprocess.PIPE).stdout.readline()
    """
    assert suite.run(tests, REAP).code == 0
    assert [path.name for path in shm.iterdir()] == ["psm_weights"]


def test_another_tests_job_from_the_same_node_does_not_turn_the_check_off(suite, slurm):
    tests = """
        def test_one():
            job = subprocess.check_output("sbatch --parsable -o /dev/null --wrap 'touch up; sleep 600'", shell=True)
            while not os.path.exists("up"): time.sleep(0.01)
            os.system(f"setsid -w $SBATCH -H --wrap true; scancel {int(job)}")
            while subprocess.getoutput(f"squeue -h -j {int(job)}"): time.sleep(0.05)
        def test_two(): os.system("sbatch -H --wrap true")
    """
    result = suite.run(tests, REAP, "-s", env={"SBATCH": shutil.which("sbatch")})
    assert "not looked for" not in result.err
    assert result.culprits == ["test_it.py::test_two"]
