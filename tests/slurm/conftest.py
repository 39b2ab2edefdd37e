import importlib.util
import os
import shutil

import pytest

NO_PYSLURM = pytest.mark.skipif(
    not importlib.util.find_spec("pyslurm"), reason="pyslurm is not installed: it builds only against Slurm 25.11"
)


@pytest.fixture(params=["cli", pytest.param("pyslurm", marks=NO_PYSLURM)])
def backend(request, box):
    """The contract: every test that asks for this runs against both."""
    box.env["JOBTRACK_SLURM_BACKEND"] = request.param
    return request.param


@pytest.fixture
def wrapped(box):
    """Puts a script in front of one of Slurm's commands. In it, $real is the command."""

    def wrap(name, body):
        real = shutil.which(name, path=box.env["PATH"])
        box.write(f"bin/{name}", f"#!/bin/bash\nreal={real}\n{body}\n").chmod(0o755)
        box.env["PATH"] = f"{box.path}/bin{os.pathsep}{box.env['PATH']}"

    return wrap
