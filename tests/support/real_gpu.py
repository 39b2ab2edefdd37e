"""PyTorch workers on a real card."""

import functools
import os
import subprocess
import sys

from tests.support.sandbox import PROGRAMS, wait_until

GIB = 1 << 30
# What the driver's own use of an idle card varies by.
SLACK = 200 << 20
DRIVER_VARIABLES = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


@functools.cache
def _cards():
    import pynvml

    pynvml.nvmlInit()
    return pynvml, [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def used_memory():
    nvml, cards = _cards()
    return sum(nvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)


def use_the_driver(box):
    box.env |= {name: os.environ[name] for name in DRIVER_VARIABLES if name in os.environ} | {"JOBTRACK_DEV_DIR": None}


def start(box, launcher, *flags, count=1, env=None, via=()):
    """Starts a recorded launcher of `count` workers. Returns it once each holds 1 GiB, with their folder on it."""
    use_the_driver(box)
    folder = box.folder()
    command = [*launcher, PROGRAMS / "cuda_worker.py", folder, *flags]
    recorded = [*via, "sh", "-c", 'jobtrack record-pid --no-guard $$; exec "$@"', "sh", *command]
    process = box.start(recorded, env, stdout=subprocess.DEVNULL)
    process.folder = folder
    wait_until(lambda: len(list(folder.glob("*.steps"))) == count, 150)
    return process


def start_ranks(box, count, env=None):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    return start(box, torchrun, count=count, env=env)


def workers_of(process):
    return {int(path.stem) for path in process.folder.glob("*.steps")}


def steps_of(process):
    return sum(path.stat().st_size for path in process.folder.glob("*.steps"))
