"""The order of a reap, with fake kinds and a ledger in memory. No process is started or signalled."""

import threading
from types import SimpleNamespace

import pytest

from jobtrack.base.clock import Deadline
from jobtrack.base.settings import Options
from jobtrack.ledger.directories import Directories
from jobtrack.ledger.records import Job, Seen
from jobtrack.ledger.run import Run
from jobtrack.reap import driver as driver_module
from jobtrack.reap import lane
from jobtrack.reap.choose import Choice
from jobtrack.reap.driver import Driver, TakenRuns
from jobtrack.reap.interface import Kind, Look, Request
from jobtrack.results import Item, Outcome
from jobtrack.rules import selection
from jobtrack.rules.permission import SPARED_ON_REQUEST, Finding, State
from jobtrack.table import KINDS

RUN = "73f2cca94b00000"
WAIT = 30


class LedgerInMemory(TakenRuns):
    """A record's ID, such as "a:1", names a kind and one of its things."""

    def __init__(self, request):
        self.on_disk = {RUN: Run(RUN, 0, [])}
        self.writing_threads = set()
        ledger = SimpleNamespace(directories=Directories(None, "/nowhere"))
        super().__init__(Choice(ledger, list(self.on_disk.values())), request)

    def add(self, name, run=RUN):
        self.on_disk[run] = self.on_disk.get(run, Run(run, 0, [])).plus([Job(0, name)])

    def read_again(self, deadline):
        self.runs = list(self.on_disk.values())

    def record(self, entries):
        self.writing_threads.add(threading.current_thread())
        for run, record in entries:
            self.on_disk[run.id] = self.on_disk[run.id].plus([record])


class FakeKind(Kind):
    """Its own row in the table, and the kind. The `on_` hooks run at the start of each call."""

    def __init__(self, name, world):
        self.name = self.item_kind = name
        self.reads, self.leaves_this_host = (), False
        self.world = world
        self.traits = {}
        self.ended, self.stubborn, self.spared = set(), set(), set()
        # For each thing that is slow to go: for how many more looks it stays.
        self.lingering = {}
        self.on_open = self.on_look = self.on_end = self.on_confirm = lambda *arguments: None
        self.looks, self.seen = 0, []

    def concerns(self, run, view):
        return bool(self._names_in([run]))

    def places(self, scene, request):
        return {"here": self._open}

    def _open(self):
        self.on_open()
        return self

    def _names_in(self, runs):
        return [job.id for run in runs for job in run.all(Job) if job.id.startswith(f"{self.name}:")]

    def _finding(self, name):
        state = State.GONE
        if name not in self.ended or name in self.stubborn:
            state = State.THERE
        elif self.lingering.get(name):
            self.lingering[name] -= 1
            state = State.LEAVING
        item = Item(kind=self.name, id=name, outcome=Outcome.REMAINS, evidence="recorded", run=RUN)
        return Finding(item, [SPARED_ON_REQUEST] * (name in self.spared), state=state, **self.traits.get(name, {}))

    def look(self, scene, deadline):
        self.looks += 1
        self.on_look(scene)
        findings = [self._finding(name) for name in self._names_in(scene.runs)]
        asked = [host for host, _ in scene.guests_of(self.name)]
        hosts = {name: Outcome.GONE if name in self.ended else Outcome.REMAINS for name in asked}
        return Look(findings, any(finding.state is State.LEAVING for finding in findings), hosts, seen=self.seen)

    def end(self, permits, scene, deadline):
        self.on_end()
        for (finding,) in permits:
            self.ended.add(finding.item.id)
            self.world.order.append(finding.item.id)

    def confirm(self, things, scene, deadline):
        self.on_confirm()
        return super().confirm(things, scene, deadline)


class World:
    def __init__(self):
        self.order = []
        self.a, self.b, self.c = self.table = [FakeKind(name, self) for name in "abc"]
        self.ledger = LedgerInMemory(None)
        self.over = threading.Event()

    def own(self, name, run=RUN, **traits):
        getattr(self, name[0]).traits[name] = traits
        self.ledger.add(name, run)

    def hang(self, *arguments):
        self.over.wait()

    def start(self, deadline=WAIT, dry_run=False):
        self.ledger.read_again(None)
        request = Request(selection.REAP, Options(dry_run=dry_run), None, Deadline(deadline))
        return Driver(self.table, request, self.ledger)

    def reap(self, **how):
        """The outcome of each item. That of a whole run is under its kind's name."""
        self.driver = self.start(**how)
        self.driver.end_until_settled()
        self.items = self.driver.confirm().items
        return {item.kind if item.id == RUN[:8] else item.id: item.outcome for item in self.items}


@pytest.fixture
def world():
    made = World()
    yield made
    made.over.set()


