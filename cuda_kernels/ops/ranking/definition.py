from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.dtypes import exact
from ...core.plan import Plan, Target, Workspace
from ...core.symbols import least, most
from ...engines.rows.arrays import RowArray
from ...engines.rows.regimes import ceil_div
from ...engines.simple import LeadingAxes, plan_template
from . import reference

LARGEST_K, WIDEST = 2048, 1 << 30
NARROW_K, NARROW_ROW = 32, 1024  # what a warp holds
THREADS = 256
STRIDE = 8192  # entries, of which a block's part has a multiple


def _take_k(binding: Binding, largest: int, widest: int) -> None:
    binding.take_inputs()
    first = binding.contract.inputs[0]
    k, n = binding.sizes.setdefault("k", binding.options.get("k", 0)), binding.sizes[first.axes[0]]
    if n > widest:
        raise binding.wrong_shape(first.name, f"a row may have {widest} entries at most")
    if k > largest or k > n:
        raise ValueError(f"{binding.contract.name}: k is {k}; it must be at most {min(n, largest)}")


def _check_top_k(binding: Binding) -> None:
    _take_k(binding, LARGEST_K, WIDEST)


def _check_route(binding: Binding) -> None:
    _take_k(binding, NARROW_K, NARROW_ROW)
    groups, kept = (binding.options.get(name) for name in ("groups", "top_groups"))
    experts, k = binding.sizes["experts"], binding.sizes["k"]
    if (groups is None) != (kept is None):
        raise ValueError("route: groups and top_groups go together; pass both or neither")
    if groups and (groups > 32 or experts % groups):
        raise ValueError(f"route: groups is {groups}; it must divide {experts}, and be at most 32")
    if groups and kept and not k * groups <= kept * experts <= groups * experts:
        fewest = ceil_div(k * groups, experts)
        raise ValueError(f"route: top_groups is {kept}; it must be from {fewest} to {groups}")


def _planned(
    call: Call,
    target: Target,
    regime: str,
    kernel: str,
    threads: int,
    *constants: object,
    **fields: int,
) -> Plan:
    """For a kernel with so many `threads` to each row."""
    op, names = call.contract.name, [name for name in call.arrays if name != "bias"]
    target.check_tuning(op)
    axes = LeadingAxes.of(op, [RowArray(name, call[name]) for name in names])
    bias = [RowArray("bias", e.broadcast_to((1, *e.shape))) for e in [call.arrays.get("bias")] if e]
    blocks = ceil_div(axes.count * threads, THREADS)
    if blocks >= 1 << 31:
        raise ValueError(f"{op}: there are {axes.count} rows, which is too many; split the call")
    params: dict[str, Any] = axes.params() | fields
    file, grid = f"{op.removesuffix('_backward')}.cu", (blocks, 1, 1)
    return plan_template(
        call, target, regime, axes.arrays + bias, grid, THREADS, params, constants, kernel, file
    )


