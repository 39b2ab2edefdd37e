"""The far end of a visit to a node: reads a handover on standard input, reaps, and prints the answer."""

import os
import signal
import sys

from jobtrack.base import helper_process
from jobtrack.base.deadline import Deadline
from jobtrack.ledger import visit_answer
from jobtrack.ledger.handover import Handover
from jobtrack.reap import choose
from jobtrack.reap.steps import reap
from jobtrack.results import Caller

_ANSWER_OVERTIME = 5.0


def main() -> None:
    """The work is done by a grandchild, which outlives the step wherever the run's workers can."""
    handover = Handover.from_json(sys.stdin.read())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, visit_answer.STARTED)
    reader, writer = os.pipe()
    if (child := helper_process.fork()) == 0:
        try:
            os.setsid()
            if helper_process.fork() == 0:
                _reap_and_answer(handover, helper_process.keep_only(writer))
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    answer = helper_process.read_to_end(reader, Deadline(handover.options.deadline + _ANSWER_OVERTIME))
    sys.stdout.buffer.write(answer or b"")


def _reap_and_answer(handover: Handover, writer: int) -> None:
    deadline = Deadline(handover.options.deadline)
    report = reap(choose.handed_over(handover, deadline), handover.options, deadline, Caller.VISIT)
    with open(writer, "wb") as pipe:
        pipe.write(visit_answer.to_line(report.items))


if __name__ == "__main__":
    main()
