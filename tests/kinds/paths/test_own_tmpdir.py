"""`jobtrack run --tmp`."""

import stat
from pathlib import Path

import pytest

from tests.support.live_run import LiveRun
from tests.support.sandbox import gitlab

SHOW_AND_FILL = 'echo "$TMPDIR"; stat -c %a "$TMPDIR"; mktemp -d >/dev/null; mktemp >/dev/null'


@pytest.fixture(autouse=True)
def in_the_box(box):
    box.env["TMPDIR"] = box.folder("t")


def run(box, script, flags=("--tmp",), env=None):
    return box.jobtrack("run", *flags, "--", "bash", "-ec", script, env=env)


@pytest.mark.parametrize(("flags", "env"), [(["--tmp"], {}), ([], {"JOBTRACK_TMP": "1"})], ids=["flag", "variable"])
def test_the_run_gets_a_private_directory_that_goes_without_a_word(box, flags, env):
    result = run(box, f"{SHOW_AND_FILL}; exit 7", flags, env)
    tmpdir, mode = result.out.split()
    assert result.code == 7
    assert Path(tmpdir).parent == box.path / "t"
    assert int(mode, 8) == stat.S_IRWXU
    assert result.err == ""
    assert list((box.path / "t").iterdir()) == []


def test_without_the_flag_tmpdir_is_left_alone(box):
    assert run(box, SHOW_AND_FILL, flags=()).out.split()[0] == str(box.path / "t")
    assert len(list((box.path / "t").iterdir())) == 2


@pytest.mark.parametrize("given", ["x" * 100, "missing"])
def test_a_socket_fits_whatever_tmpdir_was(box, given):
    box.folder("x" * 100)
    bind = "import os, socket; socket.socket(socket.AF_UNIX).bind(os.environ['TMPDIR'] + '/' + 's' * 59)"
    result = run(box, f'echo "$TMPDIR"; python -c "{bind}"', env={"TMPDIR": box.path / given})
    assert result.code == 0, result
    assert not Path(result.out.strip()).exists()


def test_a_sweep_removes_that_of_a_killed_run(box):
    LiveRun(box, gitlab(1), [SHOW_AND_FILL], ["--tmp"]).abandon()
    (item,) = box.jobtrack("sweep", "--older-than=0", "--json").items("path")
    assert item["evidence"] == "the run's TMPDIR"
    assert list((box.path / "t").iterdir()) == []


def test_it_stays_while_something_spared_has_it(box):
    workers = box.workers()
    result = run(box, f"jobtrack spare -- {workers.script('plain_child')}")
    assert "kept for a later sweep: it is the TMPDIR of pid" in result.err
    assert len(list((box.path / "t").iterdir())) == 1

    box.jobtrack("reap", "--pid", workers.pid("plain_child"), "--yes")
    assert box.jobtrack("sweep", "--older-than=0", "--all").code == 0
    assert list((box.path / "t").iterdir()) == []


def test_a_nested_run_removes_only_its_own_and_neither_is_a_leak(box):
    result = run(box, 'touch "$TMPDIR/outer"; jobtrack run --tmp -- mktemp >/dev/null; ls "$TMPDIR"')
    assert result.out == "outer\n"
    assert list((box.path / "t").iterdir()) == []
    assert box.reap("--fail-on-leak").code == 0


def test_the_ledger_does_not_move_into_it(box):
    env = {"JOBTRACK_OUTPUT_DIR": None}
    result = run(box, "jobtrack defer -- touch undone", env=env)
    assert result.code == 0
    assert (box.path / "undone").exists()


def test_a_deferred_command_gets_it_and_keeps_it_until_it_has_succeeded(box):
    neighbours = box.write("t/cache-theirs", "")
    undo = """jobtrack defer -- sh -c 'test -e mended && rm "$TMPDIR"/cache-*'"""
    run(box, f'touch "$TMPDIR/cache-ours"; {undo}', env=gitlab(1))
    box.write("mended", "")
    assert box.reap(env=gitlab(1)).code == 0
    assert list((box.path / "t").iterdir()) == [neighbours]
