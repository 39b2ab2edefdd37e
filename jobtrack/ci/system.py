"""What jobtrack has to know of a CI system. Each system's module fills this in, and the defaults are of none."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jobtrack.linux.procfs import Process
from jobtrack.results import CiJob, Health, RunEnd

Environ = Mapping[str, str]
# What these start is not the job's that has once started them.
SERVERS = ("slurmstepd", "sshd", "systemd", "tmux", "screen")


class AfterScript(NamedTuple):
    """Of a system that runs a job's script in one shell, and cancels it with a signal to that shell's process group.

    It waits for whatever still writes to the log, and then starts another shell for the job's clean-up.
    """

    is_in: Callable[[Environ], bool]
    # Whether a process looks like one of those shells.
    is_shell: Callable[[Process], bool]
    # In seconds, and no less than the runner gives: to the after_script, to a cancelled script, and to a whole job.
    timeout: Callable[[Environ], float]
    kill_after_cancel: float
    job_timeout: float


class System(NamedTuple):
    name: str = ""
    job_of: Callable[[Environ], CiJob | None] = lambda environ: None
    # The variables with the checkout, the job's name, the branch, and a folder that outlives the job's container.
    checkout: str = ""
    job_name: str = ""
    branch: tuple[str, ...] = ()
    lasting_folder: str = ""
    # Its agent's programs or jars.
    agents: tuple[str, ...] = ()
    # Picks, from a process's ancestors, the one that lives as long as the job's script. None if it starts no such one.
    spanning_process: Callable[[CiJob, Sequence[Process]], Process | None] | None = None
    # Two jobs may have the same variables, as the legs of a matrix do. The spanning process tells them apart.
    variables_repeat: bool = False
    after_script: AfterScript | None = None
    # How the job has ended, as far as its later steps are told.
    ending_of: Callable[[Environ], RunEnd] = lambda environ: RunEnd.UNKNOWN
    # When it has started the job, and when it gives the job up, in seconds since the epoch. 0 is not known.
    start_of: Callable[[Environ], float] = lambda environ: 0
    timeout_of: Callable[[Environ], float] | None = None
    # The seconds that it gives the spanning process. 0 is no limit.
    script_limit: Callable[[Environ], float] = lambda environ: 0
    # The programs that fetch a job's files before the runner's hook is called. The start of a name is enough.
    fetchers: tuple[str, ...] = ()

    # For a job with several stages: the variable that names one, and the stage that comes after all others.
    stage: str = ""
    last_stage: str = ""
    # The part of a job's ID that stays the same in all its stages.
    build_of: Callable[[str], str] = lambda job: job
    # Whether this is the environment of the shell around a step, and of a service that is meant to outlive its step.
    is_step_wrapper: Callable[[Environ], bool] = lambda environ: False
    is_service: Callable[[Environ], bool] = lambda environ: False

    # When a job is over, it kills whatever still has one of these variables.
    cookies: tuple[str, ...] = ()
    # People keep a process by giving one of these another value. A shared one may also be set for other reasons.
    opt_outs: tuple[str, ...] = ()
    shared_opt_outs: tuple[str, ...] = ()
    # It kills those right after the runner's last hook, so a guard would find none.
    kills_after_last_hook: bool = False
    # Gets the hook's variables and its folder for PATH, where the job's steps do not inherit them.
    hand_to_later_steps: Callable[[Environ, str | None], None] = lambda variables, folder: None

    # Gets the details of a report, and whether to hide them at first. Returns the lines for this process's log.
    folded: Callable[[list[str], bool], list[str]] = lambda lines, is_collapsed: lines
    # The variable that names a Markdown file, which is shown with the job.
    summary_file: str = ""
    checks: Mapping[str, Callable[[], Health]] = {}


def joined(environ: Environ, *names: str) -> str:
    """The values of those that are set."""
    return "/".join(filter(None, map(environ.get, names)))


def public_url(url: str) -> str:
    """Without a user, a password or a query: ledgers become public artifacts."""
    scheme, separator, rest = url.partition("?")[0].partition("://")
    authority, slash, path = rest.partition("/")
    return scheme + separator + authority.rpartition("@")[2] + slash + path


def same_job(one: CiJob | None, other: CiJob | None) -> bool:
    """A workspace or a worker that is not known tells no two jobs apart."""
    if not one or not other:
        return False
    workspaces = {one.workspace, other.workspace} - {""}
    workers = {one.worker, other.worker} - {0}
    return one.key == other.key and len(workspaces) <= 1 and len(workers) <= 1


def says_do_not_kill(value: str) -> bool:
    """As dontKillMe and do_not_kill do."""
    return "kill" in value.lower()
