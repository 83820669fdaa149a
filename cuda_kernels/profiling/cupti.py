"""CUPTI's activity records: when each kernel, copy and memset ran on a GPU."""

import ctypes
import struct
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import CudaError, install_hint
from ..runtime import activity

_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_cupti/lib"}

# From cupti_activity.h.
MEMCPY, MEMSET, DRIVER, CONCURRENT_KERNEL, EXTERNAL_CORRELATION = 1, 2, 4, 10, 39
CUSTOM2, FLUSH_FORCED = 5, 1
# Start, end, GPU, stream and correlation; for a kernel, also its name and graph node.
KERNEL_RECORD = struct.Struct("=16xQQ8xI4xI40xI8xQ32xQ")
COPY_RECORD = struct.Struct("=16xQQI4xII")
CORRELATION_RECORD = struct.Struct("=4xIQI")

_size = ctypes.c_size_t


class Activity(NamedTuple):
    name: str
    start: int  # nanoseconds
    end: int
    device: int
    stream: int
    correlation: int  # the driver call that queued it
    node: int = 0  # in a graph


@cache
def _library(driver_major: int) -> Any:
    """The newest that the driver serves: from a wheel, or else the system's."""
    for major, folder in _WHEEL_FOLDERS.items():
        name = f"libcupti.so.{major}"
        files = (Path(each, folder, name) for each in sys.path)
        if major <= driver_major:
            try:
                return ctypes.CDLL(str(next(filter(Path.is_file, files), name)))
            except OSError:
                continue
    raise CudaError(f"Profiling a GPU needs CUPTI. {install_hint('profile')}")


class Recorder:
    """Collects between `start` and `stop`. A process can have one at a time."""

    def __init__(self, driver_major: int) -> None:
        self._api = _library(driver_major)
        self._kinds: list[int] = []
        self.activities: list[Activity] = []
        self.labels: dict[int, int] = {}  # of each correlation that had one

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._api, name)(*arguments):
            text = ctypes.c_char_p()
            self._api.cuptiGetResultString(status, ctypes.byref(text))
            cause = (text.value or b"").decode()
            raise CudaError(f"{name} failed with {cause}; is another profiler attached?")

    def start(self) -> None:
        self._call("cuptiActivityRegisterCallbacks", *map(_size, activity.callbacks()))
        for kind in (CONCURRENT_KERNEL, MEMCPY, MEMSET, DRIVER, EXTERNAL_CORRELATION):
            self._call("cuptiActivityEnable", kind)
            self._kinds.append(kind)

    def push(self, label: int) -> None:
        """Label what this thread queues, until `pop`."""
        self._call("cuptiActivityPushExternalCorrelationId", CUSTOM2, ctypes.c_uint64(label))

    def pop(self) -> None:
        self._call("cuptiActivityPopExternalCorrelationId", CUSTOM2, None)

    def stop(self) -> None:
        """The work must have ended."""
        while self._kinds:
            self._call("cuptiActivityDisable", self._kinds.pop())
        self._call("cuptiActivityFlushAll", FLUSH_FORCED)
        activity.drain(self._read_buffer)

    def _read_buffer(self, address: int, used: int) -> None:
        record, buffer = _size(), (_size(address), _size(used))
        while not self._api.cuptiActivityGetNextRecord(*buffer, ctypes.byref(record)):
            self._read(record.value)

    def _read(self, record: int) -> None:
        def fields(layout: struct.Struct) -> tuple[Any, ...]:
            return layout.unpack(ctypes.string_at(record, layout.size))

        kind = ctypes.c_uint32.from_address(record).value
        if kind == CONCURRENT_KERNEL:
            *first, name, node = fields(KERNEL_RECORD)
            self.activities.append(Activity._make([ctypes.string_at(name).decode(), *first, node]))
        elif kind in (MEMCPY, MEMSET):
            name = "memcpy" if kind == MEMCPY else "memset"
            self.activities.append(Activity(name, *fields(COPY_RECORD)))
        elif kind == EXTERNAL_CORRELATION:
            owner, label, correlation = fields(CORRELATION_RECORD)
            if owner == CUSTOM2:
                self.labels[correlation] = label
