"""What runs inside the user's job loads nothing that can end anything, and no library but click."""

import pytest

from tests.support.sandbox import RUN

LIST_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
COMMAND = "sys.argv[1:] = {}; from jobtrack import cli; cli.main()"
PROGRAMS = {
    "tracker": "from jobtrack import JobTracker; JobTracker.record_pid(); JobTracker.record_job(1)",
    "record-job": COMMAND.format(["record-job", "12"]),
    "record-pid": "import os; " + COMMAND.format("['record-pid', str(os.getpid())]"),
}
NOT_FOR_RECORDING = {"jobtrack.reap", "jobtrack.linux.signals", "loguru", "psutil", "rich", "pynvml"}


@pytest.mark.parametrize("program", PROGRAMS)
def test_recording_loads_no_reaper(box, program):
    box.folder("out")
    loaded = set(box.python(LIST_MODULES + PROGRAMS[program]).err.split())
    assert box.journals()
    assert "jobtrack" in loaded
    assert not loaded & NOT_FOR_RECORDING


@pytest.mark.parametrize("call", ["sbatch job.sh", "ssh node 'make && sbatch job.sh'", "docker run x"])
def test_a_stand_in_loads_no_reaper(box, call):
    name = call.split()[0]
    box.write(f"bin/{name}", "#!/bin/sh\necho ran\n").chmod(0o755)
    script = f'sed -i "s/ -I -S / -I -S -X importtime /" "$(command -v {name})"; {call}'
    env = {"PATH": f"{box.path}/bin:{box.env['PATH']}", "JOBTRACK_SSH": "node", "JOBTRACK_CONTAINERS": "1"}
    result = box.run([*RUN, "sh", "-c", script], env | {"JOBTRACK_DEADLINE": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in result.err.splitlines() if line.startswith("import time")}
    assert result.out == "ran\n"
    assert "jobtrack" in loaded
    assert not loaded & NOT_FOR_RECORDING
