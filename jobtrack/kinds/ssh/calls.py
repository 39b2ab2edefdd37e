"""Reads the command line of OpenSSH's client, and the patterns of --ssh that say which calls are followed."""

import getopt
import itertools
import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from jobtrack.base.errors import WrongCall
from jobtrack.base.text import QUOTES

_OPTIONS = "1246ACGKMNTVXYZafgknqstvxy" + "".join(f"{letter}:" for letter in "BDEFIJLOPQRSWbceilmopw")
# With one of these, no shell runs a command at the far end.
_WITHOUT_SHELL = "GNOQVWs"
_SCHEME = "ssh://"

# A letter and its value. A user or a port in the destination is one too.
Option = tuple[str, str]

_MOST_PATTERNS = 10_000
_OFF, _ON = ("0", "false", "no", "off"), ("1", "true", "yes", "on")
_TOO_MANY = f"the ssh patterns name more than {_MOST_PATTERNS} hosts: use * for some"


class SshCall:
    def __init__(self, arguments: list[str]) -> None:
        try:
            self.host, self.options, self.command = _parts_of(arguments)
        except (ValueError, getopt.GetoptError):
            # ssh refuses it, or a later release knows more. Such a call is left as it is.
            self.host, self.options, self.command = "", [], []
        # All that comes before the command.
        self.head = arguments[: len(arguments) - len(self.command)]
        # As the shell at the far end gets it.
        self.remote_command = " ".join(self.command)

    def has(self, letters: str) -> bool:
        """Whether any of these options is given."""
        return any(letter in letters for letter, _ in self.options)

    @property
    def user(self) -> str:
        """Empty when the configuration decides."""
        for letter, value in self.options:
            if letter == "l":
                return value
            if letter == "o" and setting(value)[0] == "user":
                return setting(value)[1]
        return ""

    @property
    def starts_a_shell(self) -> bool:
        """Else it only forwards, asks, or starts a subsystem such as sftp."""
        settings = [setting(value) for letter, value in self.options if letter == "o"]
        is_other_type = any(name == "sessiontype" and value != "default" for name, value in settings)
        return bool(self.host) and not self.has(_WITHOUT_SHELL) and not is_other_type


def _parts_of(arguments: list[str]) -> tuple[str, list[Option], list[str]]:
    """The host, the options in the order in which ssh heeds them, and the command."""
    before, (typed, *rest) = _leading_options(arguments)
    host, in_destination = _destination(typed)
    # Options may also follow the destination, unless "--" has ended them.
    are_ended = arguments[: -len(rest) - 1][-1:] == ["--"]
    after, command = ([], rest) if are_ended else _leading_options(rest)
    return host, [*before, *in_destination, *after], command


def _leading_options(words: list[str]) -> tuple[list[Option], list[str]]:
    found, rest = getopt.getopt(words, _OPTIONS)
    return [(flag[1], value) for flag, value in found], rest


def setting(text: str) -> tuple[str, str]:
    """The name and the value of what -o is given: "Name=value" or "Name value"."""
    words = text.replace("=", " ").split()
    name = words[0] if words else ""
    value = text.strip().removeprefix(name).lstrip("= \t")
    return name.lower(), value


def _destination(text: str) -> tuple[str, list[Option]]:
    """The host of "[user@]host" or "ssh://[user@]host[:port]", and the rest as options."""
    is_uri = text.startswith(_SCHEME)
    user, _, host = (text.removeprefix(_SCHEME).removesuffix("/") if is_uri else text).rpartition("@")
    port = ""
    if is_uri and ":" in host.rpartition("]")[2]:
        host, _, port = host.rpartition(":")
    options = [(letter, value) for letter, value in (("l", user), ("p", port)) if value]
    return host.strip("[]") if is_uri else host, options


def is_host_name(text: str) -> bool:
    """A name or an address. No ssh takes it for an option, and no ProxyCommand's shell for more than a word."""
    return bool(re.fullmatch(r"(?![-%])[\w.:%+-]{1,255}", text, re.ASCII))


def is_user_name(text: str) -> bool:
    return bool(re.fullmatch(r"(?!-)[\w.@+-]{1,255}", text, re.ASCII))


def matches(patterns: list[str], user: str, host: str) -> bool:
    """As in ssh_config, patterns have `*`, `?`, and `!` before one that excludes."""
    matching = [pattern for pattern in patterns if _fits(pattern.removeprefix("!"), user, host)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _fits(pattern: str, user: str, host: str) -> bool:
    name = (f"{user}@{host}" if "@" in pattern else host).lower()
    # A range such as gpu[0001-9999] has become thousands of plain names, and every ssh would wait to compile them.
    return fnmatchcase(name, pattern) if "*" in pattern or "?" in pattern else name == pattern


def parse_patterns(texts: Iterable[str]) -> list[str]:
    """People type lists, quotes and ranges such as gpu[01-16]. Returns patterns without those, in lower case."""
    text = re.sub(f"[{QUOTES}\ufeff\u200b]", "", " ".join(texts)).strip().lower()
    if text in _OFF:
        return []
    if text in _ON:
        raise WrongCall(f"{text!r} names no ssh host: give names or patterns, such as login,gpu*")
    patterns: list[str] = []
    for word in re.findall(r"(?:\[[^\]\[]*\]|[^\s,])+", text):
        patterns += _expanded(word, _MOST_PATTERNS - len(patterns))
    if patterns and all(pattern.startswith("!") for pattern in patterns):
        raise WrongCall(f"{text[:60]!r} only excludes ssh hosts: add a pattern that includes some, such as *")
    return patterns


def _expanded(word: str, room: int) -> list[str]:
    # Every second piece stood in brackets.
    pieces = re.split(r"\[([^\]\[]*)\]", word)
    if not re.fullmatch(r"!?(?!-)[\w.*?@:%+-]+", "0".join(pieces[::2]), re.ASCII) or word.count(":") == 1:
        raise WrongCall(f"{word[:60]!r} is not a pattern of ssh hosts, such as login, ci@gpu* or gpu[01-16]")
    choices = [_members(piece, word) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > room:
        raise WrongCall(_TOO_MANY)
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _members(listed: str, word: str) -> list[str]:
    """Of "01-16,20" or "a-c". A number keeps its leading zeros."""
    members: list[str] = []
    for part in listed.replace(" ", "").split(","):
        first, _, last = part.partition("-")
        last = last or first
        if re.fullmatch(r"\d{1,9}(-\d{1,9})?", part, re.ASCII) and int(first) <= int(last):
            numbers = range(int(first), int(last) + 1)
            if len(members) + len(numbers) > _MOST_PATTERNS:
                raise WrongCall(_TOO_MANY)
            members += [str(number).zfill(len(first)) for number in numbers]
        elif re.fullmatch(r"[a-z](-[a-z])?", part) and first <= last:
            members += map(chr, range(ord(first), ord(last) + 1))
        else:
            raise WrongCall(f"{word[:60]!r} has brackets that are not a list of ranges, such as [1-4,7] or [a-c]")
    return members
