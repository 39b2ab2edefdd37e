"""The ownership decision, on random process trees whose true owners are known."""

from hypothesis import given
from hypothesis import strategies as st

from jobtrack.kinds.processes import ownership
from jobtrack.kinds.processes.ownership import Details, Exemptions, RunIndex
from jobtrack.ledger.records import Opened
from jobtrack.ledger.run import Run
from jobtrack.linux import mark
from jobtrack.linux.place import Place
from jobtrack.linux.procfs import Identity, Process
from jobtrack.linux.scan import SeenProcess
from jobtrack.rules.selection import REAP

OURS, THEIRS = mark.new_id(111 << 20), mark.new_id(222 << 20)
NESTED = mark.new_id(5, OURS)
USER, REAPER, ROOT = 1000, 9999, Identity(10, 100)
RUN = Run(OURS, USER, [Opened(0, Place("host"), ROOT, marked=True)])
TWISTS = ("none", "none", "orphaned", "env -i", "unmarked", "spared", "other user", "nested run")


@st.composite
def worlds(draw):
    """Each process with what it carries, its user, and whose it really is."""
    world = {
        10: (SeenProcess(Process(10, 1, 10, 10, "S", 1, 100, "pytest"), mark.RUN, OURS), USER, "ours"),
        11: (SeenProcess(Process(11, 1, 10, 10, "S", 1, 101, "pytest"), mark.RUN, THEIRS), USER, "theirs"),
        12: (SeenProcess(Process(12, 1, 10, 10, "S", 1, 102, "pytest")), USER, "theirs"),
    }
    for pid in range(13, 13 + draw(st.integers(0, 15))):
        parent = draw(st.sampled_from(sorted(world)))
        sighting, user, owner = world[parent]
        twist = draw(st.sampled_from(TWISTS))
        sighting = sighting._replace(
            process=Process(pid, 1 if twist == "orphaned" else parent, 10, 10, "S", 1, 90 + pid, "python")
        )
        if twist == "env -i":
            sighting = sighting._replace(variable="")
        elif twist == "unmarked" and sighting.tag == mark.RUN:
            sighting = sighting._replace(tag=0, marked="", variable=sighting.marked)
        elif twist == "spared" and owner == "ours":
            sighting, owner = sighting._replace(tag=mark.SPARED, marked=OURS, variable=""), "spared"
        elif twist == "nested run" and owner == "ours":
            sighting = sighting._replace(tag=mark.RUN, marked=NESTED, variable="")
        world[pid] = sighting, USER + 1 if twist == "other user" else user, owner
    if draw(st.booleans()):  # The root has died, and a stranger has its PID.
        world[10] = SeenProcess(Process(10, 1, 10, 10, "S", 1, 500, "pytest")), USER, "theirs"
    return world


def decide(world, order):
    seen = {pid: world[pid][0] for pid in order}
    traces = ownership.trace(RunIndex([RUN]), seen, {}, REAPER)
    claims = ownership.judge(traces, seen, {pid: Details(world[pid][1]) for pid in traces}, Exemptions(), REAP)
    return {pid for pid, claim in claims.items() if claim.is_due}


@given(worlds())
def test_only_the_runs_own_processes_are_owned(world):
    assert all(world[pid][1:] == (USER, "ours") for pid in decide(world, world))


@given(worlds())
def test_all_that_still_has_evidence_is_owned(world):
    def has_evidence(pid):
        sighting, _, owner = world.get(pid, (None, None, None))
        return owner == "ours" and bool(sighting.marked or sighting.variable or has_evidence(sighting.process.parent))

    assert decide(world, world) == {pid for pid in world if has_evidence(pid) and world[pid][1] == USER}


@given(worlds(), st.randoms())
def test_the_order_of_the_snapshot_does_not_matter(world, random):
    assert decide(world, random.sample(sorted(world), len(world))) == decide(world, world)
