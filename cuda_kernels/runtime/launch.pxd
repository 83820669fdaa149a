from .devices cimport Device
from .driver cimport CUfunction, CUlaunchAttribute, CUlaunchConfig, CUstream

cdef enum:
    MAX_PARAMS = 4096


cdef class Launch:
    cdef Device device
    cdef CUfunction function
    cdef CUlaunchConfig config
    cdef CUlaunchAttribute attributes[2]
    cdef readonly bytes params

    cdef int queue(self, void *params, CUstream stream) except -1
