from .driver cimport CUstream
from .launch cimport Launch
from .scalars cimport Scalar

cdef enum:
    MAX_OPERANDS = 24
    MAX_SCALARS = 64
    MAX_WORKSPACES = 16


ctypedef struct Place:
    int slot  # in the parameter
    bint in_counters
    size_t offset


cdef class Program:
    cdef Launch first
    cdef tuple later  # or None
    cdef object name
    cdef int arrays, scalars, workspaces
    cdef int array_slots[MAX_OPERANDS]
    cdef int scalar_slots[MAX_SCALARS]
    cdef char scalar_sizes[MAX_SCALARS]  # 0 for an option, which is not passed
    cdef Place places[MAX_WORKSPACES]
    cdef readonly size_t counters, cleared, scratch

    cdef int queue(
        self, size_t *arrays, Scalar *scalars, size_t counters, size_t scratch, CUstream stream
    ) except -1
