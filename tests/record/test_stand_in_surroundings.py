"""A stand-in beside a site's own wrapper, and when its files are gone."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import jobtrack
from tests.support.sandbox import RUN
from tests.support.slurm import HELD

REAL = shutil.which("sbatch")
# How a wrapper in the folder `site` finds the real command.
SEARCHES = {
    "first outside its folder": 'for real in $(type -aP sbatch); do [[ $real == */site/* ]] || break; done; "$real"',
    "second on PATH": '"$(type -aP sbatch | sed -n 2p)"',
    "without its folder": 'PATH=${PATH/"${0%/*}:"/} exec sbatch',
    "absolute path": REAL,
}


def install_wrapper(box, search, first_line="#!/bin/bash"):
    count = 'echo >> calls; [ "$(wc -l < calls)" -lt 5 ] || exit 70'
    box.write("site/sbatch", f'{first_line}\n{count}\n{search} --comment=site "$@"\n').chmod(0o755)
    return f"{box.path}/site"


def calls_of_wrapper(box):
    return len((box.path / "calls").read_text().splitlines())


@pytest.mark.parametrize(("search", "depth"), [*((search, 1) for search in SEARCHES), ("second on PATH", 2)])
def test_a_sites_wrapper_runs_once_and_its_job_is_captured(box, slurm, search, depth):
    path = f"{install_wrapper(box, SEARCHES[search])}:{box.env['PATH']}"
    result = box.run([*RUN * depth, "bash", "-ec", f"sbatch {HELD}; squeue -h -o %k"], {"PATH": path})
    assert result.code == 0, result
    assert calls_of_wrapper(box) == 1
    assert result.out.endswith("\nsite\n")
    assert "(submitted by this run)" in result.err
    assert slurm.queue() == {}


@pytest.mark.parametrize("search", SEARCHES)
def test_a_wrapper_that_the_job_puts_in_front_runs_once(box, slurm, search):
    folder = install_wrapper(box, SEARCHES[search])
    result = box.run([*RUN, "bash", "-ec", f"PATH={folder}:$PATH; sbatch {HELD}"])
    assert result.code == 0, result
    assert calls_of_wrapper(box) == 1
    assert slurm.queue() == {}


def test_a_wrapper_without_a_first_line_runs_as_from_a_shell(box, slurm):
    path = f"{install_wrapper(box, REAL, first_line='')}:{box.env['PATH']}"
    assert "(submitted by this run)" in box.run([*RUN, "sh", "-c", f"sbatch {HELD}"], {"PATH": path}).err


@pytest.mark.parametrize("with_wrapper", [False, True], ids=["alone", "with a wrapper"])
@pytest.mark.parametrize("output", [{}, {"JOBTRACK_OUTPUT_DIR": None}], ids=["output directory", "none"])
def test_a_shell_that_remembers_sbatch_can_call_it_after_the_state_directory_was_erased(
    box, slurm, output, with_wrapper
):
    if with_wrapper:
        box.env["PATH"] = f"{install_wrapper(box, SEARCHES['first outside its folder'])}:{box.env['PATH']}"
    script = f"sbatch --parsable {HELD}; rm -r {box.state}; sbatch --parsable {HELD}"
    result = box.run([*RUN, "bash", "-ec", script], output)
    before, _ = result.out.split()
    assert result.code == 0, result
    assert list(slurm.queue()) == ([before] if output else [])
    assert ("was erased during the run" in result.err) == bool(output)
    assert ("Clean." in result.err) != bool(output)


def test_a_stand_in_that_was_looked_up_can_be_called_without_a_path(box, slurm):
    """As where Slurm is installed under /opt."""
    box.write("opt/sbatch", f'#!/bin/sh\necho from opt; exec {REAL} "$@"\n').chmod(0o755)
    code = f"""
import os, shutil, subprocess
subprocess.check_call([shutil.which("sbatch"), *"{HELD}".split()], env={{"SLURM_CONF": os.environ["SLURM_CONF"]}})
"""
    result = box.run([*RUN, sys.executable, "-c", code], {"PATH": f"{box.path}/opt:{box.env['PATH']}"})
    assert result.out.startswith("from opt\n")
    assert "(submitted by this run)" in result.err


LINK = 'mkdir bin; ln -s "$(command -v sbatch)" bin'


@pytest.mark.parametrize("call", ["bin/sbatch", "PATH=$PWD/bin sbatch", "PATH=$PWD/bin:$PATH sbatch"])
def test_a_link_to_what_the_job_has_found_as_sbatch_works(box, slurm, call):
    result = box.run([*RUN, "bash", "-ec", f"{LINK}; {call} {HELD}; true"])
    assert result.code == 0, result
    assert "(submitted by this run)" in result.err


@pytest.mark.parametrize(("via", "jobs_left"), [((), 1), (RUN, 0)], ids=["outside a run", "in a later run"])
def test_such_a_link_still_works_when_its_run_is_over(box, slurm, via, jobs_left):
    box.run([*RUN, "bash", "-ec", LINK])
    result = box.run([*via, "bash", "-ec", f"sbatch {HELD}"], {"PATH": f"{box.path}/bin:{box.env['PATH']}"})
    assert result.code == 0, result
    assert len(slurm.queue()) == jobs_left


def test_a_command_can_replace_itself_with_an_sbatch_that_it_has_looked_up(box, slurm):
    result = box.run([*RUN, "bash", "-c", f'found=$(command -v sbatch); PATH=/nowhere exec "$found" {HELD}'])
    assert result.code == 0, result
    assert slurm.queue() == {}


def test_the_command_gets_the_environment_that_it_would_have_got(box, slurm):
    box.write("opt/sbatch", "#!/bin/sh\nenv | grep -v -e ^JOBTRACK_RUN= -e ^_= | sort\n").chmod(0o755)
    env = {"PATH": f"{box.path}/opt::{box.env['PATH']}:"}
    command = ["bash", "-c", "sbatch; true"]
    assert box.run([*RUN, *command], env).out == box.run(command, env).out


def test_a_jobtrack_inside_the_checkout_may_be_deleted_with_it(box, slurm):
    checkout = box.folder("checkout")
    shutil.copytree(Path(jobtrack.__file__).parent, checkout / "jobtrack")
    script = f"sbatch {HELD}; mv jobtrack gone; sbatch {HELD}; mv gone jobtrack"
    result = box.run([sys.executable, "-m", "jobtrack", "run", "--", "bash", "-ec", script], cwd=checkout)
    assert result.code == 0, result
    assert slurm.queue() == {}


@pytest.mark.root
def test_at_the_limit_on_processes_a_stand_in_becomes_its_command(box, slurm):
    box.write("opt/sbatch", "#!/bin/sh\necho ran\n").chmod(0o755)
    env = {"PATH": f"{box.path}/opt{os.pathsep}{box.env['PATH']}", "JOBTRACK_STATE_DIR": box.folder()}
    box.folder("out")
    assert box.run([*RUN, "prlimit", "--nproc=1", "sbatch"], env, user=23456).out == "ran\n"
