"""The order in which jobs are cancelled."""

from jobtrack.kinds.slurm_jobs import matching
from jobtrack.slurm.client import QueuedJob
from jobtrack.slurm.ids import JobId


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
