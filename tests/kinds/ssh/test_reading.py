"""Command lines, remote commands, patterns and destinations, as people type them."""

import fnmatch
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtrack.base.errors import WrongCall
from jobtrack.kinds.ssh import calls
from jobtrack.kinds.ssh.calls import SshCall
from jobtrack.kinds.ssh.record import Route, host_of, is_route_id, route_to
from jobtrack.kinds.ssh.remote_command import RemoteCommand


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("node ls -l", "ls -l"),
        ("-xp2222 -l ci node -t -- ls -l", "ls -l"),
        ("-- node -t", "-t"),
        ("-l first second@node -l third true", "true"),
        ("second@node -o User=third true", "true"),
        ("-o 'User first' -oPort=7 ssh://second@node:8 true", "true"),
        ("ssh://a@node/", ""),
        ("-2 -a -x -l ci node 'a b' c", "a b c"),
    ],
)
def test_a_route_leads_where_ssh_itself_would_go(line, command):
    def settings(*words):
        printed = subprocess.check_output(["ssh", "-F", "/dev/null", "-G", "-T", *words], text=True)
        return [one for one in printed.splitlines() if one.split()[0] in ("user", "hostname", "port")]

    call = SshCall(shlex.split(line))
    stored = Route.from_text(Route.of_call(call, "/usr/bin/ssh").to_text())
    options = [word for letter, value in stored.options for word in (f"-{letter}", value) if word]
    assert call.remote_command == command
    assert settings(*options, "--", stored.host) == settings(*call.head)


@pytest.mark.parametrize(
    "line", ["", "-p", "-V", "-z node ls", "-N node", "-s node sftp", "-W a:1 node", "-O check node", "-G node"]
)
def test_calls_that_start_no_shell(line):
    assert not SshCall(line.split()).starts_a_shell


@given(st.lists(st.sampled_from(["-p", "-l", "-t", "--", "-", "a@b", "-o", "=", "ssh://", "", "-tt", "x y"])))
def test_no_word_of_a_call_is_lost(words):
    call = SshCall(words)
    assert [*call.head, *call.command] == words


def id_of(line):
    return Route.of_call(SshCall(shlex.split(line)), "/usr/bin/ssh").id


def test_a_routes_id_tells_connections_apart_and_shows_no_option():
    assert id_of("-x -tt -q -L 1:a:2 node ls") == "node"
    assert id_of("-l ci node") == id_of("ci@node") == "ci@node"
    ids = [id_of(f"{options} node") for options in ("-p 1", "-p 2", "-o ProxyCommand=secret", "-l 'a b'")]
    assert len(set(ids)) == len(ids)
    assert all(is_route_id(one) and host_of(one) == "node" and "secret" not in one for one in ids)


@pytest.mark.parametrize(
    ("text", "leaves_processes", "submissions"),
    [
        ("sbatch job.sh", False, 1),
        ("cd ~/w && module load slurm && X=1 /opt/bin/sbatch --wrap 'a; python b' 2>&1 | tee log", False, 1),
        ("bash -lc 'source env.sh; sbatch a; sbatch b'", False, 2),
        ('id=$(sbatch --parsable a) && echo "$(squeue -j $id)"', False, 1),
        ("sbatch <<'EOF'\n#!/bin/sh\npython train.py &\nEOF\n", False, 1),
        ("for n in 1 2; do sbatch a; done # and then python", False, 1),
        ("squeue --me -h | wc -l", False, 0),
        ("salloc --no-shell", False, 1),
        ("salloc python train.py", True, 1),
        ("srun --jobid=7 train", True, 0),
        ("sbatch a; python watch.py &", True, 1),
        ("sbatch $(python name.py)", True, 1),
        ("sbatch <<EOF\nx\nEOF\npython b", True, 1),
        ("echo sbatch", True, 0),
        ("tail -f log", True, 0),
        ("./submit.sh", True, 0),
        ("", True, 0),
        ("rsync --server -e.Lsfx . dir", False, 0),
        ("git-upload-pack '/a b'", False, 0),
        ("scp -r -t .", False, 0),
        ("rsync -a big/ other:", True, 0),
    ],
)
def test_what_a_remote_command_may_leave(text, leaves_processes, submissions):
    remote = RemoteCommand(text)
    assert remote.may_leave_processes == leaves_processes
    assert len(remote.submissions) == submissions


@given(st.lists(st.sampled_from([*"\\'\"`$()<>;&|#\n x", "sbatch", "sh -c ", "<<"])).map("".join))
def test_any_text_can_be_read_and_only_slurms_commands_spare_a_visit(text):
    assert RemoteCommand(text).may_leave_processes or "sbatch" in text


@given(st.text("ab*?", max_size=6), st.text("ab", min_size=1, max_size=6))
def test_wildcards_match_as_in_a_shell(pattern, host):
    assert calls.matches([pattern], "", host) == fnmatch.fnmatchcase(host, pattern)


@pytest.mark.parametrize(
    "typed",
    [
        ["login,gpu[08-10],ci@x*,!xy"],
        ["login", "gpu[08,09-10]", "ci@x*", "!xy"],
        ["\ufeff 'LOGIN', \"gpu[08-09, 10]\" ,\r\n\u201cci@x*\u201d\t!xy,"],
    ],
)
def test_patterns_as_people_type_them(typed):
    parsed = calls.parse_patterns(typed)
    tried = [("", "Login"), ("u", "gpu09"), ("", "gpu10"), ("ci", "x1"), ("", "gpu9"), ("u", "x1"), ("ci", "xy")]
    assert [calls.matches(parsed, *call) for call in tried] == [True] * 4 + [False] * 3


@pytest.mark.parametrize(
    "typed", ["1", "true", "!git", "a[", "a[3-1]", "a;b", "a:22", "-oX", "n[0-999999999]", "[0-99]" * 9]
)
def test_a_bad_pattern_is_refused(typed):
    with pytest.raises(WrongCall, match=r"ssh|ranges"):
        calls.parse_patterns([typed])


@pytest.mark.parametrize(("typed", "route_id"), [(" 'login'\r\n", "login"), ("ci@login", "ci@login"), ("::1", "::1")])
def test_a_destination_as_people_type_it(typed, route_id):
    assert route_to(typed).id == route_id


@pytest.mark.parametrize("typed", ["-oProxyCommand=x", "-p 22 login", "login:22", "a;b", "$(x)@h", "ssh://h:x", "u@"])
def test_a_destination_is_never_more_than_that(typed):
    with pytest.raises(WrongCall, match="USER@HOST"):
        route_to(typed)
