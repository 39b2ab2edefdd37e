"""Which runs does a reap or a sweep take? A run that is taken brings the runs that are nested in it."""

from typing import NamedTuple

from jobtrack.results import OF_PROCESSES, Caller, Item, LeftBecause, Life, Named
from jobtrack.rules import Case, answer

TAKE = None
Selection = LeftBecause | None


class Policy(NamedTuple):
    """What one sort of reap may do."""

    caller: Caller
    # It speaks for the run's own job, or it does not. None: that depends on the CI job that it runs in.
    own_job: bool | None = None
    # A person has named the runs, or has said yes to them.
    has_chosen: bool = False
    # It leaves the run's Slurm jobs and other hosts to someone else.
    this_host_only: bool = False
    # Its report may reach nobody, so the journal keeps it for a reap that shows such reports.
    unattended: bool = False
    shows_earlier: bool = False
    # Its report goes to another reap, which writes the history.
    is_sent: bool = False
    # The run goes on, and only these of its things are to be ended.
    only: tuple[Named, ...] = ()

    def excludes(self, item: Item) -> bool:
        """Whether `only` leaves it out. Never a process: the search for those already stops at the leaks' trees."""
        is_named = any((one.kind, one.id, one.label) == (item.kind, item.id, item.label) for one in self.only)
        return bool(self.only) and not is_named and item.kind not in OF_PROCESSES


REAP = Policy(Caller.REAP, shows_earlier=True)
CHOSEN = REAP._replace(has_chosen=True)
RUN = Policy(Caller.RUN, own_job=True, unattended=True)
GUARD = Policy(Caller.GUARD, own_job=True, unattended=True)
SWEEP = Policy(Caller.SWEEP, own_job=False)
EPILOG = Policy(Caller.EPILOG, own_job=False, this_host_only=True, unattended=True)
VISIT = Policy(Caller.VISIT, this_host_only=True, is_sent=True)
BETWEEN_TESTS = Policy(Caller.PYTEST, own_job=True)


class Candidate(NamedTuple):
    """A run that `jobtrack reap` has found, and that reap."""

    life: Life
    is_finished: bool = False
    is_agreed: bool = False
    in_this_job: bool = False
    # Of the stage that it is in, if that is another one of this Jenkins job and is not seen to be over.
    other_stage: Life | None = None
    is_nested: bool = False
    names_a_job: bool = False
    # The reap is in a CI job, and the run is neither that job's nor may be.
    is_foreign: bool = False
    # Only pytest.pid or jobs.txt names it.
    is_bare: bool = False
    # It has no process, and no journal says which run its things are.
    is_anyones: bool = False
    # The first record of its journal is lost, and with it the name of its CI job.
    has_lost_start: bool = False
    # Its journal names no thing and no place, and no process has its mark.
    is_unplaced: bool = False
    # The reap runs in this run, or in another one of its family.
    holds_the_reap: bool = False
    is_kin: bool = False
    # No other run with processes has used the directory during its time.
    is_alone: bool = False
    # The directory has a live run of another CI job, or any live run that this reap does not take.
    other_job_is_there: bool = False
    live_run_stays: bool = False
    reap_is_in_ci: bool = False
    reap_has_directory: bool = True
    reap_can_ask: bool = False


OF_REAP: tuple[Case[Candidate, Selection], ...] = (
    (
        "You have given `--all`, or have said yes to it",
        lambda run: run.is_agreed,
        TAKE,
    ),
    (
        "It is of another Jenkins stage, which is running",
        lambda run: run.other_stage is Life.RUNNING,
        LeftBecause.STILL_GOING,
    ),
    (
        "It is of another Jenkins stage, which is unseen",
        lambda run: run.other_stage is Life.UNKNOWN,
        LeftBecause.NEEDS_CHOICE,
    ),
    (
        "It is of the CI job that the reap runs in",
        lambda run: run.in_this_job,
        TAKE,
    ),
    (
        "The reap is in a CI job, and the run is of another",
        lambda run: run.reap_is_in_ci and run.names_a_job and not run.is_bare,
        LeftBecause.OTHER_CI_JOB,
    ),
    (
        "It is nested in another run, or the reap is in a CI job that cannot have started it",
        lambda run: run.is_nested or run.is_foreign,
        LeftBecause.NOT_THIS_JOB,
    ),
    (
        "Only `pytest.pid` or `jobs.txt` names it, and another CI job is alive in the directory",
        lambda run: run.is_bare and run.other_job_is_there,
        LeftBecause.MAY_BE_ANOTHERS,
    ),
    (
        "Its journal names no thing and no place, and no process has its mark",
        lambda run: run.is_unplaced and run.life is not Life.OVER,
        LeftBecause.UNSEEN,
    ),
    (
        "An earlier reap has found it clean",
        lambda run: run.is_finished,
        TAKE,
    ),
    (
        "The reap has no output directory",
        lambda run: not run.reap_has_directory,
        LeftBecause.NEEDS_CHOICE,
    ),
    (
        "It has only things that were recorded outside any run and outside CI, and a live run of the directory stays",
        lambda run: run.is_anyones and run.live_run_stays,
        LeftBecause.NEEDS_CHOICE,
    ),
    (
        "The reap is in a CI job, and the run's journal has lost its start",
        lambda run: run.reap_is_in_ci and run.has_lost_start,
        LeftBecause.NEEDS_CHOICE,
    ),
    (
        "It is abandoned",
        lambda run: run.life is Life.OVER,
        TAKE,
    ),
    (
        "It is of a CI job",
        lambda run: run.names_a_job,
        LeftBecause.NEEDS_CHOICE,
    ),
    (
        "It has ended, and the reap runs in the run around it",
        lambda run: run.life is Life.WINDING_UP and run.is_kin,
        TAKE,
    ),
    (
        "The reap is in a CI job, or on a terminal",
        lambda run: run.reap_is_in_ci or run.reap_can_ask,
        LeftBecause.NEEDS_CHOICE,
    ),
    (
        "The reap runs in it, or it is alone in the directory",
        lambda run: run.holds_the_reap or run.is_alone,
        TAKE,
    ),
    (
        "In any other case",
        lambda run: True,
        LeftBecause.NEEDS_CHOICE,
    ),
)


