import contextlib
import os

import click

from jobtrack.base import settings
from jobtrack.base.log import warn
from jobtrack.cli import options
from jobtrack.supervise import hook


@click.command("hook")
@click.option("--observe", is_flag=True, help=f"{settings.OBSERVE.help} Default: {settings.OBSERVE.variable}.")
@click.option("--end", is_flag=True, help="For GitHub's job-completed hook and Buildkite's pre-exit hook.")
@options.verbose
def command(observe: bool, end: bool) -> None:
    """Protect every job of a runner, with one line in the runner's configuration.

    It ends what earlier jobs have left. It also starts a background process, which cleans up after this job.
    It prints only lines for the job's shell, and exits 0. What goes wrong is written to hook.log in the state
    directory.

    \b
    Example:
      eval "$(jobtrack hook)"
    """
    if os.isatty(1) and not end:
        warn('nothing was done. A runner calls this before each job, as: eval "$(jobtrack hook)"')
        return
    observe = observe or settings.OBSERVE.read() or settings.DRY_RUN.read()
    with contextlib.suppress(Exception):  # Even its log has failed, and the job's must stay as it is.
        if end:
            hook.after_job()
        else:
            os.write(1, os.fsencode(hook.before_job(observe=observe)))
