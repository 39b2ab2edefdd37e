"""In the default mode, a process's half second to exit passes while the next tests run."""


def test_only_what_is_alive_at_the_first_look_after_its_half_second_is_named(suite):
    tests = """
        cats = []
        def start_cat(): cats.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))

        def test_stays(): start_cat()
        def test_is_ended_later(): start_cat()

        def test_long():
            cats[1].communicate()
            time.sleep(0.6)
    """
    (leak,) = suite.run(tests, "--jobtrack").leaks
    assert leak.endswith("cat  from test_it.py::test_stays")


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
