"""A private Docker daemon, for the benchmark. It needs root, and leaves cgroups and the kernel's settings alone.

Containers run only with `--network=none`.
"""

import json
import os
import shutil

from tests.support import engine
from tests.support.engine import IMAGE, ROOTS_SET_UP, Engine, busybox_image

# containerd would make /opt/containerd, and dockerd would raise the kernel's limit on keys.
DOCKERS_SET_UP = """
    mount -t tmpfs none /opt
    for part in kernel vm fs; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
"""


def missing():
    if os.getuid() != 0 or not all(map(shutil.which, ("dockerd", "containerd", "runc"))):
        return "it needs root, and Debian's docker.io on PATH"
    return engine.missing()


class DockerEngine(Engine):
    def _set_up(self, folder):
        crun = {"path": shutil.which("crun"), "runtimeArgs": ["--cgroup-manager=disabled"]}
        settings = {
            "hosts": [f"unix://{self.socket}"],
            "data-root": str(folder / "storage"),
            "deprecated-key-path": str(folder / "key.json"),
            "storage-driver": "vfs",
            "bridge": "none",
            "iptables": False,
            "ip-forward": False,
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "runtimes": {"without-cgroups": crun},
            "default-runtime": "without-cgroups",
        }
        settings_file = self._box.write("engine/daemon.json", json.dumps(settings))
        self.local = self._roots_namespaces(DOCKERS_SET_UP + ROOTS_SET_UP)
        self._service_command = [*self.local, shutil.which("dockerd"), f"--config-file={settings_file}"]
        self.start()
        imported = self._box.run(["docker", "import", "-", IMAGE], stdin=busybox_image())
        assert imported.code == 0, imported