@pytest.fixture(params=["threads", "in line"])
def either_way(request, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    if request.param == "in line":
        monkeypatch.setattr(threading.Thread, "start", refuse)


@pytest.fixture
def short_overtime(monkeypatch):
    monkeypatch.setattr(driver_module, "_OVERTIME", 1.2)


def crash(*arguments):
    raise KeyError("a bug")


def signal_of(kind, hook):
    event = threading.Event()
    setattr(kind, hook, lambda *arguments: event.set())
    return event


def test_the_driver_names_no_kind():
    for module in (driver_module, lane):
        with open(module.__file__) as file:
            source = file.read().lower()
        assert [row.name for row in KINDS if row.name in source] == []


def test_each_thing_is_ended_once_and_a_kind_that_no_run_has_is_not_opened(world, either_way):
    world.own("a:1"), world.own("a:2"), world.own("b:1")
    opened = signal_of(world.c, "on_open")
    assert world.reap() == {"b:1": "ended", "a:1": "ended", "a:2": "ended"}
    assert sorted(world.order) == ["a:1", "a:2", "b:1"]
    assert not opened.is_set()


def test_a_slow_kind_holds_up_no_other(world):
    world.own("a:1"), world.own("b:1")
    b_is_ending = signal_of(world.b, "on_end")
    world.a.on_look = lambda scene: b_is_ending.wait(WAIT) or crash()
    assert world.reap() == {"a:1": "ended", "b:1": "ended"}


def test_a_thing_waits_for_the_kinds_that_it_comes_after_and_its_neighbour_does_not(world):
    world.own("a:1"), world.own("b:1", after=("a",)), world.own("c:1", after=("b",)), world.own("c:2")
    c_is_ending = signal_of(world.c, "on_end")
    world.a.on_end = lambda: c_is_ending.wait(WAIT)
    world.reap()
    assert [name for name in world.order if name != "c:2"] == ["a:1", "b:1", "c:1"]
    assert world.order.index("c:2") < world.order.index("c:1")


def test_after_a_kind_that_no_run_has_is_no_wait(world, either_way):
    world.own("b:1", after=("a",))
    assert world.reap() == {"b:1": "ended"}


def test_a_thing_that_is_slow_to_go_does_not_prolong_its_turn_and_is_not_ended_again(world, either_way):
    world.own("a:1"), world.own("b:1", after=("a",))
    world.a.lingering["a:1"] = 10**6
    world.b.on_end = world.a.lingering.clear
    assert world.reap() == {"a:1": "ended", "b:1": "ended"}
    assert world.order == ["a:1", "b:1"]


def test_a_thing_that_is_leaving_is_looked_at_until_it_is_gone(world, either_way):
    world.own("a:1")
    world.a.lingering["a:1"] = 3
    assert world.reap() == {"a:1": "ended"}


def test_a_stuck_kind_is_unknown_and_what_comes_after_it_is_still_ended(world, short_overtime):
    world.own("a:1"), world.own("b:1", after=("a",))
    world.a.on_end = world.hang
    assert world.reap(deadline=0.4) == {"a:1": "unknown", "a": "unknown", "b:1": "ended"}


def test_a_kind_that_is_stuck_in_confirm_is_unknown(world, short_overtime):
    world.own("a:1"), world.own("b:1")
    world.a.on_confirm = world.hang
    outcomes = world.reap(deadline=0.1)
    assert outcomes["a"] == "unknown"
    assert outcomes["b:1"] == "ended"


def test_a_guest_is_ended_only_after_its_host(world, either_way):
    world.own("a:1", inside=("b", "b:1")), world.own("b:1")
    assert world.reap() == {"a:1": "ended", "b:1": "ended"}
    assert world.order == ["b:1", "a:1"]


def test_a_host_that_comes_after_its_guests_kind_is_no_deadlock(world, either_way):
    world.own("a:1", inside=("b", "b:1")), world.own("a:2"), world.own("b:1", after=("a",))
    world.reap()
    assert world.order == ["a:2", "b:1", "a:1"]


@pytest.mark.parametrize("deadline", [WAIT, 0])
def test_time_never_lets_a_guest_be_ended(world, either_way, deadline):
    world.own("a:1", inside=("b", "b:1")), world.own("b:1")
    world.b.spared.add("b:1")
    assert world.reap(deadline=deadline) == {"a:1": "remains", "b:1": "spared"}
    assert world.order == []


def test_a_guest_opens_its_hosts_kind(world, either_way):
    world.own("a:1", inside=("b", "b:1"))
    world.b.ended.add("b:1")
    assert world.reap() == {"a:1": "ended"}


def test_a_guest_stays_when_its_hosts_kind_fails(world, either_way):
    world.own("a:1", inside=("b", "b:1")), world.own("b:1")
    world.b.on_end = crash
    assert world.reap()["a:1"] == "unknown"
    assert world.order == []


@pytest.mark.parametrize("hook", ["on_open", "on_look", "on_end", "on_confirm"])
def test_an_exception_makes_its_kind_unknown_and_the_others_finish(world, either_way, capsys, hook):
    world.own("a:1"), world.own("b:1", after=("a",)), world.own("c:1")
    setattr(world.a, hook, crash)
    outcomes = world.reap()
    assert outcomes["a"] == "unknown"
    assert {name: outcomes[name] for name in outcomes if name[0] != "a"} == {"b:1": "ended", "c:1": "ended"}
    assert "KeyError: 'a bug'" in capsys.readouterr().err


def test_a_failed_kinds_live_things_are_unknown_by_name_with_the_cause(world):
    def refuse():
        raise OSError(24, "Too many open files")

    world.own("a:1"), world.own("a:2")
    world.a.spared.add("a:2")
    world.a.on_end = refuse
    assert world.reap() == {"a:1": "unknown", "a:2": "spared", "a": "unknown"}
    assert world.items[0].detail == "not checked: Too many open files"


def test_a_kind_looks_again_after_another_has_ended_something(world, either_way):
    world.own("a:1"), world.own("b:1", after=("a",))
    world.b.on_end = lambda: world.a.ended.clear()  # With its last breath it starts the thing anew.
    world.reap()
    assert world.order == ["a:1", "b:1", "a:1"]


def test_what_is_recorded_during_an_end_is_ended_too(world, either_way):
    world.own("a:1")
    world.a.on_end = lambda: world.own("c:1")
    assert world.reap() == {"a:1": "ended", "c:1": "ended"}


def test_what_is_recorded_during_the_last_look_is_ended_too(world, either_way):
    world.own("a:1")
    world.a.spared.add("a:1")
    world.a.on_look = lambda scene: world.own("b:1")
    assert world.reap()["b:1"] == "ended"


def test_a_run_that_turns_up_late_keeps_the_order(world):
    def start_a_nested_run():
        world.own("a:2", run="late")
        world.own("c:2", run="late", after=("a",))

    world.own("a:1"), world.own("b:1", after=("a",))
    world.b.on_end = start_a_nested_run
    c_has_looked = signal_of(world.c, "on_look")
    world.a.on_end = lambda: "a:1" not in world.order or c_has_looked.wait(WAIT)
    world.reap()
    assert world.order == ["a:1", "b:1", "a:2", "c:2"]


def test_what_is_recorded_between_two_rounds_is_ended_in_the_second(world, either_way):
    world.own("a:1")
    driver = world.start()
    driver.end_until_settled()
    world.own("b:1")
    driver.end_until_settled()
    assert world.order == ["a:1", "b:1"]


def test_what_is_recorded_too_late_for_a_look_is_unknown(world, monkeypatch):
    monkeypatch.setattr(driver_module, "_LEDGER_STAYS_FRESH", 0)
    world.own("a:1")
    world.a.on_confirm = lambda: world.own("b:1")
    assert world.reap()["b"] == "unknown"


def test_with_no_time_at_all_each_kind_gets_one_go(world, either_way):
    world.own("a:1"), world.own("b:1", after=("a",))
    world.a.stubborn.add("a:1")
    assert world.reap(deadline=0) == {"a:1": "remains", "b:1": "ended"}
    assert sorted(world.order) == ["a:1", "b:1"]


def test_a_dry_run_ends_nothing_and_does_not_follow_a_growing_ledger(world, either_way):
    world.own("a:1", inside=("b", "b:1")), world.own("b:1", after=("a",)), world.own("c:1", last=True)
    world.a.on_look = lambda scene: world.own(f"a:new{world.a.looks}")
    assert set(world.reap(dry_run=True)) == {"a:1", "b:1", "c:1"}
    assert world.driver.end_last_things() == []
    assert world.order == []


def test_the_last_thing_is_ended_only_when_it_is_asked_for(world, either_way):
    world.own("a:1", last=True), world.own("b:1", after=("a",))
    world.reap()
    assert world.order == ["b:1"]
    assert world.driver.end_last_things() == []
    assert world.order == ["b:1", "a:1"]


def test_a_last_thing_that_cannot_be_ended_is_unknown(world):
    world.own("a:1", last=True)
    world.reap()
    world.a.on_end = crash
    assert [item.outcome for item in world.driver.end_last_things()] == ["unknown"]


def test_a_thing_gets_as_many_tries_as_its_kind_says(world, either_way):
    world.own("a:1", tries=2)
    world.a.stubborn.add("a:1")
    assert world.reap() == {"a:1": "remains"}
    assert world.order == ["a:1", "a:1"]


def test_what_a_look_has_seen_is_written_by_the_drivers_thread_before_anything_is_ended(world, either_way):
    written = []
    world.own("a:1")
    world.a.seen = [(world.ledger.on_disk[RUN], Seen(0, 1))]
    world.a.on_end = lambda: written.append(world.ledger.on_disk[RUN].all(Seen))
    world.reap()
    assert written[0] == [Seen(0, 1)]
    assert world.ledger.writing_threads == {threading.current_thread()}
