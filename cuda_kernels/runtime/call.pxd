from .scalars cimport Scalar

cdef enum:
    MAX_OPERANDS = 24
    MAX_SCALARS = 64


cdef class Op:
    cdef object operation  # its name, until the first call
    cdef tuple labels
    cdef Py_ssize_t inputs, outputs, scalars
    cdef bytes kinds
    cdef bint many
    cdef readonly dict plans

    cdef int setup(self) except -1
    cdef list view_all(self, list arrays, object out)
    cdef bytes key(self, list views, Scalar *scalars)
    cdef list values(self, Scalar *scalars)
    cdef object run(self, list arrays, Scalar *scalars, object out, object stream)