class Reach(NamedTuple):
    """How far a sweep goes."""

    older_than: float
    include_recent: bool = False
    by_hand_too: bool = False
    # It leaves a run that a sweep has failed at within `older_than`. Else every job would wait for one stuck worker.
    backs_off: bool = False


class Swept(NamedTuple):
    """A run that a sweep has found, and that sweep."""

    life: Life
    reach: Reach
    has_just_failed: bool = False
    has_guard: bool = False
    is_on_other_host: bool = False
    # Its host may be gone for good. Once its job has timed out, any host can cancel its Slurm jobs.
    may_have_jobs_left: bool = False
    # None if its job's timeout is not known.
    has_timed_out: bool | None = None
    is_recent: bool = False
    is_finished: bool = False
    # Without such a process, as on Jenkins, a job that is between two steps looks the same as one that has ended.
    has_shell: bool = False
    is_observed: bool = False
    # It was recorded outside CI, and no reap has come to it.
    is_by_hand: bool = False

    @property
    def is_unseen(self) -> bool:
        return self.life is Life.UNKNOWN or self.is_on_other_host


OF_SWEEP: tuple[Case[Swept, Selection], ...] = (
    (
        "The sweep is the hook's, and another sweep has failed at the run within `--older-than`",
        lambda run: run.reach.backs_off and run.has_just_failed,
        LeftBecause.TOO_RECENT,
    ),
    (
        "The guard of the runner's hook is yet to reap it",
        lambda run: run.life is Life.WINDING_UP and run.has_guard,
        LeftBecause.GUARDED,
    ),
    (
        "It is running or winding up",
        lambda run: run.life in (Life.RUNNING, Life.WINDING_UP),
        LeftBecause.STILL_GOING,
    ),
    (
        "It is on another host, and has no Slurm jobs of a GitLab job left",
        lambda run: run.is_on_other_host and not run.may_have_jobs_left,
        LeftBecause.OTHER_HOST,
    ),
    (
        "It is unseen, and has no Slurm jobs of a GitLab job left",
        lambda run: run.is_unseen and not run.may_have_jobs_left,
        LeftBecause.UNSEEN,
    ),
    (
        "It is unseen, and `hook --observe` has recorded it",
        lambda run: run.is_unseen and run.is_observed,
        LeftBecause.OBSERVED_UNSEEN,
    ),
    (
        "It is on another host, and its job's timeout is not known",
        lambda run: run.is_on_other_host and run.has_timed_out is None,
        LeftBecause.NO_TIMEOUT,
    ),
    (
        "It is unseen, and its job's timeout is not known",
        lambda run: run.is_unseen and run.has_timed_out is None,
        LeftBecause.UNSEEN,
    ),
    (
        "It is unseen, and its job has not timed out",
        lambda run: run.is_unseen and not run.has_timed_out,
        LeftBecause.NOT_TIMED_OUT,
    ),
    (
        "It has a record that is younger than `--older-than`, and the sweep lacks `--include-recent`",
        lambda run: run.is_recent and not run.reach.include_recent,
        LeftBecause.TOO_RECENT,
    ),
    (
        "It has such a record, and neither a process that spanned its job nor a timeout shows the job's end",
        lambda run: run.is_recent and not run.has_shell and not run.is_unseen,
        LeftBecause.TOO_RECENT,
    ),
    (
        "It has such a record, and is clean: its job may yet ask what was ended",
        lambda run: run.is_recent and run.is_finished,
        LeftBecause.TOO_RECENT,
    ),
    (
        "`hook --observe` has recorded it",
        lambda run: run.is_observed,
        LeftBecause.OBSERVED,
    ),
    (
        "It was recorded outside CI, no reap has come to it, and the sweep lacks `--all`",
        lambda run: run.is_by_hand and not run.reach.by_hand_too,
        LeftBecause.RECORDED_BY_HAND,
    ),
    (
        "In any other case",
        lambda run: True,
        TAKE,
    ),
)


def for_reap(run: Candidate) -> Selection:
    return answer(OF_REAP, run)


def for_sweep(run: Swept) -> Selection:
    return answer(OF_SWEEP, run)


def for_holder(life: Life, *, is_observed: bool) -> Selection:
    """For `who`, and for `reap --port` and `--gpu`. Holding a port or a GPU is no reason to end a run."""
    return TAKE if life is Life.OVER and not is_observed else LeftBecause.NEEDS_CHOICE


def is_own_job(policy: Policy, *, in_this_job: bool, is_outside_ci: bool) -> bool:
    """`is_outside_ci`: both are. Whoever has recorded such a run, and then reaps its directory, counts as its job."""
    if policy.own_job is not None:
        return policy.own_job
    return in_this_job or (is_outside_ci and not policy.is_sent)
