"""Makes text from users, processes and jobs safe to print and to store."""

import functools
import os
import re
from collections.abc import Iterable, Sequence

MASK = "***"
# Those that people type, and those that their editors put in.
QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_LONGEST_INPUT = 4096
_WIDEST_LINE = 160
_SECRET_WORD = r"(?:token|secret|passw(?:or)?d|passphrase|credential|(?:api|access|private|auth)[-_]?key)s?"
# "tokenizer" and "max-tokens" are what an engineer wants to read on a GPU node.
_SECRET_NAME = rf"(?:(?!tokens|tokeniz){_SECRET_WORD}[\w.-]{{0,40}}|[-_](?:key|auth|pass|pwd|jwt))"
_SECRET_SETTING = rf"(?i)[\w.-]{{0,60}}?{_SECRET_NAME}"
_LOGIN_FLAGS = ("-u", "--user")
# All but the last of the patterns need one of these.
_HINTS = ("://", "token", "secret", "pass", "credential", "key", "auth", "pwd", "jwt", "bearer")
_SECRETS = (
    r"(://)(?:[^/\s@:]*:[^\s@]*|[^/\s@]+)(?=@)",
    r"(?i)((?:authorization:\s*(?:\w+\s+)?|bearer\s+))[^\s'\"]+",
    rf"(?i)({_SECRET_NAME}['\"]?(?:=|:(?!:))\s*)(?:'[^']*'|\"[^\"]*\"|[^\s'\"\]]+)",
    rf"(?i)((?<!\S)-[\w.-]{{0,60}}?{_SECRET_NAME}\s+)(?!-)(?:'[^']*'|\"[^\"]*\"|\S+)",
    r"()\b(?:gl(?:pat|cbt|rt|dt|ptt)-|gh[opsur]_|github_pat_|hf_|sk-|xox[abp]-|nvapi-|AKIA|eyJ)[\w.-]{16,}",
)


def inert(text: str) -> str:
    """One line that no terminal, CI runner or XML parser acts on."""
    # Anywhere in a line GitHub obeys "##[", Azure "##vso[" and TeamCity "##teamcity[". GitHub also obeys "::word::".
    if "##" in text or "::" in text:
        text = re.sub(r"(##[a-zA-Z]*)\[", r"\1\\x5b", text)
        text = re.sub(r"(?<![\w\])])::(?=[a-zA-Z])", r":\\x3a", text)
    return text if text.isprintable() else "".join(char if char.isprintable() else _escaped(char) for char in text)


def _escaped(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # A byte that was not UTF-8.
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def masked(text: str) -> str:
    text = text[:_LONGEST_INPUT]
    for pattern in _SECRETS if _has_hint(text) else _SECRETS[-1:]:
        text = re.sub(pattern, rf"\1{MASK}", text)
    return text


def without_secrets(text: str) -> str:
    """As `masked`, and also without the values of this process's secret variables."""
    return masked(without(secret_values(), text))


def without(secrets: Iterable[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def _has_hint(text: str) -> bool:
    """Most texts have none, and compiling the patterns for nothing would take a twentieth of a reap."""
    lower = text.lower()
    return any(hint in lower for hint in _HINTS)


def secret_values() -> list[str]:
    """The values of this process's variables whose names say that they are secret."""
    named_so = (os.environ[name] for name in list(os.environ) if _is_secret_variable(name))
    return [value for value in named_so if len(value) >= 8 and not value.startswith("/")]


@functools.cache
def _is_secret_variable(name: str) -> bool:
    return _has_hint(name) and re.search(rf"(?i){_SECRET_NAME}$", name) is not None


def title(text: str) -> str:
    """A process's name or title. Some programs, such as npm, put their arguments there, so only its start is kept."""
    if text.startswith("[pytest-xdist"):  # The rest says what it is doing, and the kernel cuts that to one letter.
        return "pytest-xdist worker"
    before_flags = without_secrets(text.partition(" -")[0])
    return " ".join(before_flags.split(" ")[:2])


def command_line(argv: Sequence[str], secrets: Sequence[str] = (), width: int = 120) -> str:
    """For a person's eyes only, since no pattern knows every secret. The program is without its directory."""
    words, flag = [], ""
    for word in (without(secrets, word) for word in argv[:width]):
        name, equals, _ = word.partition("=")
        if equals and _names_a_secret(name):
            words.append(f"{name}={MASK}")
        elif flag and not word.startswith("--") and (flag not in _LOGIN_FLAGS or ":" in word):
            words.append(MASK)  # Up to the next flag, since one flag can take several keys.
            continue
        else:
            words.append(word)
        is_flag = word.startswith("-") and not equals
        flag = word if word in _LOGIN_FLAGS or (is_flag and _names_a_secret(word)) else ""
    if words and words[0].startswith("/") and " " not in words[0]:
        words[0] = os.path.basename(words[0])
    return shortened(masked(" ".join(words).strip()), width)


def _names_a_secret(name: str) -> bool:
    return len(name) < 80 and _has_hint(name) and re.fullmatch(_SECRET_SETTING, name) is not None


def last_words(errors: bytes) -> str:
    """Of a command that has failed: the last line of its standard error. Empty if it has printed none."""
    lines = os.fsdecode(errors).strip().splitlines()
    return lines[-1][:300] if lines else ""


def columns(*texts: str) -> str:
    """The facts of one line, without the empty ones."""
    return "  ".join(filter(None, texts))


def folded(line: str) -> list[str]:
    """A long line goes on in further ones. It breaks only between two columns, or in a list."""
    lines, indent = [""], " " * (len(line) - len(line.lstrip()) + 2)
    for part in re.split(r"(?<=\S)(?=  )|(?<=[,;])(?= )", line):
        if lines[-1] and len(lines[-1] + part) > _WIDEST_LINE:
            lines.append(f"{indent}... {part.lstrip()}")
        else:
            lines[-1] += part
    return lines


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def size(count: int) -> str:
    for unit, name in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << unit:
            return f"{count / (1 << unit):.1f}".removesuffix(".0") + f" {name}"
    return f"{count} B"


def age(seconds: float) -> str:
    for unit, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds // unit:.0f} {name}"
    return f"{max(seconds, 0):.0f} s"
