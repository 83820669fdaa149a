"""Load a cubin, and launch one of its kernels."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcpy

from . cimport driver as cu
from .streams cimport Stream, legacy, requested

cdef unsigned PORTABLE_CLUSTER = 8
cdef size_t MAP_ALIGNMENT = 128

ELEMENTS = {
    "uint8": <int>cu.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    "uint16": <int>cu.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    "tfloat32": <int>cu.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
}
SWIZZLES = {
    0: <int>cu.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: <int>cu.CU_TENSOR_MAP_SWIZZLE_32B,
    64: <int>cu.CU_TENSOR_MAP_SWIZZLE_64B,
    128: <int>cu.CU_TENSOR_MAP_SWIZZLE_128B,
}


cdef class Module:
    """A cubin on a GPU. It stays loaded, since graphs may refer to it."""

    cdef Device device
    cdef cu.CUmodule ptr

    def __init__(self, Device device not None, bytes cubin not None):
        cdef const char *image = cubin
        self.device = device
        with device.scope(), nogil:
            cu.cuModuleLoadData(&self.ptr, image)


cdef class Launch:
    """A kernel with its launch shape and the bytes of its parameters, each at one of `offsets`.

    With `overlap`, it may start before the kernel ahead of it ends, so it must execute
    `griddepcontrol.wait` before it touches memory. Each of `maps` is a `TensorMap`, its
    offset in the parameter, and that of its array's address.
    """

    def __init__(
        self, Module module not None, str symbol, bytes params not None, tuple grid,
        unsigned block, *, unsigned cluster=1, unsigned shared=0, bint overlap=False, maps=(),
        offsets=(0,),
    ):
        cdef cu.CUlaunchAttribute *attribute = self.attributes
        cdef int fixed = 0
        if len(params) > MAX_PARAMS:
            raise ValueError(f"the parameter has {len(params)} bytes; {<int>MAX_PARAMS} fit")
        if len(maps) > MAX_MAPS:
            raise ValueError(f"the kernel has {len(maps)} tensor maps; {<int>MAX_MAPS} fit")
        if len(offsets) > MAX_ARGUMENTS:
            raise ValueError(f"the kernel has {len(offsets)} parameters; {<int>MAX_ARGUMENTS} fit")
        for self.argument_count, offset in enumerate(offsets, 1):
            self.offsets[self.argument_count - 1] = offset
        for self.map_count, entry in enumerate(maps, 1):
            read_map(self.maps + self.map_count - 1, entry)
        self.device, self.symbol, self.params = module.device, symbol, params
        self.params_data, self.params_size = params, len(params)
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
            if shared:  # all that there is, since the function's other launches may want more
                cu.cuFuncGetAttribute(&fixed, cu.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.function)
                cu.cuFuncSetAttribute(
                    self.function, cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    self.device.card.shared_memory - fixed,
                )

    def cluster_fits(self):
        """Say whether the GPU can place one cluster; a partitioned one may be too small."""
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

    cdef Launch clone(self):
        """A copy with a parameter of its own, which may be written until it is first launched."""
        cdef Launch made = Launch.__new__(Launch)
        made.device, made.function, made.config = self.device, self.function, self.config
        made.symbol = self.symbol
        made.params = PyBytes_FromStringAndSize(NULL, self.params_size)
        made.params_data, made.params_size = made.params, self.params_size
        made.map_count, made.argument_count = self.map_count, self.argument_count
        made.config.attrs = made.attributes
        memcpy(<char *>made.params_data, self.params_data, self.params_size)
        memcpy(made.attributes, self.attributes, sizeof(self.attributes))
        memcpy(made.maps, self.maps, self.map_count * sizeof(Map))
        memcpy(made.offsets, self.offsets, self.argument_count * sizeof(short))
        return made

    cdef int write_maps(self, char *params) except -1:
        """Describe the arrays whose addresses `params` holds."""
        cdef char room[256]
        cdef cu.CUtensorMap *encoded = <cu.CUtensorMap *>(
            <size_t>(room + MAP_ALIGNMENT) & ~(MAP_ALIGNMENT - 1)
        )
        cdef cu.cuuint32_t[MAX_RANK] steps = [1, 1, 1, 1, 1]
        cdef size_t address = 0
        cdef Map *each
        cdef int index
        for index in range(self.map_count):
            each = self.maps + index
            memcpy(&address, params + each.address_slot, sizeof(address))
            cu.cuTensorMapEncodeTiled(
                encoded, each.element, each.rank, <void *>(address + each.offset), each.sizes,
                each.strides, each.box, steps, cu.CU_TENSOR_MAP_INTERLEAVE_NONE, each.swizzle,
                cu.CU_TENSOR_MAP_L2_PROMOTION_L2_256B, cu.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            memcpy(params + each.slot, encoded, sizeof(cu.CUtensorMap))
        return 0

    cdef int queue(self, void *params, cu.CUstream stream) except -1:
        cdef cu.CUlaunchConfig config = self.config
        cdef void *arguments[MAX_ARGUMENTS]
        cdef int index
        for index in range(self.argument_count):
            arguments[index] = <char *>params + self.offsets[index]
        config.hStream = stream
        with nogil:
            cu.cuLaunchKernelEx(&config, self.function, arguments, NULL)
        return 0


cdef int read_map(Map *target, tuple entry) except -1:
    source, target.slot, target.address_slot = entry
    target.rank, target.offset = len(source.sizes), source.offset
    if target.rank > MAX_RANK:
        raise ValueError(f"a tensor map has {target.rank} axes; {<int>MAX_RANK} fit")
    target.element, target.swizzle = ELEMENTS[source.element], SWIZZLES[source.swizzle]
    for axis in range(target.rank):
        target.sizes[axis], target.box[axis] = source.sizes[axis], source.box[axis]
        if axis:
            target.strides[axis - 1] = source.strides[axis - 1]
    return 0
