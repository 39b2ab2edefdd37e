"""The one folder that a run has on PATH."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

from tests.support.sandbox import CHECKOUT, NOBODY, RUN, wait_until
from tests.support.slurm import HELD

AS_NOBODY = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"


def stand_in(box, via=RUN, env=None):
    return Path(box.run([*via, "sh", "-c", "command -v sbatch"], env).out.strip())


def test_it_is_all_that_is_added_to_path_and_only_its_owner_can_write_it(box, slurm):
    flags = ["--containers", "--ssh=node"]
    result = box.run(["sh", "-c", 'umask 0; exec "$@"', "sh", "jobtrack", "run", *flags, "printenv", "PATH"])
    folder, _, rest = result.out.strip().partition(":")
    assert rest == box.env["PATH"]
    made = [path for path in (box.path / "local").rglob("*") if not path.is_symlink()]
    assert Path(folder, "sbatch").resolve() in made
    assert not [path for path in made if path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)]


def test_runs_share_the_scripts_unless_those_are_damaged(box, slurm):
    first, second = stand_in(box), stand_in(box)
    assert first != second
    assert first.resolve() == second.resolve()
    first.write_text("")
    assert "(submitted by this run)" in box.run([*RUN, "sh", "-c", f"sbatch {HELD}"]).err


@pytest.mark.root
def test_another_user_can_search_it_and_call_what_is_in_it(box, slurm):
    probe = "import subprocess\ntry: subprocess.run('no-such-smi')\nexcept FileNotFoundError: print('not found')"
    script = f"{AS_NOBODY} {sys.executable} {box.write('probe.py', probe)}; {AS_NOBODY} sbatch --version"
    result = box.shell(
        f"umask 077; jobtrack run -- sh -ec '{script}'", env={"PATH": f"{Path(sys.executable).parent}:/usr/bin"}
    )
    assert result.out.startswith("not found\nslurm"), result
    assert result.err == ""


def test_a_remembered_path_outlives_the_run_the_state_directory_and_jobtrack(box, slurm):
    shutil.copytree(CHECKOUT / "jobtrack", box.path / "lib/jobtrack")
    path = stand_in(box, env={"PYTHONPATH": box.path / "lib"})
    for gone in (box.output, box.state, box.path / "lib"):
        shutil.rmtree(gone)
        assert box.shell(f"{path} {HELD}").err == ""
    assert len(slurm.queue()) == 3
    assert not box.state.exists()


@pytest.mark.parametrize("via", [(), RUN], ids=["outside a run", "in another run"])
def test_a_path_that_another_job_has_remembered_gives_the_live_run_nothing(box, slurm, via):
    box.start([*RUN, "sh", "-c", "command -v sbatch >found.new; mv found.new found; exec sleep 600"])
    wait_until((box.path / "found").exists)
    (journal,) = box.journals()
    assert box.run([*via, "sh", "-c", f"$(cat found) {HELD}"]).code == 0
    assert [record for record in box.records_in(journal) if record["type"] == "job"] == []
    assert len(slurm.queue()) == (0 if via else 1)


@pytest.mark.parametrize("sibling", ["sbatch squeue --version", "srun ../bin/sinfo --version", "ssh ssh-keygen -?"])
def test_the_real_commands_siblings_are_beside_its_stand_in(box, slurm, sibling):
    name, call = sibling.split(" ", 1)
    command = ["sh", "-c", f'"$(dirname "$(command -v {name})")"/{call} 2>&1']
    assert box.run([*RUN, *command], {"JOBTRACK_SSH": "node"}).out == box.run(command).out != ""


def test_all_of_a_folder_of_slurms_own_is_beside_it_and_nothing_else_of_a_shared_one(box, slurm):
    for name in ("sbatch", "squeue"):
        (box.folder("opt") / name).symlink_to(shutil.which(name))
    box.write("opt/my jobs", '#!/bin/sh\necho "$0"\n').chmod(0o755)
    script = '"$(dirname "$(command -v sbatch)")/my jobs"; command -v env; command -v scp'
    result = box.run([*RUN, "sh", "-c", script], {"PATH": f"{box.path}/opt:{box.env['PATH']}"})
    assert result.out == f"{box.path}/opt/my jobs\n{shutil.which('env')}\n{shutil.which('scp')}\n"


@pytest.mark.parametrize("call", ["sbatch", "squeue"], ids=["a stand-in", "a sibling"])
def test_exported_shell_options_reach_the_real_command(box, call):
    for name in ("sbatch", "squeue"):
        box.write(f"site/{name}", "#!/bin/sh\nprintenv SHELLOPTS BASHOPTS\n").chmod(0o755)
    script = ["bash", "-c", f"set -eo pipefail; shopt -s nullglob; export SHELLOPTS BASHOPTS; {call} --version"]
    env = {"PATH": f"{box.path}/site:{box.env['PATH']}"}
    assert box.run([*RUN, *script], env).out == box.run(script, env).out != ""


def test_a_stand_in_that_is_put_in_the_real_commands_place_does_not_call_itself(box):
    real = box.write("site/sbatch", "#!/bin/sh\n")
    real.chmod(0o755)
    shutil.copy(stand_in(box, env={"PATH": f"{real.parent}:{box.env['PATH']}"}), real)
    result = box.run([real, "--version"])
    assert result.code == 127
    assert "jobtrack's stand-in" in result.err


def test_a_siblings_wrapper_that_searches_path_runs_once(box, slurm):
    wrapper = '#!/bin/bash\necho wrapper\nexec "$(type -aP squeue | sed -n 2p)" --version\n'
    box.write("site/squeue", wrapper).chmod(0o755)
    script = ["sh", "-c", "squeue | head -3"]
    env = {"PATH": f"{box.path}/site:{box.env['PATH']}"}
    assert box.run([*RUN, *script], env).out == box.run(script, env).out


def test_a_job_on_a_node_without_the_folder_has_its_jobs_captured_and_finds_the_siblings(box, slurm):
    script = f"""
        #!/bin/sh
        echo "$PATH" >path
        rm -r {box.path}/local/*
        "$(dirname "$(command -v sbatch)")/squeue" && setsid -w sbatch {HELD} && touch submitted
    """
    box.write("job.sh", script.lstrip("\n"))
    result = box.run([*RUN, "sh", "-c", "sbatch job.sh; until [ -e submitted ]; do sleep 0.05; done"])
    assert f"{box.path}/local" not in (box.path / "path").read_text()
    assert "cancelled" in result.err
    assert slurm.queue() == {}


@pytest.mark.root
def test_each_place_that_is_unfit_is_passed_over(box, slurm):
    spoiled_by = {
        "noexec": "mount -t tmpfs -o noexec none noexec",
        "read-only": "mount -t tmpfs -o ro none read-only",
        "not-sticky": "chmod 777 not-sticky",
        "anothers": f"{AS_NOBODY} mkdir anothers/jobtrack-0",
        "writable": "mkdir -m 777 writable/jobtrack-0",
        "link": "mkdir -m 755 elsewhere; ln -s ../elsewhere link/jobtrack-0",
    }
    places = os.pathsep.join([*(str(box.folder(name, 0o1777)) for name in spoiled_by), f"{box.path}/local"])
    via = ["unshare", "--mount", "sh", "-ec", "; ".join([*spoiled_by.values(), 'exec "$@"']), "sh", *RUN]
    assert stand_in(box, via, {"JOBTRACK_LOCAL_DIR": places}).is_relative_to(box.path / "local")


def test_with_no_fit_place_the_command_runs_and_its_session_finds_the_job(box, slurm):
    result = box.run([*RUN, "sh", "-c", f"sbatch {HELD}"], {"JOBTRACK_LOCAL_DIR": "/dev/null"})
    assert "Slurm jobs are not captured" in result.err
    assert slurm.queue() == {}
