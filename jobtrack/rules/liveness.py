"""Is a run over? Only what is seen says so. What is missing proves nothing."""

from typing import NamedTuple

from jobtrack.results import Life
from jobtrack.rules import Case, answer


class Sightings(NamedTuple):
    """What is seen of a run. Each default says that nothing is."""

    # The process that spans its CI job, and its root. None if it has no such process, or that is out of sight.
    shell_lives: bool | None = None
    root_lives: bool | None = None
    job_is_at_work: bool = False
    guard_waits: bool = False
    # Those of the runs that it is nested in.
    outer_lives: frozenset[Life] = frozenset()
    place_is_over: bool = False
    # Its job has stages, and no process that spans them.
    has_stages: bool = False
    has_only_records: bool = False
    # This host would show a process that is at work for it.
    would_show: bool = False
    is_quiet: bool = False


CASES: tuple[Case[Sightings, Life], ...] = (
    (
        "The process that spans its CI job is alive",
        lambda run: run.shell_lives,
        Life.RUNNING,
    ),
    (
        "It has no such process, and its root is alive",
        lambda run: run.shell_lives is None and run.root_lives,
        Life.RUNNING,
    ),
    (
        "Its CI job is at work in a later step or stage, or in `after_script`",
        lambda run: run.job_is_at_work,
        Life.WINDING_UP,
    ),
    (
        "The guard of the runner's hook is yet to reap it",
        lambda run: run.guard_waits,
        Life.WINDING_UP,
    ),
    (
        "A run around it is still going",
        lambda run: run.outer_lives & {Life.RUNNING, Life.WINDING_UP},
        Life.WINDING_UP,
    ),
    (
        "A run around it is unseen, and that run's job has not timed out",
        lambda run: Life.UNKNOWN in run.outer_lives,
        Life.UNKNOWN,
    ),
    (
        "Its host has been rebooted, or its container restarted",
        lambda run: run.place_is_over,
        Life.OVER,
    ),
    (
        "The process that spans its CI job is seen to be gone",
        lambda run: run.shell_lives is False,
        Life.OVER,
    ),
    (
        "Its root is seen to be gone, and it is not of a Jenkins build",
        lambda run: run.root_lives is False and not run.has_stages,
        Life.OVER,
    ),
    (
        "It has only things that were recorded outside any run and outside CI",
        lambda run: run.has_only_records,
        Life.OVER,
    ),
    (
        "It is in sight, is of a Jenkins build or has no known root, and has had no record for `--older-than`",
        lambda run: run.would_show and run.is_quiet,
        Life.OVER,
    ),
    (
        "In any other case",
        lambda run: True,
        Life.UNKNOWN,
    ),
)


def liveness(run: Sightings) -> Life:
    return answer(CASES, run)


def is_protected(life: Life, *, is_own_job: bool) -> bool:
    """Whether a reap that has not taken the run has to respect its claims. `is_own_job`: that reap is in its job."""
    return life is not Life.OVER and not (life is Life.WINDING_UP and is_own_job)


class Stage(NamedTuple):
    """The stage of a run, as a reap in the same Jenkins build sees it."""

    has_other_name: bool = False
    has_other_directory: bool = False
    # The run is confirmed clean, or its host has been rebooted.
    is_over: bool = False
    is_in_sight: bool = True
    # The step that has recorded the run is alive, and the reap is not in it.
    step_goes_on: bool = False
    step_is_a_shell: bool = False
    # Any stage but the reap's has a process at work.
    other_is_at_work: bool = False
    reap_has_stage: bool = True
    reap_is_last: bool = False
    reaps_stage_has_run: bool = False

    @property
    def may_be_parallel(self) -> bool:
        return (self.has_other_name or self.has_other_directory) and self.reap_has_stage and not self.is_over


# None: it is the reap's own stage, or an earlier one.
OF_STAGE: tuple[Case[Stage, Life | None], ...] = (
    (
        "The reap is in the pipeline's own `post` section",
        lambda stage: stage.reap_is_last,
        None,
    ),
    (
        "It has another name or output directory, and is out of sight",
        lambda stage: stage.may_be_parallel and not stage.is_in_sight,
        Life.UNKNOWN,
    ),
    (
        "It has another name, and a stage other than the reap's is at work",
        lambda stage: stage.has_other_name and stage.is_in_sight and stage.other_is_at_work,
        Life.RUNNING,
    ),
    (
        "The run's step is still going, under another name or with another output directory",
        lambda stage: stage.step_goes_on and (stage.has_other_name or stage.has_other_directory),
        Life.RUNNING,
    ),
    (
        "The shell of the run's step is still going, as in another cell of a matrix",
        lambda stage: stage.step_goes_on and stage.step_is_a_shell and stage.reap_has_stage,
        Life.RUNNING,
    ),
    (
        "It has another name or output directory, and the reap's stage has a run. It may be between two steps",
        lambda stage: stage.may_be_parallel and stage.reaps_stage_has_run,
        Life.UNKNOWN,
    ),
    (
        "In any other case",
        lambda stage: True,
        None,
    ),
)


def of_other_stage(stage: Stage) -> Life | None:
    return answer(OF_STAGE, stage)
