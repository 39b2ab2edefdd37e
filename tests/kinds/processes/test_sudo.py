"""Workers that a run has started through a real sudo. Its sudoers is an overlay in a mount namespace of the test's."""

import os
import shutil

import psutil
import pytest

from tests.support.missing import cannot_run
from tests.support.sandbox import NOBODY, RUN, alive, gitlab, wait_until
from tests.support.slurm import HELD

pytestmark = pytest.mark.root
WORKERS = """
    sudo setsid -f bash -c 'echo $$ >detached; exec sleep 600'
    sudo bash -c 'trap "" TERM; echo $$ >deaf; exec sleep 600' &
    sudo -u daemon bash -c 'sleep 600 & echo $! >grandchild; wait' &
    until [ -s detached -a -s deaf -a -s grandchild ]; do sleep 0.01; done
"""


@pytest.fixture
def sudoer(box):
    """Returns the words that run a command as a user whom sudoers allows these commands."""
    if not shutil.which("sudo"):
        cannot_run("needs sudo")
    box.path.chmod(0o777)
    box.env |= gitlab(1)

    roots_home = box.folder("root", mode=0o700)

    def allowed(commands="ALL"):
        script = f"""
            mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/upper /run/work
            mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work /etc
            sed -i -E 's|^(root:x:0:0:[^:]*):[^:]*|\\1:{roots_home}|' /etc/passwd
            echo 'Defaults env_reset,!syslog,!fqdn,secure_path=/usr/sbin:/usr/bin:/bin' >/etc/sudoers
            echo 'nobody ALL=(ALL) NOPASSWD: {commands}' >>/etc/sudoers
            exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"
        """
        return ["unshare", "--mount", "sh", "-ec", script, "sh"]

    yield allowed
    for pid in filter(alive, pids(box)):
        os.kill(pid, 9)


def pids(box):
    files = (box.path / name for name in ("detached", "deaf", "grandchild"))
    return [int(path.read_text()) for path in files if path.exists()]


def test_they_are_named_by_every_reap_until_sudo_ends_them(box, sudoer):
    assert box.run([*sudoer(), *RUN, "bash", "-c", WORKERS]).code == 0
    for _ in range(2):
        result = box.reap(via=sudoer())
        assert result.code == 1
        assert [result.item(pid)["outcome"] for pid in pids(box)] == ["remains"] * 3
        assert "--sudo" in result.item(pids(box)[0])["detail"]
    assert psutil.Process(pids(box)[1]).parent().name() == "sudo"

    assert box.reap("--sudo", via=sudoer()).code == 0
    assert not any(map(alive, pids(box)))
    assert box.journals() == []


@pytest.mark.parametrize("asked", [["jobtrack", "run", "--sudo"], ["env", "JOBTRACK_SUDO=1", "jobtrack", "run"]])
def test_run_ends_them_when_it_is_asked_to(box, sudoer, asked):
    result = box.run([*sudoer(), *asked, "--", "bash", "-c", WORKERS])
    assert not any(map(alive, pids(box)))
    assert "Clean." in result.err


@pytest.mark.parametrize(("commands", "code"), [("/usr/bin/kill", 0), ("/usr/bin/true", 1)])
def test_sudoers_decides(box, sudoer, commands, code):
    box.run([*sudoer(), *RUN, "bash", "-c", WORKERS])
    outside_ci = {"CI_JOB_ID": ""}
    result = box.jobtrack("sweep", "--older-than=0", "--sudo", via=sudoer(commands), env=outside_ci)
    assert result.code == code, result
    assert all(map(alive, pids(box))) == bool(code)
    assert ("sudo did not end it" in result.out) == bool(code)


def test_without_run_a_child_of_sudo_is_remembered_and_not_orphaned(box, sudoer):
    script = "jobtrack record-pid $$; sudo bash -c 'trap \"\" TERM; echo $$ >deaf; exec sleep 600'; :"
    box.start([*sudoer(), "bash", "-c", script])
    wait_until(lambda: (box.path / "deaf").exists() and (box.path / "deaf").read_text())
    (deaf,) = pids(box)
    for _ in range(2):
        assert box.reap(via=sudoer()).item(deaf)["outcome"] == "remains"
    assert psutil.Process(deaf).parent().name() == "sudo"
    assert box.reap("--sudo", via=sudoer()).code == 0
    assert not alive(deaf)


