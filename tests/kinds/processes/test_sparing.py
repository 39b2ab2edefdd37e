"""What is owned, but left alone on purpose."""

import shutil

import pytest

from tests.support.sandbox import alive, refusing


def daemon(box, name, *arguments):
    """A script line that leaves a detached program of this name, and its PID in a file."""
    program = shutil.copy(shutil.which("bash"), box.path / name)
    body = f"echo $$ > {name}.tmp; mv {name}.tmp {name}.pid; sleep 600; :"
    return f"setsid -f {program} -c '{body}' {' '.join(arguments)}; until [ -e {name}.pid ]; do sleep 0.01; done"


def pid_in(box, name):
    return int((box.path / f"{name}.pid").read_text())


@pytest.mark.parametrize("via", [(), refusing("mark")], ids=["marked", "mark refused"])
def test_a_spared_process_stays_with_its_subtree(box, via):
    run = box.start_run("double_fork", "respawning", via=via)
    assert box.jobtrack("spare", "--pid", run.pid("respawning")).code == 0
    result = box.reap()
    assert result.code == 0
    assert run.left() == {"respawning"}
    assert len(result.items(outcome="spared")) == 2


def test_a_spared_command_stays_with_the_orphans_it_makes(box):
    kept = box.workers()
    run = box.start_run(
        "plain_child", env={"ROOT_SCRIPT": "jobtrack spare -- " + " ".join(kept.command("double_fork"))}
    )
    kept.ready("double_fork")
    assert box.reap().code == 0
    assert run.left() == set()
    assert kept.left() == {"double_fork"}


def test_spare_passes_on_the_commands_exit_code(box):
    assert box.jobtrack("spare", "--", "sh", "-c", "exit 7").code == 7
    assert box.jobtrack("spare").code == 2


@pytest.mark.parametrize(
    ("commands", "spared"), [(["ssh-agent", "sccache", "ssh x -fNM"], True), (["ssh x -N"], False)]
)
def test_shared_daemons_are_spared_by_default_and_workers_still_end(box, commands, spared):
    script = "; ".join(daemon(box, *command.split()) for command in commands)
    run = box.start_run("double_fork", env={"ROOT_SCRIPT": script})
    run.kill_root()
    result = box.reap()
    assert result.code == 0
    assert run.left() == set()
    for pid in (pid_in(box, command.split()[0]) for command in commands):
        assert alive(pid) == spared
        assert result.item(pid)["outcome"] == ("spared" if spared else "ended")


def test_the_list_of_daemons_is_a_setting(box):
    box.start_run(env={"ROOT_SCRIPT": f"{daemon(box, 'ssh-agent')}; {daemon(box, 'redis-server')}"})
    box.reap(env={"JOBTRACK_SHARED_DAEMONS": "redis-*"})
    assert not alive(pid_in(box, "ssh-agent"))
    assert alive(pid_in(box, "redis-server"))


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_what_a_stranger_starts_through_the_runs_tmux_is_left(box):
    tmux = ["tmux", "-S", str(box.path / "socket")]
    box.env["SHELL"] = "/bin/sh"
    run = box.start_run("plain_child", env={"ROOT_SCRIPT": " ".join(tmux) + " new-session -d sleep 600"})
    run.kill_root()
    stranger, their_run = box.workers(), box.workers()
    box.run([*tmux, "new-window", "nohup", *stranger.command("double_fork")])
    theirs = f"JOBTRACK_OUTPUT_DIR={box.folder()}"
    box.run([*tmux, "new-window", "env", theirs, *their_run.root_command("api", "double_fork")])
    stranger.ready("double_fork"), their_run.ready("double_fork")

    for _ in range(2):
        result = box.reap()
        assert result.code == 3
        assert run.left() == set()
        assert stranger.left() == their_run.left() == {"double_fork"}
        assert "someone else may have started" in result.item(stranger.pid("double_fork"))["detail"]

    later = box.workers()
    box.run([*tmux, "new-window", "nohup", *later.command("double_fork")])
    pid = later.pid("double_fork")
    assert box.reap().item(pid)["outcome"] == "spared", "the server has lost its mark"
    assert alive(pid), "the server has lost its mark"
