"""The patterns of --ssh, as in ssh_config: `*`, `?`, and `!` before one that excludes."""

from fnmatch import fnmatchcase


def match(patterns: list[str], user: str, host: str) -> bool:
    matching = []
    for pattern in patterns:
        name = f"{user}@{host}" if "@" in pattern else host
        if _fits(pattern.removeprefix("!"), name.lower()):
            matching.append(pattern)
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _fits(pattern: str, name: str) -> bool:
    """A range such as gpu[0001-9999] has become thousands of plain names, and compiling each would take long."""
    return fnmatchcase(name, pattern) if "*" in pattern or "?" in pattern else name == pattern
