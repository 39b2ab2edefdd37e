"""tmux and screen start commands for whoever asks, and put their own PID into the environment of each."""

from collections.abc import Mapping

NAMES = ("tmux", "screen")


def servers_in(environ: Mapping[str, str]) -> dict[str, int]:
    """By the program's name, from TMUX=SOCKET,PID,SESSION and STY=PID.NAME."""
    words = {"tmux": environ.get("TMUX", "").rpartition(",")[0].rpartition(",")[2]}
    words["screen"] = environ.get("STY", "").partition(".")[0]
    return {name: int(word) for name, word in words.items() if word.isdecimal() and len(word) < 10}
