"""Stream-ordered memory: who has used it, and when it may be given back."""

cimport cython

from collections import deque

from . cimport devices
from . cimport driver as cu
from . cimport reaper
from .streams cimport Event, capturing, device_for, legacy, order, requested

cdef Py_ssize_t MAX_READERS = 8, MAX_SPARES = 32
cdef size_t LARGEST_SPARE = 2 << 20

cdef object held = deque()  # (event, value): the value lives until the event completes
cdef list postponed = []  # memory whose streams were capturing when it was dropped
# Small blocks that were just dropped, for their streams to use again. Each call into the driver
# gives up the GIL, which among many threads costs several times as much as the call.
cdef list spares = []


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
        self.only = NULL if self.readers or self.contended else self.home.ptr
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


@cython.no_gc_clear
cdef class Foreign:
    """The sole owner of another library's allocation, which it drops without ending a capture."""

    cdef object allocation
    cdef Device device
    cdef readonly size_t ptr

    def __cinit__(self, allocation, int ordinal):
        self.device = devices.get(ordinal)
        self.allocation, self.ptr = allocation, allocation.ptr

    def __dealloc__(self):
        if self.ptr and devices.usable():
            with self.device.scope():
                self.allocation = None


cdef bint release(Memory memory) except -1:
    cdef Stream stream
    cdef cu.CUdeviceptr ptr = memory.ptr
    cdef cu.CUstream home = memory.home.ptr
    with memory.device.scope():
        for stream in [memory.home, *memory.readers]:
            if capturing(stream.ptr):
                return False
        memory.ptr = 0
        memory.gather()
        if not memory.reusable or memory.pinned or memory.in_foreign_graph:
            return give_back(memory.device, ptr, home) == 0
    cdef Memory spare = Memory.__new__(Memory)
    spare.device, spare.ptr, spare.home = memory.device, ptr, memory.home
    spares.append((memory.reusable, spare))
    if len(spares) > MAX_SPARES:
        spares.pop(0)
    return True


cdef Memory reuse(Device device, size_t size, Stream stream):
    cdef Py_ssize_t index
    cdef Memory spare
    for index in reversed(range(len(spares))):
        entry = <tuple>spares[index]
        spare = <Memory>entry[1]
        if <size_t>entry[0] == size and spare.home.ptr == stream.ptr and spare.device is device:
            del spares[index]
            return spare
    return None


cdef Memory allocate(Device device, size_t size, Stream stream):
    """Allocate for use on `stream`. During a capture the memory is made outside the graph."""
    cdef Memory memory = None
    if size:
        sweep()
    with device.scope():
        if size and capturing(stream.ptr):
            return allocate_aside(device, size)
        if size <= LARGEST_SPARE and stream.durable:
            memory = reuse(device, size, stream)
        if memory is None:
            memory = Memory.__new__(Memory)
            memory.device, memory.home = device, stream if stream.durable else legacy()
            if not size:
                return memory
            memory.ptr = take(device, size, stream.ptr)
        memory.reusable = size if size <= LARGEST_SPARE and device.pool != NULL else 0
        memory.after(stream, True)
    return memory


cdef Memory allocate_aside(Device device, size_t size):
    """Allocate memory that any stream may use at once, without waiting for any."""
    cdef Memory memory = Memory.__new__(Memory)
    memory.device, memory.home = device, legacy()
    with device.scope():
        memory.ptr = take(device, size, device.spare)
        with nogil:
            cu.cuStreamSynchronize(device.spare)
    return memory


cdef cu.CUdeviceptr take(Device device, size_t size, cu.CUstream stream) except 0:
    cdef cu.CUdeviceptr ptr = 0
    cdef size_t unused = 0, total = 0
    with device.scope():
        try:
            with nogil:
                if device.pool == NULL:
                    cu.cuMemAlloc(&ptr, size)
                else:
                    cu.cuMemAllocFromPoolAsync(&ptr, size, device.pool, stream)
        except RuntimeError as error:
            if getattr(error, "status", None) != <int>cu.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            if spares:
                del spares[:]
                return take(device, size, stream)
            if device.pool != NULL:  # it has grown by all that was free
                cu.cuMemPoolTrimTo(device.pool, 0)
            cu.cuMemGetInfo(&unused, &total)
            error.args = (
                f"{size / 2**20:,.1f} MiB were asked for, and {unused >> 20:,} of the GPU's "
                f"{total >> 20:,} MiB are free. {error}",
            )
            raise
    return ptr


cdef int give_back(Device device, cu.CUdeviceptr ptr, cu.CUstream stream) except -1:
    with device.scope(), nogil:
        if device.pool == NULL:
            cu.cuMemFree(ptr)
        else:
            cu.cuMemFreeAsync(ptr, stream)
    return 0


cdef int hold(Device device, Stream stream, object value) except -1:
    """Keep `value` alive until the work now queued on `stream` is done."""
    cdef Event event = Event.__new__(Event)
    event.mark(device, stream.ptr)
    sweep()
    held.append((event, value))
    return reaper.remind()


cpdef int sweep() except -1:
    """Let go of what no queued work needs any more, and say whether anything is left."""
    cdef int unfinished = 0
    # Entries rotate, so one slow stream holds back only its own.
    while held and unfinished < 2:
        entry = held.popleft()
        if not entry[0].done():
            held.append(entry)
            unfinished += 1
    if postponed:
        del postponed[:]  # each frees itself, or comes back
    return len(held) > 0


reaper.add_chore(sweep)


def free_bytes(ordinal):
    cdef size_t unused = 0, total = 0
    with device_for(requested(None) if ordinal is None else None, ordinal).scope():
        cu.cuMemGetInfo(&unused, &total)
    return unused


def trim(ordinal):
    """Return the pool's unused memory to the driver."""
    cdef Device device = device_for(requested(None) if ordinal is None else None, ordinal)
    del spares[:]
    if device.pool != NULL:
        with device.scope(), nogil:
            cu.cuCtxSynchronize()
            cu.cuMemPoolTrimTo(device.pool, 0)
