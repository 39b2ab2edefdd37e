"""One visit to one host: logs in, and has jobtrack there reap."""

from jobtrack.base import clock, text
from jobtrack.base.deadline import Deadline
from jobtrack.ledger import ssh_visit
from jobtrack.ledger.ssh_visit import Answer, Question
from jobtrack.ssh.route import FAR_PATH, Route
from jobtrack.ssh.shell import ConnectionLost, Shell

# The time that jobtrack there may take to start, to overrun its deadline, and to answer.
_TRAVEL_TIMEOUT = 5.0
_REMEDY = f"install it there, as with `pip install --user`, or name its folder in {FAR_PATH}"


class NoAnswer(Exception):
    """The text says why, and what to do."""


class NotInstalled(NoAnswer):
    """The host has no jobtrack."""


def visit(route: Route, question: Question, deadline: Deadline) -> Answer:
    """Raises NoAnswer or Unreachable."""
    try:
        return _visit_once(route, question, deadline)
    except ConnectionLost:  # It may have gone through the run's own ssh master, which has ended meanwhile.
        return _visit_once(route, question, deadline)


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
    last_words = text.last_words(reply.errors) or f"exit {reply.code}"
    raise NoAnswer(f"jobtrack there gave no answer ({last_words}). If it is an older release, upgrade it")
