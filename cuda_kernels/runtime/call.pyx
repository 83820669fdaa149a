"""One call of an op: view the arrays, find the plan, check overlaps, launch.

Everything that follows from dtypes, shapes, strides and options is checked by Python when a plan
is made. What differs between two calls with one plan is checked here, through borrowed
pointers: under the stable ABI each list access and reference count is a function call, and
together they would cost half as much again as the launch.
"""

from contextvars import ContextVar

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF, Py_XDECREF, Py_XINCREF
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from . import handwritten
from .programs import too_many

from . cimport devices
from .buffers cimport new_view
from .devices cimport Device
from .ordering cimport (
    Capture, Work, begin, capture_of, choose_stream, end, is_written, listed, recording,
)
from .plans cimport Checks, Prepared, Templates
from .programs cimport MAX_OPERANDS, Program
from .streams cimport PER_THREAD_HANDLE, Stream
from .turns cimport make_way, traffic
from .views cimport HOST, JAX, MAX_DIMS, NUMBER, OURS, Holder, View, view, view_number
from .workspaces cimport queue_with_workspaces

cdef enum:
    KEY_WORDS = MAX_OPERANDS * (1 + 2 * MAX_DIMS) + MAX_SCALARS + 1

cdef uint64_t MIXER = 0x9E3779B97F4A7C15ULL
MAX_PLANS = 4096  # for each op
finders = {}  # for each module of wrappers, what finds an op by its name; see dispatch/registry.py

# What `explain`, `force` or `fuse` asks of the calls inside it. It is read only while one is on.
cdef object request = ContextVar("cuda_kernels.request", default=None)
cdef Py_ssize_t requests = 0
cdef bint watched = False  # see watching.py

# That module and that class, once a call has needed them.
cdef object results = None, DeviceArray = None


cdef object active_request():
    return request.get() if requests else None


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


def set_watched(bint on):
    global watched
    watched = on


cdef class Op:
    """The runtime half of an op, with its cache of plans."""

    def __init__(self, operation):
        self.operation = operation
        self.plans, self.keys, self.templates = {}, [], {}

    cdef int setup(self) except -1:
        global results, DeviceArray
        results = handwritten("runtime.results")
        DeviceArray = handwritten("runtime.array").DeviceArray
        operation = self.operation
        if isinstance(operation, tuple):
            name, module = operation
            operation = finders[module](name)
        self.inputs, self.scalars = len(operation.input_names), len(operation.scalars)
        if self.inputs >= MAX_OPERANDS or self.scalars > MAX_SCALARS:
            raise too_many(operation.name)
        for index, scalar in enumerate(operation.scalars):
            self.kinds[index] = ord("o" if scalar.is_option else scalar.kind[0])
        self.operation, self.numbers, self.exact = operation, operation.numbers, operation.exact
        self.changed, self.generators = operation.changed, operation.generators
        self.tuple_labels = operation.labels(True, MAX_OPERANDS)
        self.labels = operation.labels(False, 1)
        return 0

    cdef list values(self, Scalar *scalars):
        return [
            <object>scalars[index].real if self.kinds[index] == b"r" else
            <object>scalars[index].integer
            for index in range(self.scalars)
        ]

    cdef object find(self, Call *call, object asked):
        cdef uint64_t words[KEY_WORDS]
        cdef uint64_t mixed = 0
        cdef Py_ssize_t index, count = write_key(self, call, words)
        for index in range(count):
            mixed = (mixed + words[index]) * MIXER
        cdef PyObject **recent = self.recent + (mixed >> 32) % RECENT_PLANS
        if asked is None and recent[0] != NULL and (<Prepared>recent[0]).key_size == 8 * count:
            if memcmp((<Prepared>recent[0]).key_data, words, 8 * count) == 0:
                return <object>recent[0]

        key = PyBytes_FromStringAndSize(<char *>words, 8 * count)
        plan = self.plans.get((key, asked))
        if plan is None:
            plan = prepare(self, call, key, asked)
            if self.plans.setdefault((key, asked), plan) is plan:
                self.keep((key, asked))
        elif asked is None:
            recent[0] = <PyObject *>plan
        return plan

    cdef int keep(self, tuple key) except -1:
        """Evict at random. By age, a cycle of one plan too many would lose each before its turn."""
        if len(self.keys) < MAX_PLANS:
            self.keys.append(key)
            return 0
        self.evictions += 1
        cdef Py_ssize_t index = (self.evictions * MIXER >> 32) % len(self.keys)
        key, self.keys[index] = self.keys[index], key
        evicted = self.plans.pop(key, None)  # alive until no borrowed pointer to it is left
        memset(self.recent, 0, sizeof(self.recent))
        return evicted is not None

    cdef object run(self, PyObject **inputs, Scalar *scalars, object out, object stream):
        cdef PyObject *views[MAX_OPERANDS]
        cdef Call call
        cdef Py_ssize_t index
        if self.labels is None:
            self.setup()
        asked = request.get() if requests else None
        if asked is not None and asked.tracer is not None:
            arrays = [<object>inputs[index] for index in range(self.inputs)]
            passes_out = out is not None or stream is not None
            return asked.tracer.record(self.operation, arrays, self.values(scalars), passes_out)

        if traffic.launching:
            make_way()
        call.work.views, call.work.count, call.work.written = views, 0, self.inputs
        call.work.changed = self.changed
        call.inputs, call.scalars, call.first = inputs, scalars, -1
        call.many = not is_ours(out) and isinstance(out, (tuple, list))
        try:
            for index in range(self.inputs):
                add_view(self, &call, <object>inputs[index])
            if call.first < 0:
                raise TypeError(f"{self.labels[0]} must be an array, as no other argument is")
            if call.many:
                out = tuple(out)
                if self.inputs + len(<tuple>out) > MAX_OPERANDS:
                    raise too_many(self.operation.name)
                for each in <tuple>out:
                    add_view(self, &call, each)
            else:
                add_view(self, &call, out)
            call.passed = call.work.count
            return execute(self, &call, out, stream, asked)
        finally:
            for index in range(call.work.count):
                Py_XDECREF(views[index])


