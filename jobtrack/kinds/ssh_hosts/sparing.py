"""Which hosts a reap does not visit."""

from collections.abc import Iterator

from jobtrack.kinds import owned
from jobtrack.kinds.interface import Request, Scene
from jobtrack.kinds.over_ssh import Way
from jobtrack.ledger.records import Spared
from jobtrack.ledger.run import Run
from jobtrack.linux import procfs
from jobtrack.linux.place import Sight
from jobtrack.linux.procfs import Process
from jobtrack.results import ItemKind
from jobtrack.ssh import prefixes
from jobtrack.ssh.calls import Call


def reason_to_spare(way: Way, run: Run, scene: Scene, request: Request) -> str:
    """The mark does not tell one command there from another, so a spared client keeps all of them."""
    if way.host.lower() in owned.kept(scene, run, ItemKind.HOST):
        return owned.SPARED_ON_REQUEST
    for client in _spared_processes(way, scene, request):
        call = Call(list(procfs.argv(client)[1:]))
        if client.name == "ssh" and call.host == way.host and prefixes.has_marking(call.command):
            return f"the spared pid {client.pid} runs a command there"
    return ""


def _spared_processes(way: Way, scene: Scene, request: Request) -> Iterator[Process]:
    runs = (run for run in scene.runs if run.family == way.family and request.view.sight(run) is Sight.HERE)
    found = (procfs.living(spared.process) for run in runs for spared in run.all(Spared))
    return filter(None, found)
