"""The CI recipes fit their systems' schemas, and their own lines clean up without harming the job."""

import os
import re
import shutil
import signal
import sys
from typing import NamedTuple

import pytest
import yaml

from tests.support.gpus import AmdCards
from tests.support.runner import HOOK
from tests.support.sandbox import CHECKOUT, JENKINS, JOB_SHELL, gitlab

RECIPES = CHECKOUT / "docs/recipes"
TEMPLATE = (RECIPES / "jobtrack.gitlab-ci.yml").read_text()
SHORT_EXAMPLE, EXAMPLE_WITH_DEFAULTS = re.findall(
    r"^```yaml\n(.*?)^```", (CHECKOUT / "docs/ci.md").read_text(), re.DOTALL | re.MULTILINE
)
WITH_SCRIPTS = "gpu-tests: {extends: .jobtrack-with-scripts, script: [jobtrack run -- pytest]}"
TEST = """
import subprocess, time

def test_it():
    subprocess.run({start_worker!r}, shell=True)
    {then}
"""


class Reference(list):
    """GitLab's `!reference [job, key]`."""


class GitlabLoader(yaml.SafeLoader):
    pass


GitlabLoader.add_constructor("!reference", lambda loader, node: Reference(loader.construct_sequence(node)))


def load_gitlab(text):
    return yaml.load(text, GitlabLoader)


def gitlab_job(project):
    """The job `gpu-tests` as GitLab builds it: a key from `extends` replaces the same key under `default`."""
    config = load_gitlab(TEMPLATE) | project

    def extended(job):
        base = extended(config[job["extends"]]) if "extends" in job else {}
        return base | job | {"variables": base.get("variables", {}) | job.get("variables", {})}

    def resolved(line):
        return config[line[0]][line[1]] if isinstance(line, Reference) else [line]

    job = config.get("default", {}) | extended(config["gpu-tests"])
    for key in ("before_script", "script", "after_script"):
        job[key] = [command for line in job.get(key, []) for command in resolved(line)]
    return job


class Recipe(NamedTuple):
    system: str
    # The script of each shell that the system starts, in order. The first sweeps.
    shells: list[str]

    @property
    def test_step(self):
        (step,) = [script for script in self.shells if "jobtrack run" in script]
        return step


def gitlab_recipe(project):
    job = gitlab_job(project)
    exports = [f'export {name}="{value}"' for name, value in job["variables"].items()]
    scripts = (job["before_script"] + job["script"], job["after_script"])
    return Recipe("GitLab", ["\n".join(exports + lines) for lines in scripts])


def github_recipe():
    steps = yaml.safe_load((RECIPES / "github-workflow.yml").read_text())["jobs"]["gpu-tests"]["steps"]
    return Recipe("GitHub", [step["run"] for step in steps if "run" in step])


def buildkite_recipe():
    (step,) = yaml.safe_load((RECIPES / "buildkite-pipeline.yml").read_text())["steps"]
    return Recipe("Buildkite", ["\n".join(step["commands"]), (RECIPES / "buildkite-pre-exit.sh").read_text()])


JOBS = {
    "GitLab": gitlab_recipe(load_gitlab(SHORT_EXAMPLE)),
    "GitLab with defaults": gitlab_recipe(load_gitlab(EXAMPLE_WITH_DEFAULTS)),
    "GitLab with the template's scripts": gitlab_recipe(load_gitlab(WITH_SCRIPTS)),
    "GitHub": github_recipe(),
    "Jenkins": Recipe("Jenkins", re.findall(r"sh '(.+)'", (RECIPES / "Jenkinsfile").read_text())),
    "Buildkite": buildkite_recipe(),
}
EVERY_RECIPE = JOBS | {"pre_build_script": Recipe("GitLab", [HOOK])}


def variables(box, system, number):
    """Tests that run at the same time need different jobs."""
    job = f"{os.getpid()}00{number}"
    return {
        "GitLab": gitlab(job, CI_PROJECT_DIR=box.path),
        "GitHub": {"GITHUB_RUN_ID": job},
        "Jenkins": JENKINS | {"BUILD_TAG": f"jenkins-a-{job}"},
        "Buildkite": {"BUILDKITE_JOB_ID": job},
    }[system]


