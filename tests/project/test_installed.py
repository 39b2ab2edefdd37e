"""The main job and the README's examples, from a copy that is installed outside the checkout."""

import shutil
import site
import sys

import pytest

import jobtrack
from tests.support import manual
from tests.support.sandbox import CHECKOUT


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_main_job_runs(box, slurm, source):
    project, venv = box.folder("project"), box.path / "venv"
    shutil.copytree(CHECKOUT / "jobtrack", project / "jobtrack", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, project)
    pip, offline = f"{sys.executable} -m pip --quiet", "--no-deps --no-index --no-build-isolation"
    if source == "wheel":
        prepare, requirement = f"{pip} wheel {offline} ./project", "jobtrack-*.whl"
    else:
        prepare = "(cd project; git init -q; git add .; git -c user.name=a -c user.email=a@example.org commit -qm a)"
        requirement = f"git+file://{project}"
    # The libraries come from this environment, but not its own jobtrack, so that the test needs no network.
    installed = box.shell(f"""
        {prepare}
        {sys.executable} -m venv --without-pip venv
        echo {site.getsitepackages()[0]} > $(echo venv/lib/*/site-packages)/libraries.pth
        {pip} --python venv/bin/python install {offline} --ignore-installed {requirement}
        rm -rf project
        venv/bin/python -c 'import jobtrack; print(jobtrack.__file__)'
    """)
    assert installed.code == 0, installed
    assert installed.out.startswith(str(venv)), installed
    box.write("venv/bin/pytest", f'#!/bin/sh\nexec {venv}/bin/python -m pytest "$@"\n').chmod(0o755)
    box.env["PATH"] = f"{venv}/bin:{box.env['PATH']}"
    assert box.run([venv / "bin/python", "-m", "jobtrack", "--version"]).out == f"jobtrack {jobtrack.__version__}\n"
    if source == "git URL":  # It has the same files.
        return

    script = "sbatch --hold --wrap true | jobtrack record-job -"
    run = box.start_run("double_fork", how="command", env={"ROOT_SCRIPT": script})
    run.kill_root()
    assert box.reap().code == 0
    assert run.left() == set()
    assert slurm.queue() == {}
    assert "(submitted by this run)" in box.jobtrack("run", "--", "sbatch", "--hold", "--wrap", "true").err

    examples = manual.Examples(box, slurm)
    for language, text in manual.blocks("README.md", "sh", "python"):
        examples.run(language, text)
