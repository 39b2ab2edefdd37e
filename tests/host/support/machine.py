"""What an administrator does to the emulated host."""

import contextlib
import pwd
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.sandbox import CHECKOUT

RECIPES = CHECKOUT / "docs/recipes"
# The user of CI jobs. The number is its user ID and its group ID.
RUNNER_NAME, RUNNER = "gitlab-runner", 2000
RUNNER_HOME = Path("/home", RUNNER_NAME)
# Emulated programs are about ten times slower, and slower still on a busy machine.
WAIT_TIMEOUT = 300


def call(*argv, check=True):
    """Runs a command as root, and returns its output."""
    words = [str(word) for word in argv]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd="/")
    assert not (check and done.returncode), f"{shlex.join(words)}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def wait_until(condition):
    """Returns the first true value."""
    end = time.monotonic() + WAIT_TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < end, f"waited {WAIT_TIMEOUT} s in vain"
        time.sleep(0.2)
    return value


def unit_property(unit, name):
    return call("systemctl", "show", "--value", f"--property={name}", unit)


def unit_log(unit):
    """What the unit printed the last time it ran."""
    call("journalctl", "--sync")
    invocations = call("journalctl", "--output=cat", "--output-fields=_SYSTEMD_INVOCATION_ID", f"_SYSTEMD_UNIT={unit}")
    return call("journalctl", "--output=cat", f"_SYSTEMD_INVOCATION_ID={invocations.split()[-1]}")


@pytest.fixture(scope="session", autouse=True)
def runner_user():
    if RUNNER_NAME not in [user.pw_name for user in pwd.getpwall()]:
        call("useradd", "--create-home", "--user-group", f"--uid={RUNNER}", "--shell=/bin/bash", RUNNER_NAME)


@pytest.fixture(scope="session")
def sweep_units():
    """The shipped services and timers, installed and not started."""
    units = [
        shutil.copy(unit, "/etc/systemd/system")
        for unit in sorted((*RECIPES.glob("*.service"), *RECIPES.glob("*.timer")))
    ]
    call("systemctl", "daemon-reload")
    return units


@contextlib.contextmanager
def clock_set_to(moment):
    """Afterwards the clock shows the true time again."""
    ahead = moment - time.time()
    time.clock_settime(time.CLOCK_REALTIME, moment)
    try:
        yield
    finally:
        time.clock_settime(time.CLOCK_REALTIME, time.time() - ahead)