def job_process(box, system):
    """The words that run a command below a process like the one that spans a job of that system."""
    if system == "Jenkins":
        return []
    name = {"GitLab": "bash", "GitHub": "Runner.Worker", "Buildkite": "buildkite-agent"}[system]
    (program := box.path / name).symlink_to(shutil.which("bash"))
    return [program, *JOB_SHELL[1:-1], "bootstrap"]


def write_project(box, then="pass"):
    """Its test leaks a worker. The sandbox's pytest loads no plugins, so it is as one without jobtrack."""
    workers = box.workers()
    AmdCards(box).add_card()
    box.write("test_it.py", TEST.format(start_worker=workers.script("double_fork"), then=then))
    box.write("ci/set-up.sh", "echo before_script >>ran")
    box.write("ci/collect-logs.sh", "echo after_script >>ran")
    return workers


def run_job(box, recipe):
    """The scripts are files, as on the runners. With -c, bash would exec a last command by itself."""
    env = variables(box, recipe.system, 2)
    for script in recipe.shells:
        result = box.run(["bash", "-eo", "pipefail", box.write("step.sh", script)], env)
        assert result.code == 0, (script, result)


def schema_errors(box, schema, texts):
    """The names of the texts that do not fit."""
    files = [box.write(f"{name}.yml", text) for name, text in texts.items()]
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}", "-o", "json"]
    references = ["--data-transform", "gitlab-ci"] if schema == "gitlab-ci" else []
    result = box.run([*check, *references, *(file.name for file in files)]).json
    assert not result.get("parse_errors")
    return {error["filename"].removesuffix(".yml") for error in result["errors"]}


def test_the_gitlab_recipes_fit_the_schema(box):
    visible = re.sub(r"^\.jobtrack", "jobtrack", TEMPLATE, flags=re.MULTILINE)  # The schema skips hidden jobs.
    texts = {
        "template": visible,
        "short": SHORT_EXAMPLE,
        "with defaults": EXAMPLE_WITH_DEFAULTS,
        "broken": visible.replace("when: always", "when: sometimes"),
    }
    assert schema_errors(box, "gitlab-ci", texts) == {"broken"}


@pytest.mark.parametrize(
    ("schema", "recipe", "key"),
    [("github-workflows", "github-workflow.yml", "runs-on"), ("buildkite", "buildkite-pipeline.yml", "commands")],
)
def test_the_other_recipes_fit_their_schemas(box, schema, recipe, key):
    text = (RECIPES / recipe).read_text()
    assert schema_errors(box, schema, {"recipe": text, "broken": text.replace(key, "misspelt")}) == {"broken"}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_passes_and_its_leak_is_ended_even_when_sweep_and_reap_exit_3(box, name):
    workers = write_project(box)
    # A run in a newer format may be any job's, so every sweep and reap reports it as unknown.
    box.write(f"state/runs/{'a' * 10}00000.gpu07.{os.getuid()}.jsonl", '{"v":99,"type":"run"}\n')
    run_job(box, JOBS[name])
    assert workers.ready("double_fork")
    assert workers.left() == set()
    assert box.jobtrack("sweep").code == 3
    assert box.jobtrack("reap", env=variables(box, JOBS[name].system, 2)).code == 3


@pytest.mark.parametrize("script", [HOOK, JOBS["Buildkite"].shells[-1]], ids=["pre_build_script", "pre-exit"])
def test_a_hook_passes_where_there_is_no_jobtrack(box, script):
    result = box.run([shutil.which("bash"), "-ec", script], {"PATH": box.folder()})
    assert "jobtrack: command not found" in result.err
    assert result.code == 0


@pytest.mark.parametrize("name", [name for name in EVERY_RECIPE if name != "Jenkins"])
def test_the_next_job_sweeps_a_job_that_was_just_killed(box, name):
    recipe = EVERY_RECIPE[name]
    killed = box.start_run("double_fork", via=job_process(box, recipe.system), env=variables(box, recipe.system, 1))
    killed.kill_root()
    write_project(box)
    run_job(box, recipe._replace(shells=recipe.shells[:1]))
    assert killed.left() == set()


