"""Workers on real ssh hosts."""

import shlex
import shutil
import sys

import pytest

from tests.support.gpus import GIB
from tests.support.missing import cannot_run
from tests.support.sandbox import NOBODY, gitlab, wait_until
from tests.support.ssh_hosts import SHELLS, detached

JOB = gitlab(1)


def ready(workers, *kinds):
    return "".join(f"until [ -e {workers.folder}/{kind}.ready ]; do sleep 0.01; done; " for kind in kinds) + ":"


def test_hard_workers_end_on_each_host_under_each_shell_and_the_same_users_others_stay(box, hosts):
    hosts.start("node1", chatty=True), hosts.start("node2")
    ours, by_hand, other_run = box.workers(), box.workers(), box.workers()
    box.shell(f"ssh node1 {detached(by_hand, 'double_fork')}")
    hosts.start_run(f"ssh node2 {detached(other_run, 'double_fork')}", env=gitlab(2))
    kinds = ("ignores_sigterm", "emptied_environment", "retitled", "double_fork")
    by_script = box.workers()
    script = f"ssh node1 {shlex.join(ours.command('plain_child'))} &\n"
    for shell, kind in zip(SHELLS, kinds, strict=True):
        script += f"ssh {shell}@node1 {detached(ours, kind)}\n"
        script += f"echo {detached(by_script, kind)} | ssh -T {shell}@node2\n"
    script += ready(ours, "plain_child")

    result = hosts.run(script, patterns="", env=JOB | {"JOBTRACK_SSH": "login, node?"})

    assert result.code == 0
    assert ours.left() == by_script.left() == set()
    assert by_hand.left() == other_run.left() == {"double_fork"}
    assert "on node1" in result.err
    assert "VLLM::Worker  on node2" in result.err
    assert "prlimit" not in result.err
    assert result.err.endswith("Clean.\n")


def test_the_report_says_that_a_worker_there_needed_sigkill(box, hosts):
    hosts.start("node")
    result = hosts.run(f"ssh node {detached(box.workers(), 'ignores_sigterm')}", env=JOB)
    assert "on node  SIGKILL" in result.err


def test_after_a_kill_status_looks_and_the_reap_ends_and_no_later_one_connects(box, hosts):
    node, workers = hosts.start("node"), box.workers()
    hosts.abandon(f"ssh node {detached(workers, 'listening')}", env=JOB)
    pid, port = workers.ready("listening").split()

    def on_node(result):
        return [(item["id"], item["outcome"], item["ports"]) for item in result.items() if item["host"] == "node"]

    assert on_node(hosts.jobtrack("status", "--json", env=JOB)) == [(pid, "planned", [int(port)])]
    assert workers.left()
    result = hosts.reap(env=JOB)
    assert result.code == 0
    assert on_node(result) == [(pid, "ended", [int(port)])]
    assert box.journals() == []
    assert list(node.home.glob(".local/state/jobtrack/visits/*")) == []
    logins = node.logins
    assert hosts.reap(env=JOB).code == 0
    assert node.logins == logins


def test_all_hosts_are_asked_to_stop_at_once(box, hosts):
    """Each worker stops only when both have been asked."""
    hosts.start("node1"), hosts.start("node2")
    worker = f"""cd {box.path}; exec >/dev/null 2>&1
        trap 'touch asked-$(hostname); until [ -e asked-node1 -a -e asked-node2 ]; do sleep 0.01; done; exit' TERM
        sleep 600 & touch up-$(hostname); wait"""
    start = f"ssh $node setsid -f bash {box.write('worker.sh', worker)}; until [ -e up-$node ]; do sleep 0.01; done"
    result = hosts.run(f"for node in node1 node2; do {start}; done", "--grace", "30")
    assert result.err.count("worker.sh  on node") == 2
    assert "SIGKILL" not in result.err


def test_the_guard_visits_when_run_is_killed(box, hosts):
    hosts.start("node")
    workers = box.workers()
    script = f"ssh node {detached(workers, 'double_fork')}; touch up; sleep 600"
    killer = "until [ -e up ]; do sleep 0.01; done; kill -KILL -- -$!"
    hosts.shell(f"set -m; jobtrack run --ssh node -- bash -c {shlex.quote(script)} & {killer}; kill -KILL $$", env=JOB)
    wait_until(lambda: not workers.left())


@pytest.mark.root
def test_the_user_may_have_another_id_there(box, hosts):
    node, workers = hosts.start("node"), box.workers()
    result = hosts.run(f"ssh other@node {detached(workers, 'double_fork')}")
    assert (workers.folder / "double_fork.ready").stat().st_uid == NOBODY
    assert workers.left() == set()
    assert result.err.endswith("Clean.\n")
    assert "publickey for ci" not in node.log


