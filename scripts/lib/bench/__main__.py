import argparse
import importlib.util
import os
import platform
import sys

from scripts.lib.bench import card, growth, jobs, measure, overhead, processes
from tests.support import slurm

WITH_SLURM = (jobs.cancelling, jobs.many_jobs, jobs.capture)
SECTIONS = (
    *(processes.reaping, processes.gpu_overhead, processes.guard, overhead.commands, overhead.wrapper, overhead.plugin),
    *(*WITH_SLURM, growth.growth, processes.methods, card.gpu),
)


def obstacle(section):
    if section is card.gpu and not (os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")):
        return "it needs an NVIDIA card and PyTorch"
    return slurm.missing() if section in WITH_SLURM else None


def main():
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser("scripts/bench", description="Exits 1 when a goal is missed.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    names = parser.parse_args().sections or list(sections)
    if unknown := set(names) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}")
    for name in names:
        if reason := obstacle(sections[name]):
            print(f"{name}: not measured: {reason}")
        else:
            sections[name]()
    return bool(measure.missed)


sys.exit(main())
