"""One call of an op: view the arrays, find the plan, check overlaps, launch.

Everything that follows from dtypes, shapes, strides and options is checked by Python when a plan
is made. What differs between two calls with one plan is checked here, through borrowed
pointers: under the stable ABI each list access and reference count is a function call, and
together they would cost half as much again as the launch.
"""

from contextvars import ContextVar

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from . import handwritten

from . cimport devices
from .buffers cimport new_view
from .devices cimport Device
from .launch cimport MAX_PARAMS, Launch
from .ordering cimport begin, choose_stream, end, listed
from .streams cimport Stream
from .views cimport HOST, MAX_DIMS, OURS, View, view

cdef enum:
    KEY_WORDS = MAX_OPERANDS * (1 + 2 * MAX_DIMS) + MAX_SCALARS + 1

MAX_PLANS = 1024  # for each op

# What `explain` or `force` asks of the calls inside it. Calls read it only while one is active.
cdef object request = ContextVar("cuda_kernels.request", default=None)
cdef Py_ssize_t requests = 0

cdef object results = None  # that module, once a call has needed it


def current_request():
    return request.get()


def push_request(value):
    global requests
    requests += 1
    return request.set(value)


def pop_request(token):
    global requests
    requests -= 1
    request.reset(token)


cdef class Prepared:
    """A `dispatch.Prepared`, unpacked for speed."""

    cdef object source
    cdef bytes key
    cdef const char *key_data
    cdef size_t key_size
    cdef Launch launch
    cdef const char *params
    cdef size_t params_size
    cdef tuple results
    cdef int slots[MAX_OPERANDS]  # where each array's address goes in the parameter
    cdef int scalar_slots[MAX_SCALARS]
    cdef int64_t low[MAX_OPERANDS]  # the range of each array's bytes
    cdef int64_t high[MAX_OPERANDS]
    cdef unsigned in_place[MAX_OPERANDS]  # for a result, a bit for each input that it may be

    def __init__(self, source, bytes key):
        self.source, self.launch, self.results = source, source.launch, source.results
        self.key, self.key_data, self.key_size = key, key, len(key)
        if self.launch is not None:
            self.params, self.params_size = self.launch.params, len(self.launch.params)
        for index, operand in enumerate(source.operands):
            self.slots[index], self.low[index], self.high[index], self.in_place[index] = operand
        for index, slot in enumerate(source.scalar_slots):
            self.scalar_slots[index] = slot


cdef class Op:
    """The runtime half of an op, with its cache of plans."""

    def __init__(self, operation):
        self.operation = operation
        self.plans = {}

    cdef int setup(self) except -1:
        global results
        results = handwritten("results")
        operation = self.operation
        if isinstance(operation, str):
            operation = handwritten("dispatch").named(operation)
        contract = operation.contract
        self.inputs, self.outputs = len(contract.inputs), len(contract.outputs)
        self.scalars = len(contract.scalars)
        if self.inputs + self.outputs > MAX_OPERANDS or self.scalars > MAX_SCALARS:
            raise ValueError(
                f"{contract.name} has too many arguments; a kernel takes {<int>MAX_OPERANDS} "
                f"arrays, results included, and {<int>MAX_SCALARS} numbers"
            )
        for index, scalar in enumerate(contract.scalars):
            self.kinds[index] = ord("o" if scalar.is_option else scalar.kind[0])
        self.many = contract.returns_tuple
        self.operation = operation
        self.labels = contract.labels
        return 0

    cdef list values(self, Scalar *scalars):
        return [
            <object>scalars[index].real if self.kinds[index] == b"r" else
            <object>scalars[index].integer
            for index in range(self.scalars)
        ]

    cdef object find(self, Work *work, Scalar *scalars, object asked):
        cdef uint64_t words[KEY_WORDS]
        cdef uint64_t mixed = 0
        cdef Py_ssize_t index, count = write_key(self, work, scalars, words)
        for index in range(count):
            mixed = (mixed + words[index]) * 0x9E3779B97F4A7C15ULL
        cdef PyObject **recent = self.recent + (mixed >> 32) % RECENT_PLANS
        if asked is None and recent[0] != NULL and (<Prepared>recent[0]).key_size == 8 * count:
            if memcmp((<Prepared>recent[0]).key_data, words, 8 * count) == 0:
                return <object>recent[0]

        key = PyBytes_FromStringAndSize(<char *>words, 8 * count)
        plan = self.plans.get((key, asked))
        if plan is None:
            plan = Prepared(self.operation.prepare(listed(work), self.values(scalars), asked), key)
            if len(self.plans) >= MAX_PLANS:
                memset(self.recent, 0, sizeof(self.recent))
                self.plans.pop(next(iter(self.plans)), None)
            self.plans.setdefault((key, asked), plan)
        elif asked is None:
            recent[0] = <PyObject *>plan
        return plan

    cdef object run(self, PyObject **inputs, Scalar *scalars, object out, object stream):
        cdef PyObject *views[MAX_OPERANDS]
        cdef Work work
        cdef Py_ssize_t index
        if self.labels is None:
            self.setup()
        work.views, work.count, work.written = views, 0, self.inputs
        try:
            for index in range(self.inputs):
                add_view(self, &work, <object>inputs[index])
            if self.many:
                if type(out) is not tuple or len(<tuple>out) != self.outputs:
                    out = self.operation.contract.outs(out)
                for each in <tuple>out:
                    add_view(self, &work, each)
            else:
                add_view(self, &work, out)
            return execute(self, &work, scalars, out, stream)
        finally:
            for index in range(work.count):
                Py_XDECREF(views[index])


