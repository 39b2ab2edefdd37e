"""Which rows of the queue an ID means, and the order in which jobs are cancelled."""

from jobtrack.kinds.slurm import matching, unrecorded
from jobtrack.kinds.slurm.client import QueuedJob
from jobtrack.kinds.slurm.ids import JobId
from jobtrack.kinds.slurm.recorded import RecordedJob
from jobtrack.ledger.records import Opened
from jobtrack.ledger.run import Run
from jobtrack.linux.place import Place
from jobtrack.results import Evidence
from jobtrack.rules.permission import Ground


def component(offset, state="RUNNING", submitted=100):
    """Of the heterogeneous job 7."""
    return QueuedJob(7 + offset, 0, state, submitted, leader=7, component=offset)


def objections_to(*rows):
    job = RecordedJob(Run("a", 0, []), JobId(7), 100, Evidence.RECORDED, typed=100)
    return [list(matching.objections(job, part.row, skew=60)) for part in matching.Queue(rows).parts(job.id)]


def test_a_component_that_slurm_requeued_without_counting_it_is_still_the_recorded_job():
    assert objections_to(component(0, "PENDING", submitted=900), component(1, "PENDING")) == [[], []]


def test_a_later_heterogeneous_job_with_the_same_id_is_in_doubt():
    (first,), (second,) = objections_to(component(0, submitted=900), component(1, submitted=900))
    assert first == second
    assert first.ground is Ground.DOUBT
    assert "800 s after the record" in first.detail


def test_a_process_with_the_leaders_id_waits_for_every_component_to_leave():
    assert not matching.Queue([component(0, "COMPLETING"), component(1)]).is_leaving_or_gone(7)
    assert matching.Queue([component(1, "COMPLETING")]).is_leaving_or_gone(7)


def test_no_component_of_a_job_that_a_run_was_recorded_in_is_a_suspect():
    run, stranger = Run("a", 0, [Opened(100, Place("node2"), slurm_job="7")]), QueuedJob(9, 0, "PENDING", 100)
    assert unrecorded._unclaimed([component(0), component(1), stranger], (), [run]) == [stranger]


def test_dependents_are_a_wave_ahead_of_what_they_wait_for():
    rows = [
        QueuedJob(1, 0, "PENDING", 0, depends_on=(3,)),
        QueuedJob(2, 0, "RUNNING", 0),
        QueuedJob(3, 0, "PENDING", 0, depends_on=(2, 99)),
        QueuedJob(4, 0, "RUNNING", 0),
        QueuedJob(5, 0, "PENDING", 0),
    ]
    waves = matching.waves(matching.Part(row, JobId(row.number)) for row in rows)
    assert [[job.number for job in wave] for wave in waves] == [[1], [3], [5, 4, 2]]


def waves_of(dependencies):
    rows = [QueuedJob(number, 0, "PENDING", 0, depends_on=parents) for number, parents in dependencies.items()]
    waves = matching.waves(matching.Part(row, JobId(row.number)) for row in rows)
    return [[job.number for job in wave] for wave in waves]


def test_a_job_goes_before_the_longest_chain_that_it_waits_for():
    assert waves_of({1: (), 2: (1,), 3: (2,), 4: (1, 3)}) == [[4], [3], [2], [1]]


def test_jobs_in_or_behind_a_cycle_go_first():
    assert waves_of({1: (), 2: (1, 3), 3: (2,), 4: (3,), 5: (1,), 6: (6,)}) == [[6, 4, 3, 2], [5], [1]]


def test_a_chain_is_followed_to_a_depth_of_256():
    waves = waves_of({number: (number - 1,) for number in range(1, 301)})
    assert waves[0] == list(range(300, 256, -1))
    assert waves[1:] == [[number] for number in range(256, 0, -1)]
