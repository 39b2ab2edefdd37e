"""The manual's transcript of a hang is that of a real torchrun."""

import shutil

import pytest

from tests.launchers.table import PROGRAMS, cases
from tests.support import manual

COMMAND = "jobtrack run --idle-timeout 30s -- pytest -q >/dev/null"
TEST = """
    import subprocess

    def test_train():
        subprocess.run(["torchrun", "--standalone", "--nproc-per-node=4", "train.py"], check=True)
"""


def without_torchs_own(report):
    """Its frames differ between releases, and so do the ports that gloo opens."""
    return [line for line in manual.shape(report) if "torch/" not in line and " ports " not in line]


@pytest.mark.parametrize("launcher", cases("torchrun"), indirect=True)
def test_one_rank_skips_a_collective(new_node, launcher):
    node = new_node()
    shutil.copy(PROGRAMS / "skips_a_collective.py", node.box.path / "train.py")
    node.box.write("test_train.py", TEST)
    result = node.box.run([*node.enter, "sh", "-c", COMMAND], {"PYTEST_PLUGINS": "jobtrack.pytest_plugin"})
    assert result.code == 124, result
    shown = manual.transcripts("hangs.md")[f"$ {COMMAND}"]
    assert without_torchs_own(result.err.replace("localhost", "gpu07")) == without_torchs_own(shown)
