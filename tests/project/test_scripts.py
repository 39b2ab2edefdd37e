"""The short form of the soak. test_transcripts.py runs the demo."""

import sys

import pytest

from tests.support.sandbox import CHECKOUT

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("slurm_installed")]


@pytest.mark.root
@pytest.mark.timeout(600)
@pytest.mark.parametrize("flags", [["--runs=10"], ["--runs=5", "--no-faults"]], ids=["faults", "no faults"])
def test_a_short_soak_breaks_no_promise(box, flags):
    soak = [sys.executable, "-m", "scripts.lib.soak", *flags, "--at-once=5", "--seed=61"]
    result = box.run(soak, cwd=CHECKOUT, timeout=550)
    assert result.code == 0, result
    assert result.out.endswith(" 0 violations\n"), result
    # The seed is chosen so that even five runs have these.
    for part in ("swept in login", "swept in after_script", "client without jobtrack", "job below a runner"):
        assert f"{part}: " in result.out
