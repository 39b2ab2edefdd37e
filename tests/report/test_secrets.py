"""No file and no CI log has a process's arguments."""

import shlex
import shutil
import sys

import pytest

from jobtrack.kinds.ssh.visit import VISIT_VERSION, answer_in
from jobtrack.linux.programs import public_command
from tests.support.sandbox import RUN, gitlab, wait_until

SECRET = "Hunter2222"
SLEEPER = "import time; time.sleep(600)"
LEAK = f"{sys.executable} worker.py login {SECRET} >/dev/null 2>&1 & until [ -e up ]; do sleep 0.01; done"
TEST = """
import subprocess, sys, pytest

def leak(*words): subprocess.Popen([sys.executable, "worker.py", "x" * 200, *words])

def test_leaks(jobtrack):
    subprocess.Popen([sys.executable, "worker.py", "Hunter" + "2222"])
    jobtrack.defer("true", "Undo" + "3333")

@pytest.mark.jobtrack_allow_leaks("--token kept")
def test_allowed(): leak("--token", "kept")
"""


@pytest.fixture(autouse=True)
def worker(box):
    box.write("worker.py", f"open('up', 'w'); {SLEEPER}")


def files_with(box, word):
    return [path.name for path in box.path.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("/usr/bin/mysql -uroot -pSECRET", "mysql"),
        ("sshpass -p SECRET ssh db", "sshpass"),
        ("wandb SECRET", "wandb"),
        ("/venv/bin/python /venv/bin/vllm serve SECRET", "python vllm"),
        ("python3.11 -u -X dev -W ignore src/train.py SECRET", "python3.11 train.py"),
        ("python -m vllm.entrypoints.api_server SECRET", "python -m vllm.entrypoints.api_server"),
        ("python -um http.server SECRET", "python -m http.server"),
        ("python -mhttp.server SECRET", "python -m http.server"),
        ("python -c SECRET SECRET", "python"),
        ("python -uc SECRET", "python"),
        ("python -cSECRET SECRET", "python"),
        ("python - SECRET", "python"),
        ("python-client SECRET", "python-client"),
        ("bash -e -o pipefail ./ci/step.sh SECRET", "bash step.sh"),
        ("sh -ec SECRET SECRET", "sh"),
        ("bash -s -- SECRET", "bash"),
        ("fish --command SECRET", "fish"),
        ("node --inspect server.js SECRET", "node server.js"),
        ("node -e SECRET", "node"),
        ("perl -w /usr/bin/ts.pl SECRET", "perl ts.pl"),
        ("java -Dkey=SECRET -jar app.jar SECRET", "java app.jar"),
        ("'/builds/My Nice Project/bin/python' train.py SECRET", "python train.py"),
        ("'My Project - copy/bin/mysql' -pSECRET", "mysql"),
        ("'/builds/My Nice Project/bin/name'", "name"),
        ("'/usr/bin/npm exec tunnel hooks/SECRET'", "npm exec"),
        ("VLLM::Worker_TP0", "VLLM::Worker_TP0"),
        ("'ray::Trainer.fit()' '' ''", "ray::Trainer.fit()"),
        ("'/opt/chrome/chrome --proxy SECRET'", "chrome"),
        ("'worker redis://:SECRET@db/0'", "worker redis://***@db/0"),
        ("'npm exec tunnel SECRET'", "npm exec"),
        ("'gunicorn: worker [app]'", "gunicorn: worker"),
        ("", "name"),
    ],
)
def test_a_command_is_its_program_or_title_and_its_script_or_module(typed, shown):
    assert public_command(shlex.split(typed), "name") == shown


def test_spaces_in_a_programs_folder_do_not_cut_its_name(box):
    shell = shutil.copy("/bin/bash", box.folder("My Nice Project"))
    script = box.write("job.sh", "kill $PPID; sleep 600 & wait")
    result = box.run([*RUN, shell, script, SECRET], gitlab(1))
    assert "  bash job.sh  " in result.err
    assert {record["name"] for record in box.records("run", box.output / ".jobtrack")} == {"bash"}


