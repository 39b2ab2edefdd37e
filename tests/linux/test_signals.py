"""Signals to the processes of this host."""

import os
import signal

from jobtrack.linux import procfs, signals


def test_a_dismissed_helper_is_gone_and_not_only_signalled(box):
    for _ in range(10):
        helper = box.start(["sleep", "600"])
        # Else the kernel may let it die first, before the sender goes on.
        os.sched_setscheduler(helper.pid, os.SCHED_BATCH, os.sched_param(0))
        signals.dismiss(procfs.identity_of(helper.pid))
        assert helper.poll() == -signal.SIGKILL
