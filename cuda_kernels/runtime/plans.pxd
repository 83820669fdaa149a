from libc.stdint cimport int64_t

from .programs cimport MAX_OPERANDS, MAX_SCALARS, Program

ctypedef struct Checks:
    bint many
    bint warns
    Py_ssize_t count  # of inputs and results
    int64_t low[MAX_OPERANDS]  # the range of each array's bytes
    int64_t high[MAX_OPERANDS]
    signed char stand_ins[MAX_OPERANDS]  # for a result, the input that is returned in its place
    unsigned in_place[MAX_OPERANDS]  # for a result, a bit for each input that it may be
    int idle_count  # scalars that have no effect, and so must keep their defaults
    unsigned char idle[MAX_SCALARS]
    float defaults[MAX_SCALARS]


cdef class Prepared:
    cdef object source
    cdef bint borrowed  # the source is that of a template, and so has other sizes
    cdef bytes key
    cdef const char *key_data
    cdef size_t key_size
    cdef Program program
    cdef tuple results, bounds, updates
    cdef Checks checks


cdef class Templates:
    cdef object root
    cdef readonly Py_ssize_t calls, traces

    cdef Prepared find(self, int64_t *variables, Py_ssize_t count, bytes key)
    cdef bint wants_trace(self) noexcept
    cdef int add(self, Prepared plan, object traced) except -1
