"""In the default mode, a process's half second to exit passes while the next tests run."""

from tests.support.sandbox import refusing

# A `cat` exits when its input is closed. Both are gone before the plugin looks again.
EARLY_AND_LATE = """
    cats = []
    def start_cat(): cats.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

    def test_late(): start_cat()
    def test_early(): start_cat()

    def test_long():
        late, early = cats
        early.communicate()
        time.sleep(0.6)
        late.communicate()
"""


def test_only_what_outlives_its_half_second_is_named_however_late_the_next_look_is(suite):
    (leak,) = suite.run(EARLY_AND_LATE, "--jobtrack").leaks
    assert leak.endswith("cat  from test_it.py::test_late")


def test_without_pidfds_each_test_is_waited_for(suite):
    suite.via = refusing("pidfds")
    assert suite.run(EARLY_AND_LATE, "--jobtrack").culprits == ["test_it.py::test_early", "test_it.py::test_late"]


def test_a_process_that_exits_soon_after_the_last_test_is_no_leak(suite):
    result = suite.run("def test_it(): subprocess.Popen(['sleep', '0.1'])", "--jobtrack")
    assert "1 passed" in result.out
    assert result.leaks == []


def test_the_daemon_that_a_process_starts_as_it_exits_is_named(suite):
    test = """
        def test_it():
            global shell
            shell = subprocess.Popen("read line; sleep 600 &", shell=True, stdin=subprocess.PIPE)

        def test_next(): shell.communicate()
    """
    assert suite.run(test, "--jobtrack").culprits == ["test_it.py::test_it"]


def test_a_wider_fixture_that_ends_everything_hides_no_earlier_leak(suite):
    test = """
        import psutil

        @pytest.fixture(scope="module", autouse=True)
        def end_all():
            yield
            for child in psutil.Process().children():
                child.kill()

        def test_it(): subprocess.Popen(["sleep", "600"])

        @pytest.mark.timeout(0.4)
        def test_last(): pass
    """
    result = suite.run(test, "--jobtrack", "-p", "timeout")
    assert result.code == 0
    assert result.culprits == ["test_it.py::test_it"]


def test_many_leaks_leave_the_tests_their_descriptors(suite):
    test = """
        @pytest.mark.parametrize("number", range(9))
        def test_it(number):
            files = [open("/dev/null") for _ in range(72)]
            subprocess.Popen(["sleep", "600"])
    """
    suite.via = ["prlimit", "--nofile=100"]
    result = suite.run(test, "--jobtrack")
    assert result.code == 0
    assert len(set(result.culprits)) == 9


def test_each_leak_is_named_once_when_a_forked_test_follows(suite):
    test = """
        def test_it(): subprocess.Popen(["sleep", "600"])
        @pytest.mark.forked
        def test_forked(): subprocess.Popen(["sleep", "600"])
        def test_last(): pass
    """
    suite.mend_forked()
    result = suite.run(test, "--jobtrack", "-p", "pytest_forked")
    assert result.culprits == ["test_it.py::test_forked", "test_it.py::test_it"]
