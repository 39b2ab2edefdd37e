"""Record what a run starts, and end it.

PYTEST_DONT_REWRITE: without this word, pytest warns when a program has imported jobtrack before it calls pytest.main.
"""

__version__ = "0.2.0"
__all__ = ["JobTracker"]

# Every pytest in the environment and every captured sbatch imports this file, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobtrack.tracker import JobTracker


def __getattr__(name: str) -> object:
    if name == "JobTracker":
        from jobtrack.tracker import JobTracker

        return JobTracker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
