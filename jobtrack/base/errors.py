"""The failures that jobtrack expects."""


class WrongCall(ValueError):
    """The caller asked for something that cannot be meant. Commands exit 2."""


def cause(error: BaseException) -> str:
    """The reason in words, without the errno and the file name that callers give themselves."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
