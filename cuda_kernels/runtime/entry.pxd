# With scalars.pxd, all that a generated wrapper takes from the runtime. Users' built packages link
# against both, so no signature here or there may change.
from cpython.ref cimport PyObject

from .scalars cimport Scalar

cdef object declare(str name, str module)
cdef int refuse_keyword(str op, str keyword) except -1
cdef object run(object op, PyObject **inputs, Scalar *scalars, object out, object stream)
cdef object specialized(object op, tuple functions, object arguments)
