"""Makes click's options from the table of settings."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import click

from jobtrack import ci
from jobtrack.base import log, settings
from jobtrack.base.errors import WrongCall
from jobtrack.base.settings import Setting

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


class Switch(click.Option):
    """A flag whose variable is read here: click 8.2.0 and 8.2.1 take any value for a yes, also "0"."""

    def value_from_envvar(self, ctx: click.Context) -> str | None:
        return os.environ.get(str(self.envvar), "").strip() or None


def single(*names: str, otherwise: Callable[[], object] = lambda: None, **attributes: Any) -> Callable[[F], F]:
    """A flag that names one thing. Of several, click would take the last and drop the others unseen."""

    def the_only(ctx: click.Context, param: click.Parameter, values: Sequence[object]) -> object:
        if len(set(values)) > 1:
            raise click.BadParameter("it takes one value, and was given several")
        return values[0] if values else otherwise()

    return click.option(*names, multiple=True, callback=the_only, **attributes)


def of(setting: Setting[Any], metavar: str | None = None) -> Callable[[F], F]:
    """The setting's flag, which its variable can set too. With `metavar` it names one thing, and refuses a second."""
    if metavar:
        help_text = f"{setting.help} Default: {setting.variable}."
        return single(setting.flag, otherwise=setting.read, metavar=metavar, help=help_text)
    attributes: dict[str, Any] = {"default": setting.default, "help": setting.help}
    if isinstance(setting.default, bool):
        attributes |= {"is_flag": True, "cls": Switch}
    elif setting.parse is settings.duration:
        attributes["type"] = Duration()
    elif setting.choices:
        attributes["type"] = click.Choice(setting.choices)
    return click.option(setting.flag, envvar=setting.variable, show_envvar=True, **attributes)


def _be_verbose(ctx: click.Context, param: click.Parameter, is_given: bool) -> None:
    """The variable is read here and not by click, since a wrong value of it must not fail a job."""
    if is_given or settings.VERBOSE.read():
        log.be_verbose()


def hint_for_root(command: str, output: str | None = None) -> tuple[str, ...]:
    """A note for a call by hand that names no directory. Root may take its answer for that of the whole host."""
    is_needed = os.geteuid() == 0 and not output and not ci.is_in_ci()
    return (f"this is only for root's own runs. For those of all users: {command}",) if is_needed else ()


verbose = click.option(
    "-v",
    settings.VERBOSE.flag,
    is_flag=True,
    expose_value=False,
    callback=_be_verbose,
    help=f"{settings.VERBOSE.help} Default: {settings.VERBOSE.variable}.",
)
all_users = click.option("--all-users", is_flag=True, help="For root: cover every user of this host.")
ports = partial(click.option, "--port", "ports", type=click.IntRange(1, 65535), multiple=True, metavar="N")
gpus = partial(click.option, "--gpu", "gpus", type=click.IntRange(0, 1023), multiple=True, metavar="N")
output = single("-o", settings.OUTPUT_DIR.flag, "output", metavar="DIR", help=settings.OUTPUT_DIR.help)
