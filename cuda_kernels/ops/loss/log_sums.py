"""The forward pass's GEMM on Hopper, which stores no logits. See log_sums.cu."""

from collections.abc import Mapping
from dataclasses import replace

from ...core.contract import Call
from ...core.layout import Layout
from ...core.plan import Plan, Target
from ...dispatch.composite import Buffer, Composite, Kernels
from ...engines.gemm.matrices import Function, Matrices
from ...engines.gemm.planner import REGIMES, plan_matrices
from ...engines.rows.arrays import RowArray
from ...engines.rows.regimes import ceil_div
from ...engines.simple import plain_type, unit_of
from ..linear.borrowing import as_linear, borrowed

TILE = {"rows": 128, "columns": 256, "splits": 1}
FEWEST_ROWS = 129  # a cluster has two tiles
LARGEST = 256 << 20  # bytes of what the tiles keep


def _plan(matrices: Matrices, arrays: Mapping[str, RowArray], target: Target) -> Plan:
    plan = plan_matrices(
        matrices, replace(target, regime="hopper", tuning={**target.tuning, **TILE})
    )
    (gemm,) = plan.launches
    function = f"ck::linear::LogSums<{plain_type(arrays['offsets'])}>"
    kernel = gemm.kernel.replace("ck::linear::Fused", function)
    params = {**gemm.params, **{name: each.params() for name, each in arrays.items()}}
    unit = unit_of(matrices.call, "loss/log_sums.cu", kernel)
    plan = replace(plan, launches=(replace(gemm, kernel=kernel, unit=unit, params=params),))
    return borrowed(plan, {name: name for name in ("x", "weight", *arrays)})


def add(
    composite: Composite, call: Call, target: Target, x: Buffer, weight: Buffer, targets: Buffer
) -> list[Buffer] | None:
    """Return each tile's largest logit and log-sum-exp and each row's chosen logit, if it suits."""
    (rows, k), tokens = x.shape, weight.shape[0]
    tiles = ceil_div(tokens, TILE["columns"])
    forced = target.regime not in (None, "hopper") or target.tuning.keys() - {"overlap"}
    if forced or target.largest_cluster < 2 or rows < FEWEST_ROWS or 8 * rows * tiles > LARGEST:
        return None
    unstored = Layout("float32", (rows, tokens), (0, 0))
    arrays = {"x": x.layout, "weight": weight.layout, "y": unstored}
    inner = as_linear(call, arrays=arrays, given=arrays, sizes={"k": k, "p": tokens})
    matrices = replace(Matrices.of(inner), function=Function(0, 0), may_repack=False)
    if weight.layout.itemsize != 2 or REGIMES["hopper"].lacks(matrices, target.card):
        return None
    found = [composite.temporary("float32", (rows, count)) for count in (tiles, tiles, 1)]
    own = dict(zip(("y", "gate", "residual", "offsets"), (*found, targets), strict=True))
    sides = {name: RowArray(name, each.layout, "side") for name, each in own.items()}
    step = Kernels(lambda target: _plan(matrices, sides, target), {"x": x, "weight": weight, **own})
    composite.steps.append(step)
    return found
