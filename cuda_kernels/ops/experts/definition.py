import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...core.contract import Call
from ...core.definition import Definition, Work
from ...core.layout import Layout
from ...core.plan import Plan, Target
from ...dispatch.composite import Composite
from ...dispatch.operation import Operation
from ...engines.gemm.matrices import Matrices
from ...engines.gemm.planner import plan_matrices
from ...engines.gemm.scales import transposed
from ...engines.rows.arrays import RowArray, divisor
from ...engines.rows.regimes import ceil_div
from ...engines.simple import LeadingAxes, plan_simple
from ..linear.borrowing import as_linear, borrowed
from . import cases, checks, parts, reference, unsorted

BAG_THREADS, SORT_THREADS = 128, 1024


def _plan_grouped_linear(call: Call, target: Target) -> Plan:
    plan = plan_matrices(Matrices.grouped(as_linear(call), "rows"), target)
    return borrowed(plan, {name: name for name in call.arrays})


def _plan_grouped_outer(call: Call, target: Target) -> Plan:
    names = {"x": "a", "weight": "b", "offsets": "offsets", "y": "y"}
    arrays = {**call.arrays, "a": transposed(call["a"]), "b": transposed(call["b"])}
    sizes = {"k": call.sizes["m"], "p": call.sizes["k"]}
    inner = as_linear(call, arrays={name: arrays[own] for name, own in names.items()}, sizes=sizes)
    return borrowed(plan_matrices(Matrices.grouped(inner, "depth"), target), names)


def _plan_sort(call: Call, target: Target) -> Plan:
    def column(name: str) -> RowArray:
        return RowArray.for_each_row(call, name)

    def line(name: str, layout: Layout) -> RowArray:
        return RowArray(name, layout.broadcast_to((1, *layout.shape)), "side")

    axes = LeadingAxes.of("sort_by_expert", [column("ids"), column("places")])
    arrays = [*axes.arrays, *(line(name, call[name]) for name in ("offsets", "tokens", "choices"))]
    regime, params = target.choose("sort_by_expert", ["general"], "general"), axes.params()
    params["k"] = call.sizes["k"]
    plan = plan_simple(call, target, regime, arrays, call.sizes["bounds"], SORT_THREADS, params)
    return replace(plan, block=128) if axes.count <= 1024 else plan  # type: ignore[call-arg]


def _plan_bag(call: Call, target: Target) -> Plan:
    rows = [
        RowArray(name, layout) for name, layout in call.arrays.items() if layout and name != "table"
    ]
    axes = LeadingAxes.of("embedding_bag", rows)
    vectors = ceil_div(call.sizes["n"] * call["y"].itemsize, 16)
    blocks = ceil_div(math.prod(call.leading) * vectors, BAG_THREADS)
    if blocks >= 1 << 31:
        raise ValueError("embedding_bag: it needs 2^31 blocks or more; split the call")
    arrays, params = [*axes.arrays, RowArray("table", call["table"])], axes.params()
    regime = target.choose("embedding_bag", ["general"], "general")
    return plan_simple(
        call, target, regime, arrays, blocks, BAG_THREADS, params | {"vectors": divisor(vectors)}
    )


def _composed(
    compose: Callable[..., Composite], call: Call, target: Target, **function: Any
) -> Plan:
    return compose(call, **function).plan(call.contract.name, target)


def _plan_moe(call: Call, target: Target, **function: Any) -> Plan:
    composite = unsorted.moe(call, target, **function) or parts.moe(call, **function)
    return composite.plan(call.contract.name, target)


def _specialize(operation: Operation, functions: Sequence[Any], count: int) -> Operation:
    """The op with the caller's activation."""
    old = operation.definition
    own: dict[str, Any] = {
        name: partial(getattr(old, name), function=functions[0])
        for name in ("plan", "reference", "check")
    }
    return Operation(
        operation.contract,
        replace(old, **own),
        lambda name: _specialize(operation.sibling(name), functions, count),
    )


def _of_experts(call: Call, used: int) -> Work:
    """Only the weights of the experts in use are read."""
    share = used / max(call.sizes["experts"], 1)
    parts = (name for name in call.given if name.startswith(("weight", "gate_up", "down")))
    return Work(
        {n: share * each.nbytes for n in parts if n != "weights" and (each := call.given[n])}
    )


def _grouped_work(call: Call, read: Callable[[str], Any]) -> Work:
    return _of_experts(call, int((np.diff(read("offsets")) > 0).sum()))


def _moe_work(call: Call, read: Callable[[str], Any]) -> Work:
    return _of_experts(call, int((np.unique(read("ids")) >= 0).sum()))


def _bag_work(call: Call, read: object) -> Work:
    return Work({"table": call["y"].nbytes * call.sizes["k"]})


grouped_linear = Definition(
    _plan_grouped_linear,
    reference.grouped_linear,
    cases.grouped_linear,
    check=checks.check_grouped_linear,
    backward="grouped_linear_backward",
    forward_only=("x_scale", "weight_scale"),
    work=_grouped_work,
    autocast=("x",),
)
grouped_outer = Definition(
    _plan_grouped_outer,
    reference.grouped_outer,
    cases.grouped_outer,
    check=checks.check_grouped_outer,
)
grouped_linear_backward = Definition(
    partial(_composed, parts.grouped_linear_backward),
    reference.grouped_linear_backward,
    cases.grouped_linear_backward,
    check=checks.check_grouped_linear_backward,
)
sort_by_expert = Definition(
    _plan_sort, reference.sort_by_expert, cases.sort_by_expert, check=checks.check_sort
)
embedding_bag = Definition(
    _plan_bag, reference.embedding_bag, cases.embedding_bag, parallel=("...",), work=_bag_work
)
_mixture = partial(Definition, check=checks.check_moe, specialize=_specialize)
moe = _mixture(
    _plan_moe,
    reference.moe,
    cases.moe,
    backward="moe_backward",
    work=_moe_work,
    forward_only=("gate_up_scale", "down_scale"),
    parallel=("...",),
    autocast=("x",),
)
moe_backward = _mixture(
    partial(_composed, parts.moe_backward), reference.moe_backward, cases.moe_backward
)
