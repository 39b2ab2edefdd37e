"""Tells kinds of program apart by name and arguments. None of this is ever evidence of ownership."""

import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise

from jobtrack.base import settings, text
from jobtrack.linux import procfs
from jobtrack.linux.procfs import Process

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"})
_WRAPPERS = frozenset({"uv", "uvx", "timeout", "time", "poetry", "pdm", "pipenv", "hatch", "pixi", "xargs", "setsid"})
_INTERPRETERS = frozenset({"node", "nodejs", "perl", "ruby", "php", "lua", "julia", "Rscript", "java"})
# Python takes these in one word with another flag, as in -uc.
_PYTHON_SWITCHES = "[bBdEiIOPqRsSuvx]*"
_CODE_OR_MODULE = rf"(?s)-{_PYTHON_SWITCHES}([cm])(.*)"
_FORK_SERVER = "from multiprocessing.forkserver import main"
_PYTEST = frozenset({"pytest", "py.test", "pytest-3", "py.test-3"})
# These start no commands for their clients, so no stranger's orphan can come from them.
_PASSIVE_DAEMONS = ("ssh", "ssh-agent", "gpg-agent", "sccache", "nvidia-cuda-mps*")
# These start commands for whoever asks, and put their own PID into the environment of each.
MULTIPLEXERS = ("tmux", "screen")
NAME_LENGTH = 15  # The kernel keeps this much of a process's name.
_TORCH_SHM_MANAGER = "torch_shm_manager"[:NAME_LENGTH]
# In a pytest, the plugin keeps two files in memory. They show in /proc, also where its own memory does not.
PYTEST_STACKS, PYTEST_RESULT = "jobtrack-stacks", "jobtrack-result-"
# A process ignores this signal by default, so it is harmless to one that has just lost its handler.
ASK_FOR_STACKS = signal.SIGURG


def _program(argv: Sequence[str]) -> str:
    return os.path.basename(argv[0]).lstrip("-") if argv else ""


def _is_python_name(name: str) -> bool:
    return name.startswith(("python", "pypy"))


def is_python(argv: Sequence[str], executable: str) -> bool:
    return _is_python_name(os.path.basename(executable)) or _is_python_name(_program(argv)) or is_pytest(argv)


