import argparse
import importlib.util
import os
import platform
import sys

from scripts.lib.bench import card, containers, earlier, fleet, growth, jobs, measure, overhead, paths, processes, ssh
from tests.support import docker_engine, engine, slurm, ssh_hosts

WITH_SLURM = (jobs.cancelling, jobs.many_jobs, jobs.capture, ssh.login_jobs, fleet.with_slurm)
WITH_ENGINE = (containers.labelling, containers.removing)
WITH_HOSTS = (ssh.following, ssh.visits, ssh.login_jobs)
SECTIONS = (
    *(processes.reaping, processes.crowded_run, processes.gpu_overhead, processes.guard),
    *(overhead.commands, overhead.wrapper, overhead.plugin, overhead.leaking_tests),
    *(*WITH_SLURM, *WITH_ENGINE, containers.removing_on_docker, ssh.following, ssh.visits),
    *(fleet.hook, fleet.history, fleet.crowded_ledger),
    *(paths.tree, growth.growth, processes.methods, card.gpu),
)


def obstacle(section):
    if section is card.gpu and not (os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")):
        return "it needs an NVIDIA card and PyTorch"
    if section is containers.removing_on_docker:
        return docker_engine.missing()
    if section in WITH_HOSTS and ssh_hosts.missing():
        return ssh_hosts.missing()
    if section in WITH_ENGINE:
        return engine.missing()
    return slurm.missing() if section in WITH_SLURM else None


def main():
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser("scripts/bench", description="Exits 1 when a goal is missed.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--against", metavar="COMMIT", help="compare the everyday commands with this commit's instead")
    arguments = parser.parse_args()
    names = arguments.sections or ([] if arguments.against else list(sections))
    if unknown := set(names) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}")
    if arguments.against:
        earlier.against(arguments.against)
    for name in names:
        if reason := obstacle(sections[name]):
            print(f"{name}: not measured: {reason}")
        else:
            sections[name]()
    return bool(measure.missed)


sys.exit(main())
