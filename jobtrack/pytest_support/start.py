"""Starts tracking a pytest run."""

from __future__ import annotations  # Older releases of pytest do not export the types that are named here.

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pytest

from jobtrack.base import hung, settings
from jobtrack.base.errors import WrongCall
from jobtrack.base.log import never_raising, warn
from jobtrack.linux import label
from jobtrack.pytest_support.tracking import Tracking
from jobtrack.record import capture, runs
from jobtrack.record.capture import Following, usable_directories
from jobtrack.record.handover import start_guard


def start(config: pytest.Config, options: object, asked: Mapping[str, Any]) -> None:
    """`asked` has each setting by its flag, else by the ini file. `options` has only the flags."""
    mode = (asked["jobtrack_leaks"] or settings.LEAKS.text or settings.LEAKS.default).strip().lower()
    if mode not in settings.LEAKS.choices:
        raise pytest.UsageError(f"jobtrack_leaks is {mode!r}, not one of off, warn and fail")
    guard = asked["jobtrack_guard"] or settings.GUARD.read()
    containers = bool(asked["jobtrack_containers"] or settings.CONTAINERS.read())
    ssh = _ssh_patterns(asked["jobtrack_ssh"])
    output = _output_dir(config, options)
    with never_raising("track this run"):
        directories = usable_directories(output)
        recorded = runs.record_process(os.getpid(), directories, exported=True, pytest=True)
        environ = pytest.MonkeyPatch()
        config.add_cleanup(environ.undo)
        environ.setenv(settings.RUN_VARIABLE, recorded.run_id)
        environ.setenv(label.VARIABLE, str(label.own()))
        if directories.output:
            environ.setenv(settings.OUTPUT_DIR.variable, directories.output)
        config.pluginmanager.register(Tracking(config, recorded, mode), "jobtrack-tracking")
        set_up = partial(capture.set_up, recorded, Following(not settings.NO_CAPTURE.read(), containers, ssh))
        if exports := hung.give_up_in_time("capture what the tests start", set_up):
            for name, value in exports.as_variables().items():
                environ.setenv(name, value)
        if guard and recorded.opened.root and recorded.opened.root.pid == os.getpid():
            start_guard(recorded)


def _ssh_patterns(given: str | list[str]) -> Sequence[str]:
    try:
        return capture.ssh_patterns(given.splitlines() if isinstance(given, str) else given)
    except WrongCall as error:
        raise pytest.UsageError(f"jobtrack_ssh: {error}") from None


def _output_dir(config: pytest.Config, options: object) -> str | None:
    """A flag is relative to where pytest was called, and an ini setting to its file."""
    if given := getattr(options, "jobtrack_dir", None):
        output = os.path.join(config.invocation_params.dir, os.path.expanduser(str(given)))
        if "--jobtrack-dir" in config.invocation_params.args and os.path.exists(output) and not config.inipath:
            warn("write --jobtrack-dir=DIR: pytest takes a separate DIR for a test path, and may miss its ini file")
        return output
    if given := config.getini("jobtrack_dir"):
        folder = config.inipath.parent if config.inipath else config.rootpath
        return os.path.join(folder, os.path.expanduser(str(given)))
    return None
