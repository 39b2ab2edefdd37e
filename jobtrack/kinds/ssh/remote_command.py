"""A command for the far end's shell: what it may leave there, and what the stand-in puts before it.

It reads only as much of the shell's grammar as that needs. Whatever it does not know may leave processes.
"""

import re
from itertools import pairwise

from jobtrack.linux import label, mark

_SUBMITTING = ("sbatch", "srun", "salloc")
_ASKING = ("squeue", "scancel", "scontrol", "sinfo", "sacct", "sacctmgr", "sstat", "sprio", "sshare", "sdiag")
_SOURCING = ("source", ".")
# What people write around a Slurm command, by whether it may print a number.
_SILENT = (
    *("cd", "export", "unset", "set", "setenv", "umask", "ulimit", "module", "ml", "mkdir", *_SOURCING),
    *("test", "[", "[[", "true", "false", ":", "exit"),
    *("fi", "done", "}", "for"),
)
_PRINTING = (
    *("echo", "printf", "cat", "tee", "grep", "awk", "sed", "cut", "tr", "head", "tail", "sort", "uniq", "wc"),
    *("pwd", "date", "hostname", "whoami", "id"),
)
# The command comes after these.
_LEADING = ("env", "exec", "time", "nohup", "command", "if", "then", "elif", "else", "do", "{", "!")
_SHELLS = ("sh", "bash", "dash", "zsh")
# They serve a client on their standard input, and end with it.
_SERVERS = ("git-upload-pack", "git-receive-pack", "git-upload-archive", "git-annex-shell", "svnserve", "sftp-server")
_SERVING_WORD = {"rsync": "--server", "hg": "serve", "docker": "dial-stdio", "podman": "dial-stdio"}
_LONGEST_TEXT = 1 << 14

_BLANKS = r"(?:[ \t\r]|\\\n)*"
_END_OF_COMMAND = rf"{_BLANKS}(?:[;&|()]|(#[^\n]*)?(?P<end_of_line>\n|\Z))"
_REDIRECTION = rf"{_BLANKS}\d*(?P<operator>[<>](?!\()[<>&]*)\|?"
# A piece of a word either opens a quote or a substitution, or has its text in a group.
_PIECE = r"""["`]|[$<>]\(|\\\n|\\(.?)|'([^']*)'?|([^ \t\r\n;&|()<>])"""
_PIECE_IN_QUOTES = r"""`|\$\(|\\(.?)|([^"])"""
_SUBSTITUTIONS = ("`", "$(", "<(", ">(")

# What the stand-in puts before a remote command. bash, dash, zsh and tcsh read each of them in the same way.
_MARKING = "sh -c 'prlimit --pid $PPID --locks="
_MARKING_END = " 2>/dev/null;:' || :;"
_ANNOUNCING = "sh -c 'read -r _ _ _ _ _ sid _ </proc/self/stat; read -r host </proc/sys/kernel/hostname; echo "
_ANNOUNCING_END = " $sid $host' || exit;"

SimpleCommand = list[str]


class RemoteCommand:
    def __init__(self, text: str) -> None:
        commands = _programs_in(text[:_LONGEST_TEXT])
        is_transfer = len(commands) == 1 and _serves_a_client(commands[0])
        self.submissions = [words for words in commands if _name(words) in _SUBMITTING and not _is_step(words)]
        of_slurm = [words for words in commands if _name(words) in _ASKING or _leaves_only_a_job(words)]
        others = [words for words in commands if words not in of_slurm and _name(words) not in _SILENT + _PRINTING]
        is_slurm_only = bool(of_slurm) and not others and len(text) <= _LONGEST_TEXT
        self.may_leave_processes = not is_slurm_only and not is_transfer
        self.sources_a_file = any(words[0] in _SOURCING for words in commands)
        # Else an ID in its output may be anyone's, as from squeue or from a log.
        self.only_sbatch_prints = is_slurm_only and all(_name(words) in ("sbatch", *_SILENT) for words in commands)
        # Behind a prefix the login shell may stay alive, and these would find their pattern in its command line.
        is_lone_search = len(commands) == 1 and _name(commands[0]) in ("pkill", "pgrep")
        self.needs_exec = is_lone_search and text.split()[0] == commands[0][0] and "&" not in text.replace(">&", "")


def _name(words: SimpleCommand) -> str:
    return words[0].rpartition("/")[2]


