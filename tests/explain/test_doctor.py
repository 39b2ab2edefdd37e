"""jobtrack doctor."""

import pytest

from tests.support.sandbox import gitlab, refusing


def checks(box, **how):
    result = box.jobtrack("doctor", "--json", timeout=30, **how)
    found = {check["name"]: check for check in result.json["checks"] if check["status"] != "ok"}
    assert all(check["remedy"] for check in found.values())
    return result.code, {name: check["status"] for name, check in found.items()}


def test_a_healthy_machine_passes_and_is_left_as_it_was(box, slurm):
    assert checks(box) == (0, {})
    assert not any(path.is_file() for path in box.path.rglob("*"))


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"via": refusing("mark")}, (1, {"mark": "fail"})),
        ({"via": refusing("pidfds"), "env": gitlab(1)}, (0, {"pidfd": "warn", "script timeout": "warn"})),
        (
            {"env": gitlab(1, JOBTRACK_OUTPUT_DIR="/dev/null/x", RUNNER_SCRIPT_TIMEOUT="600")},
            (1, {"output directory": "fail", "script timeout": "warn"}),
        ),
        (
            {"env": gitlab(1, JOBTRACK_STATE_DIR="/dev/null/x", RUNNER_SCRIPT_TIMEOUT="1h5m", CI_JOB_TIMEOUT="3600")},
            (1, {"state directory": "fail", "deferred commands": "warn", "script timeout": "warn"}),
        ),
        ({"env": gitlab(1, RUNNER_SCRIPT_TIMEOUT="55m", CI_JOB_TIMEOUT="3600")}, (0, {})),
    ],
)
def test_each_fault_is_found_with_a_remedy(box, slurm, how, expected):
    code, faults = checks(box, **how)
    assert faults.pop("hook", None) == ("warn" if "env" in how else None)
    assert (code, faults) == expected


def test_a_frozen_controller_is_found_in_bounded_time(box, slurm):
    with slurm.frozen():
        assert checks(box) == (1, {"slurm": "fail"})
