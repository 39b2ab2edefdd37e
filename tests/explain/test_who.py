"""jobtrack who."""

import shutil

from tests.support.gpus import GIB
from tests.support.sandbox import gitlab
from tests.support.terminal import Terminal


def test_who_lists_every_holder_and_an_untracked_one_can_be_ended(box, gpus):
    holding = gpus.add_card()
    run = box.start_run("retitled", env=holding | gitlab(8812) | {"WORKER_TITLE": "[red]engine"})
    loose = box.start_run("plain_child", how="none", env=holding)
    gpus.add_client(run, "retitled", 70 * GIB), gpus.add_client(loose, "plain_child", GIB)
    shutil.rmtree(box.output)

    tracked, untracked = (
        box.jobtrack("who", "--json").item(pid) for pid in (run.pid("retitled"), loose.pid("plain_child"))
    )
    assert tracked["ci"]["url"] == gitlab(8812)["CI_JOB_URL"]
    assert tracked["orphaned"] is True
    assert untracked["run"] == ""
    assert untracked["orphaned"] is False
    assert 0 <= untracked["age"] < 120
    assert "GPU 0, 1 GiB" in (line := box.jobtrack("who", loose.pid("plain_child")).out)
    assert "untracked" in line
    with Terminal(box, ["jobtrack", "who"]) as terminal:
        assert terminal.exit_code() == 0
        assert all(word in terminal.screen for word in ("\x1b[1m", "orphaned", "[red]engine", "70 GiB", "jobs/8812"))

    result = box.reap("--pid", loose.process.pid, "--yes")
    assert result.code == 0
    assert result.item(0, "gpu")["memory"] == GIB
    assert run.left()


def test_who_answers_for_a_port(box):
    run = box.start_run("listening")
    pid, port = map(int, run.ready("listening").split())
    (holder,) = box.jobtrack("who", "--port", port, "--json").items()
    assert holder["id"] == str(pid)
    assert holder["evidence"] == "marked"
    assert holder["ports"] == [port]
    box.reap()
    assert box.jobtrack("who", "--port", port).out == f"Nothing listens on port {port}.\n"
    assert box.jobtrack("who", pid).code == 2
