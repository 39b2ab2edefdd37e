"""Signals to the processes of this host."""

import subprocess
import sys

from jobtrack.linux import procfs, signals


def test_a_dismissed_helper_is_gone_and_not_only_signalled(box):
    slow_to_exit = "import time; memory = b'x' * 20_000_000; print(flush=True); time.sleep(600)"
    helper = box.start([sys.executable, "-c", slow_to_exit], stdout=subprocess.PIPE)
    helper.stdout.readline()
    signals.dismiss(procfs.identity_of(helper.pid))
    assert helper.poll() == -9
