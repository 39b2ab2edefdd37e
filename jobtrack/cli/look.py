"""The commands that change nothing: `jobtrack status`, `who` and `doctor`."""

import os
import sys
from collections.abc import Sequence

import click

from jobtrack.base import hung, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.codec import encode_fields
from jobtrack.base.log import warn
from jobtrack.base.text import inert
from jobtrack.cli import options, printing
from jobtrack.explain import doctor, holders, who
from jobtrack.explain.holders import Holder, HoldersFound, Step
from jobtrack.ledger.directories import Directories
from jobtrack.linux.mark import short
from jobtrack.reap.steps import status
from jobtrack.report import as_json, logs, words
from jobtrack.results import Health, ItemKind, Status


@click.command("status")
@options.output
@options.all_users
@options.of(settings.DEADLINE)
@options.of(settings.JSON)
@options.of(settings.SLURM_BACKEND)
@options.verbose
def status_command(output: str | None, all_users: bool, json: bool, **tuning: object) -> int:
    """Show the runs, whether each is over, and what it still holds.

    Exit 3: something could not be checked.

    \b
    Example:
      jobtrack status
    """
    tuned = settings.options(**tuning, dry_run=True)
    deadline = Deadline(tuned.deadline)
    if all_users and output:
        raise click.UsageError("--all-users reads the state directories, so it takes no -o")
    with printing.progress("looking"):
        if all_users:
            from jobtrack.supervise import as_user

            report = as_user.for_all_users(as_user.UserTask(tuned), deadline)
        else:
            report = status(Directories.from_settings(output), tuned, deadline)
    printing.show(report, deadline, json=json, status=True)
    return report.exit_code


_TITLES = ("holds", "age", "user", "orphaned", "command", "run")


@click.command("who")
@click.argument("pid", type=options.PID, required=False)
@click.option("--port", type=options.PORT, metavar="N", help="Whoever listens on this port.")
@click.option(
    "--gpu", type=options.GPU, metavar="N", help="Whoever holds this GPU, by the number that nvidia-smi shows."
)
@click.option("--job", metavar="ID", help="This Slurm job.")
@options.output
@options.of(settings.JSON)
@options.verbose
def who_command(
    pid: int | None, port: int | None, gpu: int | None, job: str | None, output: str | None, json: bool
) -> int:
    """Say who owns a process, a port, a GPU or a Slurm job, and what to run next.

    Without arguments it lists every process that holds a GPU. Exit 3: something could not be looked at.

    \b
    Example:
      jobtrack who --port 29500
    """
    if sum(given is not None for given in (pid, port, gpu, job)) > 1:
        raise click.UsageError("give only one of PID, --port, --gpu and --job")
    directories = Directories.from_settings(output)
    if pid:
        answer, flag, nothing = who.about_process(pid, directories), "", ""
    elif job is not None:
        answer, flag, nothing = _about_job(job, directories), "", f"Job {text.inert(job)} is not in the queue."
    else:
        resource = who.Resource(port, gpu)
        answer, flag, nothing = resource.holders(directories), resource.flag, f"{resource.if_free}."
    with_commands = [one._replace(command=logs.shown_command(one.command, one.full_command)) for one in answer.holders]
    answer = answer._replace(holders=with_commands)
    steps = holders.next_steps(answer.holders, flag)
    if answer.problems and not answer.holders and port and os.geteuid():
        steps = [Step(f"sudo jobtrack who {flag}", "root can look at every process")]
    for problem in answer.problems:
        warn(f"unknown: {problem}")
    if json:
        _print_holders_as_json(answer, steps)
    else:
        _print_text(answer, steps, nothing)
    return 3 if answer.problems else 0


def _print_text(answer: HoldersFound, steps: Sequence[Step], if_nothing: str) -> None:
    if answer.holders:
        _print_holders(answer.holders)
    elif not answer.problems:
        print(if_nothing)
    for step in steps:
        print(text.inert(f"Next: {step.command}  # {step.remark}"))


def _about_job(typed: str, directories: Directories) -> HoldersFound:
    from jobtrack.explain.who import about_job
    from jobtrack.kinds.slurm import ids

    answers = [about_job(job, directories) for job in ids.parse_given(typed)]
    problems = dict.fromkeys(problem for answer in answers for problem in answer.problems)
    return HoldersFound([holder for answer in answers for holder in answer.holders], list(problems))


def _print_holders_as_json(answer: HoldersFound, steps: Sequence[Step]) -> None:
    keys = ("id", "outcome", "evidence", "kind", "command", "user", "age", "orphaned", "gpus", "ports")
    keys_of_owner = ("run", "ci", "test", "detail", "container", "container_name")
    items = [encode_fields(holder, (*keys, *keys_of_owner)) for holder in answer.holders]
    commands = [step.command for step in steps]
    print(as_json.render(answer.result, items=items, notes=list(answer.problems), next=commands))


def _print_holders(found: Sequence[Holder]) -> None:
    noun, title = ("job", "job") if found[0].kind is ItemKind.JOB else ("pid", "PID")
    if sys.stdout.isatty():
        from jobtrack.report import terminal

        terminal.show_table((title, *_TITLES), [_row(holder, if_orphaned="yes") for holder in found], sys.stdout)
    else:
        for holder in found:
            print(noun, text.columns(*_row(holder, if_orphaned="orphaned")))


def _row(holder: Holder, *, if_orphaned: str) -> list[str]:
    held = [words.gpus(holder.gpus), *(f"port {port}" for port in holder.ports)]
    age = "" if holder.age is None else text.age(holder.age)
    orphaned = if_orphaned if holder.orphaned else ""
    container = holder.container and f"in container {holder.container_name or holder.container[:12]}"
    command = text.columns(holder.command, container)
    cells = [holder.id, "; ".join(filter(None, held)), age, holder.user, orphaned, command, _owner(holder)]
    return [text.inert(cell) for cell in cells]


def _owner(holder: Holder) -> str:
    job = (holder.ci.url or holder.ci.title) if holder.ci else ""
    test = f"from {holder.test}" if holder.test else ""
    if not holder.run:
        return text.columns("" if holder.kind is ItemKind.GPU else "not tracked", holder.detail, job, test)
    return text.columns(
        f"run {short(holder.run)}", words.evidence(holder.kind, holder.evidence), holder.detail, job, test
    )


@click.command("doctor")
@options.output
@options.of(settings.JSON)
@options.verbose
def doctor_command(output: str | None, json: bool) -> int:
    """Check what would make clean-up fail here.

    Exit 1: a check failed. Warnings exit 0.

    \b
    Example:
      jobtrack doctor
    """
    hung.find([settings.output_dir(output) or ""])
    checks = doctor.examine(Directories.from_settings(output, makes_output_path=False))
    worst = max((health.status for health in checks.values()), key=list(Status).index)
    if json:
        keys = ("status", "detail", "remedy")
        listed = [{"name": name} | encode_fields(health, keys) for name, health in checks.items()]
        print(as_json.render(worst, checks=listed))
    else:
        for name, health in checks.items():
            _print_check(name, health)
    return 1 if worst is Status.FAIL else 0


def _print_check(name: str, health: Health) -> None:
    status = health.status.upper() if health.status is Status.FAIL else health.status.value
    print(inert(f"{status:<5} {name:<17} {health.detail}"))
    if health.remedy:
        print(inert(f"{'':<23} remedy: {health.remedy}"))
