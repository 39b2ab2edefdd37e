"""A real NFS mount with root_squash. The server is this host, on loopback."""

import tempfile
from pathlib import Path

import pytest

from tests.host.support.machine import call
from tests.support.sandbox import gitlab

EXPORT = Path("/srv/export")


@pytest.fixture(scope="module")
def server():
    EXPORT.mkdir(exist_ok=True)
    EXPORT.chmod(0o1777)
    Path("/etc/exports").write_text(f"{EXPORT} 127.0.0.1(rw,root_squash,no_subtree_check)\n")
    # A server that has just started opens no file for this many seconds. Ten is the least.
    Path("/etc/nfs.conf.d/tests.conf").write_text("[nfsd]\ngrace-time=10\nlease-time=10\n")
    call("systemctl", "start", "nfs-server")
    yield
    call("systemctl", "stop", "nfs-server")


@pytest.fixture
def nfs(request, server, box):
    """An empty folder on the mount, which all may write. The parameter is the version of the protocol."""
    mount = Path(tempfile.mkdtemp(dir="/mnt"))
    call("mount", "-t", "nfs", "-o", f"vers={getattr(request, 'param', '4.2')}", f"127.0.0.1:{EXPORT}", mount)
    folder = Path(tempfile.mkdtemp(dir=mount))
    folder.chmod(0o777)
    box.env |= gitlab(1)
    yield folder
    box.close()
    call("umount", mount)
    mount.rmdir()
