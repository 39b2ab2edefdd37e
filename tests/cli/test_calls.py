"""Wrong calls, and help."""

import pytest
from click.testing import CliRunner

from jobtrack.cli import group


def test_wrong_calls_exit_2_and_name_the_cause(box):
    box.folder("out")
    for words, cause in [
        (("--grace", "-1"), "not a duration"),
        (("--deadline", "inf"), "not a duration"),
        (("--grace", "nan"), "not a duration"),
        (("--run", "abcdef12"), "no run has the ID"),
        (("--run", "abcdef12", "--all"), "exclude each other"),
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
