from collections.abc import Mapping
from functools import partial

import numpy as np

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Call
from ...core.definition import Definition, Unimported
from ...core.dtypes import exact
from ...core.plan import Plan, Target
from ...dispatch.registry import named
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from . import reference

fused = Unimported(f"{__package__}.fused")
FACTORS = ("weight", "bias", "scale", "shift")  # what follows the norm, and so may be loaded late


def _plan(call: Call, target: Target) -> Plan:
    constants = tuple(norm == "layer" for norm in call.options.values())
    return plan_rows(call, target, Job.of(call, weights=FACTORS, reduces=True, constants=constants))


def _with_bias(op: str, arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """If a bias or a shift cancels the rest of a row, the size is that of the bias."""
    bias = arguments.get("shift", arguments.get("bias"))
    size = np.maximum(np.abs(results["y"]), 0 if bias is None else np.abs(exact(bias)))
    largest = np.where(np.isfinite(size), size, 0).max(axis=-1, keepdims=True, initial=0)
    return {"y": named(op).contract.error * largest}


@row_cases(variants={"offset": {"offset": 1}})
def _rms(data: Data, rows: Axes = ROWS, n: int = WIDTH, offset: int = 0) -> Arguments:
    return {"x": data.normal(rows, n), "weight": data.normal(n), "weight_offset": offset / 2}


@row_cases()
def _add_rms(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return _rms.make(data, rows, n) | {"residual": data.normal(rows, n)}


@row_cases(bound=partial(_with_bias, "layer_norm"))
def _layer(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n), "weight": data.normal(n), "bias": data.normal(n)}


@row_cases(bound=partial(_with_bias, "add_layer_norm"))
def _add_layer(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return _layer.make(data, rows, n) | {"residual": data.normal(rows, n)}


@row_cases(
    bound=partial(_with_bias, "adaln"),
    variants={"rows": {"own": 1}, "layer": {"own": 2, "layer": 1}},
)
def _adaln(
    data: Data, rows: Axes = ROWS, n: int = WIDTH, own: int = 0, layer: int = 0
) -> Arguments:
    """With `own` 1 each row has its own scale, and with 2 its own shift."""
    x, scale, shift = (data.normal(rows if each in (0, own) else (), n) for each in range(3))
    return {"x": x, "scale": scale, "shift": shift, "norm": "layer" if layer else "rms"}


rms_norm = Definition(_plan, reference.rms_norm, _rms, fused=fused.rms_norm, precompiled={})
add_rms_norm = Definition(
    _plan, reference.add_rms_norm, _add_rms, fused=fused.add_rms_norm, precompiled={}
)
layer_norm = Definition(_plan, reference.layer_norm, _layer, fused=fused.layer_norm, precompiled={})
add_layer_norm = Definition(_plan, reference.add_layer_norm, _add_layer, fused=fused.add_layer_norm)
adaln = Definition(_plan, reference.adaln, _adaln, fused=fused.adaln)
