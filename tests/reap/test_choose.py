"""Which runs a reap takes."""

import shutil

import pytest

from tests.support.sandbox import JOB_SHELL, alive, gitlab
from tests.support.terminal import Terminal


def run_id(box, run):
    return next(one["id"] for one in box.jobtrack("status", "--json").json["runs"] if one["pid"] == run.pid("root"))


def test_by_hand_abandoned_runs_go_and_two_live_ones_need_a_choice(box):
    abandoned, first, second = (box.start_run("double_fork") for _ in range(3))
    abandoned.kill_root()

    result = box.jobtrack("reap")
    assert result.code == 2
    assert abandoned.left() == set()
    assert first.left()
    assert second.left()
    assert "--run" in result.out
    assert run_id(box, first)[:8] in result.out

    assert box.reap("--run", run_id(box, first)[:8]).code == 0
    assert first.left() == set()
    assert second.left()
    assert box.reap().code == 2
    assert second.left()
    assert box.reap("--yes").code == 0
    assert second.left() == set()


def test_all_takes_every_run_of_the_directory_and_no_other(box):
    runs = [box.start_run("double_fork"), box.start_run("double_fork", env=gitlab(1))]
    elsewhere = box.start_run("double_fork", env={"JOBTRACK_OUTPUT_DIR": box.folder()})
    assert box.reap("--all").code == 0
    assert [run.left() for run in runs] == [set(), set()]
    assert elsewhere.left()


def test_by_hand_a_ci_jobs_run_goes_only_once_its_shell_is_gone(box):
    run = box.start_run("double_fork", via=JOB_SHELL, env=gitlab(1))
    assert box.reap().code == 2
    assert run.left()
    run.kill_root()  # That is the job's shell. The recorded root lives on.
    assert box.reap().code == 0
    assert run.left() == set()
    assert not alive(run.pid("root"))


def test_without_a_directory_everything_needs_a_choice(box):
    box.env["JOBTRACK_OUTPUT_DIR"] = None
    run = box.start_run("double_fork")
    run.kill_root()
    assert box.reap().code == 2
    assert run.left()
    with Terminal(box, ["jobtrack", "reap"]) as terminal:
        terminal.answer("Reap these runs?", "n\n")
        assert terminal.exit_code() == 2
        assert run.left()
    with Terminal(box, ["jobtrack", "reap"]) as terminal:
        terminal.answer("Reap these runs?", "y\n")
        assert terminal.exit_code() == 0
        assert run.left() == set()
    assert box.files_apart_from_history() == []


def test_in_ci_the_state_directory_serves_when_the_checkout_is_erased(box):
    run = box.start_run("double_fork", env=gitlab(1))
    shutil.rmtree(box.output)
    assert box.reap(env=gitlab(1)).code == 0
    assert run.left() == set()
    assert not box.output.exists()


def test_in_ci_a_run_that_names_no_job_goes_only_once_it_is_seen_to_be_over(box):
    stripped = box.start_run("double_fork")
    elsewhere = box.start_run("double_fork", env={"JOBTRACK_OUTPUT_DIR": box.folder()})
    assert box.reap(env=gitlab(1)).code == 2
    assert stripped.left()
    stripped.kill_root(), elsewhere.kill_root()
    assert box.reap(env=gitlab(1)).code == 0
    assert stripped.left() == set()
    assert elsewhere.left()


def test_on_a_terminal_a_live_run_needs_a_yes_and_an_abandoned_one_does_not(box):
    abandoned, live = box.start_run("double_fork"), box.start_run("double_fork")
    abandoned.kill_root()
    with Terminal(box, ["jobtrack", "reap"]) as terminal:
        terminal.answer("Reap these runs?", "n\n")
        assert terminal.exit_code() == 2
    assert abandoned.left() == set()
    assert live.left()
    with Terminal(box, ["jobtrack", "reap"]) as terminal:
        terminal.answer("Reap these runs?", "y\n")
        assert terminal.exit_code() == 0
    assert live.left() == set()


@pytest.mark.parametrize(
    ("flags", "env"), [(["--all"], {}), (["--yes"], {}), ([], gitlab(1))], ids=["all", "yes", "CI"]
)
def test_on_a_terminal_nothing_is_asked_after_a_choice_or_in_ci(box, flags, env):
    live = box.start_run("double_fork", env=env)
    with Terminal(box, ["jobtrack", "reap", *flags], env) as terminal:
        assert terminal.exit_code() == 0
    assert live.left() == set()


def test_a_missing_directory_is_an_error_by_hand_and_nothing_recorded_in_ci(box):
    assert "does not exist" in box.jobtrack("reap").err
    assert box.jobtrack("reap").code == 2
    result = box.jobtrack("reap", env=gitlab(1))
    assert result.code == 0
    assert result.out == "Nothing was recorded.\n"


def test_bare_lines_are_left_while_another_ci_job_is_alive_in_the_directory(box):
    box.start_run(env=gitlab(2))
    bare = box.start_run(how="none")
    box.write("out/pytest.pid", f"{bare.process.pid}\n")
    box.write("out/jobs.txt", "12\n")
    result = box.reap(env=gitlab(1))
    assert result.code == 3
    assert alive(bare.process.pid)
    assert "GitLab job 2 is alive" in result.item(12, "job")["detail"]


def test_a_bare_pid_of_another_ci_job_is_left_and_this_jobs_is_taken(box):
    bare = box.start_run(how="none", env=gitlab(2))
    box.write("out/pytest.pid", f"{bare.process.pid}\n")
    assert box.reap(env=gitlab(1)).code == 3
    assert box.reap().code == 2
    assert alive(bare.process.pid)
    assert box.reap(env=gitlab(2)).code == 0
    assert not alive(bare.process.pid)


def nested_runs(box, count, env=""):
    inner = [box.workers() for _ in range(count)]
    script = "".join(f"{env} {' '.join(one.root_command('api', 'emptied_environment'))} &\n" for one in inner)
    outer = box.start_run("double_fork", env={"ROOT_SCRIPT": script})
    for one in inner:
        one.ready("root"), one.ready("emptied_environment")
    return outer, inner


def test_an_outer_run_takes_its_nested_runs_without_their_ledger(box):
    outer, (inner,) = nested_runs(box, 1, f"JOBTRACK_OUTPUT_DIR={box.folder()} JOBTRACK_STATE_DIR={box.folder()}")
    outer.kill_root()
    assert box.reap().code == 0
    assert outer.left() == set()
    assert inner.left() == set()


def test_a_nested_run_goes_without_its_parent_and_its_sibling(box):
    outer, (one, other) = nested_runs(box, 2)
    assert box.reap("--run", run_id(box, one)).code == 0
    assert one.left() == set()
    assert other.left()
    assert outer.left()
    assert box.reap().code == 0
    assert other.left() == set()
    assert outer.left() == set()


def test_an_untracked_tree_is_ended_only_after_a_yes(box):
    tree = box.start_run("plain_child", "setsid", "double_fork", how="none")
    refused = box.jobtrack("reap", "--pid", tree.process.pid)
    assert refused.code == 2
    assert len(tree.left()) == 3
    assert f"pid {tree.pid('setsid')}" in refused.err
    assert "--yes" in refused.err
    with Terminal(box, ["jobtrack", "reap", "--pid", tree.pid("setsid")]) as terminal:
        terminal.answer("End these processes?", "y\n")
        assert terminal.exit_code() == 0
        assert tree.left() == {"plain_child", "double_fork"}
    assert box.reap("--pid", tree.process.pid, "--yes").code == 0
    assert tree.left() == {"double_fork"}
