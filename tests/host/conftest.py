"""These tests change the users, mounts, services and clock of their machine. Only scripts/test-host can run them."""

from pathlib import Path

import pytest

IN_EMULATED_HOST = "jobtrack-test-host" in Path("/proc/cmdline").read_text().split()
FIXTURES = ("machine", "box", "slurm", "reboot", "containers", "nfs")

collect_ignore_glob = [] if IN_EMULATED_HOST else ["*"]


def pytest_configure(config):
    if IN_EMULATED_HOST:
        for module in FIXTURES:
            config.pluginmanager.import_plugin(f"tests.host.support.{module}")


def pytest_collect_file(file_path):
    """Outside, this is reached only for a file that was named on the command line."""
    if not IN_EMULATED_HOST:
        raise pytest.UsageError(f"{file_path.name} runs only in the emulated host. Use scripts/test-host.")
