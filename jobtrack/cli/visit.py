import sys

import click

from jobtrack.base.errors import WrongCall
from jobtrack.ledger import ssh_visit
from jobtrack.supervise.ssh_visit import answer


@click.command("visit", hidden=True)
def command() -> None:
    """The far end of a reap over ssh. It reads a question in JSON, and prints the answer."""
    try:
        question = ssh_visit.question_in(sys.stdin.read())
    except ValueError as error:
        raise WrongCall(f"cannot read the question: {error}") from None
    sys.stdout.write(answer(question).to_line())
