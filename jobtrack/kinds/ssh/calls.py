"""Reads the command line of OpenSSH's client."""

import getopt
import re

_OPTIONS = "1246ACGKMNTVXYZafgknqstvxy" + "".join(f"{letter}:" for letter in "BDEFIJLOPQRSWbceilmopw")
# With one of these, no shell runs a command at the far end.
_WITHOUT_SHELL = "GNOQVWs"
_SCHEME = "ssh://"

# A letter and its value. A user or a port in the destination is one too.
Option = tuple[str, str]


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
