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
        for self.count, (slot, name, shift) in enumerate(fields, 1):
            filling = self.fillings + self.count - 1
            filling.slot, filling.shift = slot, shift
            filling.source, filling.index = sources[name]

    cdef Step clone(self):
        cdef Step made = Step.__new__(Step)
        made.kernel, made.count = self.kernel.clone(), self.count
        memcpy(made.fillings, self.fillings, self.count * sizeof(Filling))
        return made


cdef class Program:
    """Launches that lack only a call's addresses and scalars.

    `fields` has, for each launch, the offsets to fill, the names of what goes there, and the bytes
    to add to its address. The workspaces lie in two blocks: one of `counters` bytes, which are zero
    between calls, and one of `scratch` bytes, whose first `cleared` are set to zero in each call.
    """

    def __init__(self, launches, fields, contract, workspaces):
        self.name = f"{contract.family.name}.{contract.name}"
        self.arrays, self.workspaces = len(contract.operands), len(workspaces)
        if self.arrays > MAX_OPERANDS or len(contract.scalars) > MAX_SCALARS:
            raise too_many(contract.name)
        if self.workspaces > MAX_WORKSPACES:
            raise ValueError(f"{contract.name}: a plan may have {<int>MAX_WORKSPACES} workspaces")
        sources = {each.name: (ARRAY, index) for index, each in enumerate(contract.operands)}
        for index, each in enumerate(contract.scalars):
            sources[each.name] = REAL if each.kind == "real" else INTEGER, index
        kinds = {"counters": COUNTERS, "cleared": CLEARED, "scratch": SCRATCH}
        for index, each in enumerate(workspaces):
            self.spaces[<int>index] = Space(kinds[each.kind], each.size, 0)
            sources[each.name] = kinds[each.kind], index
        self.lay_out()
        steps = [Step(kernel, own, sources) for kernel, own in zip(launches, fields)]
        self.first, self.later = steps[0], tuple(steps[1:]) or None

    cdef void lay_out(self) noexcept:
        cdef size_t *block
        cdef Space *each
        cdef int kind, index
        self.counters = self.scratch = 0
        for kind in range(COUNTERS, SCRATCH + 1):
            block = &self.counters if kind == COUNTERS else &self.scratch
            self.cleared = self.scratch
            for index in range(self.workspaces):
                each = self.spaces + index
                if each.kind == kind:
                    each.offset = block[0]
                    block[0] += each.size + -each.size % WORKSPACE_ALIGNMENT

    cdef Program clone(self):
        """A copy whose launches and workspaces may be changed; `lay_out` must follow."""
        cdef Program made = Program.__new__(Program)
        made.first, made.name, made.arrays = self.first.clone(), self.name, self.arrays
        if self.later is not None:
            made.later = tuple([(<Step>each).clone() for each in self.later])
        made.workspaces = self.workspaces
        memcpy(made.spaces, self.spaces, sizeof(self.spaces))
        return made

    cdef list kernels(self):
        """The symbol and the blocks of each launch."""
        cdef Step each
        return [
            (each.kernel.symbol, each.kernel.config.gridDimX)
            for each in (self.first, *(self.later or ()))
        ]

    cdef int queue(
        self, size_t *arrays, Scalar *scalars, size_t counters, size_t scratch, cu.CUstream stream
    ) except -1:
        """`counters` and `scratch` are the blocks' addresses. The context must be current."""
        if self.cleared:
            with nogil:
                cu.cuMemsetD8Async(scratch, 0, self.cleared, stream)
        launch(self.first, self.spaces, arrays, scalars, counters, scratch, stream)
        if self.later is not None:
            for each in self.later:
                launch(<Step>each, self.spaces, arrays, scalars, counters, scratch, stream)
        return 0


cdef inline int launch(
    Step step, Space *spaces, size_t *arrays, Scalar *scalars, size_t counters, size_t scratch,
    cu.CUstream stream,
) except -1:
    cdef char params[MAX_PARAMS]
    cdef Filling *each
    cdef size_t address
    cdef int index
    memcpy(params, step.kernel.params_data, step.kernel.params_size)
    for index in range(step.count):
        each = step.fillings + index
        if each.source == REAL:
            memcpy(params + each.slot, scalars + each.index, 4)
        elif each.source == INTEGER:
            memcpy(params + each.slot, scalars + each.index, 8)
        else:
            memcpy(&address, params + each.slot, 8)  # the offset, if the plan takes a slice
            address += each.shift
            if each.source == ARRAY:
                address += arrays[each.index]
            else:
                address += counters if each.source == COUNTERS else scratch
                address += spaces[each.index].offset
            memcpy(params + each.slot, &address, 8)
    if step.kernel.map_count:
        step.kernel.write_maps(params)
    return step.kernel.queue(params, stream)


def too_many(op):
    return ValueError(
        f"{op} has too many arguments; a kernel takes {<int>MAX_OPERANDS} arrays, "
        f"results included, and {<int>MAX_SCALARS} scalars"
    )