@pytest.mark.parametrize("name", EVERY_RECIPE)
def test_no_sweep_takes_a_jenkins_build_that_is_between_two_steps(box, name):
    build = box.start_run("double_fork", env=variables(box, "Jenkins", 1))
    build.kill_root()
    (sweep,) = re.findall(r"jobtrack sweep.*|eval .*", EVERY_RECIPE[name].shells[0])
    run_job(box, EVERY_RECIPE[name]._replace(shells=[sweep]))
    assert build.left() == {"double_fork"}


def test_on_jenkins_the_next_build_sweeps_one_that_has_been_quiet_for_long(box):
    build = box.start_run("double_fork", env=variables(box, "Jenkins", 1))
    build.kill_root()
    box.rewrite_journals(lambda record: record.update(time=record["time"] - 3600))
    run_job(box, Recipe("Jenkins", JOBS["Jenkins"].shells[:1]))
    assert build.left() == set()


@pytest.mark.parametrize("name", [name for name in JOBS if name != "GitLab"])
def test_the_last_step_reaps_what_the_job_recorded_outside_run(box, name):
    recipe = JOBS[name]
    write_project(box)
    recorded = box.start_run("double_fork", env=variables(box, recipe.system, 2))
    recorded.kill_root()
    run_job(box, recipe._replace(shells=recipe.shells[-1:]))
    assert recorded.left() == set()


@pytest.mark.parametrize(
    ("system", "send", "signum"),
    [("GitHub", os.kill, signal.SIGINT), ("Buildkite", os.killpg, signal.SIGTERM)],
    ids=["GitHub signals the shell", "Buildkite signals its group"],
)
def test_a_cancelled_step_has_cleaned_up_when_it_ends(box, system, send, signum):
    workers = write_project(box, then="time.sleep(600)")
    step = box.start(["bash", "-e", box.write("step.sh", JOBS[system].test_step)], variables(box, system, 1))
    workers.ready("double_fork")
    send(step.pid, signum)
    step.wait(60)
    assert workers.left() == set()


@pytest.mark.parametrize("example", [SHORT_EXAMPLE, EXAMPLE_WITH_DEFAULTS], ids=["short", "with defaults"])
def test_a_gitlab_projects_default_scripts_and_artifacts_stay_in_force(box, example):
    project = load_gitlab(example) | {"default": load_gitlab(EXAMPLE_WITH_DEFAULTS)["default"]}
    write_project(box)
    run_job(box, gitlab_recipe(project))
    assert (box.path / "ran").read_text().split() == ["before_script", "after_script"]
    assert "logs/" in gitlab_job(project)["artifacts"]["paths"]


@pytest.mark.parametrize("example", [WITH_SCRIPTS, EXAMPLE_WITH_DEFAULTS], ids=["template's scripts", "with defaults"])
def test_the_report_that_gitlab_uploads_has_the_leak(box, example):
    write_project(box)
    run_job(box, gitlab_recipe(load_gitlab(example)))
    junit = gitlab_job(load_gitlab(example))["artifacts"]["reports"]["junit"]
    (report,) = [junit] if isinstance(junit, str) else junit
    assert "<failure" in (box.path / report).read_text()


def test_the_gitlab_template_does_not_cut_a_long_job_short():
    assert "RUNNER_SCRIPT_TIMEOUT" not in gitlab_job(load_gitlab(WITH_SCRIPTS))["variables"]


def test_doctor_accepts_the_timeouts_of_the_gitlab_example(box):
    job = gitlab_job(load_gitlab(SHORT_EXAMPLE))
    seconds = int(job["timeout"].removesuffix("m")) * 60
    env = gitlab(1, CI_JOB_TIMEOUT=seconds, CI_JOB_STARTED_AT="2027-01-04T12:00:00Z")
    checks = box.jobtrack("doctor", "--json", env=env).json["checks"]
    assert [check["status"] for check in checks if check["name"] == "script timeout"] == ["ok"]
