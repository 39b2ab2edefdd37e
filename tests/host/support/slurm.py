"""Debian's Slurm services, with one node whose jobs are tracked by cgroups."""

import re
import socket
import time
from pathlib import Path

import pytest

from tests.host.support.machine import call, wait_until

SERVICES = ("munge", "slurmctld", "slurmd")
CONFIGURATION_FILE = Path("/etc/slurm/slurm.conf")
EPILOG = Path("/etc/slurm/epilog.sh")
NO_EPILOG = "#!/bin/sh\n"
CONFIGURATION = f"""\
ClusterName=lab
SlurmctldHost={socket.gethostname()}(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
Epilog={EPILOG}
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
MessageTimeout=60
NodeName={socket.gethostname()} NodeAddr=127.0.0.1 CPUs=16
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def submit(name, *flags, script="sleep 3600"):
    """A line of shell that submits a job, and writes its ID to NAME.job."""
    return f"sbatch --parsable --job-name={name} {' '.join(flags)} --wrap '{script}' >{name}.job"


def submit_and_record(name, *flags, **how):
    return f"{submit(name, *flags, **how)}; jobtrack record-job $(cat {name}.job)"


class Cluster:
    def start(self):
        CONFIGURATION_FILE.write_text(CONFIGURATION)
        Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v2\n")
        self.set_epilog(NO_EPILOG)
        # Slurm resolves with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the host's only IPv4 address.
        call("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")
        call("systemctl", "start", *SERVICES)
        wait_until(self._is_ready)

    def _is_ready(self):
        log = ["journalctl", "--lines=30", *(f"--unit={service}" for service in SERVICES)]
        assert "failed" not in call("systemctl", "is-active", *SERVICES, check=False), call(*log)
        return self.node_state() in ("idle", "mixed")

    def node_state(self):
        return call("sinfo", "--noheader", "--format=%T", check=False)

    def stop(self):
        """The controller saves its state. Running jobs go on."""
        call("systemctl", "stop", *SERVICES)

    def set_epilog(self, text):
        EPILOG.write_text(text)
        EPILOG.chmod(0o755)

    def queue(self):
        """The state of each job."""
        return dict(line.split() for line in call("squeue", "--noheader", "--format=%i %T").splitlines())

    def field(self, job, name):
        """Also of a job that has ended."""
        return call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")

    def wait_until_running(self, job):
        wait_until(lambda: self.queue().get(job) == "RUNNING")

    def wait_until_requeued(self, job):
        """The controller notices a lost job only when the node registers, and not in its own first 20 seconds."""

        def is_requeued():
            registered = self._start_of_slurmd()
            second = int(time.time())
            wait_until(lambda: time.time() >= second + 1)  # Slurm keeps the start in whole seconds.
            call("systemctl", "reset-failed", "slurmd")  # Or systemd would refuse so many starts.
            call("systemctl", "restart", "slurmd")
            wait_until(lambda: self._start_of_slurmd() != registered)
            return self.field(job, "RestartCnt") == "1"

        wait_until(is_requeued)

    def _start_of_slurmd(self):
        """As the controller knows it."""
        return re.search(r"SlurmdStartTime=(\S+)", call("scontrol", "show", "node"))[1]

    def wait_until_gone(self, job):
        wait_until(lambda: job not in self.queue())

    def clear(self):
        if jobs := self.queue():
            call("scancel", *jobs)
            wait_until(lambda: not self.queue())


@pytest.fixture(scope="module")
def cluster():
    started = Cluster()
    started.start()
    yield started
    started.stop()
    CONFIGURATION_FILE.unlink()  # Or later runs would find a Slurm that does not answer.


@pytest.fixture
def slurm(cluster, box):
    yield cluster
    cluster.set_epilog(NO_EPILOG)
    cluster.clear()
