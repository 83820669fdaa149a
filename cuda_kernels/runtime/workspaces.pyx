"""The memory behind plans' workspaces. It only grows, so a warm call allocates nothing.

All ops share a block of scratch. Each has counters of its own, so that a user's kernel that fails
to reset them cannot harm another op.
"""

from . cimport driver as cu
from .devices cimport Device
from .memory cimport Memory, allocate_aside, give_back, take
from .ordering cimport Capture
from .streams cimport Event, Stream, device_for, requested

cdef list arenas = []


cdef class Arena:
    """The workspaces of one stream. Once its work is done, another stream may take it over.

    Two threads that queue on one stream get an arena each, as their launches may interleave.
    """

    cdef Device device
    cdef unsigned long long stream  # an id; handles are reused, and one means a stream per thread
    cdef bint taken
    cdef Event last_use
    cdef dict blocks  # (address, size) of each op's counters, and under None of the scratch

    cdef size_t block(self, object key, size_t size, cu.CUstream stream) except? 0:
        cdef size_t address, have
        address, have = self.blocks.get(key, (0, 0))
        if size <= have:
            return address
        self.drop(key, stream)
        size = max(size, have + have // 2)
        address = take(self.device, size, stream)
        self.blocks[key] = address, 0  # of no use until it is cleared
        if key is not None:
            with nogil:
                cu.cuMemsetD8Async(address, 0, size, stream)
        self.blocks[key] = address, size
        return address

    cdef int drop(self, object key, cu.CUstream stream) except -1:
        address, _ = self.blocks.pop(key, (0, 0))
        return give_back(self.device, address, stream) if address else 0


cdef Arena check_out(Device device, cu.CUstream stream):
    """The GIL guards `taken`."""
    cdef Arena arena
    cdef unsigned long long number = 0
    cu.cuStreamGetId(stream, &number)
    for arena in arenas:
        if arena.stream == number and arena.device is device and not arena.taken:
            arena.taken = True
            return arena
    for arena in tuple(arenas):
        if arena.device is device and not arena.taken:
            arena.taken = True
            if arena.last_use.done():
                arena.stream = number
                return arena
            arena.taken = False
    arena = Arena.__new__(Arena)
    arena.device, arena.stream, arena.taken, arena.blocks = device, number, True, {}
    arena.last_use = Event.__new__(Event)
    arenas.append(arena)
    return arena


cdef size_t captured(Work *work, object key, size_t size) except? 0:
    """A graph has blocks for each of its streams. It keeps those that it has outgrown."""
    cdef Capture capture = <Capture>work.capture
    cdef Device device = <Device>work.device
    cdef Memory memory
    if not size:
        return 0
    place = key, <size_t>(<Stream>work.stream).ptr
    memory, have = capture.workspaces.get(place, (None, 0))
    if size > have:
        size = max(size, 2 * have)
        memory = allocate_aside(device, size)
        if key is not None:
            with device.scope(), nogil:
                cu.cuMemsetD8Async(memory.ptr, 0, size, device.spare)
                cu.cuStreamSynchronize(device.spare)
        capture.kept.append(memory)
        capture.workspaces[place] = memory, size
    return memory.ptr


cdef int queue_with_workspaces(
    Program program, Work *work, size_t *arrays, Scalar *scalars
) except -1:
    cdef Device device = <Device>work.device
    cdef cu.CUstream stream = (<Stream>work.stream).ptr
    cdef size_t counters, scratch
    if work.capture != NULL:
        counters = captured(work, program.name, program.counters)
        scratch = captured(work, None, program.scratch)
        return program.queue(arrays, scalars, counters, scratch, stream)

    cdef Arena arena = check_out(device, stream)
    try:
        counters = arena.block(program.name, program.counters, stream)
        scratch = arena.block(None, program.scratch, stream)
        program.queue(arrays, scalars, counters, scratch, stream)
    except BaseException:
        arena.drop(program.name, stream)  # the launch that would have reset them may not be queued
        raise
    finally:
        arena.last_use.mark(device, stream)  # if this fails, the arena is never used again
        arena.taken = False
    return 0


def release(ordinal):
    """Free the arenas of a GPU that no queued work needs."""
    cdef Device device = device_for(requested(None) if ordinal is None else None, ordinal)
    cdef Arena arena
    for arena in tuple(arenas):
        if arena.device is device and not arena.taken:
            arena.taken = True
            if arena.last_use.done():
                for key in tuple(arena.blocks):
                    arena.drop(key, device.spare)
            arena.taken = False
