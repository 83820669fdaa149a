from cpython.ref cimport PyObject

from .ordering cimport Work
from .programs cimport MAX_SCALARS
from .scalars cimport Scalar

cdef enum:
    RECENT_PLANS = 64


ctypedef struct Call:
    Work work
    PyObject **inputs
    Scalar *scalars
    Py_ssize_t first  # the first input that is an array, or -1
    Py_ssize_t passed  # the views of what the caller passed
    int device
    bint many  # `out` is a tuple


cdef object active_request()


cdef class Op:
    cdef object operation  # its name and module, until the first call
    cdef tuple labels, tuple_labels  # of the inputs, then of `out` or of its items
    cdef Py_ssize_t inputs, scalars
    cdef unsigned numbers  # a bit for each input that may be a Python number
    cdef unsigned exact, changed, generators  # likewise, as in `Operation`
    cdef char kinds[MAX_SCALARS]  # r: real, i: integer, o: an option, which plans depend on
    cdef dict plans, templates
    cdef list keys  # of the plans
    cdef unsigned long long evictions
    cdef PyObject *recent[RECENT_PLANS]  # borrowed from `plans`, by a hash of the key

    cdef int setup(self) except -1
    cdef list values(self, Scalar *scalars)
    cdef object find(self, Call *call, object asked)
    cdef int keep(self, tuple key) except -1
    cdef object run(self, PyObject **inputs, Scalar *scalars, object out, object stream)
