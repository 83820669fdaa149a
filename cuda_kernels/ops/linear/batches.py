"""Plan `matmul` on the kernels of `linear`."""

from dataclasses import replace

from ...core.contract import Call
from ...core.layout import Layout
from ...core.plan import Plan, Target
from ...dispatch.registry import named
from ...engines.gemm.matrices import Matrices
from ...engines.gemm.planner import plan_matrices
from ...engines.rows.arrays import RowArray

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
    inner = replace(
        call,
        contract=replace(linear, name="matmul"),
        arrays=arrays,
        sizes={"k": call.sizes["k"], "p": arrays["y"].shape[-1]},
        options={**call.options, "activation": None, "normalize": False},
    )
    if one_weight:
        matrices = Matrices.of(inner)
    else:
        matrices = Matrices.batched(inner, [RowArray(*each) for each in arrays.items()])
    plan = plan_matrices(matrices, target)
    return replace(plan, launches=tuple(e.borrowed(linear.struct, _NAMES) for e in plan.launches))
