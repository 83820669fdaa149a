from .driver cimport CUcontext, CUmemoryPool, CUstream


cdef class Device:
    cdef readonly int ordinal
    cdef readonly object card
    cdef CUcontext context
    cdef CUmemoryPool pool
    cdef CUstream spare

    cdef bint enter(self) except -1
    cdef int leave(self, bint pushed) except -1
    cdef object scope(self)


cpdef Device get(int ordinal)
cpdef int current() except -1
cdef bint usable() noexcept
