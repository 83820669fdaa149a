from .devices cimport Device
from .driver cimport CUevent, CUstream

cdef enum:
    LEGACY_HANDLE = 1
    PER_THREAD_HANDLE = 2


cdef class Event:
    cdef CUevent ptr
    cdef Device on
    cdef bint timing

    cdef int mark(self, Device device, CUstream stream) except -1


cdef class Stream:
    cdef CUstream ptr
    cdef Device on  # None for another library's stream
    cdef object owner
    cdef bint durable  # the handle stays valid, in every thread, while this object lives
    cdef Event before_capture
    cdef object __weakref__


cdef Stream legacy()
cdef Stream borrow(size_t handle, object owner)
cpdef Stream requested(object stream)
cdef Device device_for(Stream stream, object ordinal)
cdef int check_device(Stream stream, Device device) except -1
cdef int order(CUstream first, CUstream then) except -1
cdef bint capturing(CUstream stream) except -1