def _each(width: int) -> int:
    return 1 << (max(width - 1, 0) // 32).bit_length()


def _parts(call: Call, target: Target, shortest: int) -> dict[str, int]:
    """Blocks share a row where the rows alone would not fill the GPU."""
    n = call.sizes["n"]
    wanted = ceil_div(8 * target.card.multiprocessors * n * call["x"].itemsize, call["x"].nbytes)
    span = ceil_div(n, most(least(wanted, n // shortest), 1) * STRIDE) * STRIDE
    return {"parts": ceil_div(n, span), "span": span}


def _plan_top_k(call: Call, target: Target) -> Plan:
    n, k = call.sizes["n"], call.sizes["k"]
    regimes = ["narrow", "wide"][n > NARROW_ROW or k > NARROW_K :]
    if target.choose("top_k", regimes, regimes[0]) == "narrow":
        return _planned(call, target, "narrow", "top_k_narrow", 32, _each(n))
    capacity, parts = 1024 if k <= 256 else 4096, _parts(call, target, max(2 * STRIDE, 64 * k))
    plan = _planned(
        call, target, "wide", "top_k", THREADS * parts["parts"], capacity, False, **parts
    )
    if parts["parts"] == 1:
        return plan
    merge = _planned(call, target, "wide", "top_k", THREADS, capacity, True, **parts)
    found = Workspace("found", 8 * k * plan.grid[0])
    return replace(plan, launches=plan.launches + merge.launches, workspaces=(found,))


def _plan_top_k_backward(call: Call, target: Target) -> Plan:
    regime = target.choose("top_k_backward", ["general"], "general")
    parts = _parts(call, target, STRIDE)
    return _planned(call, target, regime, "", THREADS * parts["parts"], **parts)


def _plan_route(call: Call, target: Target) -> Plan:
    experts, options = call.sizes["experts"], call.options
    groups = {}
    if options.get("groups"):
        groups = {"group_size": experts // options["groups"], "kept_groups": options["top_groups"]}
    regime = target.choose(call.contract.name, ["general"], "general")
    constants = _each(experts), options["score"] == "softmax", options["normalize"]
    return _planned(call, target, regime, "", 32, *constants, **groups)


_TOP_K = {"rows": (5, 1, 300), "n": (1000, 40, 1025, 70001), "k": (20, 1, 32, 33, 300)}


@cases(edges=_TOP_K)
def _top_k(data: Data, rows: int = 256, n: int = 1 << 18, k: int = 100) -> Arguments:
    """The last entry of the first row is its best."""
    x = data.normal(rows, n)
    x[:1, -1] = 9
    return {"x": x, "k": min(k, n)}


@cases(edges=_TOP_K, moved=lambda given: given["x"].nbytes)
def _top_k_backward(data: Data, rows: int = 256, n: int = 1 << 18, k: int = 100) -> Arguments:
    indices = (data.integers(n, rows, 1) + np.arange(min(k, n), dtype=np.int32)) % n
    indices[:1] = np.arange(n)[-k:]
    x = np.broadcast_to(data.normal(n), (rows, n))
    return {"x": x, "indices": indices, "dvalues": data.normal(indices.shape)}


_ROUTE = {"rows": (70, 1, 9), "experts": (128, 8, 40, 256, 1024), "k": (4, 1, 2)}


@cases(edges=_ROUTE, noise=0.1, variants={"grouped": {"form": 1}, "unnormalised": {"form": 2}})
def _route(
    data: Data, rows: int = 65536, experts: int = 256, k: int = 8, form: int = 0
) -> Arguments:
    """`form` 1 is DeepSeek-V3's. The last expert is the first token's best."""
    logits = data.normal(rows, experts)
    logits[:1, -1] = 5
    given = {"logits": logits, "k": k, "normalize": form != 2}
    if form == 1:
        bias = data.normal(experts, dtype="float32", scale=0.05)
        given |= {"score": "sigmoid", "bias": bias, "groups": 8, "top_groups": 4, "scale": 2.5}
    return given


def _slopes_bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    sizes = np.abs(exact(arguments["dweights"]) * arguments["scale"])
    return {"dlogits": 1e-5 * sizes.max(-1, keepdims=True, initial=0)}


@cases(edges=_ROUTE, bound=_slopes_bound, noise=0.02, variants=_route.variants)
def _route_backward(
    data: Data, rows: int = 65536, experts: int = 256, k: int = 8, form: int = 0
) -> Arguments:
    given = _route.make(data, rows, experts, k, form)
    ids = (data.integers(experts, rows, 1) + np.arange(k, dtype=np.int32)) % experts
    ids[:1] = np.arange(experts)[-k:]
    kept = {name: given[name] for name in given.keys() & {"logits", "score", "normalize", "scale"}}
    return kept | {"ids": ids, "dweights": data.normal(rows, k, dtype="float32")}


top_k = Definition(
    _plan_top_k,
    reference.top_k,
    _top_k,
    check=_check_top_k,
    backward="top_k_backward",
    parallel=("...",),
)
top_k_backward = Definition(
    _plan_top_k_backward,
    reference.top_k_backward,
    _top_k_backward,
    check=_check_top_k,
    parallel=("...",),
)
route = Definition(
    _plan_route,
    reference.route,
    _route,
    check=_check_route,
    backward="route_backward",
    parallel=("...",),
)
route_backward = Definition(
    _plan_route, reference.route_backward, _route_backward, check=_check_route, parallel=("...",)
)
