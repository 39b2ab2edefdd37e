"""The leak check and the fixture, for containers, paths and deferred commands."""

from tests.support.engine import IMAGE

CONTAINERS = f"""
    def docker(words):
        return subprocess.check_output(["docker", *words.split()], text=True)

    @pytest.fixture(scope="module")
    def database():
        docker("create --name database {IMAGE} true")
        yield
        docker("rm database")

    @pytest.fixture(scope="module")
    def factory():
        made = []
        yield lambda: made.append(docker("create {IMAGE} true"))
        docker("rm " + " ".join(made))

    def test_leaks(database): docker("create --name leaked {IMAGE} true")
    def test_tidy(database): docker("rm " + docker("create {IMAGE} true"))
    def test_through_a_factory(factory): factory()
    def test_spares(): docker("create --name kept {IMAGE} true"); os.system("jobtrack spare --container kept")

    @pytest.mark.jobtrack_allow_leaks("warm")
    def test_allowed(): docker("create --name warm {IMAGE} true")
"""
PATHS_AND_COMMANDS = """
    def test_leaks(jobtrack):
        os.mkdir("left")
        jobtrack.record_path("left")

    def test_tidy(jobtrack):
        os.mkdir("tidy")
        jobtrack.record_path("tidy")
        os.rmdir("tidy")

    def test_defers(jobtrack):
        jobtrack.defer("touch", "undone")
"""
WRONG_CALLS = """
    def test_wrong(jobtrack):
        for method in (jobtrack.record_container, jobtrack.record_path, jobtrack.defer):
            for value in (None, "", "/", "no such thing", 1.5, b"\\0", [None], object()):
                method(value)
"""


def test_the_test_that_leaks_a_container_is_named_and_the_reap_names_it_too(suite, engine):
    result = suite.run(CONTAINERS, "--jobtrack-containers")
    assert result.code == 0, result
    assert result.culprits == ["test_it.py::test_leaks"]
    assert engine.names() == {"leaked", "kept", "warm"}

    removed = suite.box.reap().items("container", "ended")
    assert sorted(item["test"] for item in removed) == ["test_it.py::test_allowed", "test_it.py::test_leaks"]
    assert engine.names() == {"kept"}


def test_the_variable_follows_containers_too_and_under_xdist_each_test_answers_for_its_own(suite, engine):
    tests = f"""
        @pytest.mark.parametrize("name", ["one", "two"])
        def test_it(name): os.system(f"docker create --name {{name}} {IMAGE} true")
    """
    result = suite.run(tests, "--jobtrack", "-p", "xdist", "-n", "2", env={"JOBTRACK_CONTAINERS": "1"})
    assert result.culprits == ["test_it.py::test_it[one]", "test_it.py::test_it[two]"]
    assert sorted(item["test"] for item in suite.box.reap().items("container", "ended")) == result.culprits
    assert engine.names() == set()


def test_unless_asked_it_follows_only_a_container_that_the_fixture_records_by_what_docker_printed(suite, engine):
    test = f"""
        def test_it(jobtrack):
            os.system("docker create --name unrecorded {IMAGE} true")
            jobtrack.record_container(subprocess.check_output("docker create {IMAGE} true".split()))
    """
    assert suite.run(test, "--jobtrack").culprits == ["test_it.py::test_it"]
    assert suite.box.reap().code == 0
    assert engine.names() == {"unrecorded"}


def test_an_engine_that_is_down_fails_no_test(suite, engine):
    engine.stop()
    test = "@pytest.mark.parametrize('n', range(3))\ndef test_it(n): os.system('docker create image')"
    result = suite.run(test, "--jobtrack-containers", "--jobtrack-leaks=fail", "-s")
    assert result.code == 0, result
    assert (result.out + result.err).count("are not looked for in the rest of this run") == 1


def test_a_path_is_a_leak_and_a_deferred_command_is_only_listed(suite, box):
    result = suite.run(PATHS_AND_COMMANDS, "--jobtrack-leaks=fail", "-rE")
    assert [line.split()[1] for line in result.out.splitlines() if line.startswith("ERROR ")] == [
        "test_it.py::test_leaks"
    ]
    assert "touch undone  from test_it.py::test_defers" in result.out
    assert (box.path / "left").exists()
    assert not (box.path / "undone").exists()

    assert box.reap().item(box.path / "left")["test"] == "test_it.py::test_leaks"
    assert not (box.path / "left").exists()
    assert (box.path / "undone").exists()


def test_the_fixture_never_raises(suite):
    result = suite.run(WRONG_CALLS, "--jobtrack")
    assert result.code == 0, result
    assert suite.box.reap().items("path") == []
