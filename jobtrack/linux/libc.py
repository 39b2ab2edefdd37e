"""The C library, for the calls that Python does not offer."""

import functools
from typing import Any


@functools.cache
def load() -> Any:
    """Raises ImportError in a Python that was built without ctypes."""
    import ctypes

    return ctypes.CDLL(None, use_errno=True)
