"""Workers that a run has started through sudo, with Debian's own PAM stack and sudoers."""

from pathlib import Path

import psutil
import pytest

from tests.host.support.box import ROOT, daemon, never_signalled, stay
from tests.host.support.containers import STUBBORN
from tests.host.support.machine import RUNNER_NAME, call, wait_until
from tests.support.sandbox import RUN, alive, gitlab

RULES = Path("/etc/sudoers.d/runner")
EVERYTHING = f"{RUNNER_NAME} ALL=(ALL) NOPASSWD: ALL"
# The rule that docs/ownership.md gives.
ONLY_KILL = f"{RUNNER_NAME} ALL=(root) NOPASSWD: /usr/bin/kill"
WITH_PASSWORD = f"{RUNNER_NAME} ALL=(ALL) ALL"
NAMES = ("roots", "daemons", "deaf")
WORKERS = (
    daemon("roots", via="sudo"),
    daemon("daemons", via="sudo -u daemon"),
    f"sudo sh -c 'trap \"\" TERM; {stay('deaf')}' &",
    "until [ -s deaf.pid ]; do sleep 0.1; done",
)


def allow(*rules):
    RULES.write_text("".join(f"{rule}\n" for rule in rules))
    RULES.chmod(0o440)


@pytest.fixture(autouse=True)
def sudoer(box):
    # The host has Slurm's commands, but no controller runs during these tests.
    box.env |= gitlab(1) | {"JOBTRACK_NO_CAPTURE": "1"}
    allow(EVERYTHING)
    yield
    RULES.unlink()


def living(box):
    return [name for name in NAMES if alive(box.pid(name))]


def test_without_the_flag_they_are_named_and_left(box):
    assert box.run([*RUN, box.script("job", *WORKERS)]).code == 0

    result = box.reap()

    assert result.code == 1, result
    assert [result.item(box.pid(name))["outcome"] for name in NAMES] == ["remains"] * 3
    assert "--sudo" in result.item(box.pid("roots"))["detail"]
    assert living(box) == list(NAMES)
    assert psutil.Process(box.pid("deaf")).parent().name() == "sudo"


def test_run_ends_them_with_the_flag_and_no_other_process_of_roots(box):
    neighbour = box.witness(user=ROOT)

    result = box.jobtrack("run", "--sudo", "--", box.script("job", *WORKERS))

    assert "Clean." in result.err, result
    assert living(box) == []
    assert never_signalled(neighbour)


def test_the_documented_rule_is_enough_and_sudo_logs_its_use(box):
    box.run([*RUN, box.script("job", *WORKERS)])
    allow(ONLY_KILL)

    result = box.reap("--sudo")

    assert result.code == 0, result
    assert living(box) == []
    assert box.journals() == []
    call("journalctl", "--sync")
    assert call("journalctl", "--identifier=sudo", f"--grep=COMMAND=/usr/bin/kill -KILL.* {box.pid('deaf')}")


def test_a_rule_that_needs_a_password_leaves_them_and_says_why(box):
    box.run([*RUN, box.script("job", *WORKERS)])
    allow(WITH_PASSWORD)

    result = box.reap("--sudo")

    assert result.code == 1, result
    assert "a password is required" in result.item(box.pid("roots"))["detail"]
    assert living(box) == list(NAMES)


def test_they_are_ended_when_sudo_runs_them_on_a_terminal_of_its_own(box):
    """Debian's sudoers has `use_pty`, which takes effect only where the job has a terminal."""
    job = box.script("job", *WORKERS[2:])

    result = box.run(["script", "--quiet", "--return", "--command", f"jobtrack run --sudo -- {job}", "/dev/null"])

    assert "Clean." in result.out, result
    assert not alive(box.pid("deaf"))


@pytest.mark.parametrize(
    ("defaults", "is_found"),
    [((), False), (("Defaults rlimit_locks=user",), True)],
    ids=["pam_limits drops the mark", "sudoers keeps the mark"],
)
def test_outside_run_a_detached_worker_is_found_only_by_its_mark(box, defaults, is_found):
    allow(*defaults, EVERYTHING)
    assert box.run([box.script("job", "jobtrack record-pid $$", daemon("roots", via="sudo"))]).code == 0

    result = box.reap("--sudo")

    assert result.code == 0, result
    assert alive(box.pid("roots")) != is_found


def test_a_guard_uses_sudo_when_the_variable_says_so(box):
    lines = ("jobtrack record-pid --guard $$", daemon("roots", via="sudo"), stay("root"))
    allow("Defaults rlimit_locks=user", EVERYTHING)
    root = box.start([box.script("job", *lines)], {"JOBTRACK_SUDO": 1})
    box.pid("root")

    root.kill()

    wait_until(lambda: box.records("reaped"))
    assert not alive(box.pid("roots"))


def test_an_ended_docker_client_is_unknown_and_the_step_that_is_offered_works(box, docker):
    up = "until docker exec web true; do sleep 0.1; done 2>/dev/null"
    script = box.script("job.sh", f"sudo docker run --name web {STUBBORN} &", up)
    report = box.jobtrack("run", "--sudo", "--grace=3", "--", script).err
    assert report.endswith("Not known to be clean.\n"), report
    assert docker.states() == {"web": "running"}
    assert box.shell(report.partition("To end it: ")[2].splitlines()[0]).code == 0
    assert docker.states() == {"web": "exited"}