def _serves_a_client(words: SimpleCommand) -> bool:
    name = _name(words)
    if name == "scp":
        return "-t" in words or "-f" in words
    if name == "git":
        return f"git-{''.join(words[1:2])}" in _SERVERS
    return name in _SERVERS or name.startswith("git-lfs-") or _SERVING_WORD.get(name) in words


def _is_step(words: SimpleCommand) -> bool:
    """It runs in a job that is already there, and that may not be the run's."""
    return _name(words) == "srun" and any(word.startswith("--jobid") for word in words)


def _leaves_only_a_job(words: SimpleCommand) -> bool:
    """salloc runs its command on the login host."""
    if _name(words) == "salloc":
        return "--no-shell" in words or "srun" in words
    return _name(words) in _SUBMITTING and not _is_step(words)


def _programs_in(text: str) -> list[SimpleCommand]:
    """Each simple command from its program on, also those of `bash -c '...'`."""
    found = []
    for words in _Splitter(text).commands:
        while words and (words[0] in _LEADING or "=" in words[0] or words[0].startswith("-")):
            words = words[1:]
        if words and _name(words) in _SHELLS and (script := _script_of(words)):
            found += _programs_in(script)
        elif words:
            found.append(words)
    return found


def _script_of(shell: SimpleCommand) -> str:
    """The word after -c, or after a form such as -lc."""
    return next((word for option, word in pairwise(shell[1:]) if re.match("-(?!-).*c", option, re.DOTALL)), "")


class _Splitter:
    """Splits a script into simple commands, and drops their quotes and redirections."""

    def __init__(self, text: str) -> None:
        self.commands: list[SimpleCommand] = []
        self._rest = text
        # The words that end the here-documents of this line.
        self._document_ends: list[str] = []
        while self._rest:
            self._read_command()

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.match(pattern, self._rest, re.DOTALL):
            self._rest = self._rest[found.end() :]
        return found

    def _until(self, end: str) -> str:
        taken, _, self._rest = self._rest.partition(end)
        return taken

    def _read_command(self) -> None:
        words = []
        while not (end := self._take(_END_OF_COMMAND)):
            redirection = self._take(_REDIRECTION)
            self._take(_BLANKS)
            word = self._read_word(_PIECE)
            if not redirection:
                words.append(word)
            elif redirection["operator"] == "<<":
                self._document_ends.append(word.removeprefix("-"))
        if words:
            self.commands.append(words)
        while end["end_of_line"] and self._document_ends and self._rest:
            if self._until("\n").strip() == self._document_ends[0]:
                del self._document_ends[0]

    def _read_word(self, piece_pattern: str) -> str:
        word = ""
        while piece := self._take(piece_pattern):
            if piece[0] == '"':
                word += self._read_word(_PIECE_IN_QUOTES)
                self._take('"')
            elif piece[0] in _SUBSTITUTIONS:
                self._read_substitution(piece[0])
                word += "$"
            else:
                word += "".join(piece.groups(""))
        return word

    def _read_substitution(self, opening: str) -> None:
        inner = self._until("`" if opening == "`" else ")")
        while opening != "`" and inner.count("(") > inner.count(")") and self._rest:
            inner += ")" + self._until(")")
        if not inner.startswith("("):  # Else it is arithmetic.
            self.commands += _Splitter(inner).commands


def marking_prefix(run_id: str, test_label: int = 0) -> str:
    """Marks the login shell, and with it all that the command starts."""
    labelling = f" --rttime={label.value(test_label)}:" if test_label else ""
    return f"{_MARKING}{mark.value(mark.RUN, run_id)}:{labelling}{_MARKING_END}"


def has_marking(command: list[str]) -> bool:
    return any(word.startswith(_MARKING) for word in command[:2])


def announcing_prefix(token: str) -> str:
    """Prints a line with the token, the session's ID and the host's name. With no reader, the command does not run."""
    return f"{_ANNOUNCING}{token}{_ANNOUNCING_END}"


def as_typed(argv: tuple[str, ...]) -> list[str]:
    """The command line of a client or of a login shell, for a report."""
    return [typed for word in argv if (typed := without_prefixes(word)) or not word]


def without_prefixes(word: str) -> str:
    for start, end in ((_MARKING, _MARKING_END), (_ANNOUNCING, _ANNOUNCING_END)):
        if word.startswith(start):
            word = word.partition(end)[2].removeprefix(" ")
    return word
