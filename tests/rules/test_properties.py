"""What holds for any findings and any runs, whatever the kinds may report."""

from hypothesis import given
from hypothesis import strategies as st

from jobtrack.results import Item, ItemKind, LeftBecause, Life, Outcome, Report, Result, RunSummary
from jobtrack.rules import liveness, selection, verdict
from jobtrack.rules.permission import EFFECTS, Finding, Ground, Left, Objection, Permit, Proof, State, decide


def any_of(facts, **given_fields):
    """Every field varies, also those that have a default."""
    return st.builds(facts, **dict.fromkeys(facts._fields, ...) | given_fields)


policies = st.sampled_from([one for one in vars(selection).values() if isinstance(one, selection.Policy)])
objections = st.builds(Objection, st.sampled_from(Ground), st.just("why"))
items = st.builds(Item, st.sampled_from(ItemKind), st.just("7"), st.sampled_from(Outcome), st.just("marked"))
findings = st.tuples(
    items, st.lists(objections, max_size=3), st.sampled_from(Proof), st.sampled_from(State), st.booleans()
).map(lambda fields: Finding(*fields))
hosts = st.none() | st.sampled_from(Outcome)
sweeps = any_of(selection.Swept, reach=any_of(selection.Reach, older_than=st.just(600.0)))
OF_RIVAL_CLAIMS = (Ground.CLAIMED, Ground.MAY_BE_CLAIMED)


def is_permitted(finding, policy):
    return isinstance(decide(finding, policy), Permit)


@given(findings, objections, policies)
def test_an_objection_never_gives_a_permit(finding, objection, policy):
    assert is_permitted(finding.but(objection), policy) <= is_permitted(finding, policy)


@given(findings, objections, policies)
def test_only_a_person_a_record_or_the_runs_own_job_overrules_an_objection(finding, objection, policy):
    if is_permitted(finding.but(objection), policy):
        is_owner = finding.of_own_job or policy.has_chosen
        assert (
            finding.proof is Proof.NAMED
            or (objection.ground in OF_RIVAL_CLAIMS and finding.proof is Proof.STRONG)
            or (objection.ground is Ground.IN_CHECKOUT and is_owner)
        )


@given(findings, st.sampled_from(Proof), policies)
def test_less_evidence_never_gives_more_permits(finding, other_proof, policy):
    weaker = finding._replace(proof=min(finding.proof, other_proof), of_own_job=False)
    assert is_permitted(weaker, policy) <= is_permitted(finding, policy)
    assert not is_permitted(finding._replace(proof=Proof.NONE), policy)


@given(findings, policies, st.data())
def test_the_order_of_objections_does_not_count(finding, policy, data):
    shuffled = finding._replace(objections=data.draw(st.permutations(finding.objections)))
    one, other = decide(finding, policy), decide(shuffled, policy)
    assert type(one) is type(other)
    assert not isinstance(one, Left) or one == other


@given(findings, policies, hosts, st.booleans(), st.booleans())
def test_what_is_still_there_is_never_called_ended(finding, policy, of_host, was_tried, dry_run):
    others = [one for one in finding.objections if one.ground is not Ground.ANOTHER_THING]
    there = finding._replace(item=finding.item._replace(outcome=Outcome.REMAINS), objections=others, state=State.THERE)
    outcome = verdict.outcome_of(there, decide(there, policy), of_host, was_tried=was_tried, dry_run=dry_run)
    assert outcome not in (Outcome.ENDED, Outcome.GONE)


@given(st.lists(items, max_size=4), items, st.booleans(), any_of(verdict.Coverage), st.data())
def test_anything_unknown_never_gives_clean(others, item, dry_run, coverage, data):
    found = data.draw(st.permutations([*others, item._replace(outcome=Outcome.UNKNOWN)]))
    report = Report(items=tuple(found), dry_run=dry_run)
    assert verdict.result_of(report) is not Result.CLEAN
    assert verdict.exit_code_of(report) != 0
    assert not verdict.verdict(found, coverage).clean


@given(st.lists(items, max_size=4), st.sampled_from(Life), any_of(verdict.Coverage))
def test_what_was_not_looked_at_never_gives_clean(found, life, coverage):
    undecided = RunSummary("7f3a91c2", life, "node", left=LeftBecause.NEEDS_CHOICE)
    assert verdict.result_of(Report((undecided,), tuple(found))) is not Result.CLEAN
    assert verdict.verdict(found, coverage).clean <= (not any(coverage))


@given(any_of(liveness.Sightings))
def test_a_run_is_never_over_while_a_part_of_its_job_is_seen(run):
    if run.shell_lives or run.job_is_at_work or run.guard_waits or run.outer_lives - {Life.OVER}:
        assert liveness.liveness(run) is not Life.OVER


@given(sweeps)
def test_a_sweep_takes_only_what_is_over_or_past_its_timeout(run):
    if selection.for_sweep(run) is selection.TAKE:
        assert run.life is Life.OVER or (run.life is Life.UNKNOWN and run.has_timed_out)
        assert not run.is_observed


@given(any_of(selection.Candidate, is_agreed=st.just(False), in_this_job=st.just(False), is_finished=st.just(False)))
def test_no_reap_takes_a_run_of_another_job_that_may_be_going_without_a_yes(run):
    if run.names_a_job and run.life is not Life.OVER:
        assert selection.for_reap(run) is not selection.TAKE


def test_with_nothing_seen_a_run_is_unknown():
    assert liveness.liveness(liveness.Sightings()) is Life.UNKNOWN


def test_every_ground_has_an_effect_that_leaves_the_thing():
    assert list(EFFECTS) == list(Ground)
    assert not {effect.outcome for effect in EFFECTS.values()} & {Outcome.ENDED, Outcome.GONE, Outcome.PLANNED}
