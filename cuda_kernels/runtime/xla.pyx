"""The handlers that XLA calls. Each custom call names a site, as `jax/site.py` describes it."""

from cpython.pycapsule cimport PyCapsule_New
from libc.string cimport memcpy

from . cimport devices
from . cimport driver as cu
from .programs cimport MAX_OPERANDS, MAX_SCALARS, Program
from .scalars cimport Scalar
from .views cimport view_number

sites = {}  # by name, for as long as the process: XLA does not say when it drops a program
finders = []  # each makes the site of a name, or else returns None


cdef class Filled:
    """A program with its scalars, which lacks only XLA's buffers.

    `numbers` has the operands that are numbers, by index, each with whether it is passed exactly.
    `operands` has the index for each buffer. Where the program has workspaces, one more buffer
    holds its counters and then its scratch.
    """

    cdef Program program
    cdef size_t arrays[MAX_OPERANDS]
    cdef Scalar scalars[MAX_SCALARS]
    cdef tuple operands

    def __init__(self, Program program not None, dict numbers, values, tuple operands):
        self.program, self.operands = program, operands
        for index, (number, exact) in numbers.items():
            self.arrays[index] = view_number(number, exact).ptr
        for index, value in enumerate(values):
            if type(value) is float:
                self.scalars[<int>index].real = value
            else:
                self.scalars[<int>index].integer = value

    cdef int queue(self, Frame *frame, cu.CUstream stream) except -1:
        cdef Program program = self.program
        cdef size_t arrays[MAX_OPERANDS]
        cdef size_t address = 0
        cdef Py_ssize_t index, count = frame.arguments.count + frame.results.count
        if count < len(self.operands) + (program.workspaces > 0):
            raise ValueError("the call has other buffers than it was traced with")
        memcpy(arrays, self.arrays, sizeof(arrays))
        for index in range(count):
            address = address_of(frame, index)
            if address & 15:
                raise ValueError(f"buffer {index} is not aligned to 16 bytes; pass a copy")
            if index < len(self.operands):
                arrays[self.operands[index]] = address
        cdef bint pushed = program.first.kernel.device.enter()
        try:
            if program.counters:  # XLA lends the memory for one call alone
                with nogil:
                    cu.cuMemsetD8Async(address, 0, program.counters, stream)
            return program.queue(arrays, self.scalars, address, address + program.counters, stream)
        finally:
            program.first.kernel.device.leave(pushed)


cdef size_t address_of(Frame *frame, Py_ssize_t index) noexcept:
    if index < frame.arguments.count:
        return <size_t>frame.arguments.items[index].data
    return <size_t>frame.results.items[index - frame.arguments.count].data


cdef object site_of(Frame *frame):
    if frame.attributes.count != 1 or frame.attributes.kinds[0] != STRING:
        raise ValueError("the call does not name a site")
    cdef Text *name = <Text *>frame.attributes.items[0]
    site = sites.get(name.start[:name.length])
    for find in finders if site is None else ():
        site = site or find(name.start[:name.length])
    if site is None:
        raise ValueError("the call was traced by another process; trace it again in this one")
    return site


cdef void *run(Frame *frame, bint on_gpu, cu.CUstream stream) noexcept with gil:
    cdef Failure failure
    cdef Py_ssize_t count = frame.arguments.count + frame.results.count
    try:
        site = site_of(frame)
        if not on_gpu:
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


cdef void *on_gpu(Frame *frame) noexcept nogil:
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
    "CUDA": PyCapsule_New(<void *>on_gpu, NULL, NULL),
    "cpu": PyCapsule_New(<void *>on_host, NULL, NULL),
}
