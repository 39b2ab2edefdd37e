"""A recorded path goes if it is still the same file, and nothing else goes with it."""

import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

from tests.support.sandbox import CHECKOUT, gitlab, refusing

OURS, THEIRS = gitlab(1), gitlab(2)
OTHER_USER = 12345


def record(box, *paths, env=OURS, **how):
    result = box.jobtrack("record-path", "--", *paths, env=env, **how)
    assert result.code == 0, result
    return result


def with_mounts(box, script):
    """Runs the script in a mount namespace of its own. It ends with a reap."""
    result = box.run(["unshare", "--mount", "bash", "-ec", f"{script}\njobtrack reap --json"], OURS)
    assert result.out, result
    return result


def test_a_file_and_a_tree_go_and_what_stands_beside_them_stays(box):
    lock, tree, beside = box.write("gpu.lock", ""), box.write("tree/a/b/c", "").parents[2], box.write("tree2/a", "")
    record(box, "gpu.lock", "tree/")
    result = box.reap(env=OURS)
    assert result.code == 0
    assert result.outcomes("path") == {str(lock): "ended", str(tree): "ended"}
    assert not lock.exists()
    assert not tree.exists()
    assert beside.exists()
    assert box.journals() == []


def test_status_a_dry_run_and_junit_show_it(box):
    folder = box.folder("scratch")
    record(box, folder)
    assert f"holds  path {folder}" in box.jobtrack("status", env=OURS).out
    assert box.reap("--dry-run", env=OURS).outcomes("path") == {str(folder): "planned"}
    assert folder.exists()

    assert box.reap("--junit=leaks.xml", "--fail-on-leak", env=OURS).code == 1
    (failed,) = ElementTree.parse(box.path / "leaks.xml").iterfind(".//testcase[failure]")
    assert str(folder) in failed.get("name")


def test_any_name_is_only_a_name(box):
    names, beside = ["-rf", "a b", "new\nline", "*", "\udcff", "\x1b[31m", "é"], box.write("work/other", "")
    for name in names:
        box.write(f"work/{name}", "")
    record(box, *names, cwd=beside.parent)
    result = box.jobtrack("reap", env=OURS)
    assert result.code == 0
    assert "\x1b" not in result.out
    assert list(beside.parent.iterdir()) == [beside]


@pytest.mark.parametrize("make", ["touch", "mkdir"])
def test_a_later_file_with_the_same_name_stays_though_its_inode_number_is_reused(box, make):
    box.shell(f"{make} thing; jobtrack record-path thing; rm -r thing; {make} thing", env=OURS)
    result = box.reap(env=OURS)
    assert result.code == 0
    assert result.outcomes("path") == {str(box.path / "thing"): "not_ours"}
    assert (box.path / "thing").exists()


def test_a_name_that_was_recorded_again_goes(box):
    box.shell("for _ in 1 2; do rm -f thing; touch thing; jobtrack record-path thing; done", env=OURS)
    assert box.reap(env=OURS).outcomes("path") == {str(box.path / "thing"): "ended"}


def test_without_a_birth_time_or_a_generation_it_is_kept_and_named(box):
    folder, old_system = box.folder("scratch"), refusing("file-identity")
    assert "will be named and not removed" in record(box, folder, via=old_system).err
    result = box.reap(env=OURS, via=old_system)
    assert result.code == 0
    assert result.item(folder)["outcome"] == "spared"
    assert "no birth time" in result.item(folder)["detail"]
    assert folder.exists()
    assert "keeps no birth time" in box.jobtrack("doctor", via=old_system).out


@pytest.mark.parametrize("given", ["link", "link/"])
def test_a_recorded_link_goes_and_its_target_stays(box, given):
    kept = box.write("data/kept", "")
    (box.path / "link").symlink_to("data")
    record(box, given)
    assert box.reap(env=OURS).code == 0
    assert not (box.path / "link").is_symlink()
    assert kept.exists()


def test_a_link_in_the_tree_is_not_followed(box):
    kept, tree = box.write("data/kept", ""), box.folder("tree")
    (tree / "to_folder").symlink_to(kept.parent)
    (tree / "to_file").symlink_to(kept)
    record(box, tree)
    assert box.reap(env=OURS).code == 0
    assert not tree.exists()
    assert kept.exists()


@pytest.mark.parametrize("swap", ["mv a/b moved; ln -s ../moved a/b", "mv a moved; ln -s moved a"])
def test_a_part_of_the_path_that_has_become_a_link_is_not_followed(box, swap):
    box.write("a/b/kept", "")
    record(box, "a/b")
    box.shell(swap)
    assert box.reap(env=OURS).code == 0
    assert (box.path / "a/b/kept").exists()


def test_read_only_and_deep_directories_go(box):
    box.write("tree/module/source.go", "")
    box.python("import os\nos.chdir('tree')\nfor _ in range(200): os.mkdir('deep'); os.chdir('deep')")
    box.shell("mkfifo tree/pipe; chmod 0 tree/module; chmod a-w tree")
    record(box, "tree")
    assert box.reap(env=OURS).code == 0
    assert not (box.path / "tree").exists()


@pytest.mark.parametrize("descriptors", [100, 4096])
def test_a_tree_that_is_too_deep_remains_and_the_rest_goes(box, descriptors):
    loose, other = box.write("tree/loose", ""), box.write("other", "")
    box.python("import os\nos.chdir('tree')\nfor _ in range(600): os.mkdir('deep'); os.chdir('deep')")
    record(box, "tree", "other")
    result = box.reap(env=OURS, via=["prlimit", f"--nofile={descriptors}"])
    assert result.outcomes("path") == {str(loose.parent): "remains", str(other): "ended"}
    assert not loose.exists()