def test_gpu_memory_that_does_not_come_back_there_remains_until_it_does(box, hosts, gpus):
    holding = gpus.add_card()
    variables = {name: box.env[name] for name in ("LD_LIBRARY_PATH", "STAND_IN_GPUS")}
    node, workers, leak = hosts.start("node"), box.workers(), box.start_run("double_fork", how="none")
    box.write(node.home / ".bashrc", "".join(f"export {name}={value}\n" for name, value in variables.items()))
    hosts.abandon(f"ssh node WORKER_OPENS={holding['WORKER_OPENS']} {detached(workers, 'double_fork')}", env=JOB)
    gpus.add_client(leak, "double_fork", 3 * GIB, pid=workers.pid("double_fork"))

    for _ in range(2):
        result = hosts.reap("--deadline", "4", env=JOB)
        assert result.code == 1, result
        assert [(item["host"], item["outcome"]) for item in result.items("gpu")] == [("node", "remains")]
    box.run(["kill", leak.pid("double_fork")])
    wait_until(lambda: not leak.left())
    assert hosts.reap(env=JOB).code == 0
    assert box.journals() == []


def test_a_secret_of_the_ci_job_is_masked_in_a_remote_command_whole_or_cut_short(box, hosts):
    hosts.start("node")
    starts = (f"setsid -f sh -c 'sleep 600; : {padding} $API_TOKEN' >/dev/null 2>&1" for padding in ("x", "y" * 80))
    result = hosts.run(f'ssh node "{"; ".join(starts)}"', env={"API_TOKEN": "swordfish" * 5})
    assert "x ***  on node" in result.err
    assert "y ***  on node" in result.err
    assert "sword" not in result.err


def test_a_workers_segment_is_removed_there(box, hosts):
    hosts.start("node")
    segment = box.folder("shm") / "nccl-AbCdEf"
    hosts.run(f"sleep 0.3; ssh node WORKER_OPENS={segment} {detached(box.workers(), 'double_fork')}; test -e {segment}")
    assert not segment.exists()


@pytest.mark.parametrize("is_shared", [False, True], ids=["own directories", "shared directories"])
def test_what_is_recorded_there_under_the_mark_goes_too(box, hosts, is_shared):
    node, workers, scratch = hosts.start("node"), box.workers(), box.folder()
    hosts.start("down").power_off()
    if is_shared:
        box.write(node.home / ".bashrc", f"export JOBTRACK_STATE_DIR={box.state} JOBTRACK_OUTPUT_DIR={box.output}\n")
    root = shlex.join(workers.root_command("api", "double_fork"))
    script = f"ssh node jobtrack record-path {scratch}; ssh node {root} & {ready(workers, 'root', 'double_fork')}"
    hosts.abandon(f"ssh -p 1 down true || :; {script}", env=JOB)

    result = hosts.reap(env=JOB)

    assert workers.left() == set()
    assert not scratch.exists()
    assert [item["id"] for item in result.items(outcome="unknown")] == ["down"]
    assert "refused" in hosts.reap(env=JOB).item("down")["detail"]
    assert hosts.jobtrack("spare", "--host", "down", env=JOB).code == 0
    assert hosts.reap(env=JOB).code == 0
    assert box.journals() == []


def test_a_run_there_with_the_same_state_directory_is_reported_with_its_host(box, hosts):
    node, workers = hosts.start("node"), box.workers()
    box.write(node.home / ".bashrc", f"export JOBTRACK_STATE_DIR={box.state}\n")
    start = f"ssh node 'setsid -f jobtrack run -- {' '.join(workers.command('plain_child'))} >/dev/null 2>&1'"
    result = hosts.run(f"{start}; {ready(workers, 'plain_child')}")
    assert workers.left() == set()
    assert "cannot write down" not in result.err
    assert "on node  SIGTERM" in result.err


def test_a_reap_by_hand_on_the_workers_own_host_ends_them_too(box, hosts):
    hosts.start("node")
    workers = box.workers()
    hosts.abandon(f"ssh node {detached(workers, 'double_fork')}")
    result = box.run(["ssh", "node", f"JOBTRACK_STATE_DIR={box.state} jobtrack reap --all --json -o {box.output}"])
    assert [item["host"] for item in result.items(outcome="ended")] == ["node"]
    assert workers.left() == set()


def test_an_inner_run_takes_only_its_own_workers(box, hosts):
    hosts.start("node")
    outer, inner = box.workers(), box.workers()
    hosts.start_run(
        f"""ssh node {detached(outer, "double_fork")}
        jobtrack run --ssh node -- ssh node {detached(inner, "double_fork")}""",
        env=JOB,
    )
    assert inner.left() == set()
    assert outer.left()
    assert hosts.reap(env=JOB).code == 0
    assert outer.left() == set()


