"""How the reap gets to a host, and what it says when it cannot."""

import shutil
import subprocess

import pytest

from tests.support.sandbox import gitlab, wait_until
from tests.support.ssh_hosts import detached
from tests.support.terminal import Terminal

JOB = gitlab(1)
# The look for stacks has logins of its own.
ONLY_THE_REAP = JOB | {"JOBTRACK_NO_STACKS": "1"}


@pytest.fixture
def workers(box):
    return box.workers()


def test_it_connects_with_the_runs_user_port_file_and_jump_host_and_keeps_them_private(box, hosts, workers):
    jump, node = hosts.start("jump"), hosts.start("node")
    box.write("sub/config", hosts.config.read_text().replace("Host *\n", "Host *\nSetEnv SECRET=1\n"))
    call = f"ssh -F config -J jump -p {node.port} -o ServerAliveInterval=4242 -L 1:a:1 zsh@by-options"
    hosts.abandon(f"cd sub; {call} {detached(workers, 'double_fork')}", env=JOB)
    journals = "".join(path.read_text() for path in box.journals(box.output / ".jobtrack"))
    assert "ServerAlive" not in journals
    assert [path.stat().st_mode & 0o777 for path in box.state.glob("files/*/ssh/*")] == [0o600]

    assert hosts.reap(env=ONLY_THE_REAP | {"PATH": box.env["PATH"].partition(":")[2]}).code == 0

    assert workers.left() == set()
    assert jump.logins == 3, "the run's, the visit's, and one to ask for Slurm jobs"
    assert node.log.count("publickey for zsh") == 3


def test_the_runs_agent_and_its_shared_connection_serve_and_carry_no_mark_to_a_neighbour(box, hosts, workers):
    node, neighbour = hosts.start("node"), box.workers()
    key = box.path / "key"
    shutil.move(hosts.folder / "id", key)
    sharing = f"-o IdentityAgent=SSH_AUTH_SOCK -o ControlMaster=auto -o ControlPath={box.path}/m -o ControlPersist=99"
    start = f"eval $(ssh-agent -a {box.path}/agent); ssh-add {key}; rm {key}"
    hosts.abandon(f"{start}; ssh {sharing} node {detached(workers, 'double_fork')}", env=JOB)
    box.shell(f"ssh {sharing} node {detached(neighbour, 'double_fork')}")
    assert node.logins == 1
    assert hosts.reap(env=JOB).code == 0
    assert workers.left() == set()
    assert neighbour.left()


def test_a_host_that_hangs_or_is_down_is_unknown_by_name_delays_no_other_and_stays(box, hosts):
    nodes = {name: hosts.start(name) for name in ("frozen", "off", "well")}
    workers = {name: box.workers() for name in nodes}
    hosts.abandon("\n".join(f"ssh {name} {detached(workers[name], 'double_fork')}" for name in nodes), env=JOB)
    nodes["frozen"].freeze(), nodes["off"].power_off()

    reaper = box.start([*hosts.agent, "jobtrack", "reap"], JOB, stdout=subprocess.DEVNULL)
    wait_until(lambda: not workers["well"].left())
    assert reaper.poll() is None
    result = hosts.reap("--deadline", "4", env=JOB)

    assert result.code == 3
    assert result.outcomes("host") == {"frozen": "unknown", "off": "unknown", "well": "gone"}
    assert "no answer in time" in result.item("frozen")["detail"]
    assert "refused" in result.item("off")["detail"]
    nodes["frozen"].thaw(), nodes["off"].boot()
    reaper.wait()
    assert hosts.reap(env=JOB).code == 0
    assert workers["frozen"].left() == set()
    assert box.journals() == []


def test_a_host_that_is_down_keeps_each_run_that_has_been_there(box, hosts):
    node, workers = hosts.start("node"), [box.workers(), box.workers()]
    box.write("test_it.py", "import os\ndef test_it(): os.system(os.environ['CALL'])")
    for number, one in enumerate(workers):
        box.env[f"CALL{number}"] = f"ssh node {detached(one, 'double_fork')}"
    inner = 'for CALL in "$CALL0" "$CALL1"; do CALL=$CALL pytest -q -p jobtrack --jobtrack-ssh=node; done'
    hosts.abandon(inner, patterns="", env=JOB)
    node.authorized_keys.rename(away := box.path / "away")
    assert hosts.reap(env=JOB).code == 3
    away.rename(node.authorized_keys)
    assert hosts.reap(env=JOB).code == 0
    assert [one.left() for one in workers] == [set(), set()]