@pytest.mark.parametrize(
    "command",
    [
        ["jobtrack", "spare", "--", "sh", "service.sh"],
        ["sh", "-c", "sh service.sh; jobtrack spare --pid $(cat detached)"],
    ],
    ids=["command", "pid"],
)
def test_a_service_of_roots_can_be_spared(box, sudoer, command):
    box.write("service.sh", WORKERS.splitlines()[1] + "; until [ -s detached ]; do sleep 0.01; done")
    box.run([*sudoer(), "jobtrack", "run", "--sudo", "--", *command])
    assert box.reap("--sudo", via=sudoer()).code == 0
    assert alive(*pids(box))


def leak(box, sudoer, *sudo):
    recording = f"jobtrack record-pid --no-guard $$; {WORKERS.splitlines()[1].replace('sudo ', '')}; true"
    command = [*sudo, "env", f"PATH={box.env['PATH']}", "bash", box.write("tests.sh", recording)]
    assert box.run([*sudoer(), *command]).code == 0
    wait_until(lambda: (box.path / "detached").exists() and (box.path / "detached").read_text())


@pytest.mark.parametrize("sudo", ["sudo", "sudo -E"])
@pytest.mark.parametrize("before", ["true", "jobtrack record-pid $$; true"], ids=["alone", "after the user's tests"])
def test_tests_under_sudo_are_found_by_their_mark_and_the_step_that_is_offered_ends_them(box, sudoer, sudo, before):
    del box.env["JOBTRACK_OUTPUT_DIR"], box.env["JOBTRACK_STATE_DIR"]
    home = box.env["HOME"] = box.folder("home")
    box.run([*sudoer(), "bash", "-c", before])
    leak(box, sudoer, *sudo.split())

    result = box.reap(via=sudoer())

    assert result.code == 3
    assert 0 not in {path.lstat().st_uid for path in home.rglob("*")}
    step = result.item(*pids(box))["detail"].partition("If it is this job's: ")[2]
    assert box.run([*sudoer(), "sh", "-c", step]).code == 0
    assert not alive(*pids(box))


def test_a_reap_under_sudo_names_the_users_processes_of_its_job_and_ends_them_when_asked(box, sudoer):
    del box.env["JOBTRACK_OUTPUT_DIR"], box.env["JOBTRACK_STATE_DIR"]
    leak(box, sudoer)
    as_root = [*sudoer(), "sudo", "-E", "env", f"PATH={box.env['PATH']}"]
    assert "--sudo" in box.reap(via=as_root).item(*pids(box))["detail"]
    assert alive(*pids(box))
    assert box.reap("--sudo", via=as_root).code == 0
    assert not alive(*pids(box))


def test_roots_record_of_this_job_in_a_named_state_directory_is_unknown(box, sudoer):
    del box.env["JOBTRACK_OUTPUT_DIR"]
    box.run([*sudoer(), *RUN, "true"])
    leak(box, sudoer, "sudo", "-E")
    result = box.reap(via=sudoer())
    assert result.code == 3
    assert "another user's" in result.items(outcome="unknown")[0]["detail"]


def test_a_stand_in_under_sudo_writes_as_the_user_and_runs_its_command_as_root(box, slurm, sudoer):
    box.write("bin/docker", "#!/bin/sh\nid -u; id -g; id -ru\n").chmod(0o755)
    sudo = 'sudo env PATH="$PATH" SLURM_CONF="$SLURM_CONF" DOCKER_HOST=tcp://127.0.0.1:1'
    script = f"umask 077; {sudo} docker run image; {sudo} sbatch {HELD} >/dev/null"
    env = {"PATH": f"{box.path}/bin:{box.env['PATH']}"}
    assert box.run([*sudoer(), *RUN, "bash", "-ec", script], env).out == "0\n0\n0\n"
    assert {path.lstat().st_uid for folder in (box.state, box.output) for path in folder.rglob("*")} == {NOBODY}
    result = box.reap(via=sudoer())
    (job,) = slurm.queue()
    assert [(item["id"], item["kind"]) for item in result.items(outcome="unknown")] == [(job, "job")]


def test_an_ended_sudo_docker_is_unknown_with_a_step_that_has_sudo(box, sudoer):
    """Only its name and its arguments matter here. tests/host has a real Docker behind sudo."""
    shutil.copy(shutil.which("bash"), docker := box.folder("bin") / "docker")
    box.write("run", "echo $$ >deaf; sleep 600 & trap 'kill $!' TERM; wait")
    script = f"sudo {docker} run --name bench image & until [ -s deaf ]; do sleep 0.01; done"
    assert "To end it: sudo docker stop bench" in box.run([*sudoer(), *RUN, "bash", "-c", script]).err
    assert box.reap(via=sudoer()).code == 3
