import click

from jobtrack.base.text import inert
from jobtrack.cli import options
from jobtrack.explain import doctor
from jobtrack.ledger.journal import Directories
from jobtrack.report import as_json as json_report


@click.command("doctor")
@options.output
@options.as_json
def command(output: str | None, as_json: bool) -> int:
    """Check what would make clean-up fail here.

    Exit 1: a check failed. Warnings exit 0.
    """
    checks = doctor.examine(Directories.from_settings(output))
    result = next(status for status in (doctor.FAIL, doctor.WARN, doctor.OK) if any(c.status == status for c in checks))
    if as_json:
        print(json_report.render(result, checks=checks))
    else:
        for check in checks:
            status = check.status.upper() if check.status == doctor.FAIL else check.status
            print(inert(f"{status:<5} {check.name:<17} {check.detail}"))
            if check.remedy:
                print(inert(f"{'':<23} remedy: {check.remedy}"))
    return int(result == doctor.FAIL)
