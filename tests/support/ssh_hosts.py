"""Private ssh hosts on loopback, with their own keys and users. Each has its own PIDs, name and home directory."""

import functools
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.sandbox import NOBODY, wait_until
from tests.support.slurm import SEARCH_PATH, free_ports

SHELLS = ("bash", "dash", "zsh", "tcsh")
INSTALL = "apt-get install openssh-server openssh-client zsh tcsh rsync pdsh"
IS_ROOT = os.getuid() == 0
UNSHARE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"]
UNSHARE += [] if IS_ROOT else ["--user", "--map-current-user", "--keep-caps"]
WITHOUT_RIGHTS = "" if IS_ROOT else "setpriv --inh-caps=-all --ambient-caps=-all"
# What keeps jobtrack on a host away from this machine's own Slurm, engines and devices.
CONFINING = "SLURM_CONF JOBTRACK_DEV_DIR JOBTRACK_SHM_DIR DOCKER_HOST CONTAINER_HOST PYTEST_DISABLE_PLUGIN_AUTOLOAD"
CHATTER = "echo 'Welcome! 12 jobs |x|'; echo 'error: Invalid user, quota' >&2; printf 'no newline'\n"


@functools.cache
def missing():
    """Why no private host can be started here, if none can."""
    if not all(shutil.which(name, path=SEARCH_PATH) for name in ("sshd", "ssh", "rsync", "pdsh", *SHELLS)):
        return f"sshd or one of the programs that use it is not installed ({INSTALL})"
    if subprocess.run([*UNSHARE, "true"], stderr=subprocess.DEVNULL).returncode:
        return "a private ssh host needs namespaces of its own, and the kernel refuses them"
    return None


class Host:
    """The user "ci" has bash, and a user is named for each shell. As root there is also "other", with another ID."""

    def __init__(self, hosts, name, path, settings):
        self.name = name
        self.folder = hosts.box.folder(f"hosts/{name}", 0o755)
        self.home = hosts.box.folder(f"hosts/{name}/home")
        (self.port,) = free_ports(1)
        self.authorized_keys = self.folder / "authorized_keys"
        self._hosts = hosts
        shutil.copy(hosts.folder / "id.pub", self.authorized_keys)
        self._write_users()
        (self.folder / "sshd_config").write_text(
            "\n".join(
                [
                    *settings,
                    f"ListenAddress 127.0.0.1:{self.port}",
                    f"HostKey {hosts.folder}/host_key",
                    f"AuthorizedKeysFile {self.authorized_keys}",
                    f"SetEnv PATH={path}",
                    f"AcceptEnv {CONFINING}",
                    *("PidFile none", "StrictModes no", "UsePAM no", "PermitUserRC no", "PrintMotd no"),
                    *("AuthenticationMethods publickey", "Subsystem sftp internal-sftp", ""),
                ]
            )
        )

    def _write_users(self):
        own = f"{os.getuid()}:{os.getgid()}"
        users = [f"ci:*:{own}::{self.home}:/bin/bash", "sshd:*:65533:65533::/run/sshd:/bin/false"]
        users += [f"{shell}:*:{own}::{self.home}:{shutil.which(shell)}" for shell in SHELLS]
        users += [f"other:*:{NOBODY}:{NOBODY}::{self.home}:/bin/bash"] * IS_ROOT
        (self.folder / "passwd").write_text("\n".join([*users, ""]))
        (self.folder / "group").write_text(f"ci:*:{os.getgid()}:\n")
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {self.name}\n")

    def boot(self):
        """bash stays as PID 1, and collects the orphans."""
        script = f"""
            {sys.executable} -IS -c 'import _socket; _socket.sethostname("{self.name}")'
            for name in passwd group hosts; do mount --bind {self.folder}/$name /etc/$name; done
            mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd; mount -t tmpfs none /var/log
            mount -t devpts -o newinstance,ptmxmode=666 none /dev/pts; mount --bind /dev/pts/ptmx /dev/ptmx
            {WITHOUT_RIGHTS} {shutil.which("sshd", path=SEARCH_PATH)} -De -f {self.folder}/sshd_config; exit"""
        with (self.folder / "log").open("w") as log:
            self._process = self._hosts.box.start([*UNSHARE, "bash", "-ec", script], stdout=log, stderr=log)
        wait_until(lambda: "Server listening" in self.log or self._process.poll() is not None)
        assert self._process.poll() is None, self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def logins(self):
        return self.log.count("Accepted publickey")

    def freeze(self):
        """It takes connections, and never answers."""
        self._listener().suspend()

    def thaw(self):
        self._listener().resume()

    def _listener(self):
        (init,) = psutil.Process(self._process.pid).children()
        return next(child for child in init.children() if "listener" in " ".join(child.cmdline()))

    def power_off(self):
        for init in psutil.Process(self._process.pid).children():
            init.kill()
        self._process.wait()


