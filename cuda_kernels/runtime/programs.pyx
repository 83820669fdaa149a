"""A plan that is loaded on a GPU. All arguments are packed here, for plain calls and for XLA."""

from libc.string cimport memcpy

from . cimport driver as cu
from .launch cimport MAX_PARAMS

cdef size_t WORKSPACE_ALIGNMENT = 256


cdef class Step:
    """A launch, and what each call fills into its parameter."""

    def __init__(self, Launch kernel not None, fields, dict sources):
        cdef Filling *filling
        self.kernel = kernel
        for self.count, (slot, name) in enumerate(fields, 1):
            filling = self.fillings + self.count - 1
            filling.slot = slot
            filling.source, filling.index = sources[name]


cdef class Program:
    """Launches that lack only a call's addresses and scalars.

    `fields` has, for each launch, the offsets to fill and the names of what goes there. The
    workspaces lie in two blocks: one of `counters` bytes, which are zero between calls, and one of
    `scratch` bytes, whose first `cleared` are set to zero in each call.
    """

    def __init__(self, launches, fields, contract, workspaces):
        cdef size_t size
        self.name = f"{contract.family.name}.{contract.name}"
        self.arrays, self.workspaces = len(contract.operands), len(workspaces)
        if self.arrays > MAX_OPERANDS or len(contract.scalars) > MAX_SCALARS:
            raise too_many(contract.name)
        if self.workspaces > MAX_WORKSPACES:
            raise ValueError(f"{contract.name}: a plan may have {<int>MAX_WORKSPACES} workspaces")
        sources = {each.name: (ARRAY, index) for index, each in enumerate(contract.operands)}
        for index, each in enumerate(contract.scalars):
            sources[each.name] = REAL if each.kind == "real" else INTEGER, index
        for each in sorted(workspaces, key=lambda one: one.kind != "cleared"):
            size = each.size + -each.size % WORKSPACE_ALIGNMENT
            if each.kind == "counters":
                sources[each.name] = COUNTERS, self.counters
                self.counters += size
            else:
                sources[each.name] = SCRATCH, self.scratch
                self.scratch += size
                self.cleared += size if each.kind == "cleared" else 0
        steps = [Step(kernel, own, sources) for kernel, own in zip(launches, fields)]
        self.first, self.later = steps[0], tuple(steps[1:]) or None

    cdef int queue(
        self, size_t *arrays, Scalar *scalars, size_t counters, size_t scratch, cu.CUstream stream
    ) except -1:
        """`counters` and `scratch` are the blocks' addresses. The context must be current."""
        if self.cleared:
            with nogil:
                cu.cuMemsetD8Async(scratch, 0, self.cleared, stream)
        launch(self.first, arrays, scalars, counters, scratch, stream)
        if self.later is not None:
            for each in self.later:
                launch(<Step>each, arrays, scalars, counters, scratch, stream)
        return 0


cdef inline int launch(
    Step step, size_t *arrays, Scalar *scalars, size_t counters, size_t scratch, cu.CUstream stream
) except -1:
    cdef char params[MAX_PARAMS]
    cdef Filling *each
    cdef size_t address
    cdef int index
    memcpy(params, step.kernel.params_data, step.kernel.params_size)
    for index in range(step.count):
        each = step.fillings + index
        if each.source == ARRAY:
            memcpy(params + each.slot, arrays + each.index, 8)
        elif each.source == REAL:
            memcpy(params + each.slot, scalars + each.index, 4)
        elif each.source == INTEGER:
            memcpy(params + each.slot, scalars + each.index, 8)
        else:
            address = (counters if each.source == COUNTERS else scratch) + each.index
            memcpy(params + each.slot, &address, 8)
    if step.kernel.map_count:
        step.kernel.write_maps(params)
    return step.kernel.queue(params, stream)


def too_many(op):
    return ValueError(
        f"{op} has too many arguments; a kernel takes {<int>MAX_OPERANDS} arrays, "
        f"results included, and {<int>MAX_SCALARS} scalars"
    )
