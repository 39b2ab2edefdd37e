"""The patterns of --ssh, as in ssh_config: `*`, `?`, and `!` before one that excludes.

The stand-in imports this file, so it keeps to modules that load at once.
"""

# Beside a run's stand-ins: its patterns, one on each line.
FILE = ".jobtrack-hosts"


def match(patterns: list[str], user: str, host: str) -> bool:
    matching = []
    for pattern in patterns:
        name = f"{user}@{host}" if "@" in pattern else host
        if _fits(pattern.removeprefix("!"), name.lower()):
            matching.append(pattern)
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _fits(pattern: str, name: str) -> bool:
    # How much of the name the pattern so far can stand for.
    lengths = {0}
    for char in pattern:
        if char == "*":
            lengths = set(range(min(lengths, default=len(name) + 1), len(name) + 1))
        else:
            lengths = {length + 1 for length in lengths if length < len(name) and char in ("?", name[length])}
    return len(name) in lengths
