"""Each way in which a call can name its engine leads a later reap there, whatever that reap's own variables say."""

import subprocess
import sys

import pytest

from tests.support.engine import IMAGE
from tests.support.live_run import LiveRun
from tests.support.sandbox import PROGRAMS, gitlab

OURS = gitlab(1, DOCKER_HOST=None, CONTAINER_HOST=None)
CREATE = f"create --name web {IMAGE} true"


@pytest.fixture
def nowhere(box):
    """Where a call goes that names no engine."""
    return OURS | {"DOCKER_HOST": f"unix://{box.path}/none.sock", "CONTAINER_HOST": f"unix://{box.path}/none.sock"}


def port_of_relay(box, engine, *certificates):
    relay = box.start([sys.executable, PROGRAMS / "tcp_relay.py", engine.socket, *certificates], stdout=subprocess.PIPE)
    return int(relay.stdout.readline())


def make_certificates(box):
    """One that signs itself serves as the authority, the server and the client."""
    folder = box.folder("certificates")
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", folder / "key.pem"]
    assert box.run(["openssl", "req", "-x509", *key, *subject, "-out", folder / "cert.pem"]).code == 0
    (folder / "ca.pem").symlink_to("cert.pem")
    return folder


def reaped_after(box, engine, env, *lines, reaper):
    LiveRun(box, env, lines, ["--containers"]).abandon()
    assert engine.names() == {"web"}
    result = box.reap(env=reaper)
    assert engine.names() == set(), result
    return result


@pytest.mark.parametrize("way", ["flag", "tcp", "tls", "context", "current context", "podman's url"])
def test_a_later_reap_finds_the_engine(box, engine, nowhere, way):
    host = f"unix://{engine.socket}"
    engine.docker("context", "create", "lab", f"--docker=host={host}")
    lines = {
        "flag": lambda: f"docker -H {host} {CREATE}",
        "tcp": lambda: f"DOCKER_HOST=tcp://127.0.0.1:{port_of_relay(box, engine)} docker {CREATE}",
        "tls": lambda: (
            f"DOCKER_HOST=tcp://127.0.0.1:{port_of_relay(box, engine, make_certificates(box))} "
            f"DOCKER_TLS_VERIFY=1 DOCKER_CERT_PATH=certificates docker {CREATE}"
        ),
        "context": lambda: f"docker --context lab {CREATE}",
        "current context": lambda: f"unset DOCKER_HOST; docker context use lab; docker {CREATE}",
        "podman's url": lambda: f"podman --url {host} {CREATE}",
    }
    result = reaped_after(box, engine, nowhere, lines[way](), reaper=nowhere)
    assert list(result.outcomes("container").values()) == ["ended"]
    (unanswered,) = result.items(outcome="unknown")
    assert "none.sock" in unanswered["detail"]


def test_podman_without_a_service_is_asked_with_the_runs_own_storage(box, engine):
    LiveRun(box, gitlab(1), [f"podman {CREATE}"], ["--containers"], via=engine.local).abandon()
    others = {"CONTAINERS_CONF": "/dev/null/x", "CONTAINERS_STORAGE_CONF": "/dev/null/x"}
    assert box.reap(via=engine.local, env=gitlab(1) | others).code == 0
    assert engine.names() == set()


def test_an_address_that_can_run_commands_is_not_in_the_output_directory(box, engine, nowhere):
    engine.docker("context", "create", "secret-lab", f"--docker=host=unix://{engine.socket}")
    LiveRun(box, nowhere, [f"docker --context secret-lab {CREATE}"], ["--containers"]).abandon()
    assert "secret-lab" not in box.journals(box.output / ".jobtrack")[0].read_text()
    result = box.reap(env=nowhere | {"JOBTRACK_STATE_DIR": box.folder()})
    assert result.code == 3
    assert engine.names() == {"web"}


def test_a_server_that_is_no_engine_is_unknown(box):
    server = box.start(
        [sys.executable, "-um", "http.server", "--bind=127.0.0.1", "0"], stdout=subprocess.PIPE, text=True
    )
    port = server.stdout.readline().partition(" port ")[2].split()[0]
    # With podman on PATH and no CONTAINER_HOST, the machine's own podman would be asked too.
    engines = {"DOCKER_HOST": f"tcp://127.0.0.1:{port}", "CONTAINER_HOST": None, "PATH": f"{sys.prefix}/bin"}
    box.jobtrack("record-container", "0123456789ab", env=gitlab(1) | engines)
    result = box.reap(env=gitlab(1))
    assert result.code == 3
    assert "not that of a container engine" in result.items("container", "unknown")[0]["detail"]
