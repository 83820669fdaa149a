"""One call of an op: view the arrays, find the plan, check overlaps, launch.

Everything that follows from dtypes, shapes, strides and options is checked by Python when a plan
is made. What differs between two calls with one plan is checked here.
"""

from contextvars import ContextVar

from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize, PyBytes_Size
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from . import handwritten

from . cimport devices
from .buffers cimport new_view
from .launch cimport MAX_PARAMS, Launch
from .ordering cimport Work, plan_work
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
    cdef Launch launch
    cdef tuple results
    cdef int slots[MAX_OPERANDS]  # where each array's address goes in the parameter
    cdef int scalar_slots[MAX_SCALARS]
    cdef int64_t begin[MAX_OPERANDS]
    cdef int64_t end[MAX_OPERANDS]
    cdef unsigned in_place[MAX_OPERANDS]  # for a result, a bit for each input that it may be

    def __init__(self, source):
        self.source, self.launch, self.results = source, source.launch, source.results
        for index, operand in enumerate(source.operands):
            self.slots[index], self.begin[index], self.end[index], self.in_place[index] = operand
        for index, slot in enumerate(source.scalar_slots):
            self.scalar_slots[index] = slot

    cdef int check_results(self, list views, Py_ssize_t first, tuple labels) except -1:
        cdef View out, other
        cdef Py_ssize_t i, j
        cdef int64_t distance
        for i in range(first, len(views)):
            out = views[i]
            if out is None:
                continue
            if out.readonly:
                raise ValueError(f"{labels[i]} is read-only; pass a writable array, or none")
            for j in range(i):
                other = views[j]
                if other is None:
                    continue
                distance = <int64_t>(other.ptr - out.ptr)
                if distance == 0 and self.in_place[i] >> j & 1:
                    continue
                if distance + self.begin[j] < self.end[i] and self.begin[i] < distance + self.end[j]:
                    self.source.check_overlap(i, j, distance)
        return 0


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
        # r: real, i: integer, o: an option, which is part of a plan's key
        self.kinds = b"".join(
            [{"real": b"r", "integer": b"i"}.get(s.kind, b"o") for s in contract.scalars]
        )
        self.many = contract.returns_tuple
        self.operation = operation
        self.labels = contract.labels
        return 0

    cdef list view_all(self, list arrays, object out):
        """Append the `out` arrays to `arrays`, and view them all. Absent ones stay None."""
        cdef View first = None, each
        cdef Py_ssize_t index
        if not self.many:
            arrays.append(out)
        elif out is None:
            arrays += [None] * self.outputs
        elif isinstance(out, (tuple, list)) and len(out) == self.outputs:
            arrays.extend(out)
        else:
            raise self.operation.contract.wrong_out(out)
        cdef list views = list(arrays)
        for index in range(len(arrays)):
            if index and arrays[index] is None:
                continue
            views[index] = each = view(arrays[index], self.labels[index])
            if first is None:
                first = each
            elif each.device != first.device:
                raise self.operation.contract.wrong_device(index, each.device, first.device)
        return views

    cdef bytes key(self, list views, Scalar *scalars):
        cdef int64_t words[KEY_WORDS]
        cdef const char *kinds = PyBytes_AsString(self.kinds)
        cdef View each
        cdef Py_ssize_t index, used = 1
        words[0] = (<View>views[0]).device
        for each in views:
            words[used] = -1
            used += 1
            if each is not None:
                words[used - 1] = each.code | each.ndim << 8 | (each.ptr & 15) << 16
                memcpy(words + used, each.extents, 8 * each.ndim)
                memcpy(words + used + each.ndim, each.steps, 8 * each.ndim)
                used += 2 * each.ndim
        for index in range(self.scalars):
            if kinds[index] == b"o":
                words[used] = scalars[index].integer
                used += 1
        return PyBytes_FromStringAndSize(<char *>words, 8 * used)

    cdef list values(self, Scalar *scalars):
        return [
            <object>scalars[index].real if kind == ord("r") else <object>scalars[index].integer
            for index, kind in enumerate(self.kinds)
        ]

    cdef object run(self, list arrays, Scalar *scalars, object out, object stream):
        cdef Work work = None
        cdef View each
        cdef Py_ssize_t index
        if self.labels is None:
            self.setup()
        cdef list views = self.view_all(arrays, out)
        cdef View first = views[0]
        if first.device != HOST:
            work = plan_work(devices.get(first.device), views, self.inputs, stream)
        elif stream is not None:
            results.check_stream(stream)
        for index in range(len(views)):
            each = views[index]
            if each is not None and each.ndim < 0:
                each.acquire(self.labels[index], None if work is None else work.stream)

        key = self.key(views, scalars)
        asked = request.get() if requests else None
        if asked is not None:
            if asked.explain:
                return self.operation.explain(views, self.values(scalars), asked)
            key = (key, asked)
        cdef Prepared plan = self.plans.get(key)
        if plan is None:
            plan = Prepared(self.operation.prepare(views, self.values(scalars), asked))
            if len(self.plans) >= MAX_PLANS:
                self.plans.pop(next(iter(self.plans)), None)
            self.plans[key] = plan
        plan.check_results(views, self.inputs, self.labels)

        if work is None:
            arrays = results.run_on_host(plan.source, arrays, views, self.values(scalars))
        else:
            for index in range(self.inputs, len(views)):
                if views[index] is None:
                    make_result(work, arrays, index, plan.results[index - self.inputs])
            if plan.launch is not None:
                launch(self, plan, work, scalars)
            for index in range(self.inputs, len(views)):
                if arrays[index] is None:
                    arrays[index] = results.hand_over(views[index], first)
        return tuple(arrays[self.inputs:]) if self.many else arrays[self.inputs]


cdef int make_result(Work work, list arrays, Py_ssize_t index, tuple result) except -1:
    """Allocate a result in the first array's library, or else in our own memory."""
    cdef View first = work.views[0], made
    shape, dtype, code, size = result
    array = None if first.library == OURS else results.allocate(first, shape, dtype)
    if array is None:
        made = new_view(work.device, shape, code, size, work.stream)
    else:
        made = view(array, "the result")
        if made.ptr & 15:
            raise ValueError(f"{first.library_name}'s allocator must align arrays to 16 bytes")
    arrays[index], work.views[index] = array, made
    return 0


cdef int launch(Op op, Prepared plan, Work work, Scalar *scalars) except -1:
    cdef char params[MAX_PARAMS]
    cdef const char *kinds = PyBytes_AsString(op.kinds)
    cdef View each
    cdef Py_ssize_t index
    cdef bint queued = False
    memcpy(params, PyBytes_AsString(plan.launch.params), PyBytes_Size(plan.launch.params))
    for index in range(len(work.views)):
        each = work.views[index]
        if each is not None:
            memcpy(params + plan.slots[index], &each.ptr, 8)
    for index in range(op.scalars):
        if kinds[index] != b"o":
            memcpy(params + plan.scalar_slots[index], scalars + index, 4 if kinds[index] == b"r" else 8)
    work.begin()
    try:
        plan.launch.queue(params, work.stream.ptr)
        queued = True
    finally:
        work.end(queued)
    return 0
