"""A deferred command gets no other project's secrets, gives none away, and runs only as it was recorded."""

import os
import stat
import subprocess

import pytest

from tests.support.live_run import LiveRun
from tests.support.sandbox import gitlab

OURS, THEIRS = gitlab(1, KUBE_TOKEN="ours"), gitlab(2, CI_PROJECT_PATH="c/d", KUBE_TOKEN="theirs")
DUMP = "jobtrack defer -- sh -c 'env >environment'"
OTHER_USER = 12345


def abandon(box, *lines):
    LiveRun(box, OURS, lines).abandon()


def sweep(box, *flags):
    return box.jobtrack("sweep", "--older-than=0", "--json", *flags, env=THEIRS | {"JOBTRACK_OUTPUT_DIR": None})


def environment(box):
    return dict(line.split("=", 1) for line in (box.path / "environment").read_text().splitlines())


def test_the_runs_own_job_gives_its_environment_without_the_run(box):
    abandon(box, DUMP)
    assert box.reap(env=OURS).code == 0
    assert environment(box)["KUBE_TOKEN"] == "ours"
    assert "JOBTRACK_RUN" not in environment(box)


@pytest.mark.parametrize("words", ["sweep --older-than=0", "reap --all", "run --supersede=main -- true"])
def test_any_other_job_gives_a_minimal_one(box, words):
    LiveRun(box, OURS, [DUMP], ["--supersede=main"]).abandon()
    assert box.jobtrack(*words.split(), env=gitlab(2, KUBE_TOKEN="theirs")).code == 0
    assert set(environment(box)) <= {"PATH", "HOME", "USER", "LOGNAME", "LANG", "PWD", "_", "SHLVL"}
    assert environment(box)["HOME"] == str(box.path)


CHANGES = {
    "mv work old; cp -a old work": "its directory has been replaced",
    "rm -r work": "its directory is gone",
    "cp -a bin/undo new; mv new bin/undo": "its program has been replaced",
    "echo true >>bin/undo": "its program has been replaced",
    "cp work/manifest new; mv new work/manifest": "a file that it names has been replaced",
    "mv work/build old; mkdir work/build": "a file that it names has been replaced",
    "mv work/quoted old; mkdir work/quoted": "a file that it names has been replaced",
}


def test_a_sweep_refuses_what_has_been_replaced(box):
    folders = range(len(CHANGES))
    for folder in folders:
        box.write(f"{folder}/bin/undo", f"#!/bin/sh\ntouch {box.path}/ran\n").chmod(0o755)
        box.write(f"{folder}/work/manifest", "")
        box.folder(f"{folder}/work/build"), box.folder(f"{folder}/work/quoted")
    defer = "jobtrack defer -- ../bin/undo -f manifest build 'true; rm -r quoted/*'"
    abandon(box, *(f"(cd {folder}/work; {defer})" for folder in folders))
    for folder, change in enumerate(CHANGES):
        box.shell(f"cd {folder}; {change}")
    in_order = [record["id"] for record in box.records("owns")]

    foreseen, result = sweep(box, "--dry-run"), sweep(box)

    assert result.code == 1
    assert foreseen.outcomes("command") == dict.fromkeys(in_order, "planned")
    assert result.outcomes("command") == dict.fromkeys(in_order, "remains")
    for command, reason in zip(in_order, CHANGES.values(), strict=True):
        assert reason in foreseen.item(command)["detail"]
        assert reason in result.item(command)["detail"]
    assert not (box.path / "ran").exists()


def test_a_sweep_does_not_mind_the_files_that_the_run_or_its_commands_have_made_since(box):
    logging = [f"jobtrack defer -- sh -c 'cat made >>log; echo {word} >>log'" for word in ("first", "second")]
    abandon(box, *logging, "touch made")
    box.start_run(how="none")  # So that some time has passed.
    LiveRun(box, THEIRS, [])
    assert sweep(box).code == 0
    assert (box.path / "log").read_text() == "second\nfirst\n"


def test_a_command_that_names_a_spared_path_is_not_run(box):
    results, scratch = box.folder("build/results"), box.folder("scratch")
    sparing = "jobtrack record-path build/results; jobtrack spare --path build/results"
    abandon(box, "jobtrack defer -- rm -r build", "jobtrack defer -- rm -r scratch", sparing)
    result = box.reap(env=OURS)
    assert result.code == 0
    assert sorted(result.outcomes("command").values()) == ["ended", "spared"]
    assert results.exists()
    assert not scratch.exists()


