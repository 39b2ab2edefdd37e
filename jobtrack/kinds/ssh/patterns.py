"""The patterns of --ssh. As in ssh_config they have `*`, `?`, and `!` before one that excludes."""

import itertools
import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from jobtrack.base.errors import WrongCall
from jobtrack.base.text import QUOTES

_MOST_PATTERNS = 10_000
_OFF, _ON = ("0", "false", "no", "off"), ("1", "true", "yes", "on")
_TOO_MANY = f"the ssh patterns name more than {_MOST_PATTERNS} hosts: use * for some"


def match(patterns: list[str], user: str, host: str) -> bool:
    matching = [pattern for pattern in patterns if _fits(pattern.removeprefix("!"), user, host)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _fits(pattern: str, user: str, host: str) -> bool:
    name = (f"{user}@{host}" if "@" in pattern else host).lower()
    # A range such as gpu[0001-9999] has become thousands of plain names, and every ssh would wait to compile them.
    return fnmatchcase(name, pattern) if "*" in pattern or "?" in pattern else name == pattern


def parse(texts: Iterable[str]) -> list[str]:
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
