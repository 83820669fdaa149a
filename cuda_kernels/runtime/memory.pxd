from .devices cimport Device
from .driver cimport CUdeviceptr, CUstream
from .streams cimport Stream


cdef class Uses:
    cdef Stream home
    cdef list readers
    cdef bint pinned
    cdef bint contended  # threads write it with no order among them, as they do a generator's state
    cdef CUstream only  # the home, while no other stream is reading; it spares calls the checks

    cdef int before(self, Stream stream, bint writes) except -1
    cdef int after(self, Stream stream, bint writes) except -1
    cdef int gather(self) except -1


cdef class Memory(Uses):
    cdef Device device
    cdef CUdeviceptr ptr
    cdef size_t reusable  # its bytes, if it may be kept as a spare
    cdef bint in_foreign_graph


cdef Memory allocate(Device device, size_t size, Stream stream)
cdef Memory allocate_aside(Device device, size_t size)
cdef int hold(Device device, Stream stream, object value) except -1
cpdef int sweep() except -1
cdef CUdeviceptr take(Device device, size_t size, CUstream stream) except 0
cdef int give_back(Device device, CUdeviceptr ptr, CUstream stream) except -1
