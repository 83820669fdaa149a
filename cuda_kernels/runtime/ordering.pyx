"""Order one piece of device work among the other work on its arrays, and keep them alive."""

from . cimport driver as cu
from .memory cimport Uses, hold
from .streams cimport LEGACY_HANDLE, borrow, capturing, check_device, legacy, order, requested
from .views cimport CUPY, DLPACK, INTERFACE, JAX, View

cdef dict captures = {}  # by the driver's id, until their graphs are gone


cdef class Capture:
    """The arrays that a graph uses. They live as long as it or any launch of it does."""

    def __cinit__(self):
        self.uses = {}  # for each Memory, its Uses within the graph
        self.views = {}  # whether each View is written


cdef void on_graph_destroyed(void *released) noexcept nogil:
    # The driver's own thread runs this, and may call neither CUDA nor Python.
    (<int *>released)[0] = 1


cdef Capture capture_of(cu.CUstream stream):
    """Return the capture that `stream` is part of, if any."""
    cdef cu.CUstreamCaptureStatus status = cu.CU_STREAM_CAPTURE_STATUS_NONE
    cdef cu.cuuint64_t number = 0
    cdef cu.CUgraph graph = NULL
    cdef cu.CUuserObject token = NULL
    cu.cuStreamGetCaptureInfo(stream, &status, &number, &graph)
    if status != cu.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return None
    cdef Capture capture = captures.get(number)
    if capture is None:
        release_captures()
        capture = captures[number] = Capture.__new__(Capture)
        cu.cuUserObjectCreate(
            &token, &capture.released, on_graph_destroyed, 1, cu.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        )
        cu.cuGraphRetainUserObject(graph, token, 1, cu.CU_GRAPH_USER_OBJECT_MOVE)
    return capture


cpdef int release_captures() except -1:
    """Let go of the arrays of graphs that have been destroyed."""
    cdef Capture capture
    if captures:
        for number, capture in list(captures.items()):
            if capture.released:
                captures.pop(number, None)
    return 0


cdef class Work:
    """Whatever is queued on `stream` between `begin` and `end`.

    Another library's stream, a home, is ordered both before and after it. Our own memory knows
    which streams it needs.
    """

    cdef int find_homes(self) except -1:
        cdef View view
        cdef cu.CUstream home
        cdef bint asked_cupy = False
        cdef int known
        for view in self.views:
            if view is None or view.memory is not None or (view.origin == CUPY and asked_cupy):
                continue
            asked_cupy |= view.origin == CUPY
            home = view.home()
            for known in range(self.home_count):
                if self.homes[known] == home:
                    home = NULL
            if home != NULL:
                if self.home_count == MAX_HOMES:
                    raise ValueError(f"the arrays are on more than {<int>MAX_HOMES} streams")
                self.homes[self.home_count] = home
                self.home_count += 1
        return 0

    cdef int begin(self) except -1:
        cdef View view
        cdef Py_ssize_t index
        cdef cu.CUstream stream = self.stream.ptr
        cdef int home, kept = 0
        self.pushed = self.device.enter()
        try:
            # A graph cannot wait for a stream outside it. A capturing home draws `stream` in.
            for home in range(self.home_count):
                if self.homes[home] != stream and (
                    recording(self.homes[home]) or not recording(stream)
                ):
                    order(self.homes[home], stream)
                    self.homes[kept] = self.homes[home]
                    kept += 1
            self.home_count = kept
            if recording(stream):
                self.capture = capture_of(stream)
            for index in range(len(self.views)):
                view = self.views[index]
                if view is not None and view.memory is not None:
                    uses_of(view, self.capture).before(self.stream, index >= self.written)
        except BaseException:
            self.device.leave(self.pushed)
            raise
        return 0

    cdef int end(self, bint queued) except -1:
        cdef View view
        cdef Py_ssize_t index
        cdef int home
        cdef bint writes, unordered = False
        try:
            if not queued:
                return 0
            for home in range(self.home_count):
                order(self.stream.ptr, self.homes[home])
            for index in range(len(self.views)):
                view = self.views[index]
                if view is None:
                    continue
                writes = index >= self.written
                if view.memory is not None:
                    uses_of(view, self.capture).after(self.stream, writes)
                if self.capture is not None:
                    self.capture.views[view] = writes or self.capture.views.get(view, False)
                # These producers may reuse dropped memory without waiting for any stream.
                unordered |= view.origin in (JAX, DLPACK, INTERFACE)
            if unordered and self.capture is None:
                hold(self.device, self.stream, self.views)
        finally:
            self.device.leave(self.pushed)
        return 0


cdef inline bint recording(cu.CUstream stream) except -1:
    return stream != <cu.CUstream>LEGACY_HANDLE and capturing(stream)


cdef inline Uses uses_of(View view, Capture capture):
    if capture is None:
        return view.memory
    if view.memory not in capture.uses:
        capture.uses[view.memory] = Uses()
        view.memory.in_foreign_graph |= not capture.ours
    return capture.uses[view.memory]


cdef Work plan_work(Device device, list views, Py_ssize_t written, object stream):
    """Choose the stream: the argument, the enclosing block's, the arrays', or the legacy one."""
    cdef Work work = Work.__new__(Work)
    work.device, work.views, work.written = device, views, written
    work.find_homes()
    work.stream = requested(stream)
    if work.stream is not None:
        check_device(work.stream, device)
    elif work.home_count:
        work.stream = borrow(<size_t>work.homes[0], None)
    else:
        work.stream = legacy()
    return work
