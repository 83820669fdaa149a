from cpython.ref cimport PyObject

from .devices cimport Device
from .driver cimport CUstream
from .streams cimport Stream

cdef enum:
    MAX_HOMES = 32


cdef class Capture:
    cdef Device device
    cdef dict uses
    cdef dict views
    cdef dict workspaces
    cdef list kept
    cdef object temporaries, history
    cdef bint ours
    cdef int released


# Every op call fills one, so it is a struct of borrowed references.
ctypedef struct Work:
    PyObject **views  # NULL where an array is absent
    Py_ssize_t count
    Py_ssize_t written  # views from this index on are written
    unsigned changed  # and so is each earlier one whose bit is set
    PyObject *device
    PyObject *stream
    PyObject *capture  # or NULL
    CUstream homes[MAX_HOMES]
    int home_count
    bint pushed
    bint locked


cdef class Ordered:
    cdef Work work
    cdef tuple views
    cdef Stream stream
    cdef CUstream ptr


cdef inline bint is_written(Work *work, Py_ssize_t index) noexcept:
    return index >= work.written or (index < 32 and work.changed >> index & 1)


cdef Stream choose_stream(Work *work, Device device, object stream)
cdef int begin(Work *work) except -1
cdef int end(Work *work, bint queued) except -1
cdef list listed(Work *work)
cdef bint recording(CUstream stream) except -1
cdef Capture capture_of(Device device, CUstream stream)
cpdef int release_captures() except -1
