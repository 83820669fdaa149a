"""Order one piece of device work among the other work on its arrays, and keep them alive.

Another library's stream, a home, is ordered both before and after the work. Our own memory knows
which streams it needs.
"""

import _thread

from libc.stdlib cimport free, malloc

from . import handwritten

from . cimport driver as cu
from . cimport reaper
from .memory cimport Memory, Uses, hold
from .streams cimport LEGACY_HANDLE, borrow, capturing, check_device, legacy, order, requested
from .views cimport CUPY, DLPACK, INTERFACE, JAX, OURS, TORCH, View

cdef dict captures = {}  # by the driver's id, until their graphs are gone
cdef volatile int any_released = 0
# Held from waiting for contended memory to noting its use, since a launch releases the GIL.
cdef object contention = _thread.RLock()


cdef class Capture:
    """The arrays that a graph uses. They live as long as it or any launch of it does."""

    def __cinit__(self):
        self.uses = {}  # for each Memory, its Uses within the graph
        self.views = {}  # whether each View is written
        self.workspaces = {}
        self.kept = []  # other memory that its kernels use
        self.history = handwritten("runtime.lookahead").History()


cdef void on_graph_destroyed(void *released) noexcept nogil:
    # The driver's own thread runs this, and may call neither CUDA nor Python.
    global any_released
    (<volatile int *>released)[0] = 1
    any_released = 1
    reaper.wake()


cdef Capture capture_of(Device device, cu.CUstream stream):
    """Return the capture that `stream` is part of, if any."""
    cdef cu.CUstreamCaptureStatus status = cu.CU_STREAM_CAPTURE_STATUS_NONE
    cdef cu.cuuint64_t number = 0
    cdef cu.CUgraph graph = NULL
    cdef cu.CUuserObject token = NULL
    cu.cuStreamGetCaptureInfo(stream, &status, &number, &graph, NULL, NULL)
    if status != cu.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return None
    cdef Capture capture = captures.get(number)
    if capture is None:
        release_captures()
        capture = captures[number] = Capture.__new__(Capture)
        capture.device = device
        capture.temporaries = handwritten("runtime.temporaries").Temporaries(device.ordinal)
        reaper.start()
        cu.cuUserObjectCreate(
            &token, &capture.released, on_graph_destroyed, 1, cu.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        )
        cu.cuGraphRetainUserObject(graph, token, 1, cu.CU_GRAPH_USER_OBJECT_MOVE)
    return capture


cpdef int release_captures() except -1:
    """Let go of the arrays of graphs that have been destroyed."""
    global any_released
    cdef Capture capture
    if any_released:
        any_released = 0
        for number, capture in list(captures.items()):
            if capture.released and captures.pop(number, None) is not None:
                with capture.device.scope():  # so that freeing ends no capture in progress
                    capture.uses = capture.views = capture.workspaces = capture.kept = None
                    capture.temporaries = capture.history = None
    return 0


reaper.add_chore(release_captures)


cdef Stream choose_stream(Work *work, Device device, object stream):
    """Take the argument, else the enclosing block's stream, the arrays' or the legacy one.

    The caller has set the views, and keeps the result alive until `end`.
    """
    cdef PyObject *view
    cdef bint asked_cupy = False
    cdef Py_ssize_t index
    work.device, work.capture, work.home_count = <PyObject *>device, NULL, 0
    for index in range(work.count):
        view = work.views[index]
        if view == NULL or (<View>view).memory is not None:
            continue
        if (<View>view).origin != CUPY or not asked_cupy:
            asked_cupy |= (<View>view).origin == CUPY
            add_home(work, (<View>view).home())

    cdef Stream chosen = requested(stream)
    if chosen is not None:
        check_device(chosen, device)
    else:
        chosen = borrow(<size_t>work.homes[0], None) if work.home_count else legacy()
    work.stream = <PyObject *>chosen
    return chosen


cdef int add_home(Work *work, cu.CUstream home) except -1:
    cdef int known
    for known in range(work.home_count):
        if work.homes[known] == home:
            return 0
    if work.home_count == MAX_HOMES:
        raise ValueError(f"the arrays are on more than {<int>MAX_HOMES} streams")
    work.homes[work.home_count] = home
    work.home_count += home != NULL
    return 0


