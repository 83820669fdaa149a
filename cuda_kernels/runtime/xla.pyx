"""The handlers that XLA calls. Each custom call names a site, as `jax/site.py` describes it."""

from cpython.pycapsule cimport PyCapsule_New
from libc.string cimport memcpy

from . cimport devices
from . cimport driver as cu
from .launch cimport MAX_PARAMS, Launch

sites = {}  # by name, for as long as the process: XLA does not say when it drops a program


cdef class Filled:
    """A launch that lacks only its addresses.

    `slots` has the place in `params` for each of the call's buffers, or -1. If `zeroed` bytes
    must be cleared first, the last buffer is the scratch.
    """

    cdef Launch launch
    cdef bytes params
    cdef tuple slots
    cdef size_t zeroed

    def __init__(self, Launch launch not None, bytes params not None, tuple slots, size_t zeroed):
        self.launch, self.params, self.slots, self.zeroed = launch, params, slots, zeroed

    cdef int queue(self, Frame *frame, cu.CUstream stream) except -1:
        cdef char params[MAX_PARAMS]
        cdef size_t address = 0
        cdef Py_ssize_t index, slot
        if len(self.slots) != frame.arguments.count + frame.results.count:
            raise ValueError("the call has other buffers than it was traced with")
        memcpy(params, <char *>self.params, len(self.params))
        for index, slot in enumerate(self.slots):
            address = address_of(frame, index)
            if address & 15:
                raise ValueError(f"buffer {index} is not aligned to 16 bytes; pass a copy")
            if slot >= 0:
                memcpy(params + slot, &address, sizeof(address))
        cdef bint pushed = self.launch.device.enter()
        try:
            if self.zeroed:
                with nogil:
                    cu.cuMemsetD8Async(address, 0, self.zeroed, stream)
            self.launch.write_maps(params)
            return self.launch.queue(params, stream)
        finally:
            self.launch.device.leave(pushed)


cdef size_t address_of(Frame *frame, Py_ssize_t index) noexcept:
    if index < frame.arguments.count:
        return <size_t>frame.arguments.items[index].data
    return <size_t>frame.results.items[index - frame.arguments.count].data


cdef object site_of(Frame *frame):
    if frame.attributes.count != 1 or frame.attributes.kinds[0] != STRING:
        raise ValueError("the call does not name a site")
    cdef Text *name = <Text *>frame.attributes.items[0]
    site = sites.get(name.start[:name.length])
    if site is None:
        raise ValueError("the call was traced by another process; trace it again in this one")
    return site


cdef void *run(Frame *frame, bint on_card, cu.CUstream stream) noexcept with gil:
    cdef Failure failure
    cdef Py_ssize_t count = frame.arguments.count + frame.results.count
    try:
        site = site_of(frame)
        if not on_card:
            site.run_on_host([address_of(frame, index) for index in range(count)])
        elif (filled := site.launches[devices.current()]) is not None:
            (<Filled?>filled).queue(frame, stream)
        return NULL
    except BaseException as error:
        message = f"cuda_kernels: {type(error).__name__}: {error}".encode()
        failure = Failure(Head(sizeof(Failure), NULL), message, INTERNAL)
        return frame.api.make_error(&failure)


cdef bint answered(Frame *frame, uint32_t traits) noexcept nogil:
    """When a handler is registered, XLA calls it only to ask for its version and traits."""
    if frame.head.extensions == NULL or frame.head.extensions.kind != METADATA:
        return False
    cdef Metadata *answer = (<Question *>frame.head.extensions).answer
    answer.version.head.size, answer.version.head.extensions = sizeof(Version), NULL
    answer.version.major, answer.version.minor, answer.traits = MAJOR, MINOR, traits
    return True


cdef void *on_card(Frame *frame) noexcept nogil:
    cdef StreamQuery query
    if answered(frame, CAPTURABLE):
        return NULL
    query.head.size, query.head.extensions = sizeof(query), NULL
    query.context, query.stream = frame.context, NULL
    cdef void *error = frame.api.get_stream(&query)
    return error if error != NULL else run(frame, True, <cu.CUstream>query.stream)


cdef void *on_host(Frame *frame) noexcept nogil:
    return NULL if answered(frame, 0) else run(frame, False, NULL)


HANDLERS = {
    "CUDA": PyCapsule_New(<void *>on_card, NULL, NULL),
    "cpu": PyCapsule_New(<void *>on_host, NULL, NULL),
}
