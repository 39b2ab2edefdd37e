"""What the stand-in puts before a remote command. bash, dash, zsh and tcsh read each of them in the same way."""

from jobtrack.linux import label, mark

_MARKING = "sh -c 'prlimit --pid $PPID --locks="
_MARKING_END = " 2>/dev/null;:' || :;"
_ANNOUNCING = "sh -c 'read -r _ _ _ _ _ sid _ </proc/self/stat; read -r host </proc/sys/kernel/hostname; echo "
_ANNOUNCING_END = " $sid $host' || exit;"


def marking(run_id: str, test_label: int = 0) -> str:
    """Marks the login shell, and with it all that the command starts."""
    labelling = f" --rttime={label.value(test_label)}:" if test_label else ""
    return f"{start_of_marking(run_id)}{labelling}{_MARKING_END}"


def start_of_marking(run_id: str) -> str:
    return f"{_MARKING}{mark.value(mark.RUN, run_id)}:"


def has_marking(command: list[str]) -> bool:
    return any(word.startswith(_MARKING) for word in command[:2])


def announcing(token: str) -> str:
    """Prints a line with the token, the session's ID and the host's name. With no reader, the command does not run."""
    return f"{_ANNOUNCING}{token}{_ANNOUNCING_END}"


def as_typed(argv: tuple[str, ...]) -> list[str]:
    """The command line of a client or of a login shell, for a report."""
    return [typed for word in argv if (typed := removed_from(word)) or not word]


def removed_from(word: str) -> str:
    for start, end in ((_MARKING, _MARKING_END), (_ANNOUNCING, _ANNOUNCING_END)):
        if word.startswith(start):
            word = word.partition(end)[2].removeprefix(" ")
    return word
