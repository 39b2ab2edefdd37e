"""The far end of a visit to a node: reads a handover on standard input, reaps, and prints the answer."""

import json
import os
import signal
import sys

from jobtrack.base import codec, helper_process
from jobtrack.base.deadline import Deadline
from jobtrack.ledger.handover import STARTED, Errand
from jobtrack.reap import choose
from jobtrack.reap.steps import reap


def main() -> None:
    """On the node. The work is done by a grandchild, which outlives the step wherever the run's workers can."""
    errand = Errand.from_json(sys.stdin.read())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, STARTED)
    answer, writer = os.pipe()
    if (child := helper_process.fork()) == 0:
        try:
            os.setsid()
            if helper_process.fork() == 0:
                writer = helper_process.keep_only(writer)
                deadline = Deadline(errand.options.deadline)
                report = reap(
                    choose.handed_over(errand, deadline), errand.options, deadline, by="visit", this_host_only=True
                )
                with open(writer, "w") as pipe:
                    print(json.dumps(codec.encode(report.items)), file=pipe)
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    sys.stdout.buffer.write(helper_process.read_to_end(answer, Deadline(errand.options.deadline + 5)) or b"")


if __name__ == "__main__":
    main()
