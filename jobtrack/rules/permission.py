"""May this thing be ended? A kind reports what it has found, and `decide` weighs that.

Nothing is signalled, cancelled, removed or run without a `Permit`, and only `decide` makes one.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jobtrack.results import Item, ItemKind, Outcome
from jobtrack.rules.selection import Policy


class Proof(enum.IntEnum):
    NONE = 0
    # A mark is inherited, a parent may be anyone's, and anyone can write down an ID.
    WEAK = 1
    # jobtrack has seen the run make it, or has recorded what tells it from any other thing.
    STRONG = 2
    # A person has named it to `reap --pid`.
    NAMED = 3


class Ground(enum.Enum):
    """Of an objection. Where several stand, the first is reported."""

    ANOTHER_THING = "The thing that has its ID or name is not the run's"
    AROUND_THE_REAP = "The reap runs under it, or writes to it"
    SPARED = "It was spared, or has opted out of the CI system's clean-up"
    CLAIMED = "Another live run claims it"
    MAY_BE_CLAIMED = "Another run may claim it, and that cannot be settled"
    OUT_OF_SIGHT = "It cannot be checked from here"
    NOT_THE_LEAK = "The reap is between two tests, and it is not what has leaked"
    KEPT = "It is of a sort that no reap ends"
    IN_USE = "Another live run or CI job uses it, or something that stays needs it"
    IN_CHECKOUT = "It is a path in a CI checkout"
    SHARED = "It is a shared daemon, or that daemon's work"
    DOUBT = "It may be someone else's"
    OTHER_USER = "It runs as another user, and the reap lacks `--sudo`"


class Effect(NamedTuple):
    outcome: Outcome
    # The run stays in the ledger, so that a later reap or sweep can end the thing.
    postpones: bool = False
    # The weakest proof that overrules it.
    yields_to: Proof | None = None
    # The run's own job overrules it, and so does a person who has chosen the run.
    yields_to_owner: bool = False


EFFECTS = {
    Ground.ANOTHER_THING: Effect(Outcome.NOT_OURS),
    Ground.AROUND_THE_REAP: Effect(Outcome.SPARED),
    Ground.SPARED: Effect(Outcome.SPARED, yields_to=Proof.NAMED),
    Ground.CLAIMED: Effect(Outcome.NOT_OURS, yields_to=Proof.STRONG),
    Ground.MAY_BE_CLAIMED: Effect(Outcome.UNKNOWN, yields_to=Proof.STRONG),
    Ground.OUT_OF_SIGHT: Effect(Outcome.UNKNOWN),
    Ground.NOT_THE_LEAK: Effect(Outcome.SPARED),
    Ground.KEPT: Effect(Outcome.SPARED, yields_to=Proof.NAMED),
    Ground.IN_USE: Effect(Outcome.SPARED, postpones=True, yields_to=Proof.NAMED),
    Ground.IN_CHECKOUT: Effect(Outcome.SPARED, postpones=True, yields_to_owner=True),
    Ground.SHARED: Effect(Outcome.SPARED, yields_to=Proof.NAMED),
    Ground.DOUBT: Effect(Outcome.UNKNOWN, yields_to=Proof.NAMED),
    Ground.OTHER_USER: Effect(Outcome.REMAINS),
}


class Objection(NamedTuple):
    ground: Ground
    # For the report.
    detail: str


SPARED_ON_REQUEST = Objection(Ground.SPARED, "spared on request")
OLDER = Objection(Ground.ANOTHER_THING, "it is older than the run")
NOT_THE_LEAK = Objection(Ground.NOT_THE_LEAK, "left: the run may still need it")


class State(enum.Enum):
    THERE = "it is there"
    LEAVING = "it is on its way out, or waits for something that is"
    GONE = "it is gone"
    TOLD = "its item says what has become of it, as when another host has answered"


class Finding(NamedTuple):
    """What a kind has seen of one thing of a run."""

    # Its outcome and its detail are for the case that it may be ended and is still there.
    item: Item
    objections: Sequence[Objection] = ()
    proof: Proof = Proof.STRONG
    state: State = State.THERE
    # The reap speaks for the CI job of its run.
    of_own_job: bool = False
    # The details for the case that it is planned, ended or gone.
    words: Mapping[Outcome, str] = {}
    # How often it is worth trying. None: for as long as it is there.
    tries: int | None = None
    # It is gone when a later look lacks it.
    may_vanish: bool = False
    # The kinds that get their turn before this is ended. They stand earlier in the table.
    after: tuple[str, ...] = ()
    # The kind and the ID of its host, the thing that it runs in. It is ended only once that is gone.
    inside: tuple[str, str] | None = None
    # Ending it ends this reap too, so it goes after the report.
    last: bool = False
    # Whatever its own kind needs in order to end it.
    handle: Any = None
    # The files that a later reap needs in order to end it.
    needs: tuple[str, ...] = ()
    # The records that are settled together with it.
    records: Sequence[Any] = ()

    def but(self, objection: Objection) -> "Finding":
        return self._replace(objections=(*self.objections, objection))


class Permit(NamedTuple):
    finding: Finding


class Left(NamedTuple):
    outcome: Outcome
    detail: str
    objection: Objection | None = None
    is_postponed: bool = False


def decide(finding: Finding, policy: Policy) -> Permit | Left:
    item = finding.item
    if finding.state is State.TOLD:
        return Left(item.outcome, item.detail)
    if finding.proof is Proof.NONE:
        return Left(Outcome.UNTRACKED, item.detail)
    if policy.excludes(item):
        finding = finding.but(NOT_THE_LEAK)
    if not (standing := [one for one in finding.objections if not _is_overruled(one, finding, policy)]):
        return Permit(finding)
    ground, detail = objection = min(standing, key=lambda one: list(Ground).index(one.ground))
    effect = EFFECTS[ground]
    if ground in (Ground.SHARED, Ground.IN_USE) and item.gpus and item.kind == ItemKind.PROCESS:
        detail = f"others may depend on it, but it holds a GPU: jobtrack reap --pid {item.id}"
        return Left(Outcome.REMAINS, detail, objection, effect.postpones)
    return Left(effect.outcome, detail, objection, effect.postpones)


def permits_for(findings: Iterable[Finding], policy: Policy) -> list[Permit]:
    decisions = (decide(finding, policy) for finding in findings)
    return [decision for decision in decisions if isinstance(decision, Permit)]


def _is_overruled(objection: Objection, finding: Finding, policy: Policy) -> bool:
    effect = EFFECTS[objection.ground]
    if effect.yields_to_owner:
        return finding.of_own_job or policy.has_chosen
    return effect.yields_to is not None and finding.proof >= effect.yields_to
