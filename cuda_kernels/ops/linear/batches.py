"""Plan `matmul` on the kernels of `linear`."""

from dataclasses import replace

from ...core.contract import Call
from ...core.layout import Layout
from ...core.plan import Plan, Target
from ...dispatch.registry import named
from ...engines.gemm.matrices import Matrices
from ...engines.gemm.planner import plan_matrices
from ...engines.rows.arrays import MAX_AXES, RowArray, merge_axes

_NAMES = {"x": "a", "weight": "b", "y": "y"}


def _as_matrices(call: Call, name: str, axes: str) -> Layout:
    """An operand with the call's batch axes and then these two, of which it may lack either."""
    operand = next(each for each in call.contract.operands if each.name == name)
    layout = call[name]
    count = len(layout.shape) - len(operand.axes)
    strides = dict(zip(operand.axes, layout.strides[count:], strict=True))
    return replace(
        layout,
        shape=(*layout.shape[:count], *(call.sizes.get(axis, 1) for axis in axes)),
        strides=(*layout.strides[:count], *(strides.get(axis, 0) for axis in axes)),
    ).broadcast_to((*call.leading, *(call.sizes.get(axis, 1) for axis in axes)))


def _batched(arrays: dict[str, Layout]) -> dict[str, RowArray]:
    """Merge the batch axes, and leave the matrices as they are."""
    outer = [
        RowArray(name, replace(each, shape=each.shape[:-1], strides=each.strides[:-1]))
        for name, each in arrays.items()
    ]
    merged = {}
    for each in merge_axes(outer, False):
        own = arrays[each.name]
        shape = (*each.layout.shape[:-1], *own.shape[-2:])
        step = own.strides[-1] if shape[-1] > 1 else own.itemsize
        strides = (*each.layout.strides[:-1], own.strides[-2], step)
        merged[each.name] = RowArray(each.name, replace(own, shape=shape, strides=strides))
    if len(shape) > MAX_AXES + 1:
        raise ValueError(
            f"matmul: these strides leave {len(shape) - 2} batch axes that cannot be merged, and "
            f"{MAX_AXES - 1} is the limit; copy an array, or drop an axis"
        )
    return merged


def plan_matmul(call: Call, target: Target) -> Plan:
    linear = named("linear").contract
    arrays = {
        name: _as_matrices(call, _NAMES[name], axes)
        for name, axes in {"x": "mk", "weight": "nk", "y": "mn"}.items()
    }
    weight = arrays["weight"]
    one_weight = not any(weight.strides[:-2])  # then the batch is only more rows
    if one_weight:
        arrays["weight"] = replace(weight, shape=weight.shape[-2:], strides=weight.strides[-2:])
    m, n = arrays["y"].shape[-2:]
    inner = replace(
        call,
        contract=replace(linear, name="matmul"),
        arrays=arrays,
        sizes={"k": call.sizes["k"], "p": n},
        options={**call.options, "activation": None, "normalize": False},
    )
    if one_weight:
        matrices = Matrices.of(inner)
    else:
        merged = _batched(arrays)
        matrices = Matrices.bare(inner, merged, m, merged["y"].layout.shape[:-2])
    plan = plan_matrices(matrices, target)
    return replace(plan, launches=tuple(e.borrowed(linear.struct, _NAMES) for e in plan.launches))
