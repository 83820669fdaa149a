"""Record work once, then replay it with one launch."""

cimport cython
from libc.string cimport memcpy

from . import handwritten

from . cimport devices
from . cimport driver as cu
from .devices cimport Device
from .launch cimport MAX_PARAMS
from .ordering cimport Capture, Ordered, capture_of, release_captures
from .streams cimport LEGACY_HANDLE, Event, Stream, device_for, requested
from .views cimport View

watching = handwritten("runtime.watching")


@cython.no_gc_clear
cdef class Graph:
    """Work recorded inside `with graph:`, which `launch` replays on the same arrays.

    Nothing runs while it is recorded. The graph keeps its arrays alive, and reuses the memory of
    results that are dropped meanwhile. CuPy's and torch's work is recorded too, as is any other
    that is queued on its `stream`.
    """

    cdef readonly Stream stream
    cdef Device on
    cdef Capture capture
    cdef object peers, calls
    cdef cu.CUgraphExec ready
    cdef tuple views
    cdef Py_ssize_t written

    def __init__(self, stream=None, *, device=None):
        cdef Stream chosen = requested(stream)
        self.on = device_for(chosen, device)
        self.stream = Stream(device=self.on.ordinal) if stream is None else chosen
        if self.stream.ptr == <cu.CUstream>LEGACY_HANDLE:
            raise ValueError("stream is the legacy stream, which cannot be captured; make a Stream")

    def __dealloc__(self):
        if self.ready != NULL and devices.usable():
            with self.on.scope():
                cu.cuGraphExecDestroy(self.ready)
            release_captures()

    def __enter__(self):
        if self.capture is not None or self.ready != NULL:
            raise ValueError("this graph has been recorded; make a new one")
        cdef Event before = Event.__new__(Event)
        before.mark(self.on, self.stream.ptr)
        temporaries = handwritten("runtime.temporaries").Temporaries(self.on.ordinal)
        peers, pools = handwritten("runtime.peers").recording(self.stream, temporaries)
        with peers, self.on.scope():
            cu.cuStreamBeginCapture(self.stream.ptr, cu.CU_STREAM_CAPTURE_MODE_RELAXED)
            self.capture = capture_of(self.on, self.stream.ptr)
            self.peers = peers.pop_all()
        self.capture.ours, self.capture.temporaries = True, temporaries
        self.capture.kept += pools
        self.stream.before_capture = before
        self.stream.__enter__()
        return self

    def __exit__(self, kind, error, traceback):
        cdef cu.CUgraph graph = NULL
        cdef dict written = self.capture.views
        self.calls = self.capture.history.calls
        self.stream.__exit__(kind, error, traceback)
        peers, self.peers = self.peers, None
        self.stream.before_capture = self.capture = None
        with peers, self.on.scope():
            try:
                cu.cuStreamEndCapture(self.stream.ptr, &graph)
                if kind is None:
                    with nogil:
                        cu.cuGraphInstantiateWithFlags(&self.ready, graph, 0)
            except RuntimeError:
                if kind is None:  # otherwise the block's own error says more
                    raise
            finally:
                if graph != NULL:
                    cu.cuGraphDestroy(graph)
        self.views = distinct([view for view in written if not written[view]])
        self.written = len(self.views)
        self.views += distinct([view for view in written if written[view]])

    def launch(self, stream=None):
        """Queue the recorded work, ordered like an op on the arrays that our ops recorded."""
        if self.ready == NULL:
            raise ValueError("this graph holds nothing; record it with `with graph:` first")
        cdef Ordered queue = Ordered(self.on, self.views, self.written, stream)
        if watching.watchers:
            with watching.watched(self.calls), queue, nogil:
                cu.cuGraphLaunch(self.ready, queue.ptr)
        else:
            with queue, nogil:
                cu.cuGraphLaunch(self.ready, queue.ptr)


def last_nodes(size_t stream):
    """Return the nodes that a capturing stream's next work will follow, or None if unclear."""
    cdef cu.CUstreamCaptureStatus status
    cdef const cu.CUgraphNode *nodes = NULL
    cdef size_t index, count = 0
    if cu.cuStreamGetCaptureInfo(<cu.CUstream>stream, &status, NULL, NULL, &nodes, &count):
        return None
    return [<size_t>nodes[index] for index in range(count)]


def rewrite(size_t node, size_t size, size_t offset, bytes part not None):
    """Replace a part of a kernel node's one parameter, which has `size` bytes."""
    cdef cu.CUDA_KERNEL_NODE_PARAMS launch
    cdef char params[MAX_PARAMS]
    cdef void *argument = params
    cu.cuGraphKernelNodeGetParams(<cu.CUgraphNode>node, &launch)
    memcpy(params, launch.kernelParams[0], size)
    memcpy(params + offset, <const char *>part, len(part))
    launch.kernelParams = &argument
    cu.cuGraphKernelNodeSetParams(<cu.CUgraphNode>node, &launch)


cdef tuple distinct(list views):
    """Keep one view for each allocation of ours and each stream of another library."""
    cdef View view
    cdef dict kept = {}
    for view in views:
        kept[view.memory, <int>view.origin, <size_t>view.stream] = view
    return tuple(kept.values())
