from libc.stdint cimport int64_t

from .driver cimport CUstream
from .memory cimport Memory
from .streams cimport Stream

cdef enum:
    MAX_DIMS = 16
    HOST = -1

cdef enum Library:
    OURS
    NUMBER  # a Python number, whose bits stand in place of the address
    NUMPY
    CUPY
    NUMBA
    TORCH
    JAX
    INTERFACE  # anything else with __cuda_array_interface__
    DLPACK  # anything else with __dlpack__
    HOST_INTERFACE  # anything else with __array_interface__


cdef class View:
    cdef readonly size_t ptr
    cdef readonly int device
    cdef readonly bint readonly
    cdef readonly object owner
    cdef int code  # of the dtype
    cdef int ndim  # -1 until a DLPack array has been asked for
    cdef int64_t extents[MAX_DIMS]
    cdef int64_t steps[MAX_DIMS]  # in bytes
    cdef Library library  # that results go to
    cdef Library origin  # that owns the memory
    cdef CUstream stream  # where the origin has a fixed one
    cdef Memory memory  # where the origin is us

    cdef CUstream home(self) except? NULL
    cdef int acquire(self, str label, Stream stream) except -1
    cdef int place(self, str label, tuple shape, object strides) except -1
    cdef View clone(self)


cdef class Holder:
    cdef readonly View _view


cdef View view_number(object value, bint exact)
cdef View view(object array, tuple labels, Py_ssize_t index)
