"""Daemons that a run has started and others depend on, and what they start for those."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.sandbox import JENKINS, PROGRAMS, RUN, alive, gitlab, refusing, wait_until

needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
GITHUB = {"GITHUB_RUN_ID": "7", "RUNNER_TRACKING_ID": "github_1"}
PIPELINE = JENKINS | {"JENKINS_NODE_COOKIE": "c0ffee", "BUILD_ID": "7"}


def daemon(box, role):
    return [sys.executable, str(PROGRAMS / "daemon.py"), role, str(box.path)]


def pid_of(box, name):
    return int(wait_until(lambda: (box.path / f"{name}.pid").exists() and (box.path / f"{name}.pid").read_text()))


def start_run_with_daemon(box, via=(), **env):
    return box.start_run("double_fork", via=via, env=gitlab(1, ROOT_SCRIPT=" ".join(daemon(box, "serve")), **env))


def start_neighbour(box):
    neighbour = box.start([*RUN, *daemon(box, "use")], gitlab(2))
    pid_of(box, "work")
    return neighbour


def sweep(box):
    return box.jobtrack("sweep", "--older-than=0")


@pytest.mark.parametrize("env", [{}, {"DAEMON_TCP": "1"}], ids=["Unix socket", "loopback"])
def test_one_that_another_run_is_connected_to_finishes_its_work_and_goes_with_a_later_sweep(box, env):
    run, neighbour = start_run_with_daemon(box, **env), start_neighbour(box)
    for _ in range(2):
        result = box.reap(env=gitlab(1))
        assert result.code == 0
        assert result.item(pid_of(box, "daemon"))["outcome"] == "spared"
        assert run.left() == set()
    assert sweep(box).code == 0

    (box.path / "enough").touch()
    assert neighbour.wait() == 0
    assert sweep(box).code == 0
    assert not alive(pid_of(box, "daemon"))
    assert box.journals() == []


def test_it_is_swept_though_an_earlier_reap_has_told_only_the_output_directory(box):
    start_run_with_daemon(box)
    neighbour = start_neighbour(box)
    untold = {path: path.read_bytes() for path in box.journals()}
    box.reap(env=gitlab(1))
    for path, data in untold.items():
        path.write_bytes(data)
    box.reap(env=gitlab(1))
    (box.path / "enough").touch()
    assert neighbour.wait() == 0
    sweep(box)
    assert not alive(pid_of(box, "daemon"))


def test_two_reaps_at_once_leave_it_to_the_sweep_all_the_same(box):
    start_run_with_daemon(box)
    neighbour = start_neighbour(box)
    reapers = [box.start(["jobtrack", "reap"], gitlab(1)) for _ in range(3)]
    assert [reaper.wait() for reaper in reapers] == [0, 0, 0]
    (box.path / "enough").touch()
    assert neighbour.wait() == 0
    sweep(box)
    assert not alive(pid_of(box, "daemon"))


@pytest.mark.parametrize(
    "line",
    ["timeout 1h {} &", "bash -c '{} & trap \"kill $!\" EXIT; wait' &", "{} | tee log &"],
    ids=["timeout", "trap", "tee"],
)
def test_one_that_is_in_use_keeps_its_wrapper_and_the_reader_of_its_log(box, line):
    script = line.format(" ".join(daemon(box, "serve")))
    box.start_run(env=gitlab(1, ROOT_SCRIPT=script, DAEMON_STAYS_ATTACHED="1"), stdout=subprocess.DEVNULL)
    pid_of(box, "daemon")
    neighbour = start_neighbour(box)
    assert len(box.reap(env=gitlab(1)).items("process", "ended")) == 1
    (box.path / "enough").touch()
    assert neighbour.wait() == 0
    assert sweep(box).code == 0
    wait_until(lambda: not box.processes())


def test_one_that_is_in_use_keeps_the_server_that_it_is_connected_to(box):
    front = box.folder("front")
    client = f"import os, socket; s = socket.socket(1); s.connect('{box.path}/daemon.sock'); s.set_inheritable(True)"
    serve = f"os.execv('{sys.executable}', {[*daemon(box, 'serve')[:-1], str(front)]})"
    program = box.write("front.py", f"{client}\n{serve}")
    box.start_run(env=gitlab(1, ROOT_SCRIPT=f"{' '.join(daemon(box, 'serve'))}; {sys.executable} {program}"))
    box.start([*RUN, *daemon(box, "use")[:-1], front], gitlab(2))
    wait_until((front / "work.pid").exists)
    assert box.reap(env=gitlab(1)).item(pid_of(box, "daemon"))["outcome"] == "spared"


def test_a_client_that_is_of_no_run_and_no_job_does_not_keep_it(box):
    start_run_with_daemon(box)
    box.start(daemon(box, "use"))
    pid_of(box, "work")
    assert box.reap(env=gitlab(1)).code == 0
    assert not alive(pid_of(box, "daemon"))


def test_being_connected_to_another_runs_daemon_keeps_no_client(box):
    start_run_with_daemon(box)
    client = box.start_run(env=gitlab(2, ROOT_SCRIPT=f"{' '.join(daemon(box, 'use'))} & echo $! >client.pid"))
    pid_of(box, "work"), client.kill_root()
    assert box.reap(env=gitlab(2)).item(pid_of(box, "client"))["outcome"] == "ended"
    assert alive(pid_of(box, "daemon"))


def test_one_that_holds_a_gpu_and_is_in_use_is_left_and_remains(box, gpus):
    start_run_with_daemon(box, **gpus.add_card()), start_neighbour(box)
    result = box.reap(env=gitlab(1))
    assert result.code == 1
    assert result.item(pid_of(box, "daemon"))["outcome"] == "remains"
    assert alive(pid_of(box, "daemon"))


@pytest.mark.parametrize("via", [(), refusing("mark")], ids=["marked", "mark refused"])
@pytest.mark.parametrize("exits", [False, True], ids=["swept", "exits by itself"])
def test_what_it_has_started_for_another_run_is_never_ended(box, via, exits):
    start_run_with_daemon(box, via, DAEMON_LEAVES="1")
    neighbour = start_neighbour(box)
    box.reap(env=gitlab(1))
    (box.path / "enough").touch()
    neighbour.wait()
    if exits:
        os.kill(pid_of(box, "daemon"), signal.SIGKILL)
    sweep(box), sweep(box), box.reap(env=gitlab(1))
    assert not alive(pid_of(box, "daemon"))
    assert alive(pid_of(box, "work"))


@needs_tmux
@pytest.mark.parametrize("server_exits", [False, True])
@pytest.mark.parametrize("via", [(), RUN], ids=["recorded", "under run"])
def test_a_neighbours_orphan_from_the_runs_tmux_stays_and_the_runs_own_goes(box, via, server_exits):
    tmux, neighbour, own = ["tmux", "-S", str(box.path / "socket")], box.workers(), box.workers()
    script = f"{' '.join(tmux)} new-session -d sleep 600; {own.script('double_fork')}"
    run = box.start_run(how="none" if via else "api", via=via, env={"ROOT_SCRIPT": script, "SHELL": "/bin/sh"})
    box.run([*tmux, "new-window", "nohup", *neighbour.command("double_fork")])
    neighbour.ready("double_fork")
    if server_exits:
        box.run([*tmux, "kill-server"])
    assert box.reap().item(neighbour.pid("double_fork"))["outcome"] == "unknown"
    run.process.wait()
    assert neighbour.left()
    assert own.left() == set()


@needs_tmux
@pytest.mark.parametrize("has_guest", [False, True])
def test_a_tmux_without_its_socket_is_ended_only_if_it_has_no_window_but_its_first(box, has_guest):
    tmux = ["tmux", "-S", str(box.path / "socket"), "new-session", "-d", "sleep", "600"]
    box.start_run(env={"ROOT_SCRIPT": " ".join(tmux), "SHELL": "/bin/sh"})
    if has_guest:
        box.run(tmux)
    (box.path / "socket").unlink()
    wait_until(lambda: list(box.command_lines().values()).count("sleep 600") == 1 + has_guest)
    assert box.reap().code == 0
    assert list(box.command_lines().values()).count("sleep 600") == (2 if has_guest else 0)


def test_a_run_that_was_itself_started_in_a_window_casts_no_doubt(box):
    run = box.start_run("double_fork", env={"TMUX": "/tmp/tmux-0/default,4000000,0", "STY": "4000001.pts-0.host"})
    assert box.reap().code == 0
    assert run.left() == set()


@pytest.mark.skipif(not shutil.which("ssh-agent"), reason="needs ssh-agent")
@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ("true", "spared"),
        ("mv agent/socket agent/renamed", "spared"),
        ("rm agent/socket", "ended"),
        ("rm -r agent", "ended"),
    ],
)
def test_a_listed_daemon_that_nobody_can_reach_is_the_runs(box, change, outcome):
    script = f"mkdir agent; eval $(ssh-agent -s -a $PWD/agent/socket); echo $SSH_AGENT_PID >agent.pid; {change}"
    box.start_run(env={"ROOT_SCRIPT": script})
    assert box.reap().item(pid_of(box, "agent"))["outcome"] == outcome


@pytest.mark.parametrize("link", ["pipes", "socket pair"])
def test_a_spared_daemon_keeps_the_helper_that_it_talks_to(box, link):
    program = f"""
        import os, setproctitle, socket, subprocess, time
        near, far = socket.socketpair()
        stream = subprocess.PIPE if {link == "pipes"} else far
        helper = subprocess.Popen(["cat"], stdin=stream, stdout=stream)
        far.close()
        if os.fork() == 0:
            setproctitle.setproctitle("ssh-agent")
            print(helper.pid, file=open("helper.pid", "w"), flush=True)
            time.sleep(600)
    """
    run = box.start_run("plain_child", env={"ROOT_SCRIPT": f"{sys.executable} {box.write('master.py', program)}"})
    helper = pid_of(box, "helper")
    assert box.reap().item(helper)["outcome"] == "spared"
    assert run.left() == set()


@pytest.mark.parametrize(
    ("env", "keeping", "not_keeping"),
    [
        (
            PIPELINE,
            ["JENKINS_NODE_COOKIE=dontKillMe", "JENKINS_NODE_COOKIE=keep", "BUILD_ID=dontKillMe"],
            ["BUILD_ID=8", "env -u JENKINS_NODE_COOKIE"],
        ),
        (JENKINS | {"BUILD_ID": "7"}, ["BUILD_ID=do_not_kill"], ["BUILD_ID=1a2b3c"]),
        (GITHUB, ["RUNNER_TRACKING_ID="], [""]),
        (gitlab(1), [], ["BUILD_ID=dontKillMe"]),
    ],
    ids=["Jenkins pipeline", "Jenkins freestyle", "GitHub", "GitLab"],
)
def test_the_ci_systems_own_ways_to_keep_a_process(box, env, keeping, not_keeping):
    services, leak = {change: box.workers() for change in keeping + not_keeping}, box.workers()
    lines = [f"{change} {service.script('double_fork')}" for change, service in services.items()]
    result = box.run([*RUN, "bash", "-c", "; ".join([*lines, leak.script("setsid")])], env)
    assert "Clean." in result.err
    assert box.reap(env=env).code == 0
    assert [change for change, service in services.items() if service.left()] == keeping
    assert leak.left() == set()
    assert "c0ffee" not in box.journals(box.output / ".jobtrack")[0].read_text()


@pytest.mark.parametrize(("change", "outcome"), [("true", "spared"), ("rm -r sockets", "ended")])
def test_a_tmux_server_whose_socket_had_a_relative_path_is_judged_like_any_other(box, change, outcome):
    script = f"mkdir sockets; tmux -S sockets/s new -d -P -F '#{{pid}}' sleep 600 >tmux.pid; {change}"
    box.start_run(env={"ROOT_SCRIPT": script})
    assert box.reap().item(pid_of(box, "tmux"))["outcome"] == outcome
