"""The CI systems' own ways to keep a process.

Jenkins and GitHub end whatever still has their cookie, a variable, when a job is over. People keep a service by giving
the cookie another value. A cookie that is merely missing says nothing: tox and `env -i` drop it too.
"""

from collections.abc import Mapping
from typing import NamedTuple

from jobtrack.base import ci
from jobtrack.base.digest import digest

_COOKIES = {ci.JENKINS: ("JENKINS_NODE_COOKIE", "BUILD_ID"), ci.GITHUB: ("RUNNER_TRACKING_ID",)}
# What Jenkins gives the shell around a step, which outlives the step by some seconds.
_STEP_WRAPPER = ("JENKINS_SERVER_COOKIE", "please-do-not-kill-me")


class Cookie(NamedTuple):
    name: str
    digest: int


def cookies(job: ci.CiJob | None, environ: Mapping[str, str]) -> tuple[Cookie, ...]:
    """Those of a run's root."""
    names = _COOKIES.get(job.provider, ()) if job else ()
    return tuple(Cookie(name, digest(environ[name])) for name in names if name in environ)


def is_offered(job: ci.CiJob | None) -> bool:
    return job is not None and job.provider in _COOKIES


def has_opted_out(job: ci.CiJob, of_root: tuple[Cookie, ...], environ: Mapping[str, str]) -> bool:
    """Of a process with this environment. One that is like the root has not."""
    changed = [cookie.name for cookie in cookies(job, environ) if cookie not in of_root]
    # BUILD_ID is also an ordinary name, which a Makefile or a test may set for reasons of its own.
    own_cookies = {cookie.name for cookie in of_root} - {"BUILD_ID"}
    return any(name in own_cookies or _says_so(environ[name]) for name in changed)


def is_step_wrapper(environ: Mapping[str, str]) -> bool:
    name, value = _STEP_WRAPPER
    return environ.get(name) == value


def is_kept_by_jenkins(environ: Mapping[str, str]) -> bool:
    return any(_says_so(environ.get(name, "")) for name in _COOKIES[ci.JENKINS])


def _says_so(value: str) -> bool:
    """As dontKillMe and do_not_kill do."""
    return "kill" in value.lower()
