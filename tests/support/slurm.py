"""A private Slurm on loopback, with its own munge key, configuration and ports. It leaves cgroups alone."""

import contextlib
import os
import pwd
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.sandbox import wait_until

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
INSTALL = "apt-get install slurmctld slurmd slurm-client munge"
# The arguments of sbatch for a job that stays in the queue.
HELD = "--hold --output=/dev/null --wrap true"


def missing():
    """Why no private Slurm can be started here, if none can."""
    if not all(shutil.which(name, path=SEARCH_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged")):
        return f"Slurm is not installed ({INSTALL})"
    with contextlib.suppress(OSError):
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    return "the host name does not resolve to loopback, so Slurm would listen on the network (scripts/test mends that)"


def common_settings(folder):
    user = pwd.getpwuid(os.getuid()).pw_name
    return {
        "ClusterName": "lab",
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthType": "auth/munge",
        "AuthInfo": f"socket={folder}/munge/socket",
        "StateSaveLocation": f"{folder}/state",
        "SlurmdSpoolDir": f"{folder}/spool-%n",
        "SlurmctldPidFile": f"{folder}/slurmctld.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
        "SlurmdParameters": "config_overrides",
        "ReturnToService": 2,
        "KillWait": 2,
        "MaxJobCount": 60000,
        "MaxArraySize": 20001,
    }


def write_configuration(folder, settings, lines):
    for name in ("state", "munge"):
        (folder / name).mkdir(mode=0o755)
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    (folder / "plugstack.conf").touch()
    (folder / "slurm.conf").write_text(
        "\n".join([*(f"{name}={value}" for name, value in settings.items()), *lines, ""])
    )
    if version(folder / "slurm.conf") >= (24, 5):
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")


def version(conf):
    printed = subprocess.check_output(
        ["sinfo", "--version"], env={"PATH": SEARCH_PATH, "SLURM_CONF": str(conf)}, text=True
    )
    return tuple(map(int, re.findall(r"\d+", printed)[:2]))


def munged(folder):
    files = {"key-file": "munge.key", "socket": "munge/socket", "pid-file": "munge/pid", "seed-file": "munge/seed"}
    # --force, because in a user namespace the directories above seem to belong to nobody.
    return ["munged", "--foreground", "--force", *(f"--{flag}={folder}/{name}" for flag, name in files.items())]


def free_ports(count):
    """From below the range that the kernel gives to outgoing connections, one of which could take a port meanwhile."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(20000, 32000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return ports


class Cluster:
    def __init__(self, **settings):
        self.folder = Path(tempfile.mkdtemp(prefix="jobtrack-slurm-"))
        self.folder.chmod(0o755)
        self.conf = self.folder / "slurm.conf"
        self.env = {"PATH": SEARCH_PATH, "SLURM_CONF": str(self.conf)}
        self._daemons = {}
        host = socket.gethostname().partition(".")[0]
        controller_port, node_port = free_ports(2)
        self._address = (socket.gethostbyname(socket.gethostname()), controller_port)
        own = {
            "SlurmctldHost": f"{host}({self._address[0]})",
            "SlurmctldPort": self._address[1],
            "SlurmdPort": node_port,
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        }
        lines = [
            f"NodeName=n1 NodeAddr={self._address[0]} NodeHostname={host} CPUs=64 RealMemory=64000",
            "PartitionName=main Nodes=n1 Default=YES State=UP",
            "PartitionName=hidden Nodes=n1 Hidden=YES State=UP",
        ]
        write_configuration(self.folder, common_settings(self.folder) | own | settings, lines)
        self.version = version(self.conf)

    def __enter__(self):
        try:
            self._spawn(munged(self.folder))
            wait_until((self.folder / "munge/socket").exists)
            self.start_controller()
            self._spawn(["slurmd", "-D", "-N", "n1"])
            self.wait_until_idle()
        except BaseException:
            print(*(log.read_text()[-2000:] for log in self.folder.glob("*.log")), sep="\n")
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(Exception):
            self.clear()
        for name in ("slurmd", "slurmctld", "munged"):
            self._end(name)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _spawn(self, argv):
        with (self.folder / f"{argv[0]}.log").open("a") as log:
            how = {
                "stdin": subprocess.DEVNULL,
                "stdout": log,
                "stderr": log,
                "start_new_session": True,
                "cwd": self.folder,
            }
            self._daemons[argv[0]] = subprocess.Popen(argv, env=self.env, **how)

    def _end(self, name):
        if daemon := self._daemons.pop(name, None):
            daemon.send_signal(signal.SIGCONT)
            daemon.terminate()
            try:
                daemon.wait(10)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(self._address) == 0

    def start_controller(self, *flags):
        self._spawn(["slurmctld", "-D", *flags])
        wait_until(self._listening)

    def wait_until_idle(self):
        wait_until(lambda: self.call("sinfo", "-h", "-p", "main", "-o", "%T", check=False) == "idle", 60)

    @contextlib.contextmanager
    def down(self, *, losing_state=False):
        self._end("slurmctld")
        try:
            yield
        finally:
            if losing_state:
                shutil.rmtree(self.folder / "state")
                (self.folder / "state").mkdir()
            self.start_controller()

    @contextlib.contextmanager
    def frozen(self):
        self._daemons["slurmctld"].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._daemons["slurmctld"].send_signal(signal.SIGCONT)

    def call(self, *argv, check=True, user=None):
        how = {} if user is None else {"user": user, "group": user, "extra_groups": []}
        done = subprocess.run(argv, env=self.env, cwd="/", capture_output=True, text=True, errors="replace", **how)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def submit(self, *flags, script="sleep 600", user=None):
        return self.call("sbatch", "--parsable", "--output=/dev/null", *flags, "--wrap", script, user=user)

    def queue(self):
        """The state of each job, with every array task by itself."""
        return dict(line.split() for line in self.call("squeue", "--all", "--array", "-h", "-o", "%i %T").splitlines())

    def wait_for(self, job, state="RUNNING"):
        wait_until(lambda: self.queue().get(job) == state, 60)

    def clear(self):
        def emptied():
            if jobs := self.call("squeue", "--all", "-h", "-o", "%F").split():
                self.call("scancel", "--quiet", *set(jobs), check=False)
            return not jobs

        wait_until(emptied, 120)
