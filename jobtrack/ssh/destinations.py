"""Routes for a destination that somebody has typed, or that only a journal names."""

from jobtrack.base.errors import WrongCall
from jobtrack.linux import search_path
from jobtrack.ssh import calls
from jobtrack.ssh.calls import Call
from jobtrack.ssh.route import Route

_QUOTES = "\"'\u2018\u2019\u201c\u201d"


def route_to(typed: str) -> Route:
    """With the ssh that is on PATH. Raises WrongCall for anything but a destination: no option gets in this way."""
    destination = typed.strip().strip(_QUOTES)
    call = Call(["--", destination])
    has_port_after_name = call.host.count(":") == 1 and not destination.startswith("ssh://")
    are_plain = all(calls.is_user_name(value) if letter == "l" else value.isdigit() for letter, value in call.options)
    if not calls.is_host_name(call.host) or has_port_after_name or not are_plain:
        forms = "HOST, USER@HOST or ssh://USER@HOST:PORT"
        raise WrongCall(f"{typed[:60]!r} is not {forms}. Other options of ssh go into its configuration file")
    return Route.of_call(call, search_path.which("ssh") or "/usr/bin/ssh")
