from .devices cimport Device
from .driver cimport CUstream
from .streams cimport Stream

cdef enum:
    MAX_HOMES = 32


cdef class Capture:
    cdef dict uses
    cdef dict views
    cdef bint ours
    cdef int released


cdef class Work:
    cdef Device device
    cdef Stream stream
    cdef list views
    cdef Py_ssize_t written  # views from this index on are written
    cdef CUstream homes[MAX_HOMES]
    cdef int home_count
    cdef bint pushed
    cdef Capture capture

    cdef int find_homes(self) except -1
    cdef int begin(self) except -1
    cdef int end(self, bint queued) except -1


cdef Work plan_work(Device device, list views, Py_ssize_t written, object stream)
cdef Capture capture_of(CUstream stream)
cpdef int release_captures() except -1
