"""A plan that is loaded on a GPU. All arguments are packed here, for plain calls and for XLA."""

from libc.string cimport memcpy

from . cimport driver as cu
from .launch cimport MAX_PARAMS

cdef size_t WORKSPACE_ALIGNMENT = 256


cdef class Program:
    """Launches that lack only a call's addresses and scalars.

    Its workspaces lie in two blocks: one of `counters` bytes, which are zero between calls, and one
    of `scratch` bytes, whose first `cleared` are set to zero in each call.
    """

    def __init__(self, launches, contract, workspaces):
        cdef Place *place
        cdef size_t size
        self.first, self.later = launches[0], tuple(launches[1:]) or None
        self.name = f"{contract.family.name}.{contract.name}"
        self.arrays, self.scalars = len(contract.operands), len(contract.scalars)
        self.workspaces = len(workspaces)
        if self.arrays > MAX_OPERANDS or self.scalars > MAX_SCALARS:
            raise too_many(contract.name)
        if self.workspaces > MAX_WORKSPACES:
            raise ValueError(f"{contract.name}: a plan may have {<int>MAX_WORKSPACES} workspaces")
        field = contract.struct.field
        for index, each in enumerate(contract.operands):
            self.array_slots[index] = field(each.name).offset
        for index, each in enumerate(contract.scalars):
            self.scalar_slots[index] = field(each.name).offset
            self.scalar_sizes[index] = 0 if each.is_option else 4 if each.kind == "real" else 8
        for index, each in enumerate(sorted(workspaces, key=lambda one: one.kind != "cleared")):
            place, size = self.places + <int>index, each.size + -each.size % WORKSPACE_ALIGNMENT
            place.slot, place.in_counters = field(each.name).offset, each.kind == "counters"
            if place.in_counters:
                place.offset = self.counters
                self.counters += size
            else:
                place.offset = self.scratch
                self.scratch += size
                self.cleared += size if each.kind == "cleared" else 0

    cdef int queue(
        self, size_t *arrays, Scalar *scalars, size_t counters, size_t scratch, cu.CUstream stream
    ) except -1:
        """`counters` and `scratch` are the blocks' addresses. The context must be current."""
        if self.cleared:
            with nogil:
                cu.cuMemsetD8Async(scratch, 0, self.cleared, stream)
        launch(self, self.first, arrays, scalars, counters, scratch, stream)
        if self.later is not None:
            for each in self.later:
                launch(self, <Launch>each, arrays, scalars, counters, scratch, stream)
        return 0


cdef inline int launch(
    Program program, Launch kernel, size_t *arrays, Scalar *scalars, size_t counters,
    size_t scratch, cu.CUstream stream,
) except -1:
    cdef char params[MAX_PARAMS]
    cdef size_t address
    cdef int index
    memcpy(params, kernel.params_data, kernel.params_size)
    for index in range(program.arrays):
        memcpy(params + program.array_slots[index], arrays + index, 8)
    for index in range(program.scalars):
        if program.scalar_sizes[index] == 4:
            memcpy(params + program.scalar_slots[index], scalars + index, 4)
        elif program.scalar_sizes[index] == 8:
            memcpy(params + program.scalar_slots[index], scalars + index, 8)
    for index in range(program.workspaces):
        address = counters if program.places[index].in_counters else scratch
        address += program.places[index].offset
        memcpy(params + program.places[index].slot, &address, 8)
    if kernel.map_count:
        kernel.write_maps(params)
    return kernel.queue(params, stream)


def too_many(op):
    return ValueError(
        f"{op} has too many arguments; a kernel takes {<int>MAX_OPERANDS} arrays, "
        f"results included, and {<int>MAX_SCALARS} scalars"
    )