cdef int begin(Work *work) except -1:
    """Enter the device, and make the stream wait for earlier work on the arrays."""
    work.pushed, work.locked = (<Device>work.device).enter(), False
    cdef bint waited = False
    try:  # `except` would save the thread's exception in each call
        wait_for_arrays(work)
        waited = True
    finally:
        if not waited:
            leave(work)
    return 0


cdef inline int leave(Work *work) except -1:
    if work.locked:
        contention.release()
    return (<Device>work.device).leave(work.pushed)


cdef int wait_for_arrays(Work *work) except -1:
    cdef cu.CUstream home, stream = (<Stream>work.stream).ptr
    cdef Py_ssize_t index
    cdef int kept = 0
    for index in range(work.home_count):
        home = work.homes[index]
        # A graph cannot wait for a stream outside it. A capturing home draws `stream` in.
        if home != stream and (recording(home) or not recording(stream)):
            order(home, stream)
            work.homes[kept] = home
            kept += 1
    work.home_count = kept
    if recording(stream):
        capture = capture_of(<Device>work.device, stream)
        work.capture = NULL if capture is None else <PyObject *>capture
    for index in range(work.count):
        if needs_tracking(work, index):
            if (<View>work.views[index]).memory.contended and not work.locked:
                work.locked = contention.acquire()
            uses_of(work, index).before(<Stream>work.stream, is_written(work, index))
    return 0


cdef int end(Work *work, bint queued) except -1:
    """Make later work on the arrays wait for the stream, and leave the device."""
    try:
        if queued:
            note_arrays(work)
    finally:
        leave(work)
    return 0


cdef int note_arrays(Work *work) except -1:
    cdef PyObject *view
    cdef Py_ssize_t index
    cdef bint unordered = False
    for index in range(work.home_count):
        order((<Stream>work.stream).ptr, work.homes[index])
    for index in range(work.count):
        view = work.views[index]
        if view == NULL:
            continue
        if needs_tracking(work, index):
            uses_of(work, index).after(<Stream>work.stream, is_written(work, index))
        if work.capture != NULL:
            keep(<Capture>work.capture, <View>view, is_written(work, index))
        # These producers may reuse dropped memory without waiting for any stream.
        unordered |= (<View>view).origin in (JAX, DLPACK, INTERFACE)
    if unordered and work.capture == NULL:
        hold(<Device>work.device, <Stream>work.stream, listed(work))
    return 0


cdef int keep(Capture capture, View view, bint written) except -1:
    """A temporary is kept without its owner, so that its memory is reused once that is dropped."""
    if view.owner is not None and view.origin in (OURS, CUPY, TORCH):
        if capture.temporaries.has(view.ptr, view.origin == TORCH):
            view = view.clone()
            view.owner = None
    capture.views[view] = written or capture.views.get(view, False)
    return 0


cdef list listed(Work *work):
    return [None if work.views[i] == NULL else <View>work.views[i] for i in range(work.count)]


cdef bint recording(cu.CUstream stream) except -1:
    return stream != <cu.CUstream>LEGACY_HANDLE and capturing(stream)


cdef inline bint needs_tracking(Work *work, Py_ssize_t index) noexcept:
    """Whether a view is of our memory, and the work may not be alone with it on one stream."""
    cdef PyObject *view = work.views[index]
    return view != NULL and (<View>view).memory is not None and (
        work.capture != NULL or (<View>view).memory.only != (<Stream>work.stream).ptr
    )


cdef Uses uses_of(Work *work, Py_ssize_t index):
    cdef Memory memory = (<View>work.views[index]).memory
    if work.capture == NULL:
        return memory
    cdef Capture capture = <Capture>work.capture
    if memory not in capture.uses:
        capture.uses[memory] = Uses()
        memory.in_foreign_graph |= not capture.ours
    return capture.uses[memory]


cdef class Ordered:
    """A block whose driver calls on the stream `ptr` are ordered like an op on `views`."""

    def __cinit__(self, Device device, tuple views, Py_ssize_t written, stream):
        self.views = views
        self.work.views = <PyObject **>malloc(sizeof(PyObject *) * (len(views) + 1))
        if self.work.views == NULL:
            raise MemoryError
        for index, view in enumerate(views):
            self.work.views[index] = <PyObject *>view
        self.work.count, self.work.written = len(views), written
        self.stream = choose_stream(&self.work, device, stream)
        self.ptr = self.stream.ptr

    def __dealloc__(self):
        free(self.work.views)

    def __enter__(self):
        begin(&self.work)

    def __exit__(self, kind, error, traceback):
        end(&self.work, kind is None)
