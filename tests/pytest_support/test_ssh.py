"""The plugin and its leak check, over ssh."""

from tests.support.slurm import HELD
from tests.support.ssh_hosts import detached


def test_the_leak_check_and_the_reap_name_the_test_that_left_a_worker_or_a_job(box, suite, slurm, hosts):
    hosts.start("node")
    recorded = slurm.submit("--hold")
    tests = f"""
        def ssh(command): return subprocess.check_output("ssh node " + command, shell=True, text=True)

        @pytest.fixture(scope="module")
        def server():
            ssh({detached(suite.workers, "retitled")!r})
            yield
            ssh("kill " + open("{suite.workers.folder}/retitled.ready").read())

        def test_worker(server): ssh({detached(suite.workers, "double_fork")!r})
        def test_tidy(server): ssh("true"); ssh("scancel " + ssh("sbatch --parsable {HELD}"))
        def test_job(): ssh("sbatch {HELD}")
        def test_recorded(jobtrack): jobtrack.record_job({recorded}, via="node")
    """
    box.write("pytest.ini", "[pytest]\njobtrack_ssh =\n  login\n  node\n")
    suite.via = hosts.agent

    result = suite.run(tests)

    assert result.code == 0, result
    assert result.culprits == [f"test_it.py::test_{name}" for name in ("job", "recorded", "worker")]
    assert all("  on node  " in leak for leak in result.leaks)
    ended = hosts.reap().items(outcome="ended")
    assert sorted(item["test"] for item in ended) == result.culprits
    assert suite.workers.left() == set()
    assert slurm.queue() == {}


def test_more_patterns_under_run_leave_the_stand_in_alone_which_a_worker_may_be_running(box, suite, hosts):
    hosts.start("node")
    tests = f"""
        def test_it():
            import shutil
            assert os.stat(shutil.which("ssh")).st_mtime == 1
            assert os.environ["PATH"].count("jobtrack-stand-ins") == 1
            os.system("ssh node " + {detached(suite.workers, "double_fork")!r})
    """
    pytest = " ".join(suite.command(tests, "--jobtrack-ssh=node"))
    result = hosts.run(f'touch -d @1 "$(command -v ssh)"; exec {pytest}', patterns="login")
    assert result.code == 0, result
    assert "on node  SIGTERM" in result.err


def test_a_bad_pattern_is_a_usage_error(suite):
    result = suite.run("def test_nothing(): pass", "--jobtrack-ssh=a[")
    assert result.code == 4
    assert "not a pattern" in result.err
