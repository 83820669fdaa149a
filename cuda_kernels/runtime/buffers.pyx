"""What `DeviceArray` does with its memory: allocate, copy to and from the host, and export."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from . import handwritten

from . cimport devices, dlpack
from . cimport driver as cu
from .memory cimport allocate, allocate_aside, sweep
from .ordering cimport Ordered, release_captures
from .reaper cimport do_chores
from .streams cimport LEGACY_HANDLE, capturing, device_for, legacy, order, requested
from .views cimport HOST, MAX_DIMS, view

cdef extern from "Python.h":
    int Py_IsInitialized() nogil

dtypes = handwritten("core.dtypes")

ctypedef struct Export:
    dlpack.Versioned versioned
    dlpack.Managed plain
    void *source
    int64_t shape[MAX_DIMS]
    int64_t strides[MAX_DIMS]


cdef View new_view(Device device, tuple shape, int code, size_t size, Stream stream):
    cdef View result = View.__new__(View)
    result.code, result.device = code, device.ordinal
    result.place("shape", shape, None)
    release_captures()
    result.memory = allocate(device, size, stream)
    result.ptr = result.memory.ptr
    return result


def empty(tuple shape, str dtype, size_t size, device, stream):
    cdef Stream chosen = requested(stream)
    return new_view(
        device_for(chosen, device), shape, dtypes.NAMES.index(dtype), size, chosen or legacy()
    )


def words(bytes content not None, int ordinal):
    """Put a generator's 64-bit words on a GPU. Unlike a transfer, this works during a capture."""
    cdef Device device = devices.get(ordinal)
    cdef View result = View.__new__(View)
    cdef const char *source = content
    cdef size_t size = len(content)
    result.code, result.device = dtypes.NAMES.index("uint64"), ordinal
    result.place("shape", (size // 8,), None)
    result.memory = allocate_aside(device, size)
    result.ptr, result.memory.contended = result.memory.ptr, True
    with device.scope(), nogil:
        cu.cuMemcpyHtoDAsync(result.ptr, source, size, device.spare)
        cu.cuStreamSynchronize(device.spare)
    return result


def adopt(array, str label):
    """View any array. The legacy stream becomes the home of a DLPack one."""
    cdef View result = view(array, (label,), 0)
    if result.ndim < 0:
        result.acquire(label, legacy())
        result.stream = legacy().ptr
    return result if result.device == HOST else result.clone()


def zero(View target not None, size_t size, stream):
    """Clear a contiguous view."""
    cdef Ordered queue = Ordered(devices.get(target.device), (target,), 0, stream)
    with queue, nogil:
        cu.cuMemsetD8Async(target.ptr, 0, size, queue.ptr)


def transfer(View array not None, size_t host, size_t size, bint upload, stream):
    """Copy a contiguous view from or to host memory, and wait for the copy."""
    cdef Ordered queue = Ordered(devices.get(array.device), (array,), not upload, stream)
    cdef bint unseen_work = array.memory is not None and array.memory.in_foreign_graph
    with queue:
        if queue.work.capture != NULL:
            raise ValueError("a graph cannot record a copy to or from the host; copy outside it")
        with nogil:
            if unseen_work:
                cu.cuCtxSynchronize()
            if upload:
                cu.cuMemcpyHtoDAsync(array.ptr, <void *>host, size, queue.ptr)
            else:
                cu.cuMemcpyDtoHAsync(<void *>host, array.ptr, size, queue.ptr)
            cu.cuStreamSynchronize(queue.ptr)
    sweep()
    release_captures()


def synchronize(device):
    with device_for(requested(None) if device is None else None, device).scope(), nogil:
        cu.cuCtxSynchronize()
    do_chores()


def move_home(View array not None, stream):
    """Order `stream` after all work on our memory, and make it the memory's home."""
    cdef Stream home = requested(stream)
    with array.memory.device.scope():
        if capturing(array.memory.home.ptr) or capturing(home.ptr):
            return
        array.memory.before(home, True)
        array.memory.after(home, True)


def share(View array not None):
    """Fix the stream that orders all work on `array`, for another library, and return it."""
    if array.memory is None:
        return <size_t>array.home() or None
    if not array.memory.pinned:
        move_home(array, array.memory.home)
        array.memory.pinned = True
    return <size_t>array.memory.home.ptr


def export(View array not None, consumer, bint versioned, bint copied):
    """Make a DLPack capsule, ordering the stream `consumer` (-1 for none) after our work."""
    cdef int64_t itemsize = dtypes.ITEMSIZES[array.dtype]
    cdef int axis
    if array.ptr % itemsize or any([stride % itemsize for stride in array.strides]):
        raise BufferError("DLPack cannot describe unaligned elements; export a .copy()")
    if array.readonly and not versioned:
        raise BufferError("this array is read-only, which DLPack before 1.0 cannot say")
    if array.memory is not None and not array.memory.pinned:
        # DLPack does not tell the consumer our stream, but blocking streams follow this one.
        move_home(array, legacy())
    cdef cu.CUstream home = <cu.CUstream><size_t>(share(array) or 0), then
    if consumer != -1 and home != NULL:
        then = <cu.CUstream><size_t>(consumer or <int>LEGACY_HANDLE)
        with devices.get(array.device).scope():
            if capturing(home) == capturing(then):
                order(home, then)

    cdef dlpack.Tensor tensor
    tensor.code, tensor.bits = dtypes.DLPACK[array.dtype]
    cdef Export *block = <Export *>calloc(1, sizeof(Export))
    if block == NULL:
        raise MemoryError
    for axis in range(array.ndim):
        block.shape[axis] = array.extents[axis]
        block.strides[axis] = array.steps[axis] // itemsize
    tensor.data, tensor.byte_offset, tensor.lanes = <void *>array.ptr, 0, 1
    tensor.device_type, tensor.device_id = dlpack.CUDA, array.device
    tensor.ndim, tensor.shape, tensor.strides = array.ndim, block.shape, block.strides
    block.plain = dlpack.Managed(tensor, block, delete_plain)
    block.versioned = dlpack.Versioned(
        1, 1, block, delete_versioned, array.readonly | copied << 1, tensor
    )
    block.source = <void *>array
    Py_INCREF(array)
    if versioned:
        return PyCapsule_New(&block.versioned, "dltensor_versioned", drop_capsule)
    return PyCapsule_New(&block.plain, "dltensor", drop_capsule)


cdef void delete(void *block) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>(<Export *>block).source)
    free(block)


cdef void delete_plain(dlpack.Managed *managed) noexcept nogil:
    delete(managed.context)


cdef void delete_versioned(dlpack.Versioned *managed) noexcept nogil:
    delete(managed.context)


cdef void drop_capsule(object capsule) noexcept:
    """A consumer renames the capsule, and then calls the deleter itself."""
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_plain(<dlpack.Managed *>PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<dlpack.Versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
