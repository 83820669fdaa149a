from . cimport driver as cu
from .devices cimport Device

cdef enum:
    MAX_PARAMS = 4096
    MAX_ARGUMENTS = 96
    MAX_MAPS = 12
    MAX_RANK = 5


ctypedef struct Map:
    int slot, address_slot  # where the map and its array's address are in the parameter
    long long offset
    unsigned rank
    cu.CUtensorMapDataType element
    cu.CUtensorMapSwizzle swizzle
    cu.cuuint64_t sizes[MAX_RANK]
    cu.cuuint64_t strides[MAX_RANK]
    cu.cuuint32_t box[MAX_RANK]


cdef class Launch:
    cdef Device device
    cdef cu.CUfunction function
    cdef cu.CUlaunchConfig config
    cdef cu.CUlaunchAttribute attributes[2]
    cdef str symbol
    cdef readonly bytes params
    cdef const char *params_data
    cdef size_t params_size
    cdef Map maps[MAX_MAPS]
    cdef int map_count
    cdef unsigned short offsets[MAX_ARGUMENTS]
    cdef int argument_count

    cdef Launch clone(self)
    cdef int write_maps(self, char *params) except -1
    cdef int queue(self, void *params, cu.CUstream stream) except -1
