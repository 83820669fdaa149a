"""Streams and events, and the choice of the stream that a call names."""

import sys
from contextvars import ContextVar
from functools import cache
from operator import index

cimport cython

from . cimport devices
from . cimport driver as cu

# The streams of the enclosing `with` blocks, as (innermost, others). Calls read it only while
# some block is open.
cdef object enclosing = ContextVar("cuda_kernels.stream", default=None)
cdef Py_ssize_t open_blocks = 0

cdef Stream LEGACY = Stream.__new__(Stream)
LEGACY.ptr = <cu.CUstream>LEGACY_HANDLE
LEGACY.durable = True


@cython.no_gc_clear
cdef class Stream:
    """A queue of work on one GPU. Inside `with stream:`, ops run on it by default.

    It does not synchronise with the legacy stream. A lower `priority` runs sooner.
    """

    def __init__(self, *, device=None, int priority=0):
        if self.ptr != NULL:
            raise TypeError("this Stream is already initialised")
        cdef Device on = device_for(requested(None) if device is None else None, device)
        with on.scope():
            cu.cuStreamCreateWithPriority(&self.ptr, cu.CU_STREAM_NON_BLOCKING, priority)
        self.on = on
        self.durable = True

    def __dealloc__(self):
        if self.on is not None and devices.usable():
            with self.on.scope():
                cu.cuStreamDestroy(self.ptr)

    def __enter__(self):
        global open_blocks
        enclosing.set((self, enclosing.get()))
        open_blocks += 1
        return self

    def __exit__(self, kind, error, traceback):
        global open_blocks
        enclosing.set(enclosing.get()[1])
        open_blocks -= 1

    def __cuda_stream__(self):
        return 0, self.handle

    def __int__(self):
        return self.handle

    @property
    def __class__(self):
        # Numba takes only instances of its own class, though it uses nothing that we lack.
        theirs = getattr(sys.modules.get("numba.cuda.cudadrv.driver"), "Stream", None)
        return type(self) if theirs is None else both(type(self), theirs)

    def __repr__(self):
        return f"<Stream {self.handle:#x}>"

    @property
    def handle(self):
        """The `CUstream`, as an integer."""
        return <size_t>self.ptr

    @property
    def device(self):
        """The GPU's number."""
        return device_for(self, None).ordinal

    def synchronize(self):
        """Wait on the host until all work queued so far is done."""
        with device_for(self, None).scope(), nogil:
            cu.cuStreamSynchronize(self.ptr)

    def done(self):
        """Say whether all work queued so far is done."""
        with device_for(self, None).scope():
            return cu.cuStreamQuery(self.ptr) == cu.CUDA_SUCCESS

    def record(self, *, timing=False):
        """Return an event that completes with the work queued so far."""
        return Event(timing=timing).record(self)

    def wait(self, other):
        """Make later work wait for an `Event`, or for the work now queued on another stream."""
        cdef Event event = other if isinstance(other, Event) else Event().record(other)
        with device_for(self, None).scope():
            cu.cuStreamWaitEvent(self.ptr, recorded(event), 0)


@cache
def both(ours, theirs):
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


@cython.no_gc_clear
cdef class Event:
    """A point in a stream. With `timing`, the time between two of them can be read."""

    def __init__(self, *, bint timing=False):
        self.timing = timing

    def __dealloc__(self):
        if self.ptr != NULL and devices.usable():
            with self.on.scope():
                cu.cuEventDestroy(self.ptr)

    cdef int mark(self, Device device, cu.CUstream stream) except -1:
        if self.on is not None and self.on is not device:
            raise ValueError(f"this event belongs to device {self.on.ordinal}; make a new one")
        with device.scope():
            if self.ptr == NULL:
                cu.cuEventCreate(&self.ptr, 0 if self.timing else cu.CU_EVENT_DISABLE_TIMING)
                self.on = device
            with nogil:
                cu.cuEventRecord(self.ptr, stream)
        return 0

    def record(self, stream=None):
        """Mark the end of the work now queued on `stream`, and return this event."""
        cdef Stream chosen = requested(stream) or LEGACY
        self.mark(device_for(chosen, None), chosen.ptr)
        return self

    def synchronize(self):
        """Wait on the host until the marked work is done."""
        cdef cu.CUevent event = recorded(self)
        with self.on.scope(), nogil:
            cu.cuEventSynchronize(event)

    def done(self):
        """Say whether the marked work is done."""
        cdef cu.CUevent event = recorded(self)
        with self.on.scope():
            return cu.cuEventQuery(event) == cu.CUDA_SUCCESS

    def seconds_since(self, Event start not None):
        """Wait for this event, and return the time from `start` to it."""
        cdef float milliseconds = 0
        if not (self.timing and start.timing):
            raise ValueError("both events must be made with timing=True")
        start.synchronize()
        self.synchronize()
        with self.on.scope():
            cu.cuEventElapsedTime(&milliseconds, start.ptr, self.ptr)
        return milliseconds / 1000.0


