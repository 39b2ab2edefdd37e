"""A private podman, whose service speaks Docker's API on a socket in the sandbox. It leaves cgroups alone.

Containers can always be created, listed and removed. Only root's can run, in a network namespace of the engine's own.
"""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.sandbox import wait_until

INSTALL = "scripts/test installs it, or says how to"
CLIENTS = f"{sys.prefix}/docker/bin:{os.environ['PATH']}"
COMPOSE_1 = "/usr/bin/docker-compose"
IMAGE = "localhost/busybox"
CONFIGURATION = """
    [containers]
    cgroups = "disabled"
    default_ulimits = []
    [engine]
    cgroup_manager = "cgroupfs"
    events_logger = "none"
    lock_type = "file"
    tmp_dir = "{folder}/tmp"
    [network]
    network_config_dir = "{folder}/networks"
"""
STORAGE = """
    [storage]
    driver = "vfs"
    graphroot = "{folder}/storage"
    runroot = "{folder}/run"
"""
# Root's podman would write to /run and /var, and add bridges. crun refuses a mix of cgroups v1 and v2.
ROOTS_SET_UP = """
    for folder in /run /var/lib /var/cache; do mount -t tmpfs none $folder; done
    umount --recursive --lazy /sys/fs/cgroup || true
    mount -t cgroup2 -o ro none /sys/fs/cgroup || true
    echo ready
    exec sleep 3600
"""


def missing():
    """Why no private engine can be started here, if none can."""
    for name in ("podman", "crun", "busybox", "docker"):
        if not shutil.which(name, path=CLIENTS):
            return f"{name} is missing: {INSTALL}"
    return None


def busybox_image():
    """As a tar file. Debian's busybox-static needs no library."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
        archive.add(shutil.which("busybox"), "bin/busybox")
        for name in ("sh", "sleep", "true", "touch"):
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(link)
    return packed.getvalue()


class Engine:
    def __init__(self, box):
        self._box = box
        folder = box.folder("engine", 0o700)
        self.socket = folder / "api.sock"
        box.env |= {
            "CONTAINERS_CONF": box.write("engine/containers.conf", CONFIGURATION.format(folder=folder)),
            "CONTAINERS_STORAGE_CONF": box.write("engine/storage.conf", STORAGE.format(folder=folder)),
            "XDG_RUNTIME_DIR": box.folder("engine/xdg", 0o700),
            "DPKG_ADMINDIR": box.folder("engine/dpkg"),  # Else podman searches all of Debian's packages for its own.
            "DOCKER_HOST": f"unix://{self.socket}",
            "CONTAINER_HOST": f"unix://{self.socket}",
            "PATH": f"{box.folder('clients')}:{box.env['PATH']}",
        }
        self._link("clients/docker", shutil.which("docker", path=CLIENTS))
        if compose := shutil.which("docker-compose", path=f"{sys.prefix}/docker/bin"):
            self._link(".docker/cli-plugins/docker-compose", compose)
        self._set_up(folder)

    def _set_up(self, folder):
        namespaces = self._roots_namespaces(ROOTS_SET_UP) if os.getuid() == 0 else ()
        # The words that lead to where podman works without its service.
        self.local = [*namespaces, "env", "-u", "CONTAINER_HOST"]
        self._service_command = [*self.local, "podman", "system", "service", "--time=0", f"unix://{self.socket}"]
        imported = self._box.run([*self.local, "podman", "import", "-", IMAGE], stdin=busybox_image())
        assert imported.code == 0, imported
        self.start()

    def _link(self, name, target):
        path = self._box.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)

    def _roots_namespaces(self, set_up):
        kinds = ["--mount", "--net", "--cgroup"]
        holder = self._box.start(["unshare", *kinds, "sh", "-ec", set_up], stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"ready\n"
        return ["nsenter", f"--target={holder.pid}", "--wd", *kinds]

    def start(self):
        self._service = self._box.start(self._service_command, stderr=subprocess.DEVNULL)
        wait_until(self._answers)

    def _answers(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def signal(self, signum):
        """Rootless, the service is a child of the command that was started."""
        os.killpg(self._service.pid, signum)

    def stop(self):
        self.signal(9)
        wait_until(lambda: not self._answers())

    def docker(self, *words):
        """As someone outside any run."""
        result = self._box.run(["docker", *words])
        assert result.code == 0, result
        return result.out.strip()

    def create(self, name, *flags):
        """Returns its ID."""
        return self.docker("create", f"--name={name}", *flags, IMAGE, "sleep", "600")

    def names(self, *flags):
        return set(self.docker("ps", "--format={{.Names}}", *(flags or ["--all"])).split())

    def running(self):
        return self.names("--filter=status=running")

    def networks(self):
        """Without the engine's own."""
        return set(self.docker("network", "ls", "--format={{.Name}}").split()) - {"bridge", "podman", "host", "none"}

    def volumes(self):
        return set(self.docker("volume", "ls", "--quiet").split())

    def inspect(self, name, kind="container"):
        return json.loads(self.docker(kind, "inspect", name))[0]

    def labels(self, name):
        return self.inspect(name)["Config"]["Labels"] or {}


def has_compose(box, spelling):
    is_installed = Path(COMPOSE_1).exists() if spelling == "docker-compose" else True
    return is_installed and box.run([*spelling.split(), "version"]).code == 0
