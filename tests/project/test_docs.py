"""The commands in the docs run, and the reference is complete.

Blocks marked `sh` and `python` are run, page by page. Those marked `bash` install or test the project, as CI does.
The jobs in ci.md are run by test_recipes.py, and the README's examples by test_installed.py.
test_transcripts.py checks the blocks that are marked `console`.
"""

import re

import click
import pytest
import yaml

from jobtrack.base import settings
from jobtrack.cli import group
from tests.support.manual import PAGES, Examples, blocks
from tests.support.sandbox import CHECKOUT

COMMANDS = {name: group.get_command(None, name) for name in group.list_commands(None)}
SOURCE = "".join(path.read_text() for path in CHECKOUT.glob("jobtrack/**/*.py"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "python") and page != "README.md"])
def test_the_examples_run(box, slurm, page, request):
    if any("container" in text for _, text in blocks(page, "sh", "python")):
        request.getfixturevalue("engine").create("db")
    if page == "ssh.md":
        for name in ("login", "node1"):
            request.getfixturevalue("hosts").start(name)
    examples = Examples(box, slurm)
    for language, text in blocks(page, "sh", "python"):
        examples.run(language, text)


def test_every_command_has_examples_in_its_help_and_they_run(box, slurm, engine, hosts):
    (hosts.start("login").home / "job.sh").write_text("#!/bin/sh\n")
    examples = Examples(box, slurm)
    # The reap's example needs its run to be there still, and record-pid's makes a live one.
    for name in sorted(COMMANDS, key=lambda name: name != "reap"):
        (lines,) = re.findall(r"\n  Examples?:\n((?:    .*\n)+)", box.jobtrack(name, "--help").out)
        assert f"jobtrack {name}" in lines
        examples.run("sh", lines)


def test_the_help_groups_the_commands_by_task(box):
    groups = re.findall(r"^(\w.*):\n  ([a-z-]+) ", box.jobtrack("--help").out, re.MULTILINE)
    assert [first for task, first in groups if task != "Options"] == ["run", "record-pid", "reap", "status"]


def test_each_message_on_the_troubleshooting_page_is_one_that_jobtrack_has():
    cells = re.findall(r"^\| (`.*?`) \|", PAGES["troubleshooting.md"].read_text(), re.MULTILINE)
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    pieces = [piece for message in messages for piece in re.split(r"\b(?:N|ACTION|HOST|PATH|PORT|STATE)\b", message)]
    assert len(messages) > 50
    assert [piece for piece in pieces if piece.strip(" ,") not in SOURCE] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml") and page != "ci.md"])
def test_the_commands_in_the_ci_snippets_run(box, page):
    box.env["PYTEST_PLUGINS"] = "jobtrack.pytest_plugin"
    box.write("test_nothing.py", "def test_nothing(): pass"), box.folder("out")
    for _, text in blocks(page, "yaml"):
        assert yaml.safe_load(text)
        for command in re.findall(r"\bjobtrack [a-z][^|\n]*", text):
            assert box.shell(command).code == 0, command


def test_the_reference_has_every_command_flag_and_variable():
    reference = PAGES["reference.md"].read_text()
    flags = {
        flag
        for command in COMMANDS.values()
        for option in command.params
        if isinstance(option, click.Option)
        for flag in option.opts
    }
    variables = set(re.findall(r"JOBTRACK_[A-Z_]*[A-Z]", SOURCE)) - {"JOBTRACK_GUARD_HANDOVER"}
    variables |= {setting.variable for setting in vars(settings).values() if isinstance(setting, settings.Setting)}
    variables |= {option.envvar for command in COMMANDS.values() for option in command.params if option.envvar}
    assert [
        word for word in (*(f"jobtrack {name}" for name in COMMANDS), *flags, *variables) if word not in reference
    ] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_and_scripts_exist(page):
    text = PAGES[page].read_text()
    links = [PAGES[page].parent / target for target in re.findall(r"\]\((?!http)([^)#]+)", text)]
    scripts = [CHECKOUT / script for script in re.findall(r"\bscripts/[\w-]+", text)]
    assert [path for path in (*links, *scripts) if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_headings_that_exist(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", PAGES[page].read_text())
    assert [link for link in links if link[1] not in anchors(PAGES[page].parent / (link[0] or page))] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_flag_that_a_page_gives_to_a_command_exists(page):
    """Also in the blocks that need root or a whole machine, and in running text."""
    calls = re.findall(rf"\bjobtrack ({'|'.join(COMMANDS)}) ((?:(?!-- )[^`|#(\n])*)", PAGES[page].read_text())
    given = {(name, flag) for name, words in calls for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", words)}
    known = {(name, flag) for name, command in COMMANDS.items() for option in command.params for flag in option.opts}
    assert given - known == set()


def test_the_pre_commit_configuration_is_valid(box):
    assert box.run(["pre-commit", "validate-config", CHECKOUT / ".pre-commit-config.yaml"]).code == 0
