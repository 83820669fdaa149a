"""Copy an operand that a regime cannot read at full speed into a workspace that it can."""

from collections.abc import Mapping
from dataclasses import replace

from ...core.layout import Layout
from ...core.plan import Launch, Workspace
from ..regimes import Steps
from ..rows.arrays import RowArray, operand_type
from ..rows.regimes import ceil_div
from ..simple import LeadingAxes, unit_of
from .matrices import Matrices

LARGEST_COPY = 1 << 30  # bytes. A larger operand is read where it lies, by a slower regime
_TILE = 64  # kTermColumns in terms.cuh


def float_terms(call: Matrices) -> dict[str, int]:
    """How many bfloat16 terms each operand needs beside float32 weights; see terms.cuh."""
    if call["x"].dtype != "bfloat16":
        return {"x": 3, "weight": 3}
    wide = any(call[name].itemsize == 4 for name in call.results)
    return {"weight": 3 if wide else 2}  # two err by less than 2^-16


def _distinct(call: Matrices, name: str) -> Layout:
    """The operand with one of each matrix that its batch repeats."""
    layout, batches = call[name], enumerate(call.batches)
    kept = [size if layout.strides[axis] else 1 for axis, size in batches]
    return replace(layout, shape=(*kept, *layout.shape[len(kept) :]))


def _copy(call: Matrices, name: str, terms: int) -> Layout:
    source = _distinct(call, name)
    shape = (*source.shape[:-1], ceil_div(call.k, _TILE) * _TILE * terms)
    return Layout.contiguous(source.dtype if terms == 1 else "bfloat16", shape)


def fits(call: Matrices, copies: Mapping[str, int]) -> bool:
    sizes = (_copy(call, name, terms).nbytes for name, terms in copies.items())
    return not copies.keys() & call.copies.keys() and all(
        call.may_repack and size <= LARGEST_COPY for size in sizes
    )


def _launch(call: Matrices, name: str, terms: int, copy: Layout) -> Launch:
    axes = LeadingAxes.of(
        call.call.contract.name, [replace(call.arrays[name], layout=_distinct(call, name))]
    )
    (source,), columns = axes.arrays, ceil_div(call.k, _TILE)
    access = "kLoose" if source.is_dense else "kStrided" if source.is_aligned else "kBytewise"
    kernel = f"ck::kernels::linear_repack<{operand_type(source.layout.dtype, access)}, {terms}>"
    product = axes.params() | {"m": axes.count, "k": call.k, "column_tiles": columns}
    return Launch(
        kernel,
        (ceil_div(axes.count, _TILE) * columns, 1, 1),
        256,
        unit=unit_of(call.call, "gemm/repack.cu", kernel),
        params={"product": product, "x": source.params(), "y": {"strides": copy.strides[-2:-1]}},
        sources={"x": name, "y": f"{name}_copy"},
    )


def repack(call: Matrices, copies: Mapping[str, int]) -> tuple[Matrices, Steps]:
    """Return the call as it is on the copies, and the steps that make them."""
    if not copies:
        return call, []
    arrays, steps = dict(call.arrays), list[Launch | Workspace]()
    for name, terms in copies.items():
        copy = _copy(call, name, terms)
        steps += [Workspace(f"{name}_copy", copy.nbytes), _launch(call, name, terms, copy)]
        shape = (*call[name].shape[:-1], copy.shape[-1] if terms > 1 else call.k)
        broadcast = copy.broadcast_to((*shape[:-1], copy.shape[-1]))
        arrays[name] = RowArray(name, replace(broadcast, shape=shape))
    return replace(call, arrays=arrays, copies={**call.copies, **copies}), steps
