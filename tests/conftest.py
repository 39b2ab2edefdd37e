import importlib
import importlib.util
import os
import pkgutil
import shutil
from pathlib import Path

import hypothesis
import pytest

import jobtrack
from tests.support import engine as private_engine
from tests.support import slurm as private_slurm
from tests.support import ssh_hosts
from tests.support.golden import Golden
from tests.support.gpus import Gpus, build_library
from tests.support.missing import cannot_run
from tests.support.sandbox import Sandbox

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

NO_PYSLURM = pytest.mark.skipif(
    not importlib.util.find_spec("pyslurm"), reason="pyslurm is not installed: it builds only against Slurm 25.11"
)
LOCAL_BACKENDS = ["cli", pytest.param("pyslurm", marks=NO_PYSLURM)]

# Root may read, signal and cancel everything, so only jobtrack's own checks protect a neighbour from it.
ALSO_AS_ROOT = [
    Path(__file__).parent / part
    for part in (
        "explain/test_who.py",
        "kinds/paths/test_removal.py",
        "kinds/processes/test_neighbours.py",
        "kinds/processes/test_other_claims.py",
        "kinds/processes/test_reused_pids.py",
        "kinds/processes/test_sparing.py",
    )
]


def pytest_sessionstart():
    """pytest compiles a plugin's modules in its own way, and the ordinary user cannot store the result.

    So root's pass does it once, for all the pytests that the tests start.
    """
    for module in pkgutil.walk_packages(jobtrack.__path__, "jobtrack."):
        if module.name != "jobtrack.__main__":
            importlib.import_module(module.name)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that need a real NVIDIA card")
    parser.addoption("--all-launchers", action="store_true", help="also test PyTorch, Dask and Apptainer")
    parser.addoption("--update-golden", action="store_true", help="write the golden files instead of comparing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"slurm", "own_slurm"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slurm)
        if any(map(item.path.is_relative_to, ALSO_AS_ROOT)):
            item.add_marker(pytest.mark.also_as_root)
        if item.get_closest_marker("gpu") and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real NVIDIA card: scripts/test-gpu"))
        if item.get_closest_marker("heavy_launcher") and not config.getoption("--all-launchers"):
            item.add_marker(pytest.mark.skip(reason="a heavy launcher: scripts/test --all-launchers"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.getuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def box():
    sandbox = Sandbox()
    yield sandbox
    sandbox.close()


@pytest.fixture
def golden(request):
    """The files are in the folder `golden` beside the test."""
    return Golden(request.path.with_name("golden"), request.config.getoption("--update-golden"))


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("cc"):
        cannot_run("the stand-in NVML needs a C compiler")
    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def gpus(box, nvml_library):
    return Gpus(box, nvml_library)


@pytest.fixture
def engine(box):
    """The box's docker, podman and Compose lead to it."""
    if reason := private_engine.missing():
        cannot_run(reason)
    return private_engine.Engine(box)


@pytest.fixture(scope="session")
def slurm_installed():
    if reason := private_slurm.missing():
        cannot_run(reason)


@pytest.fixture(scope="session")
def shared_cluster(slurm_installed):
    with private_slurm.Cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(shared_cluster, box):
    box.env["SLURM_CONF"] = str(shared_cluster.conf)
    yield shared_cluster
    box.close()
    shared_cluster.clear()


@pytest.fixture
def own_slurm(request, slurm_installed, box):
    """For a test that stops the controller, or needs other settings. Its clients give up after 2 s."""
    with private_slurm.Cluster(MessageTimeout=2, **getattr(request, "param", {})) as cluster:
        box.env["SLURM_CONF"] = str(cluster.conf)
        yield cluster
        box.close()


@pytest.fixture
def hosts(box):
    """The box's ssh leads to them, and to no other host."""
    if reason := ssh_hosts.missing():
        cannot_run(reason)
    return ssh_hosts.Hosts(box)


@pytest.fixture(params=LOCAL_BACKENDS)
def local_backend(request, box):
    box.env["JOBTRACK_SLURM_BACKEND"] = request.param


@pytest.fixture(params=[*LOCAL_BACKENDS, "ssh"])
def backend(request, box):
    """The contract: every test that asks for this runs against all three."""
    if request.param != "ssh":
        box.env["JOBTRACK_SLURM_BACKEND"] = request.param
    else:
        request.getfixturevalue("hosts").start("login", chatty=True)
        box.env["JOBTRACK_SLURM_HOST"] = "login"
    return request.param


@pytest.fixture
def wrapped(box):
    """Puts a script in front of one of Slurm's commands. In it, $real is the command."""

    def wrap(name, body):
        real = shutil.which(name, path=box.env["PATH"])
        box.write(f"bin/{name}", f"#!/bin/bash\nreal={real}\n{body}\n").chmod(0o755)
        box.env["PATH"] = f"{box.path}/bin{os.pathsep}{box.env['PATH']}"

    return wrap