def target_of(argv: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The script or module that a Python command line runs, and its arguments. Other programs stand for themselves."""
    if not _is_python_name(_program(argv)):
        return _program(argv), argv[1:]
    for index, word in enumerate(argv[1:], 1):
        flag = re.fullmatch(_CODE_OR_MODULE, word)
        if word == "-" or (flag and flag[1] == "c"):
            break
        if flag and flag[2]:
            return flag[2], argv[index + 1 :]
        if not word.startswith("-") and not re.fullmatch(rf"-{_PYTHON_SWITCHES}[WX]", argv[index - 1]):
            return os.path.basename(word), argv[index + 1 :]
    return "", ()


def public_command(argv: Sequence[str], name: str) -> str:
    """All of a command that a file or a CI log may have: the program or title, and the script or module."""
    command = f"{_program_or_title(argv, name)} {_script_of(argv)}".strip() if argv else ""
    return text.shortened(text.without_secrets(command), 120) or text.title(name)


def _program_or_title(argv: Sequence[str], name: str) -> str:
    """With spaces, argv[0] may be a path ("/My Project/bin/python") or a title ("/usr/bin/npm run hooks/SECRET")."""
    folder, program = os.path.split(argv[0])
    # A title has no arguments after it, and its last part is not the process's name.
    is_a_path = len(argv) > 1 or program[:NAME_LENGTH] == name
    title = text.title(program if is_a_path and " " in folder else argv[0])
    first, space, second = title.partition(" ")
    return os.path.basename(first) + space + second if first.startswith("/") and "/" not in second else title


def _script_of(argv: Sequence[str]) -> str:
    """Never code, as after -c or -e."""
    program, words = _program(argv), argv[1:]
    if re.fullmatch(r"(python|pypy)[\d.]*[dmt]?", program):
        target, arguments = target_of(argv)
        is_module = target and any(re.fullmatch(_CODE_OR_MODULE, word) for word in words[: len(words) - len(arguments)])
        return f"-m {target}" if is_module else target
    if is_shell(argv):
        letters, script = shell_flags(argv)
        return "" if set(letters) & set("cCs") or "--command" in words else os.path.basename(script)
    # Which of their flags take a value is not known here. So the first other word counts if it looks like a script.
    first = next((word for word in words if not word.startswith("-")), "")
    is_script = re.fullmatch(r"[\w./@+-]+\.([cm]?js|ts|pl|rb|php|lua|jl|R|jar)", first) or first in words[:1]
    return os.path.basename(first) if program.rstrip("0123456789.") in _INTERPRETERS and is_script else ""


def is_pytest(argv: Sequence[str]) -> bool:
    target, arguments = target_of(argv)
    return target in _PYTEST or (target == "coverage" and any(os.path.basename(word) in _PYTEST for word in arguments))


def is_xdist_worker(argv: Sequence[str]) -> bool:
    """By its command line, since PYTEST_XDIST_WORKER is also inherited by whatever a worker starts."""
    return bool(argv) and (argv[0].startswith("[pytest-xdist") or "exec(eval(sys.stdin.readline()))" in argv[-1])


def is_shell(argv: Sequence[str]) -> bool:
    return _program(argv) in _SHELLS


def shell_flags(argv: Sequence[str]) -> tuple[str, str]:
    """The one-letter options of a shell, and the script or the command that follows them, if any."""
    letters = ""
    for previous, word in pairwise(argv):
        follows_set_option = previous.startswith(("-", "+")) and previous.endswith(("o", "O"))
        if word.startswith(("-", "+")):
            letters += "" if word.startswith("--") else word[1:]
        elif not follows_set_option and previous not in ("--rcfile", "--init-file"):
            return letters, word
    return letters, ""


def is_wrapper(argv: Sequence[str]) -> bool:
    return "c" in shell_flags(argv)[0] if is_shell(argv) else target_of(argv)[0] in _WRAPPERS


def _runs_code(argv: Sequence[str], code: str) -> bool:
    return "-c" in argv and any(code in word for word in argv[1:])


def is_janitor(name: str, argv: Sequence[str]) -> bool:
    """It removes what its clients leave, and exits, once they are dead: PyTorch's, Python's and loky's."""
    if name == "orted":  # Open MPI 4 starts one for a process that calls MPI_Init without mpirun.
        return "--singleton-died-pipe" in argv
    return name == _TORCH_SHM_MANAGER or _runs_code(argv, ".resource_tracker import main")


def is_mpirun(name: str) -> bool:
    """Debian's is mpirun.openmpi."""
    return name.partition(".")[0] in ("mpirun", "mpiexec", "orterun", "prterun")


def is_loky_worker(argv: Sequence[str]) -> bool:
    """joblib has its own copy of loky."""
    return target_of(argv)[0].endswith("loky.backend.popen_loky_posix")


def is_compile_worker(argv: Sequence[str]) -> bool:
    """torch.compile starts these at its first call, and keeps them for the later ones."""
    return any("/torch/_inductor/" in script for script in argv[1:2])


def is_fork_server(argv: Sequence[str], parents_argv: Callable[[], Sequence[str]]) -> bool:
    """What it has forked has the same arguments, and is not one."""
    return _runs_code(argv, _FORK_SERVER) and not _runs_code(parents_argv(), _FORK_SERVER)


def is_pooled(argv: Sequence[str]) -> bool:
    return is_loky_worker(argv) or is_compile_worker(argv) or _runs_code(argv, _FORK_SERVER)


def is_shared_daemon(name: str, argv: tuple[str, ...], patterns: tuple[str, ...]) -> bool:
    # tmux is "tmux: server" or "tmux: client". An ssh that is no master is an ordinary child.
    program, _, role = name.partition(": ")
    if role == "client" or (program == "ssh" and not _is_ssh_master(argv)):
        return False
    return any(fnmatchcase(known, pattern) for pattern in patterns for known in (program, _program(argv)))


def is_listed_daemon(process: Process) -> bool:
    """By this process's settings."""
    return is_shared_daemon(process.name, procfs.argv(process), settings.shared_daemons())


def may_start_commands(name: str) -> bool:
    return not any(fnmatchcase(name, pattern) for pattern in _PASSIVE_DAEMONS)


def _is_ssh_master(argv: Sequence[str]) -> bool:
    return any(
        word.endswith("[mux]")
        or (word.startswith("-") and word[1:].isalpha() and "M" in word)
        or word.lower().replace(" ", "=").endswith(("controlmaster=yes", "controlmaster=auto"))
        for word in argv
    )


def is_interactive_shell(process: Process) -> bool:
    argv = procfs.argv(process)
    if not is_shell(argv):
        return False
    letters, script = shell_flags(argv)
    on_terminal = procfs.link(f"/proc/{process.pid}/fd/0").startswith(("/dev/pts/", "/dev/tty", "/dev/console"))
    return not script and ("i" in letters or on_terminal)


def servers_in(environ: Mapping[str, str]) -> dict[str, int]:
    """By the program's name, from TMUX=SOCKET,PID,SESSION and STY=PID.NAME."""
    words = {
        "tmux": environ.get("TMUX", "").rpartition(",")[0].rpartition(",")[2],
        "screen": environ.get("STY", "").partition(".")[0],
    }
    return {name: int(word) for name, word in words.items() if word.isdecimal() and len(word) < 10}


def is_first_window(server: str, environ: Mapping[str, str]) -> bool:
    """Whether this is the environment of the window with which a server of that name was started."""
    if server.startswith("tmux"):
        return environ.get("TMUX_PANE") == "%0"
    return server.startswith("screen") and environ.get("WINDOW") == "0"
