from cpython.float cimport PyFloat_AsDouble, PyFloat_CheckExact

ctypedef union Scalar:
    float real
    long long integer

cdef extern from "<float.h>":
    const double LARGEST "FLT_MAX"

cdef float any_real(str op, str name, object value, double least, bint optional) except? -1
cdef long long integer(str op, str name, object value) except? -1
cdef long long flag(str op, str name, object value) except -1
cdef long long size(str op, str name, object value, bint optional) except -1
cdef long long choice(str op, str name, object value, tuple choices) except -1
cdef long long dtype(str op, str name, object value, tuple choices) except -1


cdef inline float real(str op, str name, object value, double least, bint optional) except? -1:
    cdef double number
    if PyFloat_CheckExact(value):
        number = PyFloat_AsDouble(value)
        if least <= number <= LARGEST:
            return number
    return any_real(op, name, value, least, optional)