class Hosts:
    def __init__(self, box):
        self.box = box
        self.folder = box.folder("hosts", 0o755)
        self.config = self.folder / "ssh_config"
        self.known_hosts = self.folder / "known_hosts"
        self.real_ssh = shutil.which("ssh")
        self._path = box.env["PATH"]
        self._started = []
        for key in ("host_key", "id"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key], check=True)
        self.known_hosts.write_text(f"lab {(self.folder / 'host_key.pub').read_text()}")
        self._write_config()
        box.write("hosts/bin/ssh", f'#!/bin/sh\nexec {self.real_ssh} -F {self.config} "$@"\n').chmod(0o755)
        box.env["PATH"] = f"{self.folder}/bin:{box.env['PATH']}"

    def start(self, name, *, with_jobtrack=True, chatty=False, settings=()):
        without = ":".join(folder for folder in self._path.split(":") if not Path(folder, "jobtrack").exists())
        if chatty:
            settings = [*settings, f"Banner {self.box.write('hosts/banner', 'error: for authorized use only')}"]
        host = Host(self, name, self._path if with_jobtrack else without, settings)
        if chatty:
            (host.home / ".bashrc").write_text(CHATTER)
        self._started.append(host)
        self._write_config()
        host.boot()
        return host

    def _write_config(self):
        lines = [f"Host {host.name}\n Port {host.port}" for host in self._started]
        lines += [f"Host * {' '.join(f'!{host.name}' for host in self._started)} !by-options", " ProxyCommand false"]
        lines += ["Host *", "HostName 127.0.0.1", "User ci", f"IdentityFile {self.folder}/id", "IdentitiesOnly yes"]
        lines += ["IdentityAgent none", "HostKeyAlias lab", f"UserKnownHostsFile {self.known_hosts}"]
        lines += ["GlobalKnownHostsFile /dev/null", "KexAlgorithms curve25519-sha256", f"SendEnv {CONFINING}", ""]
        self.config.write_text("\n".join(lines))

    @functools.cached_property
    def agent(self):
        """The words that run a command on the CI agent. As from another machine, no host's process is seen there."""
        holder = self.box.start([*UNSHARE, "bash", "-c", "echo; while :; do sleep 600; done"], stdout=subprocess.PIPE)
        holder.stdout.readline()
        (init,) = psutil.Process(holder.pid).children()
        as_this_user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={init.pid}", "--pid", "--mount", f"--wd={self.box.path}", *as_this_user]

    def jobtrack(self, *words, **how):
        return self.box.jobtrack(*words, via=self.agent, **how)

    def reap(self, *words, **how):
        return self.box.reap(*words, via=self.agent, **how)

    def shell(self, script, **how):
        return self.box.run([*self.agent, "bash", "-ec", script], **how)

    def run(self, script, *flags, patterns="*", **how):
        """`jobtrack run` of a script, on the agent."""
        following = ["--ssh", patterns] if patterns else []
        return self.jobtrack("run", *following, *flags, "--", "bash", "-ec", script, **how)

    def start_run(self, script, *flags, patterns="*", **how):
        """Returns once the script has got to its end, where it waits."""
        up = self.box.folder() / "up"
        following = ["--ssh", patterns] if patterns else []
        command = ["jobtrack", "run", *following, *flags, "--", "bash", "-ec", f"{script}\ntouch {up}; sleep 600"]
        process = self.box.start([*self.agent, *command], **how)
        wait_until(lambda: up.exists() or process.poll() is not None, 60)
        assert up.exists()
        return process

    def abandon(self, script, *flags, **how):
        """A run whose `jobtrack run` and guard are killed once the script is through, so that nothing reaps it."""
        process = self.start_run(script, *flags, **how)
        (wrapper,) = psutil.Process(process.pid).children()
        guards = [one for one, line in self.box.command_lines().items() if "jobtrack guard" in line]
        own = [guard for guard in guards if guard.create_time() >= wrapper.create_time()]
        for one in (*own, wrapper):
            one.kill()
        process.wait()


def detached(workers, kind):
    """A remote command that starts a worker, and returns once that is ready. Every shell reads it."""
    start = f"setsid -f {' '.join(workers.command(kind))} >/dev/null 2>&1"
    return f"\"sh -c '{start}; until [ -e {workers.folder}/{kind}.ready ]; do sleep 0.01; done'\""
