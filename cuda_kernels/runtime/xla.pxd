"""The parts of XLA's FFI, version 0.3, that our handlers read. Each struct starts with a `Head`."""

from libc.stdint cimport int64_t, uint32_t

cdef enum:
    MAJOR = 0
    MINOR = 3
    METADATA = 1  # the kind of extension with which XLA asks about a handler
    INTERNAL = 13  # an error's code
    STRING = 4  # an attribute's kind
    CAPTURABLE = 1  # a handler's trait: XLA may record it in a CUDA graph

ctypedef struct Extension:
    size_t size
    int kind
    Extension *next

ctypedef struct Head:
    size_t size
    Extension *extensions

ctypedef struct Version:
    Head head
    int major, minor

ctypedef struct Metadata:
    size_t size
    Version version
    uint32_t traits

ctypedef struct Question:
    Extension extension
    Metadata *answer

ctypedef struct Failure:
    Head head
    const char *message
    int code

ctypedef struct StreamQuery:
    Head head
    void *context
    void *stream

ctypedef struct Api:
    Head head
    Version version
    void *internal
    void *(*make_error)(Failure *) noexcept nogil
    void *unused[3]
    void *(*get_stream)(StreamQuery *) noexcept nogil

ctypedef struct Buffer:
    Head head
    int dtype
    void *data

ctypedef struct Buffers:
    Head head
    int64_t count
    int *kinds
    Buffer **items

ctypedef struct Text:
    const char *start
    size_t length

ctypedef struct Attributes:
    Head head
    int64_t count
    int *kinds
    Text **names
    void **items

ctypedef struct Frame:
    Head head
    Api *api
    void *context
    int stage
    Buffers arguments, results
    Attributes attributes
