"""`doctor`'s check of the container engines."""

from jobtrack.base import settings
from jobtrack.base.deadline import Deadline
from jobtrack.engine import connect
from jobtrack.engine.client import EngineError
from jobtrack.kinds.health import Health, Status


def engines(deadline: Deadline) -> Health:
    """An engine is asked only where the variable says that runs follow it."""
    usual = connect.usual_engines()
    titles = " and ".join(map(connect.title, usual))
    if not settings.CONTAINERS.read():
        return Health(Status.OK, f"{titles}: followed only with --containers" if usual else "no engine")
    if not usual:
        remedy = "set DOCKER_HOST, or let this user write to Docker's socket"
        return Health(Status.WARN, f"{settings.CONTAINERS.variable} is set, but no engine is in reach", remedy)
    for engine in usual:
        try:
            connect.connect(engine).containers(deadline)
        except EngineError as error:
            detail = f"{connect.title(engine)}: {error}; its containers will be unknown"
            return Health(Status.FAIL, detail, "check `podman ps`" if engine.is_podman else "check `docker ps`")
    return Health(Status.OK, f"{titles}: answered")
