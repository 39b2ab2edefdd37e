"""What runs inside the user's job loads little, and nothing that can end anything."""

import pytest

from tests.support.sandbox import RUN

LIST_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
COMMAND = "sys.argv[1:] = {}; from jobtrack.cli import run_command; run_command()"
PROGRAMS = {
    "tracker": "from jobtrack import JobTracker; JobTracker.record_pid(); JobTracker.record_job(1)",
    "record-job": COMMAND.format(["record-job", "12"]),
    "record-pid": "import os; " + COMMAND.format("['record-pid', str(os.getpid())]"),
    "empty-reap": COMMAND.format(["reap"]),
}


def own_modules(loaded):
    return "".join(f"{name}\n" for name in sorted(loaded) if name.startswith("jobtrack"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_modules_that_are_loaded(box, golden, program):
    box.folder("out")
    loaded = set(box.python(LIST_MODULES + PROGRAMS[program]).err.split())
    golden.check(f"{program}.txt", own_modules(loaded))
    assert not loaded & {"loguru", "psutil", "rich", "pynvml", "subprocess"}


@pytest.mark.parametrize("call", ["sbatch job.sh", "ssh node 'make && sbatch job.sh'", "docker run x"])
def test_a_stand_in_loads_nothing_that_can_end_anything(box, call):
    name = call.split()[0]
    box.write(f"bin/{name}", "#!/bin/sh\necho ran\n").chmod(0o755)
    script = f'sed -i "s/ -I -S / -I -S -X importtime /" "$(command -v {name})"; {call}'
    env = {"PATH": f"{box.path}/bin:{box.env['PATH']}", "JOBTRACK_SSH": "node", "JOBTRACK_CONTAINERS": "1"}
    result = box.run([*RUN, "sh", "-c", script], env | {"JOBTRACK_DEADLINE": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in result.err.splitlines() if line.startswith("import time")}
    assert result.out == "ran\n"
    assert "jobtrack.record.stand_in_ledger" in loaded
    assert not [module for module in loaded if module.startswith(("jobtrack.reap", "jobtrack.kinds"))]
    assert "jobtrack.linux.signals" not in loaded
