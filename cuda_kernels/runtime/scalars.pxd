ctypedef union Scalar:
    float real
    long long integer

cdef extern from "<float.h>":
    const double LARGEST "FLT_MAX"

cdef float real(str op, str name, object value, double least, bint optional) except? -1
cdef long long integer(str op, str name, object value) except? -1
cdef long long flag(str op, str name, object value) except -1
cdef long long size(str op, str name, object value, bint optional) except -1
cdef long long choice(str op, str name, object value, tuple choices) except -1
cdef long long dtype(str op, str name, object value, tuple choices) except -1
