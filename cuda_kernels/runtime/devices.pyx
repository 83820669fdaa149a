"""The GPUs of this machine, each with its primary context and our memory pool."""

import atexit
import os

from libc.stdint cimport UINT64_MAX, uint64_t
from libc.string cimport memset

from . import handwritten

from . cimport driver as cu

cdef dict opened = {}
cdef Device latest = None
cdef int gpus = -1
cdef bint closed = False


cdef class Device:
    """An open GPU. `card` holds its facts."""

    cdef bint enter(self) except -1:
        """Make our context current, and say whether `leave` has to undo that."""
        cdef cu.CUcontext before = NULL
        cu.cuCtxGetCurrent(&before)
        if before == self.context:
            return False
        cu.cuCtxPushCurrent(self.context)
        return True

    cdef int leave(self, bint pushed) except -1:
        cdef cu.CUcontext popped
        return cu.cuCtxPopCurrent(&popped) if pushed else 0

    cdef object scope(self):
        cdef Scope scope = Scope.__new__(Scope)
        scope.device = self
        return scope


cdef class Scope:
    """Enters a device, and lets this thread allocate or query without ending a graph capture."""

    cdef Device device
    cdef bint pushed
    cdef cu.CUstreamCaptureMode mode

    def __enter__(self):
        self.mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
        self.pushed = self.device.enter()
        cu.cuThreadExchangeStreamCaptureMode(&self.mode)

    def __exit__(self, kind, error, traceback):
        try:
            cu.cuThreadExchangeStreamCaptureMode(&self.mode)
        finally:
            self.device.leave(self.pushed)


def count():
    """Initialise the driver and count the GPUs."""
    global gpus
    cdef int found = 0
    if gpus < 0:
        with nogil:
            cu.cuInit(0)
            cu.cuDeviceGetCount(&found)
        gpus = found
    return gpus


def driver_version():
    cdef int version = 0
    cu.cuDriverGetVersion(&version)
    return version


cdef int attribute(cu.CUdevice handle, cu.CUdevice_attribute which) except? -1:
    cdef int value = 0
    cu.cuDeviceGetAttribute(&value, which, handle)
    return value


cdef cu.CUdevice handle_of(int ordinal) except? -1:
    cdef cu.CUdevice handle
    if not 0 <= ordinal < count():
        raise ValueError(f"device is {ordinal}, but this process sees {count()} device(s)")
    cu.cuDeviceGet(&handle, ordinal)
    return handle


def describe(int ordinal):
    """Read a GPU's facts, without making a context on it."""
    cdef cu.CUdevice handle = handle_of(ordinal)
    cdef char name[256]
    cdef size_t memory = 0
    cu.cuDeviceGetName(name, sizeof(name), handle)
    cu.cuDeviceTotalMem(&memory, handle)
    return handwritten("core.gpus").Card(
        capability=10 * attribute(handle, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        + attribute(handle, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        multiprocessors=attribute(handle, cu.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        shared_memory=attribute(handle, cu.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        name=name.decode(errors="replace"),
        memory=memory,
        driver=driver_version(),
    )


def clocks(int ordinal):
    """Return the highest kHz of a GPU's SMs and of its memory, and the bits of the memory's bus."""
    cdef cu.CUdevice handle = handle_of(ordinal)
    return (
        attribute(handle, cu.CU_DEVICE_ATTRIBUTE_CLOCK_RATE),
        attribute(handle, cu.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE),
        attribute(handle, cu.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
    )


cdef cu.CUmemoryPool create_pool(int ordinal) except? NULL:
    """Make a pool that keeps what is freed; the default one returns it at each synchronisation."""
    cdef cu.CUmemoryPool pool = NULL
    cdef cu.CUmemPoolProps properties
    cdef uint64_t keep = UINT64_MAX
    memset(&properties, 0, sizeof(properties))
    properties.allocType = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    cu.cuMemPoolCreate(&pool, &properties)
    cu.cuMemPoolSetAttribute(pool, cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep)
    return pool


cpdef Device get(int ordinal):
    """Open a GPU, once."""
    global latest
    if latest is None or latest.ordinal != ordinal:
        latest = open_device(ordinal)
    return latest


cdef Device open_device(int ordinal):
    cdef Device device = opened.get(ordinal)
    if device is not None:
        return device
    cdef cu.CUdevice handle = handle_of(ordinal)
    device = Device.__new__(Device)
    device.ordinal = ordinal
    device.card = describe(ordinal)
    device.card.require_supported()
    with nogil:
        cu.cuDevicePrimaryCtxRetain(&device.context, handle)
    with device.scope():
        cu.cuStreamCreateWithPriority(&device.spare, cu.CU_STREAM_NON_BLOCKING, 0)
        if attribute(handle, cu.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED):
            device.pool = create_pool(ordinal)
    return opened.setdefault(ordinal, device)


cpdef int current() except -1:
    """Return this thread's current GPU, which is the first if it has none."""
    cdef cu.CUcontext context = NULL
    cdef cu.CUdevice handle = 0
    count()
    cu.cuCtxGetCurrent(&context)
    if context != NULL:
        cu.cuCtxGetDevice(&handle)
    return handle


cdef bint usable() noexcept:
    """Whether destructors may call the driver: not at exit, nor on a parent process's handles."""
    return not closed


def close():
    global closed
    closed = gpus >= 0


atexit.register(close)
os.register_at_fork(after_in_child=close)
