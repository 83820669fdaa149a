"""The launch of a GEMM whose rows each name their own matrix. See indexed.cu."""

import math
from dataclasses import replace

from ...core.contract import Call
from ...core.gpus import Card
from ...core.plan import Launch, Plan, Target
from ..regimes import Regime, Steps, plan_regime
from ..rows.arrays import RowArray
from ..rows.regimes import ceil_div
from ..simple import leading, spell
from .matrices import BY_ROW, Groups, Matrices, arrays_of
from .planner import REGIMES

COLUMNS = 16
BUSY_WARPS = 20  # for each SM
_MOST_BLOCKS = 65535  # along the grid's second and third axes


def matrices_of(call: Call) -> Matrices:
    """`call` has the arrays of `linear`, with a stack of weights, and the ids as `offsets`.

    The rows' axes are tokens and choices. If `y` does not step along the second, it gets their sum.
    """
    arrays, count = arrays_of(call), call["weight"].shape[0]
    del arrays["offsets"]
    for name in arrays.keys() - {*BY_ROW}:
        layout = arrays[name].layout
        arrays[name] = RowArray(name, layout.broadcast_to((count, *layout.shape[-2:])))
    groups = Groups("rows", RowArray("offsets", call["offsets"], "side"), 1)
    return replace(Matrices.bare(call, arrays, 1, (count,)), groups=groups)


def takes(call: Matrices, gpu: Card) -> bool:
    able = not REGIMES["few_rows"].lacks(call, gpu) and not call.is_ragged
    return (
        able and call["x"].shape[0] <= _MOST_BLOCKS and call.weight_rows <= COLUMNS * _MOST_BLOCKS
    )


def _steps(call: Matrices, target: Target) -> Steps:
    tokens, choices, _ = call["x"].shape
    summed = 1 if call["y"].strides[1] else int(choices)
    grid = choices // summed, tokens, ceil_div(call.weight_rows, COLUMNS)
    steps = 2 if call.dequantizes else 4  # of 64 bytes of each weight row, on their way at once
    shares = summed * ceil_div(call["weight"].shape[-1] * call["weight"].itemsize, 64 * steps)
    wanted = BUSY_WARPS * target.card.multiprocessors // math.prod(grid)
    warps = next((each for each in (2, 4) if each >= min(shares, wanted)), 8)
    params = call.params(shared=summed, splits=max(warps >> (summed - 1).bit_length(), 1))
    params["product"]["leading"] = leading((1,))
    kernel = f"ck::kernels::linear_indexed<{spell(call.problem, COLUMNS, warps, steps)}>"
    return [Launch(kernel, grid, 32 * warps, params=params)]


def plan_indexed(call: Matrices, target: Target) -> Plan:
    return plan_regime(call.call, target, call, {"few_rows": Regime("gemm/indexed.cu", _steps)})
