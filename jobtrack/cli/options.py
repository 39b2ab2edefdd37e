"""The options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from jobtrack.base import settings
from jobtrack.base.errors import WrongCall

F = TypeVar("F", bound=Callable[..., Any])
PID = click.IntRange(1, (1 << 31) - 1)
# Whatever follows the first word of a user's command is that command's.
TAKES_COMMAND = {"allow_interspersed_args": False}


class Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return settings.duration(str(value))
        except WrongCall as error:
            self.fail(str(error), param, ctx)


def setting(name: str, *others: str, **attributes: Any) -> Callable[[F], F]:
    """An option that a JOBTRACK_* variable can set too."""
    variable = "JOBTRACK_" + name.lstrip("-").replace("-", "_").upper()
    return click.option(name, *others, envvar=variable, show_envvar=True, **attributes)


def tuning(**given: Any) -> settings.Options:
    return settings.options(**{name: value for name, value in given.items() if value is not None})


output = click.option(
    "-o", "--output-dir", "output", metavar="DIR", help="Default: JOBTRACK_OUTPUT_DIR, else OUTPUT_PATH."
)
grace = setting("--grace", type=Duration(), help="Time to stop before SIGKILL. Default: 10s.")
deadline = setting("--deadline", type=Duration(), help="Time for the whole look or reap. Default: 120s.")
dry_run = setting("--dry-run", is_flag=True, help="Show what would be ended, and end nothing.")
as_json = setting("--json", "as_json", is_flag=True, help="Print one JSON object.")
slurm_backend = setting("--slurm-backend", type=click.Choice(settings.BACKENDS), help="Default: auto.")
