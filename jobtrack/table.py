"""The kinds that this release knows. All that is outside a kind's folder learns of it here.

Every command reads this table, also inside the user's job. So it only names a kind's modules, and loads one on demand.
"""

import importlib
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from jobtrack.results import ItemKind

if TYPE_CHECKING:
    from jobtrack.ledger.run import Run
    from jobtrack.ledger.viewpoint import Viewpoint
    from jobtrack.reap.interface import Kind, Request, Scene

NODES, PROCESSES, SLURM_JOBS = "remote", "processes", "slurm_jobs"
SSH_HOSTS, LOGIN_JOBS = "ssh_hosts", "login_jobs"
CONTAINERS, COMMANDS, PATHS = "containers", "commands", "paths"
# The kind of the `Owns` record for a session on a login host.
LOGIN = "login"


class Words(NamedTuple):
    """What a report calls one thing, what it says was done to it, and what a dry run would do."""

    noun: str
    done: str = "ended"
    to_do: str = "end"


class StandIns(NamedTuple):
    """The commands whose calls go through the kind's `stand_in.py`."""

    names: tuple[str, ...] = ()
    # What a warning says when they cannot be put on PATH.
    if_missing: str = ""
    # The commands that are installed beside them, and that people look for there.
    siblings: tuple[str, ...] = ()
    # The folders that a build may look for above them.
    in_prefix: tuple[str, ...] = ()
    # What one of them starts may outlive it. The kind's `lost_trail` says so when a reap ends such a client.
    are_clients: bool = False


class Row(NamedTuple):
    name: str
    # Below `kinds/`: its folder, and the module there with its class.
    folder: str
    module: str
    kind_class: str
    # What its things are in a report.
    item_kind: str
    # The kinds of `Owns` record that it reads. Without those, a function says whether a run may own one of its things.
    reads: tuple[str, ...] = ()
    may_own: "Callable[[Run, Viewpoint], bool] | None" = None
    # A reap that is for this host only leaves it closed.
    leaves_this_host: bool = False
    # A thing may still show for a moment after the command that ends it has returned.
    lingers: bool = False
    words: Mapping[str, Words] = {}
    stand_ins: StandIns = StandIns()
    # In its `cli.py`: the command that records a thing, any others, and the flag of `spare` with its value and help.
    record_command: str = ""
    other_commands: tuple[str, ...] = ()
    spare_flag: tuple[str, str, str] | None = None

    def load(self, module: str = "") -> Any:
        """A module of its folder. The default is the one with its class."""
        return importlib.import_module(f"jobtrack.kinds.{self.folder}.{module or self.module}")

    def places(self, scene: "Scene", request: "Request") -> "Mapping[Hashable, Callable[[], Kind]]":
        return cast("type[Kind]", getattr(self.load(), self.kind_class)).places(scene, request)

    def concerns(self, run: "Run", view: "Viewpoint") -> bool:
        """The kind is also opened when a thing is inside one of its own."""
        if self.may_own:
            return self.may_own(run, view)
        return any(count.kind in self.reads for count in run.owned_counts) and not run.finished


# A thing can come `after` only the kinds above its own.
KINDS = (
    Row(
        NODES,
        "slurm",
        "nodes",
        "Nodes",
        ItemKind.PROCESS,
        may_own=lambda run, view: view.needs_a_visit(run),
        leaves_this_host=True,
        other_commands=("epilog",),
    ),
    Row(
        PROCESSES,
        "processes",
        "kind",
        "Processes",
        ItemKind.PROCESS,
        may_own=lambda run, view: run.has_processes,
        words={
            ItemKind.PROCESS: Words("process", "killed", "kill"),
            ItemKind.GPU: Words("GPU", "freed", "free"),
            ItemKind.SHM: Words("shared memory segment", "removed", "remove"),
        },
    ),
    Row(
        SLURM_JOBS,
        "slurm",
        "kind",
        "SlurmJobs",
        ItemKind.JOB,
        may_own=lambda run, view: run.may_have_jobs,
        leaves_this_host=True,
        words={ItemKind.JOB: Words("Slurm job", "cancelled", "cancel")},
        stand_ins=StandIns(
            ("sbatch", "srun", "salloc"),
            "Slurm jobs are not captured",
            siblings=(
                *("sacct", "sacctmgr", "sattach", "sbcast", "scancel", "scontrol", "scrontab", "scrun", "sdiag"),
                *("seff", "sh5util", "sinfo", "sjstat", "sprio", "squeue", "sreport", "sshare", "sstat", "strigger"),
                "sview",
            ),
            in_prefix=("bin", "etc", "include", "lib", "lib64", "sbin", "share"),
        ),
        record_command="record-job",
        spare_flag=("job", "ID", "This Slurm job."),
    ),
    Row(
        SSH_HOSTS,
        "ssh",
        "kind",
        "Hosts",
        ItemKind.HOST,
        reads=(ItemKind.HOST,),
        leaves_this_host=True,
        lingers=True,
        words={ItemKind.HOST: Words("ssh host")},
        stand_ins=StandIns(
            ("ssh",),
            "ssh is not followed",
            siblings=("scp", "sftp", "slogin", "ssh-add", "ssh-agent", "ssh-copy-id", "ssh-keygen", "ssh-keyscan"),
            are_clients=True,
        ),
        other_commands=("visit",),
        spare_flag=("host", "HOST", "All processes on this ssh host. It is not visited."),
    ),
    Row(LOGIN_JOBS, "slurm", "login", "LoginJobs", ItemKind.JOB, reads=(ItemKind.JOB, LOGIN), leaves_this_host=True),
    Row(
        CONTAINERS,
        "containers",
        "kind",
        "Containers",
        ItemKind.CONTAINER,
        reads=(ItemKind.CONTAINER, ItemKind.ENGINE),
        lingers=True,
        words={ItemKind.ENGINE: Words("container engine"), ItemKind.NETWORK: Words("network", "removed", "remove")},
        stand_ins=StandIns(
            ("docker", "podman", "docker-compose"),
            "containers are not labelled",
            siblings=("dockerd", "docker-init", "docker-proxy", "podman-compose", "podman-remote"),
            are_clients=True,
        ),
        record_command="record-container",
        spare_flag=("container", "ID", "This container, by its name or ID. An engine's ID gives that engine up."),
    ),
    Row(
        COMMANDS,
        "commands",
        "kind",
        "Commands",
        ItemKind.COMMAND,
        reads=(ItemKind.COMMAND,),
        words={ItemKind.COMMAND: Words("deferred command", "ran", "run")},
        record_command="defer",
        spare_flag=("deferred", "ID", "This deferred command, by the ID that reports show. It is never run."),
    ),
    Row(
        PATHS,
        "paths",
        "kind",
        "Paths",
        ItemKind.PATH,
        reads=(ItemKind.PATH,),
        words={ItemKind.PATH: Words("path", "removed", "remove")},
        record_command="record-path",
        spare_flag=("path", "PATH", "This path, with any recorded directory that holds it."),
    ),
)
ROWS = {row.name: row for row in KINDS}
# The row for each command that has a stand-in.
STOOD_IN_FOR = {name: row for row in KINDS for name in row.stand_ins.names}
# The kinds of `Owns` record whose things are on other hosts.
OF_OTHER_HOSTS = {kind for row in KINDS if row.leaves_this_host for kind in row.reads}
