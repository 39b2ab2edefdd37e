"""The commands that change nothing: `jobtrack status`, `who` and `doctor`."""

import os
import sys
from collections.abc import Sequence

import click

from jobtrack.base import hung, settings, text
from jobtrack.base.clock import Deadline
from jobtrack.base.codec import encode, encode_fields
from jobtrack.base.log import warn
from jobtrack.cli import options, printing
from jobtrack.explain import doctor, holders
from jobtrack.explain.holders import Holder, HoldersFound
from jobtrack.ledger.directories import Directories
from jobtrack.reap import hangs
from jobtrack.reap.steps import status
from jobtrack.report import logs
from jobtrack.results import ItemKind, Status
from jobtrack.rules.verdict import exit_code_of

_TITLES = ("holds", "age", "user", "orphaned", "command", "run")
_HOLDER_KEYS = (
    *("id", "outcome", "evidence", "kind", "command", "user", "age", "orphaned", "gpus", "ports"),
    *("run", "ci", "test", "detail", "container", "container_name"),
)


@click.command("status")
@options.output
@options.all_users
@click.option("--stacks", is_flag=True, help="Also show where each process is, and what each Slurm job waits for.")
@options.of(settings.DEADLINE)
@options.of(settings.JSON)
@options.of(settings.SLURM_BACKEND)
@options.verbose
def status_command(output: str | None, all_users: bool, stacks: bool, json: bool, **tuning: object) -> int:
    """Show the runs, whether each is over, and what it still holds.

    Exit 3: something could not be checked.

    \b
    Examples:
      jobtrack status
      jobtrack status --stacks
    """
    tuned = settings.options(**tuning, dry_run=True)
    deadline = Deadline(tuned.deadline)
    time_to_locate = min(hangs.LONGEST_LOOK, tuned.deadline / 2) if stacks else 0
    if all_users and output:
        raise click.UsageError("--all-users reads the state directories, so it takes no -o")
    with printing.progress("looking"):
        if all_users:
            from jobtrack.record.handover import Errand
            from jobtrack.supervise import as_user

            report = as_user.for_all_users(Errand(tuned, time_to_locate=time_to_locate), deadline)
        else:
            report = status(Directories.from_settings(output), tuned, deadline, time_to_locate)
    printing.show(report, deadline, json=json, status=True)
    return exit_code_of(report)


@click.command("who")
@click.argument("pid", type=options.PID, required=False)
@click.option("--port", type=options.PORT, metavar="N", help="Whoever listens on this port.")
@click.option("--gpu", type=options.GPU, metavar="N", help="Whoever holds this GPU, by nvidia-smi's or ROCm's number.")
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
    from jobtrack.explain import who  # It loads psutil and most kinds, which `status` can do without.

    if sum(given is not None for given in (pid, port, gpu, job)) > 1:
        raise click.UsageError("give only one of PID, --port, --gpu and --job")
    directories = Directories.from_settings(output)
    if pid:
        found, flag, nothing = who.about_process(pid, directories), "", ""
    elif job is not None:
        found, flag, nothing = who.about_jobs(job, directories), "", f"Job {text.inert(job)} is not in the queue."
    else:
        resource = who.resource(port, gpu, directories)
        found, flag, nothing = resource.holders(), resource.flag, f"{resource.if_free}."
    steps = holders.next_steps(found.holders, flag)
    if found.problems and not found.holders and port and os.geteuid():
        steps = [(f"sudo jobtrack who {flag}", "root can look at every process")]
    show_holders(found, steps, nothing, json=json)
    return 3 if found.problems else 0


def show_holders(
    found: HoldersFound, steps: Sequence[tuple[str, str]], nothing: str, *, json: bool, result: str = "", **more: object
) -> None:
    """`nothing` is what to say if there are none. `more` are further keys of the JSON."""
    for problem in found.problems:
        warn(f"unknown: {problem}")
    if json:
        items, commands = [_as_json(holder) for holder in found.holders], [command for command, _ in steps]
        print(logs.as_json(result or found.result, items=items, notes=list(found.problems), next=commands, **more))
    else:
        if found.holders:
            _print_holders(found.holders)
        elif nothing and not found.problems:
            print(nothing)
        for command, remark in steps:
            print(text.inert(f"Next: {command}  # {remark}"))


def _as_json(holder: Holder) -> dict[str, object]:
    item = holder.item
    fields = item._asdict() | holder._asdict() | {"command": logs.shown_command(item.command, item.full_command)}
    return {key: encode(fields[key], defaults=True) for key in _HOLDER_KEYS}


def _print_holders(found: Sequence[Holder]) -> None:
    noun, title = ("job", "job") if found[0].item.kind == ItemKind.JOB else ("pid", "PID")
    if sys.stdout.isatty():
        from jobtrack.report import terminal

        terminal.show_table((title, *_TITLES), map(holders.cells_of, found), sys.stdout)
    else:
        for holder in found:
            print(noun, text.columns(*holders.cells_of(holder)))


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
        listed = [
            {"name": name} | encode_fields(health, ("status", "detail", "remedy")) for name, health in checks.items()
        ]
        print(logs.as_json(worst, checks=listed))
    else:
        for name, health in checks.items():
            word = health.status.upper() if health.status is Status.FAIL else health.status.value
            print(text.inert(f"{word:<5} {name:<17} {health.detail}"))
            if health.remedy:
                print(text.inert(f"{'':<23} remedy: {health.remedy}"))
    return 1 if worst is Status.FAIL else 0
