"""The demo, and the short form of the soak."""

import sys

import pytest

from tests.support.sandbox import CHECKOUT

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("slurm_installed")]


def test_the_demo_shows_leftovers_and_then_none(box):
    result = box.run([sys.executable, "-m", "scripts.lib.demo"], cwd=CHECKOUT)
    assert result.code == 0, result
    assert "jobtrack cancelled 2 Slurm jobs, killed 3 processes, and freed port" in result.out, result
    assert result.out.endswith("nothing\n"), result


@pytest.mark.root
@pytest.mark.timeout(600)
@pytest.mark.parametrize("flags", [["--runs=40"], ["--runs=20", "--no-faults"]], ids=["faults", "no faults"])
def test_a_short_soak_breaks_no_promise(box, flags):
    result = box.run([sys.executable, "-m", "scripts.lib.soak", *flags, "--at-once=5"], cwd=CHECKOUT, timeout=550)
    assert result.code == 0, result
    assert result.out.endswith(" 0 violations\n"), result