def test_without_jobtrack_there_the_report_says_what_to_install(box, hosts, workers):
    node = hosts.start("node", with_jobtrack=False)
    hosts.abandon(f"ssh node {detached(workers, 'double_fork')}", env=JOB)
    result = hosts.reap(env=JOB)
    assert result.code == 3
    assert "jobtrack was not found: install it" in result.item("node")["detail"]
    box.write(node.home / "old/jobtrack", "#!/bin/sh\necho No such command >&2; exit 2\n").chmod(0o755)
    assert "upgrade" in hosts.reap(env=JOB | {"JOBTRACK_SSH_PATH": "~/old"}).item("node")["detail"]
    box.write(node.home / ".bash_profile", f"read line; echo hello; PATH={box.env['PATH']}\n")
    assert hosts.reap(env=JOB).code == 0
    assert workers.left() == set()


def test_a_host_without_a_working_prlimit_is_never_clean(box, hosts, workers):
    node = hosts.start("node")
    box.write(node.home / ".bashrc", "ulimit -x 100\n")
    hosts.abandon(f"ssh node {detached(workers, 'double_fork')}", env=JOB)
    result = hosts.reap(env=JOB)
    assert result.code == 3
    assert "cannot be marked" in result.item("node")["detail"]


def test_a_forced_commands_exit_0_is_no_answer(box, hosts):
    hosts.start("silent", settings=["ForceCommand true"])
    hosts.start("echoing", settings=['ForceCommand echo "$SSH_ORIGINAL_COMMAND"'])
    hosts.abandon("ssh silent work; ssh echoing work", env=JOB)
    result = hosts.reap(env=JOB)
    assert result.code == 3
    assert "forced" in result.item("silent")["detail"]
    assert "forced" in result.item("echoing")["detail"]


def test_it_never_prompts_and_accepts_no_new_host_key_nor_does_a_jump_host(box, hosts, workers):
    hosts.start("node"), hosts.start("jump")
    hosts.abandon(f"ssh node {detached(workers, 'double_fork')}; ssh -J jump node true")
    hosts.known_hosts.write_text("")
    asker = box.write("asker", f"#!/bin/sh\ntouch {box.path}/asked; echo yes\n")
    asker.chmod(0o755)
    variables = {"SSH_ASKPASS": asker, "SSH_ASKPASS_REQUIRE": "force", "DISPLAY": ":99"}
    with Terminal(box, [*hosts.agent, "jobtrack", "reap", "--yes"], variables) as shown:
        assert shown.exit_code() == 3
    assert "yes/no" not in shown.screen
    assert not (box.path / "asked").exists()
    assert hosts.known_hosts.read_text() == ""
    assert workers.left()


def test_without_the_state_directory_only_a_plain_name_is_reached(box, hosts, workers):
    hosts.start("plain"), hosts.start("special")
    hosts.abandon(f"ssh ci@plain {detached(workers, 'double_fork')}; ssh -4 special true", env=JOB)
    shutil.rmtree(box.state)
    result = hosts.reap(env=JOB)
    assert workers.left() == set()
    assert result.outcomes("host") == {"special": "unknown"}
    assert "state directory" in result.item("special")["detail"]


def test_a_name_in_a_journal_is_only_ever_a_host_name(box, hosts):
    hosts.abandon("ssh node true || :", env=JOB)
    box.write("hosts/bin/ssh", f"#!/bin/sh\ntouch {box.path}/ran\n")
    for name in ("-oProxyCommand=touch ran", "$(touch ran)", "a b", "-F@node", "../../x", ""):
        box.rewrite_journals(lambda record, name=name: record.update(id=name) if record["type"] == "owns" else None)
        result = hosts.reap(env=JOB)
        assert result.code == 3, name
        assert "holds no host name" in result.item(name.rpartition("@")[2])["detail"]
        assert not (box.path / "ran").exists()


def test_a_recorded_key_stays_while_its_host_is_unknown(box, hosts):
    node, keys = hosts.start("node"), box.path / "keys"
    hosts.abandon(
        f"mkdir {keys}; cp {hosts.folder}/id {keys}; jobtrack record-path {keys}; ssh -i {keys}/id node true", env=JOB
    )
    node.power_off()
    assert hosts.reap(env=JOB).code != 0
    assert keys.exists()
    node.boot()
    assert hosts.reap(env=JOB).code == 0
    assert not keys.exists()


@pytest.mark.parametrize(
    ("printed", "code"), [("", 0), ("Connection reset by peer", 0), ("ci@node: Permission denied (publickey).", 3)]
)
def test_a_dropped_login_is_tried_again_and_a_refused_one_is_not(box, hosts, printed, code):
    """sshd drops logins only at random, so a script in front of ssh plays that."""
    hosts.start("node")
    workers, ssh = box.workers(), hosts.folder / "bin/ssh"
    hosts.abandon(f"ssh node {detached(workers, 'plain_child')}", "--no-capture", env=JOB)
    failing_once = f"! mkdir {box.path}/failed 2>/dev/null || {{ printf '{printed}' >&2; exit 255; }}\nexec"
    ssh.write_text(ssh.read_text().replace("exec", failing_once))
    assert hosts.reap(env=ONLY_THE_REAP).code == code
    assert bool(workers.left()) == bool(code)