cdef cu.CUevent recorded(Event event) except NULL:
    if event.ptr == NULL:
        raise ValueError("this event has not been recorded; call its record() first")
    return event.ptr


cdef Stream legacy():
    return LEGACY


cdef Stream borrow(size_t handle, object owner):
    """Wrap another library's stream. Without an `owner` to hold, it is good for one call."""
    if handle <= LEGACY_HANDLE:
        return LEGACY
    cdef Stream stream = Stream.__new__(Stream)
    stream.ptr = <cu.CUstream>handle
    stream.owner = owner
    stream.durable = owner is not None and handle != PER_THREAD_HANDLE
    return stream


cpdef Stream requested(object stream):
    """Read a `stream` argument. None means the enclosing block's stream, or None again."""
    if stream is None:
        if not open_blocks:
            return None
        blocks = enclosing.get()
        return None if blocks is None else blocks[0]
    if isinstance(stream, Stream):
        return stream
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        version, handle = protocol() if callable(protocol) else protocol
        if version != 0:
            raise TypeError(f"stream speaks version {version} of __cuda_stream__; we know 0")
        return borrow(handle, stream)
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return borrow(int(stream), None)
    if isinstance(stream, bool) or not hasattr(stream, "__index__"):
        raise TypeError(
            f"stream is of type {type(stream).__name__}; it must be a Stream, a handle, "
            "a CUstream or an object with __cuda_stream__"
        )
    if not 0 <= index(stream) < 1 << 64:
        raise ValueError(f"stream is {stream}, which cannot be a stream's handle")
    return borrow(index(stream), None)


cdef Device device_for(Stream stream, object ordinal):
    """Choose the GPU for work that has no array to follow."""
    cdef Device device
    if ordinal is not None:
        device = devices.get(index(ordinal))
        check_device(stream, device)
        return device
    if stream is not None and stream.on is not None:
        return stream.on
    return devices.get(devices.current())


cdef int check_device(Stream stream, Device device) except -1:
    if stream is not None and stream.on is not None and stream.on is not device:
        raise ValueError(
            f"stream is on device {stream.on.ordinal}, but the work is on device "
            f"{device.ordinal}; use Stream(device={device.ordinal})"
        )
    return 0


cdef int order(cu.CUstream first, cu.CUstream then) except -1:
    """Make `then` wait for what `first` holds now. Their context must be current."""
    cdef cu.CUevent event
    if first == then:
        return 0
    with nogil:
        cu.cuEventCreate(&event, cu.CU_EVENT_DISABLE_TIMING)
        try:
            cu.cuEventRecord(event, first)
            cu.cuStreamWaitEvent(then, event, 0)
        finally:
            cu.cuEventDestroy(event)
    return 0


cdef bint capturing(cu.CUstream stream) except -1:
    """Whether work on `stream` would join a capture or, on the legacy stream, break one."""
    cdef cu.CUstreamCaptureStatus status = cu.CU_STREAM_CAPTURE_STATUS_NONE
    if cu.cuStreamIsCapturing(stream, &status) != cu.CUDA_SUCCESS:
        return True
    return status != cu.CU_STREAM_CAPTURE_STATUS_NONE
