"""What the driver relies on in every kind. A new kind joins with one class in WORLDS."""

import json
import subprocess
import sys

import pytest

from jobtrack.results import UNSETTLED
from jobtrack.table import KINDS
from tests.support.sandbox import PROGRAMS, gitlab, wait_until
from tests.support.ssh_hosts import detached

OURS, THEIRS = gitlab(1), gitlab(2)


class World:
    """Makes real things of one kind. `via` leads to where the reap runs, and `there` to where the things are."""

    via = there = ()

    def __init__(self, request):
        self.box = request.getfixturevalue("box")


class Processes(World):
    def make(self, job):
        return self.box.start_run("double_fork", env=job)

    def exists(self, workers):
        return bool(workers.left())

    def spare(self, workers):
        self.box.jobtrack("spare", "--pid", workers.pid("double_fork"), via=self.there, env=OURS)

    def remove(self, workers):
        pids = f"{workers.pid('root')} {workers.pid('double_fork')}"
        self.box.run([*self.there, "bash", "-c", f"kill -KILL {pids}"])
        wait_until(lambda: self._are_dead(pids))

    def _are_dead(self, pids):
        states = self.box.run([*self.there, "ps", "-o", "state=", "-p", pids]).out
        return set(states.split()) <= {"Z"}


class SlurmJobs(World):
    def __init__(self, request):
        super().__init__(request)
        self.slurm = request.getfixturevalue("slurm")

    def make(self, job):
        job_id = self.slurm.submit()
        self.slurm.wait_for(job_id)
        self.box.jobtrack("record-job", job_id, env=job)
        return job_id

    def exists(self, job_id):
        return job_id in self.slurm.queue()

    def spare(self, job_id):
        self.box.jobtrack("spare", "--job", job_id, env=OURS)

    def remove(self, job_id):
        self.slurm.call("scancel", job_id)
        self.slurm.wait_for(job_id, None)


class Remote(Processes):
    def __init__(self, request):
        super().__init__(request)
        nodes = request.getfixturevalue("cluster")
        self.via, self.there = nodes.on("login"), nodes.on("node2")

    def make(self, job):
        workers = self.box.workers()
        script = f"{' '.join(workers.root_command('api', 'double_fork'))}; sleep 600"
        self.box.run([*self.via, "sbatch", "--nodelist=node2", "--wrap", script], job)
        workers.ready("root"), workers.ready("double_fork")
        return workers


class LoginJobs(SlurmJobs):
    def __init__(self, request):
        super().__init__(request)
        request.getfixturevalue("hosts").start("login")
        self.box.env["JOBTRACK_SLURM_HOST"] = "login"


class Hosts(World):
    def __init__(self, request):
        super().__init__(request)
        self.hosts = request.getfixturevalue("hosts")
        self.hosts.start("node")
        self.via = self.hosts.agent

    def make(self, job):
        workers = self.box.workers()
        self.hosts.start_run(f"ssh node {detached(workers, 'double_fork')}", env=job)
        return workers

    def exists(self, workers):
        return bool(workers.left())

    def spare(self, workers):
        self.hosts.jobtrack("spare", "--host", "node", env=OURS)

    def remove(self, workers):
        self.box.run(["ssh", "node", "kill", "-KILL", workers.pid("double_fork")])
        wait_until(lambda: not workers.left())


class Containers(World):
    def __init__(self, request):
        super().__init__(request)
        self.engine = request.getfixturevalue("engine")

    def make(self, job):
        name = self.box.folder().name
        self.box.jobtrack("record-container", self.engine.create(name), env=job)
        return name

    def exists(self, name):
        return name in self.engine.names()

    def spare(self, name):
        self.box.jobtrack("spare", "--container", name, env=OURS)

    def remove(self, name):
        self.engine.docker("rm", name)


class Paths(World):
    def make(self, job):
        folder = self.box.folder()
        self.box.jobtrack("record-path", folder, env=job)
        return folder

    def exists(self, folder):
        return folder.exists()

    def spare(self, folder):
        self.box.jobtrack("spare", "--path", folder, env=OURS)

    def remove(self, folder):
        folder.rmdir()


