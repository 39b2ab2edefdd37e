"""Asks NVML, in a child: with a lost GPU a call can hang beyond SIGKILL."""

import struct
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jobtrack.base import log
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed, HelperHung

T = TypeVar("T")
# A PID in one of the driver's lists, and its memory.
_PidAndMemory = tuple[int, int | None]
_SPARE_RECORDS = 8
# The PID and the memory. The rest is the GPU instance, the compute instance, and the protected memory.
_LONG_RECORD = struct.Struct("IQ16x")


class Card(NamedTuple):
    """A GPU, or one MIG instance of it."""

    name: str
    minor: int | None
    used: int | None
    # Memory by PID, as the driver counts: a PID may be a dead process's, or the host's when this is a container.
    clients: dict[int, int | None]
    error: str
    # Those of the clients that work through an MPS server.
    mps_clients: frozenset[int] = frozenset()


class Reading(NamedTuple):
    cards: tuple[Card, ...] = ()
    error: str = ""
    # The driver may only be slow. Without persistence mode it takes seconds to wake each card that has no client.
    timed_out: bool = False

    @property
    def errors(self) -> list[str]:
        """Its own, and those of its cards."""
        of_cards = [f"GPU {card.name}: {card.error}" for card in self.cards if card.error]
        return [self.error, *of_cards] if self.error else of_cards


NO_ANSWER = Reading(error="NVML: no answer in time", timed_out=True)


def read(seconds: float) -> Reading:
    try:
        with warnings.catch_warnings():
            # PyPI's `pynvml` package makes this import warn, and the tests may have turned warnings into errors.
            warnings.simplefilter("ignore")
            import pynvml  # Only Python: the driver's library is loaded by nvmlInit, in the child.

        with log.timed("ask NVML for the cards and their processes"):
            return Helper(lambda: _ask(pynvml), unsafe=True).result(Deadline(seconds))
    except HelperHung:
        return NO_ANSWER
    except (ImportError, OSError, HelperFailed) as error:
        return Reading(error=f"NVML: {cause(error)}")


def _ask(nvml: Any) -> Reading:
    nvml.nvmlInit()
    cards: list[Card] = []
    for index in range(nvml.nvmlDeviceGetCount()):
        minor = None
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            minor = _optional(nvml, nvml.nvmlDeviceGetMinorNumber, handle)
            cards += [_card(nvml, name, minor, part) for name, part in _parts(nvml, str(index), handle)]
        except nvml.NVMLError as error:
            # The count includes the cards that this process is fenced off from, and so cannot have opened.
            if minor is not None or error.value != nvml.NVML_ERROR_NO_PERMISSION:
                cards.append(Card(str(index), minor, None, {}, f"NVML: {error}"))
    return Reading(tuple(cards))


def _parts(nvml: Any, name: str, handle: object) -> list[tuple[str, object]]:
    """Under MIG an ordinary user is refused the whole card's figures, and has to ask each instance."""
    mode = _optional(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return [(name, handle)]
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    instances = ((slot, _optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) for slot in slots)
    return [(f"{name}/mig{slot}", instance) for slot, instance in instances if instance is not None]


def _card(nvml: Any, name: str, minor: int | None, handle: object) -> Card:
    if (computing := _clients(nvml, "Compute", handle)) is None:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    through_mps = _clients(nvml, "MPSCompute", handle) or []
    listed = [*computing, *(_clients(nvml, "Graphics", handle) or ()), *through_mps]
    clients: dict[int, int | None] = {}
    for pid, size in listed:  # A process that both computes and draws is listed twice, with the same memory.
        clients[pid] = max(filter(None, (clients.get(pid), size)), default=None)
    memory = _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    return Card(name, minor, memory.used if memory else None, clients, "", frozenset(pid for pid, _ in through_mps))


def _clients(nvml: Any, kind: str, handle: object) -> list[_PidAndMemory] | None:
    """None where the card has no such list. An older driver has only the second version of the call."""
    function = f"nvmlDeviceGet{kind}RunningProcesses"
    if _has_long_records(nvml):
        return _optional(nvml, _read_long_records, nvml, f"{function}_v3", handle)
    for version in (3, 2):
        call = getattr(nvml, f"{function}_v{version}", None)
        if call and (found := _optional(nvml, call, handle)) is not None:
            return [(entry.pid, entry.usedGpuMemory) for entry in found]
    return None


def _optional(nvml: Any, call: Callable[..., T], *arguments: object) -> T | None:
    try:
        return call(*arguments)
    except nvml.NVMLError as error:
        absent = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        if error.value in absent:
            return None
        raise


def _has_long_records(nvml: Any) -> bool:
    """As in drivers 535.43 to 535.86. The field came with the first of these functions, and moved to the second."""
    has_field = hasattr(nvml.nvmlLib, "nvmlDeviceGetConfComputeMemSizeInfo")
    return has_field and not hasattr(nvml.nvmlLib, "nvmlDeviceGetRunningProcessDetailList")


def _read_long_records(nvml: Any, function: str, handle: object) -> list[_PidAndMemory]:
    """Raises as pynvml does."""
    import ctypes  # Slow to load, and pynvml has done that by now.

    count = ctypes.c_uint(0)
    status = nvml.NVML_ERROR_INSUFFICIENT_SIZE
    while status == nvml.NVML_ERROR_INSUFFICIENT_SIZE:  # The driver has then set the count to what it needs.
        count.value += _SPARE_RECORDS
        buffer = ctypes.create_string_buffer(count.value * _LONG_RECORD.size)
        status = getattr(nvml.nvmlLib, function)(handle, ctypes.byref(count), buffer)
    if status != nvml.NVML_SUCCESS:
        raise nvml.NVMLError(status)
    records = _LONG_RECORD.iter_unpack(buffer.raw[: count.value * _LONG_RECORD.size])
    not_available = nvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value
    return [(pid, None if memory == not_available else memory) for pid, memory in records]
