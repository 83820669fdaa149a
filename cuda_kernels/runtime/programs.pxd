from .driver cimport CUstream
from .launch cimport Launch
from .scalars cimport Scalar

cdef enum:
    MAX_OPERANDS = 24
    MAX_SCALARS = 64
    MAX_WORKSPACES = 16


cdef enum Source:
    ARRAY, REAL, INTEGER, COUNTERS, CLEARED, SCRATCH


ctypedef struct Filling:
    unsigned short slot  # in the parameter
    unsigned char source
    unsigned char index  # among the arrays, the scalars or the workspaces
    long long shift  # added to an address


ctypedef struct Space:
    Source kind
    size_t size, offset  # in its block


cdef class Step:
    cdef Launch kernel
    cdef int count
    cdef Filling fillings[MAX_OPERANDS + MAX_SCALARS + MAX_WORKSPACES]

    cdef Step clone(self)


cdef class Program:
    cdef Step first
    cdef tuple later  # or None
    cdef object name
    cdef int arrays, workspaces
    cdef readonly size_t counters, cleared, scratch
    cdef Space spaces[MAX_WORKSPACES]

    cdef void lay_out(self) noexcept
    cdef Program clone(self)
    cdef list kernels(self)
    cdef int queue(
        self, size_t *arrays, Scalar *scalars, size_t counters, size_t scratch, CUstream stream
    ) except -1