class Commands(World):
    """The thing is a folder that its command removes. Only a command's own success makes it go."""

    def make(self, job):
        folder, known = self.box.folder(), self._files()
        self.box.jobtrack("defer", "--", "rmdir", folder, env=job)
        (stored,) = self._files() - known
        return folder, stored

    def _files(self):
        return set(self.box.state.glob("files/*/deferred/*.json"))

    def exists(self, thing):
        return thing[0].exists()

    def spare(self, thing):
        self.box.jobtrack("spare", "--deferred", thing[1].stem, env=OURS)

    def remove(self, thing):
        """As a reap that was killed right after the command had succeeded."""
        thing[0].rmdir()
        thing[1].write_bytes(b"")


WORLDS = {
    "remote": Remote,
    "processes": Processes,
    "slurm_jobs": SlurmJobs,
    "ssh_hosts": Hosts,
    "login_jobs": LoginJobs,
    "containers": Containers,
    "commands": Commands,
    "paths": Paths,
}
MARKS = {"remote": [pytest.mark.root, pytest.mark.slurm], "slurm_jobs": [pytest.mark.slurm]}
MARKS["login_jobs"] = MARKS["slurm_jobs"]


class OpenKind:
    def __init__(self, world, *flags):
        command = [*world.via, sys.executable, PROGRAMS / "one_kind.py", world.name, *flags]
        self._process = world.box.start(command, OURS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def call(self, command):
        print(command, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def live_things(self):
        return [thing for thing in self.call("look")["things"] if thing["is_due"]]

    def settle(self):
        def is_settled():
            look = self.call("look")
            if any(thing["is_due"] for thing in look["things"]):
                self.call("end")
                return False
            return not look["again"]

        wait_until(is_settled)

    def outcomes(self):
        return {item["outcome"] for item in self.call("confirm")}


@pytest.fixture(params=[pytest.param(row.name, marks=MARKS.get(row.name, ())) for row in KINDS])
def world(request):
    made = WORLDS[request.param](request)
    made.name = request.param
    return made


def test_a_look_a_dry_run_and_a_reap_of_what_is_spared_end_nothing(world):
    thing, kind = world.make(OURS), OpenKind(world)
    look = kind.call("look")
    live = [found for found in look["things"] if found["is_due"]]
    assert live
    assert {found["run"] for found in live} == set(look["concerned"])
    assert all(found["evidence"] for found in live)
    assert all(found["outcome"] in UNSETTLED for found in live)
    assert kind.live_things() == live
    assert kind.outcomes() <= {"remains", "unknown"}

    dry_run = OpenKind(world, "--dry-run")
    assert not dry_run.live_things()
    assert dry_run.outcomes() == {"planned"}
    assert world.exists(thing)

    world.spare(thing)
    after_sparing = OpenKind(world)
    after_sparing.settle()
    assert "spared" in after_sparing.outcomes()
    assert world.exists(thing)


def test_nothing_is_ended_without_a_permit(world):
    refusing = (
        "from jobtrack.rules import permission\n"
        "decide, doubt = permission.decide, permission.Objection(permission.Ground.OUT_OF_SIGHT, 'refused')\n"
        "permission.decide = lambda finding, policy: decide(finding.but(doubt), policy)\n"
        "from jobtrack import cli\n"
        "cli.main()"
    )
    thing = world.make(OURS)
    result = world.box.run([*world.via, sys.executable, "-c", refusing, "reap", "--json"], OURS)
    assert result.code == 3
    assert "refused" in {item["detail"] for item in result.items()}
    assert world.exists(thing)


def test_what_is_ended_is_confirmed_gone_also_from_a_later_scene_and_a_neighbour_stays(world):
    first, theirs, kind = world.make(OURS), world.make(THEIRS), OpenKind(world)
    kind.settle()
    second = world.make(OURS)
    kind.settle()
    assert kind.outcomes() == {"ended"}
    assert not world.exists(first)
    assert not world.exists(second)
    assert world.exists(theirs)


def test_what_was_gone_before_is_not_called_ended(world):
    world.remove(world.make(OURS))
    kind = OpenKind(world)
    kind.settle()
    assert kind.outcomes() == {"gone"}


def test_what_goes_between_the_look_and_the_end_is_no_failure(world):
    thing, kind = world.make(OURS), OpenKind(world)
    kind.call("look")
    world.remove(thing)
    kind.call("end")
    kind.settle()
    assert kind.outcomes() in ({"gone"}, {"ended"})
