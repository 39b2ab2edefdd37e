"""What runs inside the user's job loads little, and nothing that can end anything."""

import sys

import pytest

from jobtrack.record import container_stand_in, ssh_stand_in, stand_in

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


def test_the_modules_that_a_captured_sbatch_loads(box, golden):
    folder = box.folder()
    box.write("bin/sbatch", "#!/bin/sh\necho Submitted batch job 12\n").chmod(0o755)
    box.write(f"{folder}/.jobtrack-capture", f"73f2cca94b00000\0{box.folder('out')}\0{box.folder('journals')}")
    box.write("out/jobs.txt", "11\n")
    command = [sys.executable, "-I", "-S", "-X", "importtime", stand_in.__file__, folder, "sbatch"]
    result = box.run(command, {"PATH": box.path / "bin"})
    loaded = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert (box.output / "jobs.txt").read_text() == "11\n12\n"
    golden.check("stand-in.txt", own_modules(loaded))
    assert not loaded & {"json", "re", "typing", "signal", "enum"}


def test_the_modules_that_a_followed_ssh_loads(box, golden):
    folder = box.folder("files/bin")
    box.write("bin/ssh", '#!/bin/sh\necho "$@"\n').chmod(0o755)
    box.write(f"{folder}/.jobtrack-capture", f"73f2cca94b00000\0{box.folder('out')}\0{box.folder('journals')}")
    box.write(f"{folder}/.jobtrack-hosts", "node\n")
    command = [sys.executable, "-I", "-S", "-X", "importtime", ssh_stand_in.__file__, folder, "ssh"]
    result = box.run([*command, "node", "make && sbatch job.sh"], {"PATH": box.path / "bin"})
    loaded = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert box.records("owns", box.path / "journals")[0]["id"] == "node"
    golden.check("ssh-stand-in.txt", own_modules(loaded))
    assert not loaded & {"json", "re", "typing", "signal", "enum"}


def test_the_modules_that_a_labelled_docker_run_loads(box, golden):
    folder = box.folder()
    box.write("bin/docker", '#!/bin/sh\necho "$@"\n').chmod(0o755)
    box.write(f"{folder}/.jobtrack-capture", f"73f2cca94b00000\0{box.folder('out')}\0{box.folder('journals')}")
    box.write(f"{folder}/docker", "")
    command = [
        sys.executable,
        "-I",
        "-S",
        "-X",
        "importtime",
        container_stand_in.__file__,
        folder,
        "docker",
        "run",
        "x",
    ]
    result = box.run(command, {"PATH": box.path / "bin"})
    loaded = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.out == "run --label=jobtrack.run=73f2cca94b00000 x\n"
    golden.check("container-stand-in.txt", own_modules(loaded))
    assert not loaded & {"json", "re", "typing", "signal", "enum"}
