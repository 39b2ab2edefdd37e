"""Asks NVML, in a child: with a lost GPU a call can hang beyond SIGKILL."""

import contextlib
import struct
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from jobtrack.base import log
from jobtrack.base.clock import Deadline
from jobtrack.base.errors import cause
from jobtrack.base.helper_process import Helper, HelperFailed, HelperHung
from jobtrack.linux import procfs
from jobtrack.resources.cards import Card, Reading

T = TypeVar("T")
# A PID in one of the driver's lists, and its memory.
_PidAndMemory = tuple[int, int | None]
_SPARE_RECORDS = 8
# The PID and the memory. The rest is the GPU instance, the compute instance, and the protected memory.
_LONG_RECORD = struct.Struct("IQ16x")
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
        device = ""
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            device = f"nvidia{_optional(nvml, nvml.nvmlDeviceGetMinorNumber, handle)}"
            cards += [_card(nvml, name, device, part, handle) for name, part in _parts(nvml, str(index), handle)]
        except nvml.NVMLError as error:
            # The count includes the cards that this process is fenced off from, and so cannot have opened.
            if device or error.value != nvml.NVML_ERROR_NO_PERMISSION:
                cards.append(Card(str(index), device, error=f"NVML: {error}"))
    return Reading(tuple(cards))


def _parts(nvml: Any, name: str, handle: object) -> list[tuple[str, object]]:
    """Under MIG an ordinary user is refused the whole card's figures, and has to ask each instance."""
    mode = _optional(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return [(name, handle)]
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    instances = ((slot, _optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) for slot in slots)
    return [(f"{name}/mig{slot}", instance) for slot, instance in instances if instance is not None]


def _card(nvml: Any, name: str, device: str, handle: object, whole: object) -> Card:
    if (computing := _clients(nvml, "Compute", handle)) is None:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    through_mps = _clients(nvml, "MPSCompute", handle) or []
    drawing = _clients(nvml, "Graphics", handle) or []
    clients: dict[int, int | None] = {}
    for pid, size in (*computing, *drawing, *through_mps):  # One that both computes and draws is listed twice.
        clients[pid] = max(filter(None, (clients.get(pid), size)), default=None)
    only_drawing = set(dict(drawing)).difference(dict(computing), dict(through_mps))
    return Card(
        name,
        device,
        _used(nvml, handle),
        clients,
        mps_clients=frozenset(dict(through_mps)),
        services=frozenset(filter(_is_mps_server, clients)) | only_drawing,
        uuids=tuple(_optional(nvml, nvml.nvmlDeviceGetUUID, one) or "" for one in (handle, whole)),
        model=_optional(nvml, nvml.nvmlDeviceGetName, whole) or "",
    )


def _is_mps_server(pid: int) -> bool:
    return procfs.read(f"/proc/{pid}/comm").startswith(b"nvidia-cuda-mps")


def _used(nvml: Any, handle: object) -> int | None:
    """As nvidia-smi shows it: without what the driver reserves, if it says how much that is."""
    memory = _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    reserved = 0
    with contextlib.suppress(nvml.NVMLError):
        reserved = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).reserved
    return max(0, memory.used - reserved) if memory else None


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
