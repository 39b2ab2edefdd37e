"""Starts tracking a pytest run."""

import os

import pytest

from jobtrack.base import settings
from jobtrack.base.log import warn
from jobtrack.ledger.journal import Directories
from jobtrack.linux import label
from jobtrack.pytest_support.tracking import Tracking
from jobtrack.record import capture, runs
from jobtrack.tracker import never_raising


def start(config: pytest.Config, options: object) -> None:
    mode = (
        getattr(options, "jobtrack_leaks", None) or config.getini("jobtrack_leaks") or os.environ.get("JOBTRACK_LEAKS")
    )
    if (mode := (mode or "warn").strip().lower()) not in ("off", "warn", "fail"):
        raise pytest.UsageError(f"jobtrack_leaks is {mode!r}, not one of off, warn and fail")
    guard = getattr(options, "jobtrack_guard", False) or config.getini("jobtrack_guard") or settings.GUARD.read()
    # A flag is relative to where pytest was called, and a setting to where it stands.
    output = None
    if given := getattr(options, "jobtrack_dir", None):
        output = os.path.join(config.invocation_params.dir, os.path.expanduser(given))
        if "--jobtrack-dir" in config.invocation_params.args and os.path.exists(output) and not config.inipath:
            warn("write --jobtrack-dir=DIR: pytest takes a separate DIR for a test path, and may miss its ini file")
    elif given := config.getini("jobtrack_dir"):
        output = os.path.join(config.inipath.parent if config.inipath else config.rootpath, os.path.expanduser(given))

    with never_raising("track this run"):
        directories = Directories.from_settings(output)
        recorded = runs.record_process(os.getpid(), directories, exported=True, pytest=True)
        environ = pytest.MonkeyPatch()
        config.add_cleanup(environ.undo)
        environ.setenv(settings.RUN_VARIABLE, recorded.run_id)
        environ.setenv(label.VARIABLE, str(label.own()))
        if directories.output:
            environ.setenv(settings.OUTPUT_DIR.variable, directories.output)
        config.pluginmanager.register(Tracking(recorded, mode), "jobtrack-tracking")
        if not settings.NO_CAPTURE.read() and (path := capture.install(recorded.journal)):
            environ.setenv("PATH", path)
        if guard and recorded.opened.root and recorded.opened.root.pid == os.getpid():
            from jobtrack.record.start_guard import start_guard

            start_guard(recorded)
