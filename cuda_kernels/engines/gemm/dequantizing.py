"""The launches that turn a weight with scales along k into one that any regime takes."""

import math
from dataclasses import replace

from ...core.layout import Layout
from ...core.plan import Launch, Workspace
from ..regimes import Steps
from ..rows.arrays import RowArray, divisor, operand_type
from ..rows.regimes import ceil_div
from ..simple import leading, plain_type, spell, unit_of
from .matrices import LARGEST_TILED, OPERANDS, Matrices
from .repacking import LARGEST_COPY

_PARTS = ("weight", "weight_scale", "weight_zero")
_THREADS, _RUN = 256, 8


def _launch(call: Matrices, kernel: str, blocks: int, **fields: object) -> Launch:
    if blocks >= 2 * LARGEST_TILED:
        raise ValueError(f"{call.call.contract.name}: it needs 2^31 blocks or more; split the call")
    kernel = f"ck::kernels::{kernel}"
    unit = unit_of(call.call, "gemm/dequantize.cu", kernel)
    return replace(Launch(kernel, (blocks, 1, 1), _THREADS, unit=unit), **fields)  # type: ignore[arg-type]


def write_values(call: Matrices, y: RowArray) -> Launch:
    """Of `y`'s dtype, into `y`, with the columns back in their first order."""
    arrays = {n: call.arrays[n] for n in (*_PARTS, "weight_order") if n in call.arrays} | {"y": y}
    types = {name: plain_type(arrays.get(name)) for name in OPERANDS}
    types["x"] = operand_type(y.layout.dtype, "kAbsent")
    kind = f"ck::linear::Kind<{spell(False, True, 'weight_zero' in arrays)}>"
    options = "ck::linear::Activation::none", False, False, bool(call.batches), 1, 1
    problem = spell(*types.values(), *options, "void", "ck::Linear", kind)
    rows, runs = math.prod(y.layout.shape[:-1]), ceil_div(call.k, _RUN)
    product = {
        "batches": leading(y.layout.shape[:-2]),
        "m": rows,
        "n": call.weight_rows,
        "k": call.k,
    }
    product |= {
        "column_tiles": runs,
        "group": divisor(call.group),
        "block_bits": 7 * call.has_block_rows,
    }
    return _launch(
        call,
        f"linear_dequantize<ck::linear::Problem<{problem}>, {spell('weight_order' in arrays)}>",
        ceil_div(rows * runs, _THREADS),
        params={"product": product} | {name: each.params() for name, each in arrays.items()},
    )


def _copy(call: Matrices) -> Layout:
    shape = (*call["weight"].shape[:-1], call.k)
    return replace(
        Layout.contiguous(call["x"].dtype, (*shape[:-1], call.k + -call.k % 64)), shape=shape
    )


def fits(call: Matrices) -> bool:
    return call.may_repack and call["x"].itemsize == 2 and _copy(call).nbytes <= LARGEST_COPY


def on_values(call: Matrices) -> Matrices:
    """The call as it is on a copy of the weight's values."""
    arrays = {name: each for name, each in call.arrays.items() if name not in _PARTS}
    arrays["weight"] = RowArray("weight", _copy(call))
    return replace(call, arrays=arrays, copies={**call.copies, "weight": 1})


def dequantize(call: Matrices) -> tuple[Matrices, Steps]:
    copy = _copy(call)
    launch = replace(write_values(call, RowArray("y", copy)), sources={"y": "weight_copy"})
    return on_values(call), [Workspace("weight_copy", copy.extent[1] + 128), launch]


def reorder(call: Matrices) -> tuple[Matrices, Steps]:
    """Copy x in the order of the weight's columns, if that has one of its own."""
    arrays = dict(call.arrays)
    if (order := arrays.pop("weight_order", None)) is None:
        return call, []
    x, parts = call.arrays["x"], ceil_div(call.k, _THREADS * _RUN)
    copy = Layout.contiguous(x.layout.dtype, x.layout.shape)
    product = {"leading": leading(x.layout.shape[:-1]), "k": call.k, "column_tiles": parts}
    given = {"x": x.params(), "weight_order": order.params(), "y": {"strides": copy.strides[-2:-1]}}
    launch = _launch(
        call,
        f"linear_reorder<{plain_type(x)}, {plain_type(order)}>",
        call.m * parts,
        params={"product": product} | given,
        sources={"y": "x_copy"},
    )
    arrays["x"] = RowArray("x", copy)
    return replace(call, arrays=arrays, copies={"x": 1}), [Workspace("x_copy", copy.nbytes), launch]
