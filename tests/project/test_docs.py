"""The commands in the docs run, and the reference is complete.

Blocks marked `sh` and `python` are run, page by page. Those marked `bash` install or test the project, as CI does.
The jobs in ci.md are run by test_recipes.py.
"""

import re

import click
import pytest
import yaml

from jobtrack import cli
from jobtrack.base import settings
from tests.support.engine import IMAGE
from tests.support.sandbox import CHECKOUT

PAGES = {path.name: path for path in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")))}
COMMANDS = {name: cli.group.get_command(None, name) for name in cli.group.list_commands(None)}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "python")])
def test_the_examples_run(box, slurm, page, request):
    if any("container" in text for _, text in blocks(page, "sh", "python")):
        request.getfixturevalue("engine").create("db")
    if page == "ssh.md":
        for name in ("login", "node1"):
            request.getfixturevalue("hosts").start(name)
    box.folder("scratch")
    box.env["PYTEST_PLUGINS"] = "jobtrack.pytest_plugin"
    box.write("job.sh", "#!/bin/sh\nsleep 600\n"), box.write("test_nothing.py", "def test_nothing(): pass")
    server = box.start_run("listening", how="none")
    pid, port = server.ready("listening").split()
    box.start_run().kill_root()
    stand_ins = {
        "5120": pid,
        "29500": port,
        "--job 8812": f"--job {slurm.submit('--hold')}",
        "7f3a91c2": box.journals()[0].name[:8],
        "/builds/team/app/jobtrack-output": "out",
        "kubectl": "echo",
        "docker run -d": "docker create",  # Only root's private engine can run a container.
        "postgres": f"{IMAGE} true",
    }
    for language, text in blocks(page, "sh", "python"):
        for example, real in stand_ins.items():
            text = text.replace(example, real)
        if language == "sh":
            result = box.run(["bash", "-eo", "pipefail", "-c", text])
        else:
            result = box.run(["pytest", "-q", "-W", "error", box.write("example.py", text), "test_nothing.py"])
        assert result.code == 0, (text, result)
        assert "jobtrack: cannot" not in result.err, (text, result)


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
    source = "".join(path.read_text() for path in CHECKOUT.glob("jobtrack/**/*.py"))
    variables = set(re.findall(r"JOBTRACK_[A-Z_]*[A-Z]", source)) - {"JOBTRACK_GUARD_HANDOVER"}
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