@pytest.mark.parametrize("flags", [(), ("--no-capture",)])
@pytest.mark.parametrize("options", ["", "-o ControlPath=$PWD/master"])
def test_a_command_whose_client_was_ended_during_a_slow_start_up_never_runs(box, hosts, flags, options):
    node = hosts.start("node")
    hosts.shell("ssh -fNM -o ControlPath=$PWD/master node")
    slow = f"mkdir {box.path}/first && until [ -e {box.path}/go ]; do sleep 0.01; done"
    box.write(node.home / ".bashrc", f"{{ {slow}; }} >/dev/null 2>&1\n")
    script = f"ssh {options} node touch $PWD/ran & until [ -e first ]; do sleep 0.01; done"
    assert "Not known" not in hosts.run(script, *flags).err
    (box.path / "go").touch()
    wait_until(lambda: not any("/ran" in line for line in box.command_lines().values()))
    assert not (box.path / "ran").exists()


def test_a_spared_call_a_spared_process_and_a_shared_daemon_stay(box, hosts):
    hosts.start("node")
    kept, ended = box.workers(), box.workers()
    result = hosts.run(f"""
        jobtrack spare -- ssh node {detached(kept, "double_fork")}
        ssh node {detached(kept, "retitled")}; ssh node jobtrack spare --pid $(cat {kept.folder}/retitled.ready)
        ssh node 'ssh-agent -a ~/agent >/dev/null'; ssh node {detached(ended, "double_fork")}""")
    assert kept.left() == {"double_fork", "retitled"}
    assert ended.left() == set()
    assert box.run(["ssh", "node", "SSH_AUTH_SOCK=~/agent ssh-add -l"]).out == "The agent has no identities.\n"
    assert result.err.endswith("Clean.\n")


def test_a_spared_client_keeps_its_command(box, hosts):
    hosts.start("node")
    workers = box.workers()
    command = shlex.join(workers.command("plain_child"))
    result = hosts.run(f"ssh node {command} >&- 2>&- & {ready(workers, 'plain_child')}; jobtrack spare --pid $!")
    assert workers.left()
    assert "runs a command there" in result.err


def test_without_the_flag_the_jobs_reaps_are_unknown_and_the_run_is_dropped(box, hosts):
    hosts.start("node")
    workers = box.workers()
    script = f"ssh -N node & ssh node {shlex.join(workers.command('plain_child'))} & {ready(workers, 'plain_child')}"
    hosts.run(script, patterns="", env=JOB)
    assert workers.left()
    for result in (hosts.jobtrack("reap", env=JOB), hosts.jobtrack("reap", env=JOB)):
        assert result.code == 3
        assert result.out.count("may live on. To look: ssh node ps x") == 1
        assert result.out.endswith("Not known to be clean.\n")
    assert "worker.py" in hosts.shell("ssh node ps x").out
    assert box.journals() == []
    assert hosts.reap(env=gitlab(2)).code == 0
    assert hosts.jobtrack("history", "--json").json["entries"][0]["unknown"] == 1


RANK = "setsid -f flock {0}/$(hostname).lock sleep 600 >/dev/null 2>&1; exec sleep 600"
LAUNCHERS = {
    "mpirun": "mpirun --allow-run-as-root --host node1,node2 --bind-to none --mca oob_tcp_if_include lo sh {0}",
    "pdsh": "pdsh -R ssh -l ci -w 'node[1-2]' sh {0}",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_detached_children_of_a_launchers_ranks_end_on_two_hosts(box, hosts, launcher):
    if not shutil.which(launcher):
        cannot_run(f"{launcher} is not installed")
    hosts.start("node1"), hosts.start("node2")
    workers = box.workers()
    line = LAUNCHERS[launcher].format(box.write("rank.sh", RANK.format(workers.folder)))
    hosts.abandon(f"{line} &", env=JOB | {"TMPDIR": box.folder()})
    wait_until(lambda: workers.left() == {"node1", "node2"})

    result = hosts.reap(env=JOB)

    assert result.code == 0, result
    assert workers.left() == set()
    assert {item["host"] for item in result.items(outcome="ended") if item["name"] == "flock"} == {"node1", "node2"}
    assert result.items("host", "untracked") == []


def test_a_question_of_another_release_is_refused(box):
    result = box.run([sys.executable, "-m", "jobtrack", "visit"], stdin=b'{"version": 99}')
    assert result.code == 2
    assert "another release" in result.err
