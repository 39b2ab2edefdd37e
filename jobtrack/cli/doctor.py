import click

from jobtrack.base import settings
from jobtrack.base.codec import encode_fields
from jobtrack.base.text import inert
from jobtrack.cli import options
from jobtrack.explain import doctor
from jobtrack.ledger.journal import Directories
from jobtrack.report import as_json


@click.command("doctor")
@options.output
@options.of(settings.JSON)
def command(output: str | None, json: bool) -> int:
    """Check what would make clean-up fail here.

    Exit 1: a check failed. Warnings exit 0.
    """
    checks = doctor.examine(Directories.from_settings(output))
    result = doctor.worst(checks)
    if json:
        listed = [encode_fields(check, ("name", "status", "detail", "remedy")) for check in checks]
        print(as_json.render(result, checks=listed))
    else:
        for check in checks:
            status = check.status.upper() if check.status == doctor.FAIL else check.status
            print(inert(f"{status:<5} {check.name:<17} {check.detail}"))
            if check.remedy:
                print(inert(f"{'':<23} remedy: {check.remedy}"))
    return int(result == doctor.FAIL)
