"""Wrong calls, and help."""

import click
import pytest
from click.testing import CliRunner

from jobtrack.cli import group
from tests.support import manual


def test_wrong_calls_exit_2_and_name_the_cause(box):
    box.folder("out")
    for words, cause in [
        (("--grace", "-1"), "not a duration"),
        (("--deadline", "inf"), "not a duration"),
        (("--grace", "nan"), "not a duration"),
        (("--run", "abcdef12"), "no run has the ID"),
        (("--run", "abcdef12", "--all"), "exclude each other"),
        (("--all-users",), "sweep --all-users"),
        (("--pid", "1", "--yes"), "runs under"),
        (("--pid", "4194303", "--yes"), "no process"),
    ]:
        result = box.jobtrack("reap", *words)
        assert result.code == 2, result
        assert cause in result.err, result
    result = box.jobtrack("reap", env={"JOBTRACK_SLURM_TRIES": "many"})
    assert result.code == 2
    assert "JOBTRACK_SLURM_TRIES" in result.err


@pytest.mark.parametrize("command", group.list_commands(None))
def test_every_command_has_help(command):
    result = CliRunner().invoke(group, [command, "--help"], prog_name="jobtrack")
    assert result.exit_code == 0
    assert result.output.startswith(f"Usage: jobtrack {command}")


def test_only_a_duration_or_a_choice_is_replaced_by_a_second_value():
    commands = (group.get_command(None, name) for name in group.list_commands(None))
    flags = (one for command in commands for one in command.params if isinstance(one, click.Option) and not one.is_flag)
    assert {flag.type.name for flag in flags if not flag.multiple} == {"duration", "choice"}


def test_a_flag_for_one_thing_refuses_a_second_but_not_the_same_again(box):
    box.folder("a"), box.folder("b")
    for flag in ("-o", "--run", "--junit"):
        result = box.jobtrack("reap", flag, "a", flag, "b")
        assert (result.code, "takes one value" in result.err) == (2, True)
    assert box.jobtrack("reap", "-o", "a", "-o", "a", env={"JOBTRACK_JUNIT": "my leaks.xml"}).code == 0
    assert (box.path / "my leaks.xml").exists()


def test_every_process_that_is_named_is_spared_or_ended(box):
    kinds = ("plain_child", "setsid", "double_fork")
    run = box.start_run(*kinds)
    flags = [f"--pid={run.pid(kind)}" for kind in kinds[:2]]
    assert box.jobtrack("spare", "--pid=4194303", *flags).code == 2
    box.reap()
    assert run.left() == set(kinds[:2])
    assert box.reap(*flags, "--yes").code == 0
    assert run.left() == set()


def test_the_manuals_line_completes_commands_and_flags(box):
    (line,) = (text for _, text in manual.blocks("rolling-it-out.md", "bash") if "_COMPLETE" in text)
    ask = "COMP_WORDS=(jobtrack who --jo); COMP_CWORD=2; _jobtrack_completion jobtrack; echo ${COMPREPLY[@]}"
    assert box.shell(line + ask).out == "--job --jobs\n"
    assert "-o default" in box.shell(line + "complete -p jobtrack").out