@pytest.mark.root
@pytest.mark.parametrize("mount", ["mount --bind data tree/mounted", "mount -t tmpfs none tree/mounted"])
def test_a_mount_in_the_tree_is_not_crossed(box, mount):
    box.write("tree/loose", "")
    script = f"""
        mkdir data tree/mounted; jobtrack record-path tree; {mount}; touch tree/mounted/kept
        trap 'ls tree/mounted >listed' EXIT
    """
    result = with_mounts(box, script)
    assert result.code == 1
    assert "mounted: a file system is mounted there" in result.item(box.path / "tree")["detail"]
    assert (box.path / "listed").read_text() == "kept\n"
    assert not (box.path / "tree/loose").exists()


@pytest.mark.root
def test_a_path_that_has_been_mounted_over_waits_for_a_sweep(box):
    folder, kept = box.folder("scratch"), box.write("data/kept", "")
    result = with_mounts(box, "jobtrack record-path scratch; mount --bind data scratch")
    assert result.item(folder)["outcome"] == "spared"
    assert box.jobtrack("sweep", "--older-than=0", "--all").code == 0
    assert not folder.exists()
    assert kept.exists()


@pytest.mark.root
def test_a_path_in_another_mount_namespace_is_unknown(box):
    private = box.folder("private")
    script = "mount -t tmpfs none private; touch private/file; jobtrack record-path private/file; echo; sleep 600"
    holder = box.start(["unshare", "--mount", "sh", "-ec", script], OURS, stdout=subprocess.PIPE)
    holder.stdout.readline()
    result = box.reap(env=OURS)
    assert result.code == 3
    assert "another mount namespace" in result.item(private / "file")["detail"]


@pytest.mark.root
def test_what_cannot_be_removed_remains_and_the_next_reap_tries_again(box):
    box.path.chmod(0o777)
    box.shell("mkdir tree; touch tree/loose; jobtrack record-path tree", env=OURS, user=OTHER_USER)
    roots = box.write("tree/roots/file", "")
    result = box.reap(env=OURS, user=OTHER_USER)
    assert result.code == 1
    assert "roots/file: Permission denied" in result.item(box.path / "tree")["detail"]
    assert not (box.path / "tree/loose").exists()

    roots.unlink()
    assert box.reap(env=OURS, user=OTHER_USER).outcomes("path") == {str(box.path / "tree"): "ended"}


@pytest.mark.root
def test_root_removes_nothing_on_the_word_of_another_users_journal(box):
    box.path.chmod(0o777)
    roots = box.write("roots", "")
    record(box, roots, user=OTHER_USER)
    result = box.reap(env=OURS | {"JOBTRACK_STATE_DIR": box.folder()})
    assert result.code == 3
    assert "reap as that user" in result.item(roots)["detail"]
    assert roots.exists()


def test_a_path_of_another_host_is_unknown(box):
    folder = box.folder("scratch")
    record(box, folder)
    box.rewrite_journals(lambda one: one.get("place", {}).update(host="gpu99", boot="another", machine=1))
    assert box.reap(env=OURS).code == 3
    assert folder.exists()


NEVER_RECORDED = {
    "/": "the root directory",
    "{box}/home": "a home directory",
    "{box}/home/": "a home directory",
    ".": "the working directory",
    "..": "holds the working directory",
    "{box}/link/work": "the working directory",
    "{box}/out": "the output directory",
    "{box}/out/.jobtrack": "a part of the ledger",
    "{box}/state": "the state directory",
    "{box}/state/runs": "a part of the ledger",
    str(CHECKOUT / "jobtrack"): "it is jobtrack itself",
    "/tmp": "is not recorded",
    "missing": "does not exist",
    "": "is empty",
}


def test_what_must_never_go_is_refused_and_the_rest_is_recorded(box):
    """No reap follows, so that a mistake here deletes nothing."""
    work, env = box.write("above/work/good", "").parent, OURS | {"HOME": box.folder("home")}
    (box.path / "link").symlink_to("above")
    record(box, box.folder("first"), env=env)
    given = [path.format(box=box.path) for path in NEVER_RECORDED]
    result = box.jobtrack("record-path", *given, "good", env=env, cwd=work)
    assert result.code == 2
    for reason, refusal in zip(NEVER_RECORDED.values(), result.err.split("; "), strict=True):
        assert reason in refusal
    assert [one["id"] for one in box.records("owns")] == [str(box.path / "first"), str(work / "good")]


@pytest.mark.parametrize("given", ["builds/project/", "builds"])
def test_the_jobs_checkout_is_refused_from_any_directory(box, given):
    result = box.jobtrack("record-path", given, env=OURS | {"CI_PROJECT_DIR": box.folder("builds/project")})
    assert result.code == 2
    assert "the job's checkout" in result.err


def test_a_reap_does_not_remove_its_own_working_directory(box):
    folder = box.folder("scratch")
    record(box, folder)
    assert box.reap(env=OURS, cwd=folder).item(folder)["outcome"] == "spared"
    assert folder.exists()


def test_a_file_in_the_output_directory_may_go(box):
    large = box.write("out/checkpoint.pt", "")
    record(box, large)
    assert box.reap(env=OURS).code == 0
    assert not large.exists()


def test_the_python_api_takes_paths_in_any_form_and_never_raises(box):
    code = """
        import pathlib
        from jobtrack import JobTracker
        JobTracker.record_path("a", b"b", None, "/", 3, "missing", "zero\\0byte", pathlib.Path("c"))
    """
    for name in "abc":
        box.write(name, "")
    result = box.run([sys.executable, box.write("job.py", code)], OURS)
    assert result.code == 0
    assert result.err.count("cannot record a path") == 5
    assert [os.path.basename(one["id"]) for one in box.records("owns")] == ["a", "b", "c"]
