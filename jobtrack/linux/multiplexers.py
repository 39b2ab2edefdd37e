"""tmux and screen start commands for whoever asks, and put their own PID into the environment of each."""

from collections.abc import Mapping

NAMES = ("tmux", "screen")


def servers_in(environ: Mapping[str, str]) -> dict[str, int]:
    """By the program's name, from TMUX=SOCKET,PID,SESSION and STY=PID.NAME."""
    words = {"tmux": environ.get("TMUX", "").rpartition(",")[0].rpartition(",")[2]}
    words["screen"] = environ.get("STY", "").partition(".")[0]
    return {name: int(word) for name, word in words.items() if word.isdecimal() and len(word) < 10}


def is_first_window(server: str, environ: Mapping[str, str]) -> bool:
    """Whether this is the environment of the window with which a server of that name was started."""
    if server.startswith("tmux"):
        return environ.get("TMUX_PANE") == "%0"
    return server.startswith("screen") and environ.get("WINDOW") == "0"