THEIR_WORK = {
    "cd checkout": "works in its directory",
    "cd checkout/ci/build": "works in its directory",
    "echo result >checkout/ci/build/file": "has changed since",
    "mkdir checkout/ci/new": "has changed since",
    "jobtrack record-path checkout/ci/build": "has recorded a path that it names",
}


def test_a_sweep_waits_for_a_later_job_that_the_command_could_hit(box):
    build = box.write("checkout/ci/build/file", "").parent
    abandon(box, "(cd checkout/ci; jobtrack defer -- rm -rf build new)")
    for work, reason in THEIR_WORK.items():
        later = LiveRun(box, THEIRS, [work])
        result = sweep(box)
        assert result.code == 0
        assert reason in result.items("command", "spared")[0]["detail"], work
        assert build.exists()
        later.abandon()

    assert len(sweep(box).items("command", "ended")) == 1
    assert not build.exists()


@pytest.mark.parametrize("before", ["true", "jobtrack run -- true"])
def test_a_sweep_waits_also_for_an_older_job_that_has_no_run_just_now(box, before):
    checkout = box.folder("checkout")
    script = f"{before}; sh -c 'echo; read line'; exit"
    job = box.start(["bash", "-c", script], gitlab(3), cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    abandon(box, "(cd checkout; jobtrack defer -- touch ran)")
    assert "GitLab job 3, which is still going" in sweep(box).items("command", "spared")[0]["detail"]

    job.communicate(b"\n")
    assert sweep(box).code == 0
    assert (checkout / "ran").exists()


def test_a_sweep_waits_for_the_after_script_of_a_job_that_has_recorded_what_the_command_names(box):
    shared, job = box.folder("shared"), gitlab(f"7{os.getpid()}")
    abandon(box, f"cd /; jobtrack defer -- rm -r {shared}")
    LiveRun(box, job, ["jobtrack record-path shared"]).abandon()
    box.start(["sleep", "600"], job | {"CI_JOB_STATUS": "failed"})
    assert "has recorded a path" in box.jobtrack("sweep", "--include-recent").out
    assert shared.exists()


def test_the_sweeps_own_job_holds_a_command_up_and_a_dead_jobs_orphan_does_not(box):
    checkout = box.folder("checkout")
    abandon(box, "(cd checkout; jobtrack defer -- touch ran)")
    box.shell("setsid -f sleep 600 >/dev/null 2>&1", env=gitlab(3), cwd=checkout)
    assert box.shell("jobtrack sweep --older-than=0; exit $?", env=THEIRS, cwd=checkout).code == 0
    assert not (checkout / "ran").exists()
    assert box.shell("jobtrack sweep --older-than=0; exit $?", env=THEIRS, cwd=box.folder("other")).code == 0
    assert (checkout / "ran").exists()


def test_a_superseded_jobs_own_reap_leaves_the_checkout_to_the_new_job(box):
    build = box.folder("checkout/build")
    box.shell("jobtrack record-path build; jobtrack defer -- rm -rf made", env=OURS, cwd=build.parent)
    LiveRun(box, OURS, [], ["--supersede=main"])
    LiveRun(box, gitlab(2), ["cd checkout", "mkdir made"], ["--supersede=main"])
    assert box.reap(env=OURS).code == 0
    assert sorted(path.name for path in build.parent.iterdir()) == ["build", "made"]


def test_a_later_job_in_another_checkout_holds_no_command_up(box):
    box.folder("builds/0"), box.folder("builds/1")
    abandon(box, "(cd builds/0; jobtrack defer -- touch ../ran; cd /; jobtrack defer -- ls / /tmp)")
    LiveRun(box, THEIRS, ["cd builds/1"])
    assert len(sweep(box).items("command", "ended")) == 2


def test_a_run_undoes_the_one_that_it_supersedes_before_it_starts_in_the_same_checkout(box):
    checkout = box.folder("checkout")
    LiveRun(box, OURS, ["cd checkout", "jobtrack defer -- touch undone"], ["--supersede=main"])
    assert box.jobtrack("run", "--supersede=main", "--", "ls", "undone", env=gitlab(2), cwd=checkout).code == 0


def test_a_script_with_crlf_is_named_as_such(box):
    box.write("undo", b"#!/bin/sh\r\ntrue\r\n").chmod(0o755)
    box.jobtrack("defer", "--", "./undo", env=OURS)
    assert "CRLF" in box.reap(env=OURS).items("command", "remains")[0]["detail"]


def test_the_runs_own_job_may_have_replaced_its_program(box):
    box.write("undo", "#!/bin/sh\ntouch ran\n").chmod(0o755)
    abandon(box, "jobtrack defer -- ./undo", "cp undo new; mv new undo")
    assert box.reap(env=OURS).code == 0
    assert (box.path / "ran").exists()


def test_the_command_and_its_output_are_in_the_state_directory_alone_and_only_for_their_owner(box):
    box.shell("umask 0; jobtrack defer -- sh -c 'echo out\"\"spoken; false' hush-hush", env=OURS)
    box.reap("--junit=out/leaks.xml", env=OURS, via=["sh", "-c", 'umask 0; exec "$@"', "sh"])
    files = [path for folder in (box.output, box.state) for path in folder.rglob("*") if path.is_file()]
    telling = [path for path in files if b"hush-hush" in path.read_bytes() or b"outspoken" in path.read_bytes()]
    assert sorted(path.suffix for path in telling) == [".json", ".log"]
    assert all(path.is_relative_to(box.state) for path in telling)
    assert {stat.S_IMODE(path.stat().st_mode) for path in telling} == {0o600}


def test_another_jobs_log_shows_neither(box):
    abandon(box, "jobtrack defer -- sh -c 'echo out\"\"spoken; false' hush-hush")
    result = sweep(box)
    assert result.code == 1
    assert "hush-hush" not in result.out + box.jobtrack("status", env=THEIRS).out
    assert "outspoken" not in result.out


def test_the_jobs_secrets_are_masked_in_its_own_log(box):
    env = OURS | {"API_TOKEN": "s3cr3t-value"}
    box.jobtrack("defer", "--", "sh", "-c", "printf '\\033[2J%s' $API_TOKEN; false", "s3cr3t-value", env=env)
    result = box.jobtrack("reap", env=env)
    assert result.code == 1
    assert "s3cr3t" not in result.out
    assert "\x1b" not in result.out


def test_a_reap_without_the_state_directory_says_unknown(box):
    box.jobtrack("defer", "--", "touch", "ran", env=OURS)
    result = box.reap(env=OURS | {"JOBTRACK_STATE_DIR": box.folder()})
    assert result.code == 3
    assert len(result.items("command", "unknown")) == 1
    assert not (box.path / "ran").exists()

    assert box.reap(env=OURS).code == 0
    assert (box.path / "ran").exists()


def test_a_state_directory_inside_the_output_directory_is_refused(box):
    env = OURS | {"JOBTRACK_STATE_DIR": box.output / "state"}
    result = box.jobtrack("defer", "--", "true", env=env)
    assert result.code == 2
    assert "would become public" in result.err
    assert "`defer` cannot work" in box.jobtrack("doctor", env=env).out


def test_it_is_not_run_on_another_host_that_shares_the_state_directory(box):
    box.jobtrack("defer", "--", "touch", "ran", env=OURS)
    box.rewrite_journals(lambda one: one.get("place", {}).update(host="gpu99", boot="another", machine=1))
    assert box.reap(env=OURS).code == 3
    assert not (box.path / "ran").exists()


@pytest.mark.root
def test_root_does_not_run_another_users(box):
    box.path.chmod(0o777)
    box.jobtrack("defer", "--", "touch", "ran", env=OURS, user=OTHER_USER)
    assert box.reap(env=OURS).code == 3
    assert not (box.path / "ran").exists()

    assert box.reap(env=OURS, user=OTHER_USER).code == 0
    assert (box.path / "ran").stat().st_uid == OTHER_USER


def test_a_file_that_others_could_have_written_is_not_run(box):
    box.jobtrack("defer", "--", "touch", "ran", env=OURS)
    (stored,) = box.state.rglob("deferred/*.json")
    stored.chmod(0o666)
    assert box.reap(env=OURS).code == 3
    assert not (box.path / "ran").exists()
