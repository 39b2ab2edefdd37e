import argparse
import importlib.util
import os
import platform
import sys

from scripts.lib.bench import card, job, measure, methods, others, reaps
from tests.support import engine, slurm, ssh_hosts


def missing_card():
    has_both = os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")
    return None if has_both else "it needs an NVIDIA card and PyTorch"


SECTIONS = (
    *(job.commands, job.cancel, job.stacks, job.footprint, job.leaking_tests, job.reaping_tests, job.hook),
    *(reaps.workers, reaps.jobs, reaps.many_jobs, reaps.growth),
    *(others.containers, others.ssh, others.history, methods.methods, card.gpu),
)
# Each says why its section cannot be measured here, if it cannot.
OBSTACLES = {
    reaps.jobs: slurm.missing,
    reaps.many_jobs: slurm.missing,
    others.containers: engine.missing,
    others.ssh: ssh_hosts.missing,
    card.gpu: missing_card,
}


def main():
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser("scripts/bench", description="Exits 1 when a goal is missed.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    names = parser.parse_args().sections or list(sections)
    if unknown := set(names) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}")
    for name in names:
        section = sections[name]
        if section in OBSTACLES and (reason := OBSTACLES[section]()):
            print(f"{name}: not measured: {reason}")
        else:
            section()
    return bool(measure.missed)


sys.exit(main())
