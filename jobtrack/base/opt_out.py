"""The CI systems' own ways to keep a process.

Jenkins and GitHub end whatever still has their cookie, a variable, when a job is over. People keep a service by giving
the cookie another value. A cookie that is merely missing says nothing: tox and `env -i` drop it too.
"""

from collections.abc import Mapping
from typing import NamedTuple

from jobtrack.base import ci
from jobtrack.base.digest import digest

_COOKIES = {ci.JENKINS: ("JENKINS_NODE_COOKIE", "BUILD_ID"), ci.GITHUB: ("RUNNER_TRACKING_ID",)}
_USUAL_WORD = "dontkillme"


class Cookie(NamedTuple):
    name: str
    digest: int


def cookies(job: ci.CiJob | None, environ: Mapping[str, str]) -> tuple[Cookie, ...]:
    """Those of a run's root. The first one is the one that the CI system goes by."""
    names = _COOKIES.get(job.provider, ()) if job else ()
    return tuple(Cookie(name, digest(environ[name])) for name in names if name in environ)


def is_offered(job: ci.CiJob | None) -> bool:
    return job is not None and job.provider in _COOKIES


def is_taken(job: ci.CiJob, of_root: tuple[Cookie, ...], environ: Mapping[str, str]) -> bool:
    """Whether a process with this environment has opted out. One that is like the root has not."""
    changed = [cookie.name for cookie in cookies(job, environ) if cookie not in of_root]
    if of_root and of_root[0].name in changed:
        return True
    # In a pipeline BUILD_ID is an ordinary variable, which a test may set for reasons of its own.
    return any(environ[name].lower() == _USUAL_WORD for name in changed)
