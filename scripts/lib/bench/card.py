"""On a real NVIDIA card."""

import statistics
import subprocess
import time

from scripts.lib.bench.measure import report, sandbox
from tests.support import real_gpu


def gpu():
    delays = []
    for _ in range(3):
        with sandbox() as box:
            idle = real_gpu.used_memory()
            real_gpu.start_ranks(box, 4).kill()
            begin = time.perf_counter()
            reaper = box.start(["jobtrack", "reap", "--grace", "0"], stdout=subprocess.DEVNULL)
            while real_gpu.used_memory() > idle + real_gpu.SLACK:
                assert time.perf_counter() < begin + 30
                time.sleep(0.005)
            delays.append(time.perf_counter() - begin)
            assert reaper.wait() == 0
    report("from starting reap --grace 0 to the memory of 4 ranks free", statistics.median(delays), "s", most=0.6)
