"""Reads the command line of OpenSSH's client."""

import getopt

_OPTIONS = "1246ACGKMNTVXYZafgknqstvxy" + "".join(f"{letter}:" for letter in "BDEFIJLOPQRSWbceilmopw")
# With one of these, no shell runs a command at the far end.
_WITHOUT_SHELL = "GNOQVWs"
_SCHEME = "ssh://"

Option = tuple[str, str]


class SshCall:
    def __init__(self, arguments: list[str]) -> None:
        # Each letter with its value, in the order in which ssh heeds them. A user or a port in the destination is one.
        self.options: list[Option] = []
        self.host = ""
        self.command: list[str] = []
        # All that comes before the command.
        self.head = arguments
        self._rest = list(arguments)
        try:
            self._read()
        except (ValueError, getopt.GetoptError):
            # ssh refuses it, or a later release knows more. Such a call is left as it is.
            self.host = ""

    def _read(self) -> None:
        """Options may also follow the destination, unless "--" has ended them."""
        are_ended = self._take_options()
        if not self._rest:
            raise ValueError
        self.host, named = destination(self._rest.pop(0))
        self.options += named
        if not are_ended:
            self._take_options()
        self.command = self._rest
        self.head = self.head[: len(self.head) - len(self.command)]

    def _take_options(self) -> bool:
        """Returns whether "--" came after them."""
        found, rest = getopt.getopt(self._rest, _OPTIONS)
        taken, self._rest = self._rest[: len(self._rest) - len(rest)], rest
        self.options += [(flag[1], value) for flag, value in found]
        return taken[-1:] == ["--"]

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

    @property
    def remote_command(self) -> str:
        """As the shell at the far end gets it."""
        return " ".join(self.command)


def setting(text: str) -> tuple[str, str]:
    """The name and the value of what -o is given: "Name=value" or "Name value"."""
    words = text.replace("=", " ").split()
    name = words[0] if words else ""
    value = text.strip().removeprefix(name).lstrip("= \t")
    return name.lower(), value


def destination(text: str) -> tuple[str, list[Option]]:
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
    return _is_plain(text, ".-_:%+") and not text.startswith("%")


def is_user_name(text: str) -> bool:
    return _is_plain(text, ".-_@+")


def _is_plain(text: str, punctuation: str) -> bool:
    is_of_usual_characters = text.isascii() and all(char.isalnum() or char in punctuation for char in text)
    return 0 < len(text) < 256 and is_of_usual_characters and not text.startswith("-")
