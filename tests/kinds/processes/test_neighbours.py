"""Nothing else is touched."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.sandbox import NOBODY, alive, gitlab, wait_until

KINDS = ("plain_child", "double_fork", "retitled")


def sleeping_python(box, **how):
    child = box.start(
        [sys.executable, "-c", "import time; print(flush=True); time.sleep(600)"], stdout=subprocess.PIPE, **how
    )
    child.stdout.readline()
    return child


def test_an_identical_run_in_another_directory_is_untouched(box):
    ours, theirs = box.start_run(*KINDS), box.start_run(*KINDS, env={"JOBTRACK_OUTPUT_DIR": box.folder()})
    assert box.reap().code == 0
    assert ours.left() == set()
    assert theirs.left() == set(KINDS)
    assert alive(theirs.process.pid)


def test_an_identical_run_of_another_ci_job_in_the_same_directory_is_only_mentioned(box):
    ours, theirs = box.start_run(*KINDS, env=gitlab(1)), box.start_run(*KINDS, env=gitlab(2))
    theirs.kill_root()
    result = box.jobtrack("reap", env=gitlab(1))
    assert result.code == 0
    assert ours.left() == set()
    assert theirs.left() == set(KINDS)
    assert "GitLab job 2" in result.out
    assert "Left alone: it belongs to another CI job." in result.out


def test_the_same_job_number_on_another_server_is_another_job(box):
    theirs = box.start_run("double_fork", env=gitlab(1, CI_SERVER_HOST="other.example"))
    assert box.reap(env=gitlab(1)).code == 0
    assert theirs.left() == {"double_fork"}


def test_a_lookalike_in_the_same_session_is_untouched(box):
    ours, theirs = box.workers(), box.workers()
    commands = (ours.root_command("api", "retitled"), theirs.root_command("none", "retitled"))
    box.start(["bash", "-c", " & ".join(map(" ".join, commands)) + "; wait"])
    for workers in (ours, theirs):
        workers.ready("retitled"), workers.ready("root")
    assert box.reap().code == 0
    assert ours.left() == set()
    assert theirs.left() == {"retitled"}


def test_the_variable_in_a_process_older_than_the_run_is_no_evidence(box):
    script = 'read id; JOBTRACK_RUN=$id exec sh -c "echo; exec sleep 600"'
    older = box.start(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    box.start_run()
    older.stdin.write(box.journals()[0].name[:15].encode() + b"\n")
    older.stdout.readline()
    assert box.reap().code == 0
    assert alive(older.pid)


@pytest.mark.root
def test_a_reused_pid_is_skipped_and_said_so(box):
    result = box.run(
        [
            *("unshare", "--pid", "--fork", "--mount-proc", "bash", "-c"),
            """sleep 600 & old=$!; jobtrack record-pid $old >&2; kill $old; wait $old
            echo $((old - 1)) > /proc/sys/kernel/ns_last_pid; sleep 600 & [ $! = $old ] || exit 9
            jobtrack reap --json && kill -0 $old""",
        ]
    )
    (item,) = result.items()
    assert result.code == 0
    assert item["outcome"] == "not_ours"
    assert item["detail"] == "the PID now belongs to a newer process"


def test_a_record_with_another_start_time_names_no_process(box):
    child = sleeping_python(box)
    box.jobtrack("record-pid", child.pid, via=())
    box.rewrite_journals(lambda record: record["root"].update(start=1))
    subprocess.run(["prlimit", f"--pid={child.pid}", "--locks=unlimited"], check=True)
    assert box.reap().item(child.pid)["outcome"] == "not_ours"
    assert alive(child.pid)


def test_rubbish_in_pytest_pid_signals_nothing(box):
    neighbour = sleeping_python(box)
    for content in ("0", "1", "-1", "-{pid}", "rubbish", "{pid}x", "{pid} 7", "{pid}.0", "9" * 30, "\0\xff"):
        box.write("out/pytest.pid", content.format(pid=neighbour.pid) + "\n")
        result = box.reap()
        assert result.code == 3, content
        assert alive(neighbour.pid), content
        assert result.items(outcome="unknown")[0]["id"].endswith("pytest.pid"), content


@pytest.mark.parametrize("form", ["{}", "\ufeff {} \r\n", '# pytest\n"{}"\n\n'])
def test_a_bare_pytest_pid_is_reaped_with_its_tree(box, form):
    run = box.start_run("plain_child", "setsid", how="none")
    box.write("out/pytest.pid", form.format(run.process.pid).encode())
    result = box.reap()
    assert result.code == 0
    assert run.left() == set()
    assert result.item(run.process.pid)["evidence"] == "pytest.pid"
    assert "could not be traced" in box.jobtrack("reap").out


def test_a_bare_pytest_pid_does_not_count_for_a_newer_process_or_another_program(box):
    python, sleep = sleeping_python(box), box.start(["sleep", "600"])
    path = box.write("out/pytest.pid", f"{python.pid}\n")
    os.utime(path, (0, path.stat().st_mtime - 60))
    assert box.reap().item(python.pid)["outcome"] == "not_ours"
    path.write_text(f"{sleep.pid}\n")
    assert box.reap().item(sleep.pid)["outcome"] == "not_ours"
    assert alive(python.pid)
    assert alive(sleep.pid)


@pytest.mark.root
def test_records_speak_only_for_their_owner_when_root_reaps(box):
    roots = box.start_run("double_fork")
    shutil.rmtree(box.state)
    other_user = 12345  # Not nobody, who owns root's own files on NFS with root_squash.
    for path in (*box.journals(box.output / ".jobtrack"), box.output / "pytest.pid"):
        os.chown(path, other_user, other_user)
    assert box.reap("--all").item(roots.process.pid)["outcome"] == "not_ours"
    shutil.rmtree(box.output / ".jobtrack")
    assert box.reap("--all").item(roots.process.pid)["outcome"] == "not_ours"
    assert roots.left() == {"double_fork"}
    assert alive(roots.process.pid)


@pytest.mark.root
def test_root_reaps_a_users_run_and_another_user_is_told_to_leave_it(box):
    box.folder("out")
    run = box.start_run("non_dumpable", user=NOBODY, env={"JOBTRACK_STATE_DIR": box.folder() / "state"})
    stranger = box.reap(user=12345, env={"JOBTRACK_STATE_DIR": box.folder()})
    assert stranger.code == 3
    assert run.left() == {"non_dumpable"}
    assert box.reap().code == 0
    assert run.left() == set()


@pytest.mark.root
def test_a_child_that_became_another_user_is_reported_and_not_signalled(box):
    other = box.workers()
    drop = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups {' '.join(other.command('double_fork'))}"
    box.start_run(env={"ROOT_SCRIPT": drop})
    result = box.reap() if other.ready("double_fork") else None
    assert result.code == 1
    assert result.item(other.pid("double_fork"))["outcome"] == "remains"
    assert other.left() == {"double_fork"}


def test_the_reaper_spares_its_ancestors_and_its_pipeline(box):
    workers = box.workers()
    result = box.shell(f"""
        jobtrack record-pid $$ >&2
        {workers.script("double_fork")}
        jobtrack reap --json | cat | cat
        echo survived >&2
    """)
    assert result.code == 0
    assert workers.left() == set()
    assert "survived" in result.err
    assert len(result.items(outcome="spared")) == 3
    assert box.journals(), "the root lives on, so the run is not finished"


def test_a_run_on_another_host_is_unknown_by_name(box):
    run = box.start_run("double_fork")
    box.rewrite_journals(lambda record: record["place"].update(host="gpu07"))
    result = box.reap()
    assert result.code == 3
    assert run.left() == {"double_fork"}
    assert "gpu07" in result.item(run.process.pid)["detail"]


@pytest.mark.root
def test_a_restarted_container_has_no_processes_and_a_neighbouring_one_is_unknown(box):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", '"$@"; exit $?', "bash"]
    run = box.start_run("double_fork", via=container, env=gitlab(1))
    assert box.reap("--all", via=container).code == 3
    assert run.left() == {"double_fork"}
    run.kill_root()
    wait_until(lambda: not run.left())
    result = box.reap(via=container, env=gitlab(1))
    assert result.code == 0
    assert result.items()[0]["detail"] == "its container has been restarted since"


@pytest.mark.root
def test_a_proc_of_another_namespace_is_refused(box):
    run = box.start_run("double_fork")
    result = box.jobtrack("reap", via=["unshare", "--pid", "--fork"])
    assert result.code == 3
    assert run.left() == {"double_fork"}
    assert "/proc is not mounted for this PID namespace" in result.err


@pytest.mark.root
def test_a_run_in_a_pid_namespace_inside_this_one_is_reaped_by_its_mark(box):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", '"$@"; sleep 600', "bash"]
    run = box.start_run("double_fork", via=container)
    assert box.reap().code == 0
    assert run.left() == set()
    assert alive(run.process.pid)
