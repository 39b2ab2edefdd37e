import sys
from collections.abc import Sequence

import click

from jobtrack.base import settings, text
from jobtrack.base.codec import encode_fields
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.explain import who
from jobtrack.ledger.journal import Directories
from jobtrack.linux.mark import short
from jobtrack.report import as_json, plain
from jobtrack.results import ItemKind

_TITLES = ("PID", "holds", "age", "user", "orphaned", "command", "run")


@click.command("who")
@click.argument("pid", type=options.PID, required=False)
@click.option("--port", type=click.IntRange(1, 65535), metavar="N", help="Whoever listens on this port.")
@options.output
@options.of(settings.JSON)
def command(pid: int | None, port: int | None, output: str | None, json: bool) -> int:
    """Say whose a process or a port is. Alone: list every GPU holder.

    Exit 3: something could not be looked at.
    """
    if pid and port:
        raise click.UsageError("give a PID or --port, not both")
    directories = Directories.from_settings(output)
    if pid:
        answer = who.about_process(pid, directories)
    elif port:
        answer = who.about_port(port, directories)
    else:
        answer = who.about_gpus(directories)
    if json:
        _print_json(answer)
    elif answer.holders:
        _print_holders(answer.holders)
    elif not answer.problems:
        print(f"Nothing listens on port {port}." if port else "No process is seen to hold a GPU.")
    for problem in answer.problems:
        warn(f"unknown: {problem}")
    return 3 if answer.problems else 0


def _print_json(answer: who.Answer) -> None:
    keys = ("id", "outcome", "evidence", "kind", "command", "user", "age", "orphaned", "gpus", "ports")
    keys_of_owner = ("run", "ci", "test", "detail", "container", "container_name")
    items = [encode_fields(holder, (*keys, *keys_of_owner)) for holder in answer.holders]
    print(as_json.render(answer.result, items=items, notes=list(answer.problems)))


def _print_holders(holders: Sequence[who.Holder]) -> None:
    if sys.stdout.isatty():
        from jobtrack.report import terminal

        terminal.show_table(_TITLES, [_row(holder, if_orphaned="yes") for holder in holders], sys.stdout)
    else:
        for holder in holders:
            print("pid", text.columns(*_row(holder, if_orphaned="orphaned")))


def _row(holder: who.Holder, *, if_orphaned: str) -> list[str]:
    held = [plain.gpus(holder.gpus), *(f"port {port}" for port in holder.ports)]
    age = "" if holder.age is None else text.age(holder.age)
    orphaned = if_orphaned if holder.orphaned else ""
    container = holder.container and f"in container {holder.container_name or holder.container[:12]}"
    command = text.columns(holder.command, container)
    cells = [holder.id, "; ".join(filter(None, held)), age, holder.user, orphaned, command, _owner(holder)]
    return [text.inert(cell) for cell in cells]


def _owner(holder: who.Holder) -> str:
    if not holder.run:
        return text.columns("not tracked" if holder.kind is ItemKind.PROCESS else "", holder.detail)
    job = (holder.ci.url or holder.ci.title) if holder.ci else ""
    test = f"from {holder.test}" if holder.test else ""
    return text.columns(f"run {short(holder.run)}", f"[{holder.evidence}]", holder.detail, job, test)
