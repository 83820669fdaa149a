"""Stream-ordered memory: who has used it, and when it may be given back."""

cimport cython

from collections import deque

from . cimport devices
from . cimport driver as cu
from .streams cimport Event, capturing, device_for, legacy, order, requested

cdef Py_ssize_t MAX_READERS = 8

cdef object held = deque()  # (event, value): the value lives until the event completes
cdef list postponed = []  # memory whose streams were capturing when it was dropped


@cython.no_gc_clear
cdef class Uses:
    """The stream that last wrote a buffer, its `home`, and those that have read it since.

    Readers do not wait for each other, so weights can serve several streams at once. Once another
    library knows the buffer, the home is `pinned` and all work is ordered before and after it.
    """

    def __cinit__(self):
        self.readers = []

    cdef int before(self, Stream stream, bint writes) except -1:
        """Make `stream` wait for the earlier work that it conflicts with."""
        cdef Stream reader
        cdef bint ordered = False
        if self.readers:
            for reader in tuple(self.readers):
                if reader.ptr == stream.ptr:
                    ordered = True
                elif writes:
                    follow(reader, stream)
        if not ordered and self.home is not None and self.home.ptr != stream.ptr:
            follow(self.home, stream)
        return 0

    cdef int after(self, Stream stream, bint writes) except -1:
        """Note work that has just been queued on `stream`."""
        if writes and self.readers:
            self.readers = []
        if self.home is None:  # within a capture, which all of its streams outlive
            self.home = stream
        elif self.home.ptr == stream.ptr:
            pass
        elif self.pinned or not stream.durable:
            if capturing(self.home.ptr) == capturing(stream.ptr):
                order(stream.ptr, self.home.ptr)
        elif writes:
            self.home = stream
        elif all([(<Stream>reader).ptr != stream.ptr for reader in self.readers]):
            self.readers.append(stream)
            if len(self.readers) > MAX_READERS and not capturing(self.home.ptr):
                follow(self.readers.pop(0), self.home)
        self.only = NULL if self.readers else self.home.ptr
        return 0

    cdef int gather(self) except -1:
        """Make the home wait for every reader."""
        self.before(self.home, True)
        return self.after(self.home, True)


cdef int follow(Stream first, Stream then) except -1:
    """Order `then` after `first`, without drawing it into a capture that it is no part of."""
    if capturing(first.ptr) == capturing(then.ptr):
        order(first.ptr, then.ptr)
    elif first.before_capture is not None:
        cu.cuStreamWaitEvent(then.ptr, first.before_capture.ptr, 0)
    return 0


@cython.no_gc_clear
cdef class Memory(Uses):
    """An allocation of ours, freed in stream order when the last view of it goes."""

    def __dealloc__(self):
        cdef Memory heir
        if self.ptr and devices.usable() and not release(self):
            heir = Memory.__new__(Memory)
            heir.device, heir.ptr = self.device, self.ptr
            heir.home, heir.readers = self.home, self.readers
            postponed.append(heir)


cdef bint release(Memory memory) except -1:
    cdef Stream stream
    cdef cu.CUdeviceptr ptr = memory.ptr
    cdef cu.CUstream home = memory.home.ptr
    cdef bint pooled = memory.device.pool != NULL
    with memory.device.scope():
        for stream in [memory.home, *memory.readers]:
            if capturing(stream.ptr):
                return False
        memory.ptr = 0
        memory.gather()
        with nogil:
            if pooled:
                cu.cuMemFreeAsync(ptr, home)
            else:
                cu.cuMemFree(ptr)
    return True


cdef Memory allocate(Device device, size_t size, Stream stream):
    """Allocate for use on `stream`. During a capture the memory is made outside the graph."""
    cdef Memory memory = Memory.__new__(Memory)
    memory.device = device
    memory.home = stream if stream.durable else legacy()
    if not size:
        return memory
    sweep()
    with device.scope():
        if capturing(stream.ptr):
            return allocate_aside(device, size)
        take(memory, size, stream.ptr)
        memory.after(stream, True)
    return memory


cdef Memory allocate_aside(Device device, size_t size):
    """Allocate memory that any stream may use at once, without waiting for any."""
    cdef Memory memory = Memory.__new__(Memory)
    memory.device, memory.home = device, legacy()
    with device.scope():
        take(memory, size, device.spare)
        with nogil:
            cu.cuStreamSynchronize(device.spare)
    return memory


cdef int take(Memory memory, size_t size, cu.CUstream stream) except -1:
    cdef cu.CUmemoryPool pool = memory.device.pool
    with nogil:
        if pool == NULL:
            cu.cuMemAlloc(&memory.ptr, size)
        else:
            cu.cuMemAllocFromPoolAsync(&memory.ptr, size, pool, stream)
    return 0


cdef size_t borrow_scratch(Device device, Stream stream, size_t size, size_t zeroed) except 0:
    """Take memory from the pool for the next work on `stream`, which is not capturing."""
    cdef cu.CUdeviceptr scratch = 0
    with device.scope():
        with nogil:
            cu.cuMemAllocFromPoolAsync(&scratch, size, device.pool, stream.ptr)
        try:
            with nogil:
                cu.cuMemsetD8Async(scratch, 0, zeroed, stream.ptr)
        except BaseException:
            return_scratch(scratch, stream)
            raise
    return scratch


cdef int return_scratch(size_t scratch, Stream stream) except -1:
    with nogil:
        cu.cuMemFreeAsync(scratch, stream.ptr)
    return 0


cdef int hold(Device device, Stream stream, object value) except -1:
    """Keep `value` alive until the work now queued on `stream` is done."""
    cdef Event event = Event.__new__(Event)
    event.mark(device, stream.ptr)
    sweep()
    held.append((event, value))
    return 0


cpdef int sweep() except -1:
    """Let go of what no queued work needs any more."""
    cdef int unfinished = 0
    # Entries rotate, so one slow stream holds back only its own.
    while held and unfinished < 2:
        entry = held.popleft()
        if not entry[0].done():
            held.append(entry)
            unfinished += 1
    if postponed:
        del postponed[:]  # each frees itself, or comes back
    return 0


def trim(ordinal):
    """Return the pool's unused memory to the driver."""
    cdef Device device = device_for(requested(None) if ordinal is None else None, ordinal)
    if device.pool != NULL:
        with device.scope(), nogil:
            cu.cuCtxSynchronize()
            cu.cuMemPoolTrimTo(device.pool, 0)
