"""The real time, inside a test run that may have patched or frozen `time.time` and `time.monotonic`."""

from time import CLOCK_MONOTONIC, clock_gettime

# time-machine replaces CLOCK_REALTIME even here, but not its coarse twin, which is at most a tick behind.
_CLOCK_REALTIME_COARSE = 5

# In seconds. A file's times lag behind the clock by up to this.
FILE_TIME_LAG = 0.01


def now() -> float:
    try:
        return clock_gettime(_CLOCK_REALTIME_COARSE)
    except OSError:
        return clock_gettime(0)


def monotonic() -> float:
    return clock_gettime(CLOCK_MONOTONIC)
