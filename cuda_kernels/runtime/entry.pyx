"""The way into the runtime for generated wrappers, which shows them none of its layouts."""

from . import handwritten

from .call cimport Op

cdef object specialize = None


cdef object declare(str name, str module):
    return Op((name, module))


cdef int refuse_keyword(str op, str keyword) except -1:
    raise handwritten("core.errors").unknown_keyword(op, keyword)


cdef object run(object op, PyObject **inputs, Scalar *scalars, object out, object stream):
    return (<Op>op).run(inputs, scalars, out, stream)


cdef object specialized(object op, tuple functions, object arguments):
    global specialize
    if specialize is None:
        specialize = handwritten("dispatch.specialized").specialize
    if (<Op>op).labels is None:
        (<Op>op).setup()
    return specialize((<Op>op).operation, functions, arguments)
