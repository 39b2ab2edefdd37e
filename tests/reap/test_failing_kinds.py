"""With the real kinds: a failure in one stays there. The faults are planted, since they stand for bugs."""

import os
import subprocess
import sys

import pytest

from tests.support.sandbox import PROGRAMS, wait_until

CLASSES = {"process": "processes.kind import Processes", "job": "slurm.kind import SlurmJobs"}


def reap_with(box, patch, *flags):
    program = box.write("reap.py", f"{patch}\nfrom jobtrack import cli\ncli.main()")
    return box.run([sys.executable, program, "reap", "--json", *flags])


@pytest.mark.parametrize(("failing", "method"), [("process", "look"), ("process", "confirm"), ("job", "end")])
def test_an_exception_gives_3_the_other_kind_finishes_and_the_next_reap_does_the_rest(box, slurm, failing, method):
    run = box.start_run("double_fork", env={"ROOT_SCRIPT": f"jobtrack record-job {slurm.submit('--hold')}"})

    result = reap_with(box, f"from jobtrack.kinds.{CLASSES[failing]} as Kind\nKind.{method} = lambda *_: 1 / 0")

    assert result.code == 3
    assert "ZeroDivisionError" in result.err
    assert {item["kind"] for item in result.items(outcome="unknown")} == {failing}
    assert not (run.left() if failing == "job" else slurm.queue())
    assert len(box.journals()) == 1
    assert box.reap().code == 0
    assert run.left() == set()
    assert slurm.queue() == {}


@pytest.mark.root
@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs FUSE")
def test_a_process_that_has_had_sigkill_gets_no_other_signal_while_a_job_is_leaving(box, slurm):
    server = box.start([sys.executable, PROGRAMS / "unkillable.py", box.folder()], stdout=subprocess.PIPE)
    box.jobtrack("record-pid", int(server.stdout.readline()))
    job = slurm.submit(script=f"trap '' TERM; touch {box.path}/up; while :; do sleep 0.1; done")
    wait_until((box.path / "up").exists)
    box.jobtrack("record-job", job)
    noting_signals = (
        "import sys\n"
        "from jobtrack.linux import signals\n"
        "deliver = signals.deliver\n"
        "signals.deliver = lambda pid, fd, signum: (print(signum.name, file=sys.stderr), deliver(pid, fd, signum))"
    )

    result = reap_with(box, noting_signals, "--deadline", "6")

    assert result.code == 1
    assert result.err.split() == ["SIGTERM", "SIGCONT", "SIGSTOP", "SIGKILL"]
