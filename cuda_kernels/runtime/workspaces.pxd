from .ordering cimport Work
from .programs cimport Program
from .scalars cimport Scalar


cdef int queue_with_workspaces(
    Program program, Work *work, size_t *arrays, Scalar *scalars
) except -1
