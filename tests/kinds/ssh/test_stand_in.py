"""A call of ssh does under --ssh what it does without."""

import os

import pytest

from tests.support.ssh_hosts import SHELLS
from tests.support.terminal import CTRL_C, Terminal

# The shell at the far end has to read what the stand-in puts before these.
CALLS = r"""
    set +e
    show() { "$@"; echo "exit $?"; }
    show ssh $to printf "'%s|'" "'a  b'" '"$HOME"' "''" 'c\ d' 'é'
    show ssh $to 'false || echo one && echo two # comment'
    printf 'echo from a script\nexit 3\n' | show ssh -T $to
    show ssh $to "printf early; sbatch --version; exit 4"
"""
# For these, one shell is like another.
CALLS_WITH_STREAMS = r"""
    show ssh $to 'sh -c "echo out; echo err >&2; exit 7"'
    head -c 300000 /dev/zero | tr '\0' '\377' | show ssh $to -- cksum
    echo 'echo after an empty command' | show ssh -T $to ''
    printf 'a\nb\n' | { ssh -n $to true; cat; }
    show ssh -tt $to 'test -t 0 && echo terminal' 2>/dev/null
    show ssh -tt $to "sbatch --version" 2>/dev/null
    show ssh -f $to "sleep 0.1; sbatch --version" | sort
    show ssh elsewhere true 2>/dev/null
"""


@pytest.mark.parametrize("shell", SHELLS)
def test_input_output_quoting_and_exit_codes_are_the_same(box, hosts, shell):
    node = hosts.start("node", chatty=True)
    box.write(node.home / "sbatch", "#!/bin/sh\necho slurm\n").chmod(0o755)
    box.write(node.home / ".zshrc", "")
    script = f"to={shell}@node{CALLS}{CALLS_WITH_STREAMS if shell == 'bash' else ''}".replace("sbatch", "./sbatch")
    bare, followed = hosts.shell(script), hosts.run(f"exec 2>errors; {script}")
    assert "a  b|" in bare.out
    assert "exit 3" in bare.out
    assert followed.out == bare.out
    assert (box.path / "errors").read_text() == bare.err
    assert hosts.run(f"ssh {shell}@node pgrep -f only-in-this-command").code == 1  # It does not find its own shell.


def test_a_terminal_is_kept_and_ctrl_c_reaches_the_far_end(box, hosts):
    hosts.start("node")
    remote = "trap 'exit 9' INT; read -p name: name; echo hello $name; read"
    with Terminal(box, [*hosts.agent, "jobtrack", "run", "--ssh", "node", "--", "ssh", "-t", "node", remote]) as shown:
        shown.answer("name:", "you\n")
        shown.answer("hello you", CTRL_C)
        assert shown.exit_code() == 9


def test_a_login_on_a_terminal_is_unchanged_and_the_report_says_that_it_was_not_marked(box, hosts):
    hosts.start("node")
    with Terminal(box, [*hosts.agent, "jobtrack", "run", "--ssh", "node", "--", "ssh", "node"]) as shown:
        shown.answer("@node", "exit 5\n")
        assert shown.exit_code() == 5
    assert "prlimit" not in shown.screen
    assert "could not carry the mark" in shown.screen
    assert "Not known to be clean." in shown.screen


def test_input_that_no_shell_reads_gets_no_line_and_a_long_script_arrives_whole(box, hosts):
    hosts.start("node")
    script = "echo data | ssh -T -o RemoteCommand=cat node; (echo 'cksum <<E'; seq 29999; echo E) | ssh -T node"
    followed = hosts.run(script)
    assert followed.out == hosts.shell(script).out
    assert "could not carry the mark" in followed.err
    box.write("config", f"RemoteCommand cat\n{hosts.config.read_text()}")
    assert hosts.run("echo data | ssh -F config node").err.endswith("Not known to be clean.\n")


def test_transfers_and_forwards_work_and_record_nothing(box, hosts):
    node = hosts.start("node", with_jobtrack=False)
    box.write("file", os.urandom(100_000))
    result = hosts.run(f"""
        scp -S ssh file node:by-scp; scp -O -S ssh file node:by-old-scp; rsync file node:by-rsync
        echo 'put file by-sftp' | sftp -S ssh -b - node
        git init -q --bare {node.home}/repo; git clone -q node:repo clone
        git -C clone -c user.name=a -c user.email=a@b commit -q --allow-empty -m a; git -C clone push -q origin HEAD:b
        ssh -W 127.0.0.1:{node.port} node </dev/null >banner""")
    assert result.code == 0, result
    for name in ("by-scp", "by-old-scp", "by-rsync", "by-sftp"):
        assert (node.home / name).read_bytes() == (box.path / "file").read_bytes()
    assert (node.home / "repo/refs/heads/b").exists()
    assert (box.path / "banner").read_bytes().startswith(b"SSH-2.0")
    assert box.records("owns", box.output / ".jobtrack") == []


def test_a_host_that_does_not_match_gets_its_command_unchanged(box, hosts):
    hosts.start("forced", settings=['ForceCommand echo "$SSH_ORIGINAL_COMMAND"'])
    result = hosts.run("ssh forced deploy now", patterns="*,!forced")
    assert result.out == "deploy now\n"
    assert result.err == ""


def test_the_call_goes_ahead_when_nothing_can_be_written_down(box, hosts):
    hosts.start("node")
    result = hosts.run("touch $JOBTRACK_STATE_DIR/files/$JOBTRACK_RUN/ssh; ssh node echo hello")
    assert result.code == 0
    assert result.out == "hello\n"
    assert "not followed" in result.err


def test_a_bad_pattern_is_a_wrong_call_and_the_flag_wins_over_the_variable(box, hosts):
    refused = hosts.run("touch ran", patterns="", env={"JOBTRACK_SSH": "1"})
    assert refused.code == 2
    assert "names no ssh host" in refused.err
    assert not (box.path / "ran").exists()
    assert hosts.run("true", patterns="node", env={"JOBTRACK_SSH": "1"}).code == 0
