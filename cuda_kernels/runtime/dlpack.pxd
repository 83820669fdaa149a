# The structs of DLPack 1.x.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef enum:
    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    CUDA_MANAGED = 13
    READ_ONLY = 1
    COPIED = 2

ctypedef struct Tensor:
    void *data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

ctypedef struct Managed:
    Tensor tensor
    void *context
    void (*deleter)(Managed *) noexcept nogil

ctypedef struct Versioned:
    uint32_t major
    uint32_t minor
    void *context
    void (*deleter)(Versioned *) noexcept nogil
    uint64_t flags
    Tensor tensor

ctypedef struct Exchange:
    uint32_t major
    uint32_t minor
    void *previous
    void *allocator
    void *managed_from_object
    void *managed_to_object
    int (*tensor_from_object)(void *, Tensor *) except -1
    int (*current_stream)(int32_t, int32_t, void **) except -1