cdef inline int add_view(Op op, Work *work, object array) except -1:
    cdef Py_ssize_t index = work.count
    work.views[index] = NULL
    work.count += 1
    if index and array is None:
        return 0
    cdef View made = view(array, op.labels, index)
    Py_INCREF(made)
    work.views[index] = <PyObject *>made
    if made.device != (<View>work.views[0]).device:
        raise op.operation.contract.wrong_device(index, made.device, (<View>work.views[0]).device)
    return 0


cdef Py_ssize_t write_key(Op op, Work *work, Scalar *scalars, uint64_t *words) noexcept:
    """Write all that a plan depends on, and return the number of words."""
    cdef PyObject *each
    cdef Py_ssize_t index, axis, used = 1
    words[0] = (<View>work.views[0]).device
    for index in range(work.count):
        each = work.views[index]
        words[used] = <uint64_t>-1
        used += 1
        if each != NULL:
            words[used - 1] = (<View>each).code | (<View>each).ndim << 8
            words[used - 1] |= ((<View>each).ptr & 15) << 16
            for axis in range((<View>each).ndim):
                words[used] = (<View>each).extents[axis]
                words[used + 1] = (<View>each).steps[axis]
                used += 2
    for index in range(op.scalars):
        if op.kinds[index] == b"o":
            words[used] = scalars[index].integer
            used += 1
    return used


cdef object execute(Op op, Work *work, Scalar *scalars, object out, object stream):
    cdef Stream chosen = None
    cdef Py_ssize_t index
    cdef bint allocates = False
    if (<View>work.views[0]).device != HOST:
        chosen = choose_stream(work, devices.get((<View>work.views[0]).device), stream)
    elif stream is not None:
        results.check_stream(stream)
    for index in range(work.count):
        if work.views[index] == NULL:
            allocates |= index >= work.written
        elif (<View>work.views[index]).ndim < 0:
            (<View>work.views[index]).acquire(op.labels[index], chosen)

    asked = request.get() if requests else None
    if asked is not None and asked.explain:
        return op.operation.explain(listed(work), op.values(scalars), asked)
    cdef Prepared plan = <Prepared>op.find(work, scalars, asked)
    check_results(op, plan, work)
    if chosen is not None and not allocates:
        launch(op, plan, work, scalars)
        return out

    cdef list outs = list(out) if op.many else [out]
    if chosen is None:
        results.run_on_host(plan.source, listed(work), op.values(scalars), outs)
    else:
        for index in range(op.outputs):
            if outs[index] is None:
                outs[index] = make_result(work, op.inputs + index, plan.results[index])
        launch(op, plan, work, scalars)
        for index in range(op.outputs):
            if outs[index] is None:
                outs[index] = results.hand_over(
                    <View>work.views[op.inputs + index], <View>work.views[0]
                )
    return tuple(outs) if op.many else outs[0]


cdef int check_results(Op op, Prepared plan, Work *work) except -1:
    cdef Py_ssize_t i, j
    cdef int64_t distance
    for i in range(work.written, work.count):
        if work.views[i] == NULL:
            continue
        if (<View>work.views[i]).readonly:
            raise ValueError(f"{op.labels[i]} is read-only; pass a writable array, or none")
        for j in range(i):
            if work.views[j] == NULL:
                continue
            distance = <int64_t>((<View>work.views[j]).ptr - (<View>work.views[i]).ptr)
            if distance == 0 and plan.in_place[i] >> j & 1:
                continue
            if distance + plan.low[j] < plan.high[i] and plan.low[i] < distance + plan.high[j]:
                plan.source.check_overlap(i, j, distance)
    return 0


cdef object make_result(Work *work, Py_ssize_t index, tuple result):
    """Allocate a result in the first array's library, or else in our memory and return None."""
    cdef View first = <View>work.views[0], made
    shape, dtype, code, size = result
    array = None if first.library == OURS else results.allocate(first, shape, dtype)
    if array is None:
        made = new_view(<Device>work.device, shape, code, size, <Stream>work.stream)
    else:
        made = view(array, ("the result",), 0)
        if made.ptr & 15:
            raise ValueError(f"{first.library_name}'s allocator must align arrays to 16 bytes")
    Py_INCREF(made)
    work.views[index] = <PyObject *>made
    return array


cdef int launch(Op op, Prepared plan, Work *work, Scalar *scalars) except -1:
    cdef char params[MAX_PARAMS]
    cdef Py_ssize_t index
    cdef bint queued = False
    if plan.launch is None:
        return 0
    memcpy(params, plan.params, plan.params_size)
    for index in range(work.count):
        if work.views[index] != NULL:
            memcpy(params + plan.slots[index], &(<View>work.views[index]).ptr, 8)
    for index in range(op.scalars):
        if op.kinds[index] == b"r":
            memcpy(params + plan.scalar_slots[index], scalars + index, 4)
        elif op.kinds[index] == b"i":
            memcpy(params + plan.scalar_slots[index], scalars + index, 8)
    begin(work)
    try:
        plan.launch.queue(params, (<Stream>work.stream).ptr)
        queued = True
    finally:
        end(work, queued)
    return 0
