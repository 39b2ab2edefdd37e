"""Every setting, defined once. The command line, the guard and the pytest plugin all read this table."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from jobtrack.base.errors import WrongCall

T = TypeVar("T")
RUN_VARIABLE = "JOBTRACK_RUN"
# Stands in for the mark of a spared command, where the kernel refuses that.
SPARED_VARIABLE = "JOBTRACK_SPARED"
# Names the run that `jobtrack hook` has recorded around this job.
HOOK_VARIABLE = "JOBTRACK_HOOK_RUN"
# Names the paths that did not answer when the run began, as PATH does.
HUNG_VARIABLE = "JOBTRACK_HUNG"
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SIZE_UNITS = {"m": 1 << 20, "g": 1 << 30}
_LONGEST_DURATION = 10 * 365 * 86400


class Setting(Generic[T]):
    """The setting "no_wait" is the variable JOBTRACK_NO_WAIT and, where a command has it, the flag --no-wait."""

    def __init__(
        self, name: str, parse: Callable[[str], T], default: T, help: str = "", choices: tuple[str, ...] = ()
    ) -> None:
        self.name = name
        self.parse = parse
        self.default = default
        self.help = help
        self.choices = choices
        self.variable = f"JOBTRACK_{name.upper()}"
        self.flag = f"--{name.replace('_', '-')}"

    @property
    def text(self) -> str:
        return os.environ.get(self.variable, "")

    def read(self) -> T:
        """The value of its variable, else its default."""
        if not self.text.strip():
            return self.default
        try:
            value = self.parse(self.text)
        except WrongCall as error:
            raise WrongCall(f"{self.variable}: {error}") from None
        if self.choices and value not in self.choices:
            raise WrongCall(f"{self.variable}: {value!r} is not one of {', '.join(self.choices)}")
        return value


def switch(text: str) -> bool:
    return text.strip().lower() in ("1", "true", "t", "yes", "y", "on")


def _safety_switch(text: str) -> bool:
    """For one that makes jobtrack do less. The hook cannot refuse a typo, which must not set it killing."""
    return text.strip().lower() not in ("0", "false", "f", "no", "n", "off")


def duration(text: str) -> float:
    text = text.strip().lower()
    number, unit = text, 1
    if text[-1:] in _UNITS:
        number, unit = text[:-1], _UNITS[text[-1]]
    try:
        seconds = float(number) * unit
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= _LONGEST_DURATION:
        raise WrongCall(f"{text!r} is not a duration between 0 and ten years: write 90, 0.5, 90s, 5m, 2h or 7d")
    return seconds


def size(text: str) -> int:
    """In bytes. As in Slurm and nvidia-smi, a G is 1024 M, however it is spelled."""
    short = text.strip().lower().removesuffix("b").removesuffix("i")
    number, unit = short[:-1], short[-1:]
    if unit not in _SIZE_UNITS or not number.strip().replace(".", "", 1).isdecimal() or len(number) > 20:
        raise WrongCall(f"{text!r} is not a size: write 500MiB, 1.5GiB or 2G")
    return int(float(number) * _SIZE_UNITS[unit])


def _count(text: str) -> int:
    text = text.strip()
    if not (text.isdecimal() and len(text) < 4 and int(text) > 0):
        raise WrongCall(f"{text!r} is not a whole number from 1 to 999")
    return int(text)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _paths(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(":"))))


OUTPUT_DIR = Setting(
    "output_dir", str, "", "Where the job keeps its records. Default: JOBTRACK_OUTPUT_DIR, else OUTPUT_PATH."
)
STATE_DIR = Setting("state_dir", str, "")
DIRECTORY_VARIABLES = (OUTPUT_DIR.variable, "OUTPUT_PATH", STATE_DIR.variable, "XDG_STATE_HOME")
LOCAL_DIR = Setting("local_dir", _paths, _paths("/var/tmp:/tmp:/dev/shm"))
DEV_DIR = Setting("dev_dir", str, "/dev")
SHM_DIR = Setting("shm_dir", str, "/dev/shm")
GRACE = Setting("grace", duration, 10.0, "Time to stop before SIGKILL. Default: 10s.")
DEADLINE = Setting("deadline", duration, 120.0, "Time for the whole look, reap or wait. Default: 120s.")
OLDER_THAN = Setting("older_than", duration, 600.0, "Leave a run whose last record is younger. Default: 10m.")
MAX_USED = Setting("max_used", str, "", "Call a GPU free when at most this much of it is in use, by anyone.")
DRY_RUN = Setting("dry_run", _safety_switch, False, "Show what would be ended, and end nothing.")
NO_WAIT = Setting("no_wait", switch, False, "Do not wait for cancelled jobs to leave the queue.")
FAIL_ON_LEAK = Setting("fail_on_leak", switch, False, "Exit 1 when there was anything to clean.")
JSON = Setting("json", switch, False, "Print one JSON object.")
VERBOSE = Setting("verbose", switch, False, "Log each decision and each outside call on standard error.")
JUNIT = Setting("junit", str, "", "Write what was left behind as a JUnit report.")
SUDO = Setting("sudo", switch, False, "End the run's processes of other users through `sudo -n kill`.")
GUARD: Setting[bool | None] = Setting("guard", switch, None)
SUPERSEDE = Setting("supersede", str, "", "First reap this user's earlier run with this key and CI project.")
TIMEOUT = Setting("timeout", str, "", "End the run after this time. With `job`: in good time before GitLab would.")
IDLE_TIMEOUT = Setting("idle_timeout", duration, 0.0, "End the run when it has printed nothing for this long.")
# They are for one `jobtrack run`. Passed on, they would have the runs that are nested in it end too early.
OF_ONE_RUN = (SUPERSEDE.variable, TIMEOUT.variable, IDLE_TIMEOUT.variable)
NO_STACKS = Setting("no_stacks", _safety_switch, False)
NO_CAPTURE = Setting("no_capture", _safety_switch, False, "Do not record Slurm jobs, and do not label containers.")
NO_WATCH_SHELL = Setting("no_watch_shell", switch, False, "Go on when the CI job's shell dies.")
CONTAINERS = Setting("containers", switch, False, "Remove what docker, podman and Compose have created.")
SSH = Setting("ssh", str, "", "Follow ssh commands to the hosts that match. Repeat it, or give a list.")
# Folders on the ssh hosts, in which to look for jobtrack and for Slurm's commands.
SSH_PATH = Setting("ssh_path", str, "")
SLURM_HOST = Setting("slurm_host", str.strip, "")
TMP = Setting("tmp", switch, False, "Give the command a TMPDIR of its own, and remove it.")
DISABLE = Setting("disable", _safety_switch, False)
OBSERVE = Setting("observe", _safety_switch, False, "Only write the history, and end nothing.")
AFTER_SCRIPT_WAIT = Setting("after_script_wait", duration, 3.0)
IDLE_WAIT = Setting("idle_wait", duration, 60.0)
OTHER_STATE_DIRS = Setting("other_state_dirs", _paths, _paths(""))
SHM_NAMES = Setting("shm_names", _names, _names(""))
LEAKS = Setting("leaks", str.strip, "warn", choices=("off", "warn", "fail"))
SLURM_BACKEND = Setting(
    "slurm_backend", str.strip, "auto", "How to reach Slurm. Default: auto.", choices=("auto", "cli", "pyslurm")
)
SLURM_TRIES = Setting("slurm_tries", _count, 3)
CLOCK_SKEW = Setting("clock_skew", duration, 60.0)
SHARED_DAEMONS = Setting(
    "shared_daemons", _names, _names("ssh ssh-agent gpg-agent tmux screen sccache nvidia-cuda-mps*")
)


class Options(NamedTuple):
    """The settings that tune a reap. A guard and a visit are handed those of their caller."""

    grace: float = GRACE.default
    deadline: float = DEADLINE.default
    dry_run: bool = DRY_RUN.default
    no_wait: bool = NO_WAIT.default
    slurm_backend: str = SLURM_BACKEND.default
    slurm_tries: int = SLURM_TRIES.default
    clock_skew: float = CLOCK_SKEW.default
    shared_daemons: tuple[str, ...] = SHARED_DAEMONS.default
    sudo: bool = SUDO.default
    shm_names: tuple[str, ...] = SHM_NAMES.default
    no_stacks: bool = NO_STACKS.default


def options(**given: Any) -> Options:
    """What is given, else what the variables say. --dry-run and --no-wait count only where they are flags."""
    for setting in (GRACE, DEADLINE, CLOCK_SKEW, SLURM_BACKEND, SLURM_TRIES, SUDO, SHM_NAMES, NO_STACKS):
        if given.get(setting.name) is None:
            given[setting.name] = setting.read()
    return Options(shared_daemons=shared_daemons(), **given)


def drop_bad_variables() -> list[str]:
    """For the hook, which protects a job whatever is set. Returns what was wrong with each."""
    complaints = []
    for setting in (GRACE, DEADLINE, OLDER_THAN, CLOCK_SKEW, AFTER_SCRIPT_WAIT, IDLE_WAIT, SLURM_BACKEND, SLURM_TRIES):
        try:
            setting.read()
        except WrongCall as error:
            complaints.append(str(error))
            del os.environ[setting.variable]
    return complaints


def slurm_host(given: str | None) -> str:
    """The login host for a recorded job. An empty text means the Slurm of this host, whatever the variable says."""
    return SLURM_HOST.read() if given is None else given.strip()


def shared_daemons() -> tuple[str, ...]:
    """An empty variable means that there are none."""
    if SHARED_DAEMONS.variable in os.environ:
        return SHARED_DAEMONS.parse(SHARED_DAEMONS.text)
    return SHARED_DAEMONS.default


def with_directories_of(job_environ: Mapping[str, str]) -> Mapping[str, str]:
    """What has stripped a CI job's variables has stripped these too. A relative path was meant from somewhere else."""
    if job_environ is os.environ:
        return os.environ
    inherited = {name: job_environ[name] for name in DIRECTORY_VARIABLES if os.path.isabs(job_environ.get(name, ""))}
    return inherited | {name: os.environ[name] for name in DIRECTORY_VARIABLES if name in os.environ}


def output_dir(given: str | None = None, environ: Mapping[str, str] = os.environ) -> str | None:
    path = given or environ.get(OUTPUT_DIR.variable) or environ.get("OUTPUT_PATH")
    return absolute(path) if path else None


def state_dir_under(home: str) -> str:
    return os.path.join(home, ".local/state/jobtrack")


def absolute(path: str) -> str:
    # No shell expands a "~" in a CI variable. Links are not resolved: that would touch a file system that may hang.
    path = os.path.expanduser(path)
    return os.path.normpath(path if os.path.isabs(path) else os.path.join(working_directory(), path))


def working_directory() -> str:
    """Also one that has been deleted, as by a job that cleans its workspace."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.readlink("/proc/self/cwd").removesuffix(" (deleted)")