cdef inline tuple labels(Op op, Call *call):
    return op.tuple_labels if call.many else op.labels


cdef inline int add_view(Op op, Call *call, object array) except -1:
    cdef Py_ssize_t index = call.work.count
    call.work.views[index] = NULL
    call.work.count += 1
    if op.generators >> index & 1 and call.first >= 0:
        array = results.state_of(array, call.device, op.labels[index])
    if array is None:
        return 0
    cdef PyObject *each
    if is_ours(array):
        each = <PyObject *>(<Holder>array)._view
        Py_XINCREF(each)
    else:
        made = view_number(array, op.exact >> index & 1) if op.numbers >> index & 1 else None
        if made is None:
            made = view(array, labels(op, call), index)
        each = <PyObject *>made
        Py_XINCREF(each)
    call.work.views[index] = each
    if (<View>each).library == NUMBER:
        return 0
    if call.first < 0:
        call.first, call.device = index, (<View>each).device
    elif (<View>each).device != call.device:
        raise results.wrong_device(
            labels(op, call)[index], (<View>each).device, op.labels[call.first], call.device
        )
    return 0


cdef inline bint is_ours(object array) noexcept:
    return type(array) is DeviceArray and (<Holder>array)._view is not None


cdef tuple described(Op op, Call *call):
    return call.device, listed(&call.work)[:call.passed], call.many, op.values(call.scalars)


cdef Prepared prepare(Op op, Call *call, bytes key, object asked):
    """Make a plan from a template, or else in Python, which may then give a template."""
    cdef int64_t fixed[KEY_WORDS]
    cdef int64_t variables[KEY_WORDS]
    cdef Py_ssize_t index, sizes, at = 1, count = 0
    memcpy(fixed, <const char *>key, len(key))
    for index in range(call.work.count):
        at += 1
        if call.work.views[index] != NULL and (<View>call.work.views[index]).library != NUMBER:
            sizes = 2 * (<View>call.work.views[index]).ndim
            memcpy(variables + count, fixed + at, 8 * sizes)
            memset(fixed + at, 0, 8 * sizes)
            at, count = at + sizes, count + sizes
    kind = PyBytes_FromStringAndSize(<char *>fixed, len(key)), asked
    cdef Templates templates = op.templates.get(kind)
    if templates is None:
        if len(op.templates) >= MAX_PLANS:
            op.templates.clear()
        templates = op.templates[kind] = Templates()
    cdef Prepared plan = templates.find(variables, count, key)
    if plan is None:
        arguments = described(op, call)
        plan = Prepared(op.operation.prepare(*arguments, asked), key)
        if plan.program is not None and templates.wants_trace():
            templates.add(plan, op.operation.trace(plan.source, *arguments[1:]))
    return plan


