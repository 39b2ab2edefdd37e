"""The emulated host's own Docker, and podman for root and for the runner's user."""

import subprocess

import pytest

from tests.host.support.machine import RUNNER, RUNNER_HOME, RUNNER_NAME, call, wait_until
from tests.support.engine import IMAGE, busybox_image

# A container's first process ignores SIGTERM unless it handles it.
STUBBORN = f"{IMAGE} sleep 3600"
POLITE = f"""-v "$PWD:/box" {IMAGE} sh -c 'trap "touch /box/asked; exit" TERM; touch /box/up; sleep 3600 & wait'"""
UNTIL_UP = "until [ -e up ]; do sleep 0.1; done"


class Client:
    """docker or podman, as someone outside any run."""

    def __init__(self, box, program, user=RUNNER):
        self._box, self.program, self.user = box, program, user

    def call(self, line, **how):
        result = self._box.shell(f"{self.program} {line}", user=self.user, **how)
        assert result.code == 0, result
        return result.out.strip()

    def states(self):
        return dict(line.split()[:2] for line in self.call("ps --all --format '{{.Names}} {{.State}}'").splitlines())

    def networks(self):
        return set(self.call("network ls --format '{{.Name}}'").split()) - {"bridge", "host", "none", "podman"}

    def clear(self):
        if names := self.states():
            self.call(f"rm --force --volumes {'--time=0' * (self.program == 'podman')} {' '.join(names)}")
        self.call("network prune --force")
        self.call("volume prune --force")


@pytest.fixture(scope="session")
def docker_daemon():
    call("systemctl", "start", "docker")
    call("chgrp", RUNNER_NAME, "/var/run/docker.sock")  # The sandbox gives its commands no further groups.
    subprocess.run(["docker", "import", "-", IMAGE], input=busybox_image(), check=True)


@pytest.fixture
def docker(docker_daemon, box):
    del box.env["DOCKER_HOST"], box.env["CONTAINER_HOST"]
    client = Client(box, "docker")
    yield client
    client.clear()


@pytest.fixture(params=["rootless", "root"])
def podman(request, box):
    del box.env["CONTAINER_HOST"], box.env["DOCKER_HOST"]
    user = RUNNER if request.param == "rootless" else 0
    if user == RUNNER:
        call("loginctl", "enable-linger", RUNNER_NAME)
        wait_until(lambda: call("systemctl", "is-active", f"user@{RUNNER}", check=False) == "active")
        box.env |= {"HOME": RUNNER_HOME, "XDG_RUNTIME_DIR": f"/run/user/{RUNNER}"}
    else:
        box.env["PATH"] += ":/usr/sbin"  # For iptables.
    client = Client(box, "podman", user)
    if not client.call(f"images --quiet {IMAGE}"):
        client.call(f"import - {IMAGE}", stdin=busybox_image())
    yield client
    client.clear()
    call("loginctl", "disable-linger", RUNNER_NAME)
