"""Buffers for CUPTI's activity records.

CUPTI calls back on any thread, holding locks that a launch may be waiting for with the GIL. So
these callbacks never take the GIL.
"""

from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdlib cimport calloc, free

cdef enum:
    WORDS = 1 << 19

ctypedef struct Buffer:
    unsigned long long records[WORDS]
    size_t used
    void *next

cdef PyThread_type_lock lock = PyThread_allocate_lock()
cdef Buffer *filled = NULL


cdef void lend(Buffer **buffer, size_t *size, size_t *most_records) noexcept nogil:
    buffer[0] = <Buffer *>calloc(1, sizeof(Buffer))  # given NULL, CUPTI drops records
    size[0], most_records[0] = 8 * WORDS, 0


cdef void take_back(
    void *context, unsigned stream, Buffer *buffer, size_t size, size_t used
) noexcept nogil:
    global filled
    PyThread_acquire_lock(lock, WAIT_LOCK)
    buffer.used, buffer.next = used, filled
    filled = buffer
    PyThread_release_lock(lock)


def callbacks():
    """The addresses that `cuptiActivityRegisterCallbacks` takes."""
    return <size_t>&lend, <size_t>&take_back


def drain(read):
    """Call `read(address, bytes)` for each buffer that CUPTI has given back, and free it."""
    global filled
    cdef Buffer *buffer
    while filled != NULL:
        PyThread_acquire_lock(lock, WAIT_LOCK)
        buffer = filled
        filled = <Buffer *>buffer.next
        PyThread_release_lock(lock)
        try:
            read(<size_t>buffer, buffer.used)
        finally:
            free(buffer)
