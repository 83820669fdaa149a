"""Load a cubin, and launch one of its kernels."""

from . cimport driver as cu
from .streams cimport Stream, legacy, requested

cdef unsigned PORTABLE_CLUSTER = 8
cdef unsigned PORTABLE_SHARED = 48 * 1024


cdef class Module:
    """A cubin on a card. It stays loaded, since graphs may refer to it."""

    cdef Device device
    cdef cu.CUmodule ptr

    def __init__(self, Device device not None, bytes cubin not None):
        cdef const char *image = cubin
        self.device = device
        with device.scope(), nogil:
            cu.cuModuleLoadData(&self.ptr, image)


cdef class Launch:
    """A kernel with its launch shape and the bytes of its one parameter.

    With `overlap`, it may start before the kernel ahead of it ends, so it must execute
    `griddepcontrol.wait` before it touches memory.
    """

    def __init__(
        self, Module module not None, str symbol, bytes params not None, tuple grid,
        unsigned block, *, unsigned cluster=1, unsigned shared=0, bint overlap=False,
    ):
        cdef cu.CUlaunchAttribute *attribute = self.attributes
        if len(params) > MAX_PARAMS:
            raise ValueError(f"the parameter has {len(params)} bytes; {<int>MAX_PARAMS} fit")
        self.device, self.params = module.device, params
        self.config.gridDimX, self.config.gridDimY, self.config.gridDimZ = grid
        self.config.blockDimX, self.config.blockDimY, self.config.blockDimZ = block, 1, 1
        self.config.sharedMemBytes = shared
        self.config.attrs = self.attributes
        if cluster > 1:
            attribute.id = cu.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            attribute.value.clusterDim.x = cluster
            attribute.value.clusterDim.y = attribute.value.clusterDim.z = 1
            attribute += 1
        if overlap:
            attribute.id = cu.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            attribute += 1
        self.config.numAttrs = attribute - self.config.attrs
        with self.device.scope():
            cu.cuModuleGetFunction(&self.function, module.ptr, symbol.encode())
            if cluster > PORTABLE_CLUSTER:
                cu.cuFuncSetAttribute(
                    self.function, cu.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
                )
            if shared > PORTABLE_SHARED // 2:  # static shared memory counts towards the limit
                cu.cuFuncSetAttribute(
                    self.function, cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    self.device.card.dynamic_shared_memory,
                )

    def cluster_fits(self):
        """Say whether the card can place one cluster; a partitioned one may be too small."""
        cdef int count = 0
        with self.device.scope():
            cu.cuOccupancyMaxActiveClusters(&count, self.function, &self.config)
        return count > 0

    def __call__(self, stream=None):
        """Launch as it stands, with no checks and no ordering against other streams."""
        cdef Stream chosen = requested(stream) or legacy()
        cdef bint pushed = self.device.enter()
        try:
            self.queue(<char *>self.params, chosen.ptr)
        finally:
            self.device.leave(pushed)

    cdef int queue(self, void *params, cu.CUstream stream) except -1:
        cdef cu.CUlaunchConfig config = self.config
        config.hStream = stream
        with nogil:
            cu.cuLaunchKernelEx(&config, self.function, &params, NULL)
        return 0
