"""The commands that change nothing: `jobtrack status`, `who` and `doctor`."""

import os
import sys
from collections.abc import Sequence
from itertools import chain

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

_TITLES = ("PID", "holds", "age", "user", "orphaned", "command", "run")
_HOLDER_KEYS = (
    *("id", "outcome", "evidence", "kind", "command", "user", "age", "orphaned", "gpus", "ports"),
    *("run", "ci", "test", "detail", "container", "container_name", "directory"),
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
            directories = Directories.from_settings(output)
            hint = options.hint_for_root("jobtrack status --all-users", directories.output)
            report = status(directories, tuned, deadline, time_to_locate).with_notes(*hint)
    printing.show(report, deadline, json=json, status=True)
    return exit_code_of(report)


@click.command("who")
@click.argument("pid", type=options.PID, required=False)
@options.ports(help="Whoever listens on this port.")
@options.gpus(help="Whoever holds this GPU, by nvidia-smi's or ROCm's number.")
@click.option("--job", "jobs", multiple=True, metavar="ID", help="This Slurm job.")
@click.option("--jobs", "queue", is_flag=True, help="All your Slurm jobs. For root, those of all users with a ledger.")
@options.output
@options.of(settings.JSON)
@options.verbose
def who_command(
    pid: int | None,
    ports: Sequence[int],
    gpus: Sequence[int],
    jobs: Sequence[str],
    queue: bool,
    output: str | None,
    json: bool,
) -> int:
    """Say who owns a process, a port, a GPU or a Slurm job, and what to run next.

    Without arguments it lists every process that holds a GPU. --port, --gpu and --job can be repeated.
    Exit 3: something could not be looked at.

    \b
    Examples:
      jobtrack who --port 29500
      jobtrack who --jobs
    """
    from jobtrack.explain import slurm_jobs, who  # They load psutil and most kinds, which `status` can do without.

    if sum(map(bool, (pid, ports or gpus, jobs, queue))) > 1:
        raise click.UsageError("give only one of PID, --job, --jobs, and --port or --gpu")
    directories, flag = Directories.from_settings(output), ""
    if pid:
        found, nothing = who.about_processes([pid], directories), ""
    elif jobs or queue:
        found = slurm_jobs.about(jobs, directories)
        no_jobs = "You have no job in the queue." if os.geteuid() else "No user with a ledger has a job in the queue."
        nothing = f"Job {text.inert(', '.join(jobs))} is not in the queue." if jobs else no_jobs
    else:
        resource = who.resource(ports, gpus, directories)
        found, flag, nothing = resource.holders(), resource.flag, f"{resource.if_free}."
    steps = slurm_jobs.next_steps(found.holders) if queue else holders.next_steps(found.holders, flag)
    if found.problems and not found.holders and ports and os.geteuid():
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
    if sys.stdout.isatty() and found[0].item.kind != ItemKind.JOB:  # A table would cut a job's directory and link up.
        from jobtrack.report import terminal

        terminal.show_table(_TITLES, holders.rows_of(found), sys.stdout)
    else:
        print(*chain(*holders.lines_of(found)), sep="\n")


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
