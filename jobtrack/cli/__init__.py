"""The command line. A command's module is imported only when it is called."""

import contextlib
import gc
import importlib
import os
import sys
from typing import NoReturn, cast

import click

from jobtrack import __version__
from jobtrack.base import log
from jobtrack.base.errors import WrongCall, cause
from jobtrack.cli import options, streams
from jobtrack.table import KINDS

_COMMANDS_BY_TASK = {
    "Protect a CI job": ("run", "hook", "wait"),
    "Record what a run owns, or what it is to keep": (
        "record-pid",
        *sorted((row.record_command for row in KINDS if row.record_command), key=lambda name: "record-" not in name),
        "spare",
    ),
    "Clean up": ("reap", "sweep", "epilog"),
    "Look, and change nothing": ("status", "who", "history", "doctor"),
}
_MODULES = {
    **dict.fromkeys(("run", "hook"), "cli.run"),
    **dict.fromkeys(("record-pid", "spare"), "cli.record"),
    **dict.fromkeys(("reap", "sweep"), "cli.reap"),
    **dict.fromkeys(("status", "who", "doctor"), "cli.look"),
    "wait": "cli.wait",
    "history": "history.cli",
    **{name: f"kinds.{row.folder}.cli" for row in KINDS for name in (row.record_command, *row.other_commands) if name},
}
_LONGEST_SUMMARY = 100


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _COMMANDS_BY_TASK.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _MODULES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for task, names in _COMMANDS_BY_TASK.items():
            with formatter.section(task):
                formatter.write_dl(
                    [(name.ljust(width), _load(name).get_short_help_str(_LONGEST_SUMMARY)) for name in names]
                )


def _load(name: str) -> click.Command:
    module = importlib.import_module(f"jobtrack.{_MODULES[name]}")
    return cast(click.Command, getattr(module, f"{name.replace('-', '_')}_command"))


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="jobtrack", message="%(prog)s %(version)s")
@options.verbose
def group() -> None:
    """Record what a CI job starts, and end it: processes, GPU workers, Slurm jobs, containers and files.

    A run is one recorded process, usually pytest, and all that it starts. To reap a run is to end what it owns, and to
    confirm that this is gone. `jobtrack COMMAND --help` explains a command, with an example.

    \b
    Examples:
      jobtrack run -- pytest
      jobtrack who --gpu 0
    """


def main() -> NoReturn:
    """For `python -m jobtrack`, and for a program that calls it and catches SystemExit."""
    sys.exit(_call_command())


def script() -> NoReturn:
    """The installed command. It skips Python's own clean-up, which costs a short command several milliseconds."""
    code = _call_command()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def _call_command() -> int:
    """Returns the exit code. Python's own for a crash is 1, which here means that something remains."""
    gc.set_threshold(100_000)  # Nearly all objects live to the end. Collecting them would cost a reap 10 ms.
    log.use_own_sink()
    streams.prepare()
    try:
        return int(group.main(prog_name="jobtrack", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return 2
    except WrongCall as error:
        log.warn(str(error))
        return 2
    except (click.Abort, KeyboardInterrupt):
        log.warn("interrupted")
        return 130
    except OSError as error:
        log.warn(f"{os.fsdecode(error.filename)}: {cause(error)}" if error.filename else cause(error))
        return 3
    except Exception:
        sys.excepthook(*sys.exc_info())
        log.warn("this is a bug in jobtrack. Nothing is known to be clean")
        return 3