cdef Py_ssize_t write_key(Op op, Call *call, uint64_t *words) noexcept:
    """Write all that a plan depends on, and return the number of words."""
    cdef PyObject *each
    cdef Py_ssize_t index, axis, used = 1
    words[0] = 2 * call.device + call.many
    for index in range(call.work.count):
        each = call.work.views[index]
        words[used] = <uint64_t>(-1 if each == NULL else -2 - (<View>each).code)
        used += 1
        if each != NULL and (<View>each).library != NUMBER:
            words[used - 1] = (<View>each).code | (<View>each).ndim << 8
            words[used - 1] |= ((<View>each).ptr & 15) << 16
            for axis in range((<View>each).ndim):
                words[used] = (<View>each).extents[axis]
                words[used + 1] = (<View>each).steps[axis]
                used += 2
    for index in range(op.scalars):
        if op.kinds[index] == b"o":
            words[used] = call.scalars[index].integer
            used += 1
    return used


cdef object execute(Op op, Call *call, object out, object stream, object asked):
    cdef Work *work = &call.work
    cdef Stream chosen = None
    cdef Py_ssize_t index
    cdef bint complete = True
    if call.device != HOST:
        chosen = choose_stream(work, devices.get(call.device), stream)
    elif stream is not None:
        results.check_stream(stream)
    for index in range(work.count):
        if work.views[index] == NULL:
            complete &= index < work.written
        elif (<View>work.views[index]).ndim < 0:
            (<View>work.views[index]).acquire(labels(op, call)[index], chosen)

    if asked is not None and asked.explain:
        return op.operation.explain(*described(op, call), asked)
    cdef Prepared plan = <Prepared>op.find(call, asked)
    cdef list outs
    if plan.updates is not None:
        outs = add_updates(op, call, plan, out)
    check_values(op, plan, call)
    if plan.updates is None:
        if chosen is not None and complete:
            launch(op, call, plan)
            return out
        outs = list(out) if call.many else [out] * len(plan.results)

    cdef View first = <View>work.views[call.first]
    while work.count < plan.checks.count:
        add_view(op, call, None)
    for index, result in enumerate(plan.results):
        if type(result) is int:
            outs[index] = <object>call.inputs[<Py_ssize_t>result]
        elif outs[index] is None and chosen is not None:
            outs[index] = make_result(work, first, op.inputs + index, result)
    if chosen is None:
        with handwritten("runtime.watching").watched(note(op, call, plan) if watched else None):
            results.run_on_host(plan.source, first, listed(work), op.values(call.scalars), outs)
    else:
        launch(op, call, plan)
        for index in range(len(outs)):
            if outs[index] is None:
                outs[index] = results.hand_over(<View>work.views[op.inputs + index], first)
    if plan.updates is not None:
        del outs[-len(plan.updates):]
    return tuple(outs) if plan.checks.many else outs[0] if outs else None


cdef list add_updates(Op op, Call *call, Prepared plan, object out):
    """Make the inputs that a fused function changes the `out` of its last results; return all outs.

    JAX's arrays never change, so what would go to one goes to a result that is dropped.
    """
    cdef Py_ssize_t index, returned = len(plan.results) - len(plan.updates)
    cdef list outs = list(out) if call.many else [out] * returned
    cdef View each
    call.work.count = min(call.work.count, op.inputs + returned)
    while call.work.count < op.inputs + returned:
        add_view(op, call, None)
    for index in plan.updates:
        each = <View>call.work.views[index]
        add_view(op, call, None)
        outs.append(None if each.origin == JAX else <object>call.inputs[index])
        if each.origin == JAX:
            continue
        if each.readonly:
            raise ValueError(f"{op.labels[index]} is read-only, but the function changes it")
        Py_INCREF(each)
        call.work.views[call.work.count - 1] = <PyObject *>each
    return outs


