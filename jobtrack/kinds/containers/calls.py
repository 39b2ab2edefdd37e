"""Takes a command line of docker, podman or Compose apart."""

import re
from itertools import pairwise, takewhile

DOCKER, PODMAN, COMPOSE = "docker", "podman", "docker-compose"

# Before the command, every other option of the three takes a value.
_SWITCHES = (
    *("-h", "--help", "-v", "--version", "-D", "--debug", "--tls", "--tlsverify"),
    *("-r", "--remote", "--syslog", "--noout", "--transient-store"),
    *("--verbose", "--no-ansi", "--compatibility", "--dry-run", "--all-resources", "--skip-hostname-check"),
)
_CREATING = ("run", "create", "network create")
STARTING = ("run", "start", "exec", "up", "watch")
_USING = ("start", "restart", "unpause", "attach", "exec")
# The options with a value that those five commands have.
_LETTERS_WITH_VALUE = "euwtsf"
_LONG_WITH_VALUE = (
    *("--env", "--env-file", "--user", "--workdir", "--detach-keys", "--preserve-fd", "--preserve-fds"),
    *("--time", "--timeout", "--signal", "--filter", "--cidfile", "--checkpoint", "--checkpoint-dir"),
)
# The common options of `run` that take no value. After any other, the search for --detach only goes on too far.
_SWITCH_OF_RUN = r"-[ditPq]+|--(rm|init|privileged|interactive|tty|read-only|quiet|replace)|-.*=.*"
_CREATING_IN_COMPOSE = ("up", "create", "run", "scale", "watch")

ClientOptions = list[tuple[str, str]]


class EngineCall:
    def __init__(self, argv: list[str]) -> None:
        """The first word is DOCKER, PODMAN or COMPOSE."""
        self.argv = argv
        # Those of docker or podman, and those of Compose. A switch has the value "true".
        self.options: ClientOptions = []
        self.compose_options: ClientOptions = []
        position = 1
        if argv[0] != COMPOSE:
            self.options, position = _options_from(argv, position)
        self.is_compose = argv[0] == COMPOSE or argv[position : position + 1] == ["compose"]
        if self.is_compose:
            self.compose_options, position = _options_from(argv, position + (argv[0] != COMPOSE))
        elif argv[position : position + 1] == ["container"]:
            position += 1
        length = 2 if argv[position : position + 1] == ["network"] else 1
        # Such as "run" or "network create", and where it stands.
        self.command = " ".join(argv[position : position + length])
        self.command_at, self._arguments_at = position, position + length
        self.arguments = argv[self._arguments_at :]
        self.creates = self.command in (_CREATING_IN_COMPOSE if self.is_compose else _CREATING)

    def with_arguments_first(self, added: list[str]) -> list[str]:
        """Of an option that is given twice, the later one counts. So the caller's own win."""
        return [*self.argv[: self._arguments_at], *added, *self.arguments]

    @property
    def stays_attached(self) -> bool:
        """Whether the client lives for as long as the container that it starts."""
        if self.is_compose or self.command not in ("run", "start"):
            return False
        if self.command == "start":
            return any(re.fullmatch("--attach|--interactive|-[ai]+", word) for word in self.arguments)
        before_image = takewhile(lambda pair: not _is_image(*pair), pairwise(["run", *self.arguments]))
        return not any(re.match("--detach(?!-)|-[itPq]*d", word) for _, word in before_image)

    def containers_used(self) -> list[str]:
        """The names or IDs of existing containers that it starts, enters or shares a namespace with."""
        if self.is_compose or not (self.creates or self.command in _USING):
            return []
        names = self._joined() if self.creates else self._operands()
        return [name for name in names if is_reference(name)]

    def networks_used(self) -> list[str]:
        """The names or IDs of those that it connects a container to, or that it tries to create."""
        if self.is_compose or not (self.creates or self.command == "network connect"):
            return []
        # A word too many only ever keeps a network for longer.
        names = self.arguments if self.command.startswith("network") else self.values_of("--network", "--net")
        return [name for name in names if is_reference(name)]

    def values_of(self, *options: str) -> list[str]:
        words = [part for word in self.arguments for part in word.split("=", 1)]
        return [value for option, value in pairwise(words) if option in options]

    def _joined(self) -> list[str]:
        """As with `--network container:db`."""
        values = (word.rpartition("=")[2] for word in self.arguments)
        return [value.removeprefix("container:") for value in values if value.startswith("container:")]

    def _operands(self) -> list[str]:
        names, words = [], iter(self.arguments)
        for word in words:
            if not word.startswith("-"):
                names.append(word)
                if self.command == "exec":  # The rest is the command to run there.
                    break
            elif self._takes_next_word(word):
                next(words, None)
        return names

    def _takes_next_word(self, option: str) -> bool:
        if option.startswith("--"):
            return option in _LONG_WITH_VALUE
        with_value = _LETTERS_WITH_VALUE.replace("t", "") if self.command == "exec" else _LETTERS_WITH_VALUE
        return bool(re.fullmatch(f"[^{with_value}]*[{with_value}]", option))  # Else any value is in the same word.


def _is_image(previous: str, word: str) -> bool:
    return not word.startswith("-") and (not previous.startswith("-") or bool(re.fullmatch(_SWITCH_OF_RUN, previous)))


def _options_from(argv: list[str], position: int) -> tuple[ClientOptions, int]:
    """Also the position of the first word after them."""
    options = []
    while position < len(argv) and argv[position].startswith("-"):
        word = argv[position]
        position += 1
        name, equals, value = word.partition("=")
        if not word.startswith("--") and len(name) > 2:  # As in -Hunix:///run/docker.sock.
            name, value = word[:2], word[2:]
        elif not equals and name in _SWITCHES:
            value = "true"
        elif not equals:
            value = "".join(argv[position : position + 1])
            position += 1
        options.append((name, value))
    return options, position


def value_of(options: ClientOptions, *names: str) -> str:
    """The last that was given under any of these names."""
    return next((value for name, value in reversed(options) if name in names), "")


def is_reference(text: str) -> bool:
    """Whether it can be a container's name or ID."""
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,254}", text))


def is_id(text: str) -> bool:
    """A whole ID, or as much of one as docker prints."""
    return 12 <= len(text) <= 64 and not text.strip("0123456789abcdef")
