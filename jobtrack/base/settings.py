"""Where things are kept, and how a reap is tuned."""

import os
from typing import Any, NamedTuple

from jobtrack.base.errors import WrongCall

RUN_VARIABLE = "JOBTRACK_RUN"
OUTPUT_VARIABLE = "JOBTRACK_OUTPUT_DIR"
BACKENDS = ("auto", "cli", "pyslurm")
SHARED_DAEMONS = ("ssh", "ssh-agent", "gpg-agent", "tmux", "screen", "sccache", "nvidia-cuda-mps*")
_UNITS = {"s": 1, "m": 60, "h": 3600}
_LONGEST_DURATION = 10 * 365 * 86400


class Options(NamedTuple):
    grace: float = 10.0
    deadline: float = 120.0
    dry_run: bool = False
    no_wait: bool = False
    slurm_backend: str = "auto"
    slurm_tries: int = 3
    clock_skew: float = 60.0
    shared_daemons: tuple[str, ...] = SHARED_DAEMONS


def options(**given: Any) -> Options:
    """The defaults, as changed by JOBTRACK_* variables and then by what is given."""
    parsers = {
        "grace": duration,
        "deadline": duration,
        "clock_skew": duration,
        "slurm_backend": _backend,
        "slurm_tries": _count,
    }
    for name, parse in parsers.items():
        variable = f"JOBTRACK_{name.upper()}"
        if name not in given and (text := os.environ.get(variable, "").strip()):
            try:
                given[name] = parse(text)
            except WrongCall as error:
                raise WrongCall(f"{variable}: {error}") from None
    return Options(shared_daemons=shared_daemons(), **given)


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "t", "yes", "y", "on")


def shared_daemons() -> tuple[str, ...]:
    names = os.environ.get("JOBTRACK_SHARED_DAEMONS")
    return SHARED_DAEMONS if names is None else tuple(names.replace(",", " ").split())


def output_dir(given: str | None = None) -> str | None:
    path = given or os.environ.get(OUTPUT_VARIABLE) or os.environ.get("OUTPUT_PATH")
    return _absolute(path) if path else None


def state_dir() -> str:
    if path := os.environ.get("JOBTRACK_STATE_DIR"):
        return _absolute(path)
    home = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(home, "jobtrack") if os.path.isabs(home) else default_state_dir("")


def default_state_dir(user: str) -> str:
    return _absolute(f"~{user}/.local/state/jobtrack")


def _absolute(path: str) -> str:
    # No shell expands a "~" in a CI variable. Links are not resolved: that would touch a file system that may hang.
    return os.path.abspath(os.path.expanduser(path))


def duration(text: str) -> float:
    text = text.strip().lower()
    number, unit = (text[:-1], _UNITS[text[-1]]) if text[-1:] in _UNITS else (text, 1)
    try:
        seconds = float(number) * unit
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= _LONGEST_DURATION:
        raise WrongCall(f"{text!r} is not a duration between 0 and ten years: write 90, 0.5, 90s, 5m or 2h")
    return seconds


def _backend(text: str) -> str:
    if text not in BACKENDS:
        raise WrongCall(f"{text!r} is not one of {', '.join(BACKENDS)}")
    return text


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 4 and int(text) > 0):
        raise WrongCall(f"{text!r} is not a whole number from 1 to 999")
    return int(text)
