import click

from jobtrack.base import hung, settings
from jobtrack.base.codec import encode_fields
from jobtrack.base.text import inert
from jobtrack.cli import options
from jobtrack.explain import doctor
from jobtrack.kinds.health import Health, Status
from jobtrack.ledger.journal import Directories
from jobtrack.report import as_json


@click.command("doctor")
@options.output
@options.of(settings.JSON)
@options.verbose
def command(output: str | None, json: bool) -> int:
    """Check what would make clean-up fail here.

    Exit 1: a check failed. Warnings exit 0.

    \b
    Example:
      jobtrack doctor
    """
    hung.find([settings.output_dir(output) or ""])
    checks = doctor.examine(Directories.from_settings(output, makes_output_path=False))
    worst = max((health.status for health in checks.values()), key=list(Status).index)
    if json:
        keys = ("status", "detail", "remedy")
        listed = [{"name": name} | encode_fields(health, keys) for name, health in checks.items()]
        print(as_json.render(worst, checks=listed))
    else:
        for name, health in checks.items():
            _print_check(name, health)
    return 1 if worst is Status.FAIL else 0


def _print_check(name: str, health: Health) -> None:
    status = health.status.upper() if health.status is Status.FAIL else health.status.value
    print(inert(f"{status:<5} {name:<17} {health.detail}"))
    if health.remedy:
        print(inert(f"{'':<23} remedy: {health.remedy}"))
