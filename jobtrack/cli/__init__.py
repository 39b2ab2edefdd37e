"""The command line. Each command is a module that is imported only when it is called."""

import contextlib
import gc
import importlib
import os
import sys
from typing import NoReturn

import click

from jobtrack import __version__
from jobtrack.base import log
from jobtrack.base.errors import WrongCall, cause
from jobtrack.cli import streams

_COMMANDS = (
    *("record-pid", "record-job", "record-container", "record-path", "defer"),
    *("reap", "status", "who", "run", "sweep", "spare", "doctor", "epilog", "hook", "history"),
)
# Only a reap calls it, over ssh.
_FAR_END = "visit"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*_COMMANDS, _FAR_END):
            return None
        command: click.Command = importlib.import_module(f"jobtrack.cli.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="jobtrack", message="%(prog)s %(version)s")
def group() -> None:
    """Record what a CI run starts, and end it: processes, GPU workers, Slurm jobs, containers and files."""


def main() -> NoReturn:
    """For `python -m jobtrack`, and for a program that calls it and catches SystemExit."""
    code = run_command()
    gc.freeze()  # Else Python's exit collects all that the command has made.
    sys.exit(code)


def script() -> NoReturn:
    """The installed command. It skips Python's own clean-up, which costs a short command several milliseconds."""
    code = run_command()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def run_command() -> int:
    # Nearly all objects live to the end, so collecting is time lost.
    gc.freeze()
    gc.set_threshold(100_000)
    log.use_own_sink()
    streams.prepare()
    return _exit_code()


def _exit_code() -> int:
    """Python's own code for a crash is 1, which here means that something remains."""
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
