"""One visit to one host: logs in, and has jobtrack there reap."""

import os

from jobtrack.base import clock
from jobtrack.base.deadline import Deadline
from jobtrack.ledger import ssh_visit
from jobtrack.ledger.ssh_visit import Answer, Question
from jobtrack.ssh.route import FAR_PATH, Route
from jobtrack.ssh.shell import ConnectionLost, Shell, Unreachable

# The time that jobtrack there may take to start, to overrun its deadline, and to answer.
_TRAVEL_TIMEOUT = 5.0
_REMEDY = f"install it there, as with `pip install --user`, or name its folder in {FAR_PATH}"


class NoAnswer(Exception):
    """The text says why, and what to do."""


class NotInstalled(NoAnswer):
    """The host has no jobtrack."""


def visit(route: Route, question: Question, deadline: Deadline) -> Answer:
    """The connection may be one that the run has shared, and may break as that ends. So it is tried twice."""
    try:
        try:
            return _visit_once(route, question, deadline)
        except ConnectionLost:
            return _visit_once(route, question, deadline)
    except Unreachable as error:
        raise NoAnswer(f"cannot be reached: {error}") from None


def _visit_once(route: Route, question: Question, deadline: Deadline) -> Answer:
    shell = Shell(route)
    try:
        if not shell.open("jobtrack", deadline):
            raise NotInstalled(f"jobtrack was not found: {_REMEDY}")
        seconds = deadline.left - min(_TRAVEL_TIMEOUT, deadline.left / 4)
        age = clock.now() - question.runs[0].opened.time
        question = question._replace(age=age, options=question.options._replace(deadline=seconds))
        reply = shell.run(["jobtrack", "visit"], deadline, stdin=question.to_json())
    finally:
        shell.close()
    if answer := ssh_visit.answer_in(reply.output):
        return answer
    last_words = "".join(os.fsdecode(reply.errors).strip().splitlines()[-1:])[:300] or f"exit {reply.code}"
    raise NoAnswer(f"jobtrack there gave no answer ({last_words}). If it is an older release, upgrade it")
