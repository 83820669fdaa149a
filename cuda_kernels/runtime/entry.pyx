"""The way into the runtime for generated wrappers, which shows them none of its layouts."""

from .call cimport Op


cdef object declare(str name, str module):
    return Op((name, module))


cdef object run(object op, PyObject **inputs, Scalar *scalars, object out, object stream):
    return (<Op>op).run(inputs, scalars, out, stream)
