from cpython.ref cimport PyObject

from .ordering cimport Work
from .scalars cimport Scalar

cdef enum:
    MAX_OPERANDS = 24
    MAX_SCALARS = 64
    RECENT_PLANS = 64


cdef class Op:
    cdef object operation  # its name, until the first call
    cdef tuple labels
    cdef Py_ssize_t inputs, outputs, scalars
    cdef char kinds[MAX_SCALARS]  # r: real, i: integer, o: an option, which plans depend on
    cdef bint many
    cdef dict plans
    cdef PyObject *recent[RECENT_PLANS]  # borrowed from `plans`, by a hash of the key

    cdef int setup(self) except -1
    cdef list values(self, Scalar *scalars)
    cdef object find(self, Work *work, Scalar *scalars, object asked)
    cdef object run(self, PyObject **inputs, Scalar *scalars, object out, object stream)
