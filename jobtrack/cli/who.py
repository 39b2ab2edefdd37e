import sys

import click

from jobtrack.base import text
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.explain import who
from jobtrack.ledger.journal import Directories
from jobtrack.report import as_json as json_report
from jobtrack.report import plain
from jobtrack.results import Kind, short

_TITLES = ("PID", "holds", "age", "user", "orphaned", "command", "run")


@click.command("who")
@click.argument("pid", type=options.PID, required=False)
@click.option("--port", type=click.IntRange(1, 65535), metavar="N", help="Whoever listens on this port.")
@options.output
@options.as_json
def command(pid: int | None, port: int | None, output: str | None, as_json: bool) -> int:
    """Say whose a process or a port is. Alone: list every GPU holder.

    Exit 3: something could not be looked at.
    """
    if pid and port:
        raise click.UsageError("give a PID or --port, not both")
    directories = Directories.from_settings(output)
    if pid:
        answer = who.about_process(pid, directories)
    else:
        answer = who.about_port(port, directories) if port else who.about_gpus(directories)
    rows = [[text.inert(cell) for cell in _row(holder)] for holder in answer.holders]
    if as_json:
        result = "unknown" if answer.problems else "remains" if rows else "clean"
        print(json_report.render(result, items=answer.holders, notes=answer.problems))
    elif not rows and not answer.problems:
        print(f"Nothing listens on port {port}." if port else "No process is seen to hold a GPU.")
    elif rows and sys.stdout.isatty():
        from jobtrack.report import terminal

        terminal.show_table(_TITLES, [[*row[:4], "yes" if row[4] else "", *row[5:]] for row in rows], sys.stdout)
    else:
        for row in rows:
            print("pid", "  ".join(filter(None, row)))
    for problem in answer.problems:
        warn(f"unknown: {problem}")
    return 3 if answer.problems else 0


def _row(holder: who.Holder) -> list[str]:
    holds = "; ".join(filter(None, (plain.gpus(holder.gpus), *(f"port {port}" for port in holder.ports))))
    owner = (
        f"run {short(holder.run)}" if holder.run else "not tracked" if holder.kind is Kind.PROCESS else "",
        holder.run and f"[{holder.evidence}]",
        holder.detail,
        holder.ci and (holder.ci.url or holder.ci.title),
        holder.test and f"from {holder.test}",
    )
    age = "" if holder.age is None else text.age(holder.age)
    orphaned = "orphaned" if holder.orphaned else ""
    return [holder.id, holds, age, holder.user, orphaned, holder.command, "  ".join(filter(None, owner))]
