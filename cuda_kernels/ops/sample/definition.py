from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.plan import Plan, Target
from ...dispatch.deferred import is_number
from ...engines.rows.arrays import RowArray
from ...engines.simple import LeadingAxes, plan_template
from . import reference

LARGEST_VOCABULARY = 1 << 24
THREADS = {"narrow": 256, "short": 128, "long": 1024}  # in a block
LANE_LOGITS = 16  # kEach in lanes.cuh
NARROW_ROW, SHORT_ROW = 32 * LANE_LOGITS, 4096
MOST_BLOCKS = 1 << 16


def check_sample(binding: Binding) -> None:
    if binding.given["temperature"] is None:
        raise TypeError("sample: temperature is None; it must be a number or an array")
    binding.take_inputs()
    if binding.sizes["n"] > LARGEST_VOCABULARY:
        raise binding.wrong_shape("logits", "a row may have 2^24 entries at most")


def _plan(call: Call, target: Target) -> Plan:
    names = ("temperature", "top_k", "top_p", "min_p", "ids")
    columns = [RowArray.for_each_row(call, name) for name in names if call.arrays[name]]
    axes = LeadingAxes.of("sample", [RowArray("logits", call["logits"]), *columns])
    width, gpu = call.sizes["n"], target.card
    regimes = [*THREADS][width > NARROW_ROW :]
    regime = target.choose("sample", regimes, regimes[width > SHORT_ROW])
    target.check_tuning("sample")
    blocks, threads, lanes = min(axes.count, MOST_BLOCKS), THREADS[regime], []
    if regime == "narrow":
        lanes = [1 << (max(width - 1, 0) // LANE_LOGITS).bit_length()]
        blocks = min(-(-axes.count * lanes[0] // threads), 8 * gpu.multiprocessors)
    template = "sample_narrow" if lanes else "sample"
    return plan_template(
        call, target, regime, axes.arrays, (blocks, 1, 1), threads, axes.params(), lanes, template
    )


@cases(edges={"rows": (5, 1, 300), "n": (1000, 1, 33, 4096, 4097, 50257), "greedy": (0, 1)})
def _cases(data: Data, rows: int = 64, n: int = 128256, greedy: int = 0) -> Arguments:
    """One logit of each row stands so high that the draw is certain, and so can be judged."""
    logits = data.normal(rows, n)
    logits[np.arange(rows), data.integers(n, rows)] = 40
    temperature = np.full(rows, 0 if greedy else 0.8, np.float32)
    return {"logits": logits, "temperature": temperature, "top_k": 50, "top_p": 0.9}


def _draws(inputs: Mapping[str, Any]) -> bool:
    return not (is_number(temperature := inputs.get("temperature")) and temperature == 0)


sample = Definition(_plan, reference.sample, _cases, check=check_sample, draws=_draws)
