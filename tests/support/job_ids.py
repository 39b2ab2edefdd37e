"""Hypothesis strategies for job IDs."""

from hypothesis import strategies as st

from jobtrack.kinds.slurm.ids import JobId

ranges = st.builds(
    lambda first, length, step: range(first, first + length, step),
    st.integers(0, 40),
    st.integers(1, 40),
    st.integers(1, 7),
)
tasks = st.lists(ranges, min_size=1, max_size=3).map(tuple)
job_ids = st.builds(
    lambda number, cluster: JobId(number, cluster=cluster),
    st.integers(1, 2**32 - 17),
    st.sampled_from(["", "lab", "b-2"]),
).flatmap(
    lambda job: st.one_of(
        st.just(job),
        tasks.map(lambda some: job._replace(tasks=some)),
        st.integers(0, 9).map(lambda part: job._replace(component=part)),
        st.integers(0, 9).map(lambda step: job._replace(step=step)),
    )
)