@pytest.mark.parametrize(
    ("ci", "looks"),
    [(gitlab(1), ["status", "status --json", "who PID", "who PID --json", "reap --pid PID"]), ({"CI": "true"}, [])],
    ids=["GitLab", "any CI"],
)
def test_no_command_prints_an_argument_in_ci(box, ci, looks):
    run = box.start_run(env=ci | {"ROOT_SCRIPT": LEAK})
    (pid,) = [process.pid for process, line in box.command_lines().items() if line.endswith(SECRET)]
    for call in (*looks, "reap --all -v"):
        result = box.jobtrack(*call.replace("PID", str(pid)).split(), env=ci)
        assert "worker.py" in result.out + result.err, call
        assert SECRET not in result.out + result.err, call
    assert run.left() == set()


def test_outside_ci_a_person_sees_the_arguments_and_no_file_does(box):
    box.start_run(env={"ROOT_SCRIPT": f"{LEAK}; jobtrack defer -- sh -c 'echo Undo$0; false' 3333"})
    result = box.jobtrack("reap", "--junit=leaks.xml", env={"GITHUB_STEP_SUMMARY": "summary.md"})
    assert f"worker.py login {SECRET}" in result.out
    assert "Undo3333" in result.out
    assert {"leaks.xml", "summary.md"} <= set(files_with(box, "worker.py"))
    assert files_with(box, SECRET) == []
    assert not {"leaks.xml", "summary.md"} & set(files_with(box, "Undo"))


def test_runs_report_has_its_own_deferred_command_and_no_argument_of_a_process(box):
    env = gitlab(1, GITHUB_STEP_SUMMARY="summary.md")
    result = box.run([*RUN, "sh", "-c", f"{LEAK}; jobtrack defer -- true Undo3333"], env)
    assert "true Undo3333" in result.err
    assert SECRET not in result.err
    assert files_with(box, "Undo3333") == []


def test_a_jobs_json_has_neither_its_deferred_command_nor_what_that_has_printed(box):
    box.start_run(env=gitlab(1, ROOT_SCRIPT="jobtrack defer -- sh -c 'echo Undo3333; false'"))
    result = box.jobtrack("reap", "--json", env=gitlab(1))
    assert '"kind": "command"' in result.out
    assert "Undo3333" not in result.out


@pytest.mark.parametrize(("ci", "flags"), [(gitlab(1), []), ({}, ["-p", "xdist", "-n1"])], ids=["in CI", "xdist"])
def test_the_plugin_keeps_arguments_out_of_junit_and_allows_by_the_whole_command(box, ci, flags):
    box.write("test_it.py", TEST)
    pytest_command = ["pytest", "-p", "jobtrack", "--jobtrack-leaks=fail", "--junitxml=tests.xml", *flags]
    result = box.run(pytest_command, ci | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert "2 passed, 1 error" in result.out
    assert (SECRET in result.out) == (not ci)
    assert "true Undo3333" in result.out
    assert "tests.xml" in files_with(box, "worker.py")
    assert "tests.xml" not in files_with(box, SECRET) + files_with(box, "Undo3333")


@pytest.mark.parametrize("name", [f"x -p{SECRET}", f"pw-{SECRET}"], ids=["a flag", "a secret variable's value"])
def test_a_name_is_masked_in_the_ledger_and_the_history(box, name):
    code = """
        import os, time
        from jobtrack import JobTracker
        open("/proc/self/comm", "w").write(os.environ["NAME"])
        JobTracker.record_pid()
        open("up", "w")
        time.sleep(600)
    """
    env = gitlab(1, NAME=name, **{"DB_PASSWORD": SECRET} if name.startswith("pw") else {})
    box.start([sys.executable, box.write("root.py", code)], env)
    wait_until((box.path / "up").exists)
    assert box.reap("--junit=leaks.xml", env=env).items("process", "ended")
    assert files_with(box, SECRET) == []


def test_the_arguments_that_an_earlier_release_answers_with_are_not_public():
    item = '{"kind": "process", "id": "7", "outcome": "ended", "evidence": "marked", "command": "mysql -pSECRET"}'
    line = f'\njobtrack visit: {{"version": {VISIT_VERSION}, "host": "node", "items": [{item}]}}\n'
    (answered,) = answer_in(line.encode()).items
    assert (answered.command, answered.full_command) == ("", "mysql -pSECRET")