cdef int check_values(Op op, Prepared plan, Call *call) except -1:
    """Check what a plan does not fix: numbers, and where the results lie."""
    cdef Work *work = &call.work
    cdef Checks *checks = &plan.checks
    cdef Py_ssize_t i, j
    cdef int64_t distance
    cdef bint doubtful = checks.warns
    for i in range(checks.idle_count):
        doubtful |= call.scalars[checks.idle[i]].real != checks.defaults[i]
    if doubtful:
        plan.source.call.review(op.values(call.scalars))
    if plan.bounds is not None:
        for i, bound in plan.bounds:
            bound.check(labels(op, call)[i], (<View>work.views[i]).number)
    for i in range(0 if work.changed else work.written, work.count):
        if work.views[i] == NULL or not is_written(work, i):
            continue
        if i >= work.written and checks.stand_ins[i] >= 0:
            if (<View>work.views[i]).ptr != (<View>work.views[checks.stand_ins[i]]).ptr:
                name = op.operation.input_names[checks.stand_ins[i]]
                raise ValueError(f"{labels(op, call)[i]} must be None or {name} itself")
            continue
        if (<View>work.views[i]).readonly:
            raise ValueError(
                f"{labels(op, call)[i]} is read-only, or exports only a copy of itself; "
                "pass a writable array"
            )
        for j in range(max(i, work.written)):
            if work.views[j] == NULL or j == i:
                continue
            distance = <int64_t>((<View>work.views[j]).ptr - (<View>work.views[i]).ptr)
            if distance == 0 and checks.in_place[i] >> j & 1:
                continue
            if checks.low[i] - checks.high[j] < distance < checks.high[i] - checks.low[j]:
                if plan.borrowed:
                    plan.source = op.operation.checked(*described(op, call)[1:])
                    plan.borrowed = False
                plan.source.check_overlap(i, j, distance)
    return 0


cdef object make_result(Work *work, View first, Py_ssize_t index, tuple result):
    """Allocate a result in the first array's library, or else in our memory and return None."""
    cdef View made
    cdef Stream stream = <Stream>work.stream
    shape, dtype, code, size = result
    # Which stream the per-thread handle means is known only under the device's context.
    if size and (<size_t>stream.ptr == PER_THREAD_HANDLE or recording(stream.ptr)):
        array = temporary(work, first, result)
    else:
        array = None if first.library == OURS else results.allocate(first, shape, dtype)
    if array is None:
        made = new_view(<Device>work.device, shape, code, size, stream)
    elif type(array) is View:
        made, array = array, None
    else:
        made = view(array, ("the result",), 0)
        if made.ptr & 15:
            raise ValueError(f"{first.library_name}'s allocator must align arrays to 16 bytes")
    Py_INCREF(made)
    work.views[index] = <PyObject *>made
    return array


cdef object temporary(Work *work, View first, tuple result):
    """A result in a capture: another library's array, a view of our memory, or else None."""
    cdef Device device = <Device>work.device
    cdef Stream stream = <Stream>work.stream
    cdef View made
    shape, dtype, _, size = result
    with device.scope():
        capture = capture_of(device, stream.ptr)
        if capture is None:
            return results.allocate(first, shape, dtype)
        with capture.temporaries.lending(first.library_name):
            array = results.allocate(first, shape, dtype)
        if array is not None:
            return array
        lease = capture.temporaries.ours(size, stream)
    made = lease.block.derive(0, dtype, shape, None)
    made.owner = lease
    return made


cdef object note(Op op, Call *call, Prepared plan):
    """Describe a call for a graph's history, or for a watcher."""
    cdef Py_ssize_t index, count = min(call.work.count, plan.checks.count)
    ranges = [(plan.checks.low[index], plan.checks.high[index]) for index in range(count)]
    return handwritten("runtime.queued").Queued.of(
        plan.source, call.device, listed(&call.work), call.passed, call.many,
        op.values(call.scalars), ranges, [is_written(&call.work, index) for index in range(count)],
        [] if plan.program is None else plan.program.kernels(),
    )


cdef inline int launch(Op op, Call *call, Prepared plan) except -1:
    cdef Work *work = &call.work
    cdef bint queued = False
    if plan.program is None:
        return 0
    begin(work)
    traffic.launching += 1
    traffic.launches += 1
    try:
        queued = plan.program.later is not None  # after an error, its earlier launches may be
        if work.capture == NULL and not watched:
            queue(plan.program, work, call.scalars)
        else:
            queue_noted(note(op, call, plan), plan.program, work, call.scalars)
        queued = True
    finally:
        traffic.launching -= 1
        end(work, queued)
    return 0


cdef int queue_noted(object noted, Program program, Work *work, Scalar *scalars) except -1:
    if work.capture == NULL:
        block = handwritten("runtime.watching").watched(noted)
    else:
        block = (<Capture>work.capture).history.adding(noted, <size_t>(<Stream>work.stream).ptr)
    with block:
        queue(program, work, scalars)
    return 0


cdef inline int queue(Program program, Work *work, Scalar *scalars) except -1:
    cdef size_t arrays[MAX_OPERANDS]
    cdef Py_ssize_t index
    for index in range(program.arrays):
        arrays[index] = 0 if work.views[index] == NULL else (<View>work.views[index]).ptr
    if program.workspaces:
        return queue_with_workspaces(program, work, arrays, scalars)
    return program.queue(arrays, scalars, 0, 0, (<Stream>work.stream).ptr)
