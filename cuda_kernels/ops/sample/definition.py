from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.layout import Layout
from ...core.plan import Launch, Plan, Target, Workspace
from ...dispatch.deferred import is_number
from ...engines.rows.arrays import RowArray
from ...engines.simple import LeadingAxes, plain_type, spell, unit_of
from . import reference

LARGEST_VOCABULARY = 1 << 24
THREADS = {"narrow": 256, "short": 128, "long": 1024}  # in a block
LANE_LOGITS = 16  # kEach in lanes.cuh
NARROW_ROW, SHORT_ROW = 32 * LANE_LOGITS, 4096
MOST_BLOCKS = 1 << 16
PENALTY_SPAN = 4096  # logits of a block
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_TOKENS, _EXTRAS = ("history", "prompt"), ("seed", "step", "logprobs")


def check_sample(binding: Binding) -> None:
    if binding.given["temperature"] is None:
        raise TypeError("sample: temperature is None; it must be a number or an array")
    binding.take_inputs()
    if binding.sizes["n"] > LARGEST_VOCABULARY:
        raise binding.wrong_shape("logits", "a row may have 2^24 entries at most")
    given = {name for name, layout in binding.given.items() if layout}
    needs = {"history": PENALTIES, "prompt": PENALTIES[:1], PENALTIES[0]: _TOKENS}
    needs |= dict.fromkeys(PENALTIES[1:], _TOKENS[:1]) | {"seed": ("step",), "step": ("seed",)}
    for name, partners in needs.items():
        if name in given and not given & {*partners}:
            raise TypeError(f"sample: {name} needs {' or '.join(partners)}; pass that too")


def _launch(
    call: Call,
    target: Target,
    file: str,
    template: str,
    blocks: int,
    threads: int,
    axes: LeadingAxes,
) -> Launch:
    kernel = f"ck::kernels::{template}"
    params = axes.params() | {each.name: each.params() for each in axes.arrays}
    unit = unit_of(call, file, kernel)
    return Launch(
        kernel, (blocks, 1, 1), threads, overlap=target.overlaps, unit=unit, params=params
    )


def _types(axes: LeadingAxes, *names: str) -> str:
    arrays = {each.name: each for each in axes.arrays}
    return spell(*(plain_type(arrays.get(name)) for name in names))


def _axes(call: Call, logits: Layout, *names: str) -> LeadingAxes:
    given = (name for name in names if call.arrays.get(name))
    others = (
        RowArray(e, call[e], "side") if e in _TOKENS else RowArray.for_each_row(call, e)
        for e in given
    )
    return LeadingAxes.of("sample", [RowArray("logits", logits), *others])


def _penalize(call: Call, target: Target) -> Launch:
    axes = _axes(call, call["logits"], *_TOKENS, *PENALTIES)
    blocks = axes.count * -(-call.sizes["n"] // PENALTY_SPAN)
    shape = spell(256, PENALTY_SPAN, _types(axes, "logits", *_TOKENS, *PENALTIES))
    return _launch(call, target, "penalties.cu", f"sample_penalties<{shape}>", blocks, 256, axes)


def _plan(call: Call, target: Target) -> Plan:
    logits, width, gpu = call["logits"], call.sizes["n"], target.card
    penalized = width > 0 and any(call.arrays[name] for name in PENALTIES)
    if penalized:
        padded = Layout.contiguous("float32", (*call.leading, width + -width % 4))
        logits = replace(padded, shape=logits.shape)
    settings = ("temperature", "top_k", "top_p", "min_p", "ids")
    axes = _axes(call, logits, *settings, *_EXTRAS)
    regimes = [*THREADS][width > NARROW_ROW :]
    regime = target.choose("sample", regimes, regimes[width > SHORT_ROW])
    target.check_tuning("sample")
    blocks, threads, more = min(axes.count, MOST_BLOCKS), THREADS[regime], list[object]()
    if regime == "narrow":
        more.append(lanes := 1 << (max(width - 1, 0) // LANE_LOGITS).bit_length())
        blocks = min(-(-axes.count * lanes // threads), 8 * gpu.multiprocessors)
    template = "sample_narrow" if more else "sample"
    if any(map(call.arrays.get, _EXTRAS)):
        more.append(f"ck::Extras<{_types(axes, *_EXTRAS)}>")
    shape = spell(threads, _types(axes, "logits", *settings), *more)
    launch = _launch(call, target, "kernels.cu", f"{template}<{shape}>", blocks, threads, axes)
    if not axes.count:
        return Plan("sample", "empty")
    if not penalized:
        return Plan("sample", regime, launches=[launch])
    launches = [_penalize(call, target), replace(launch, sources={"logits": "penalized"})]
    return Plan(
        "sample", regime, launches=launches, workspaces=[Workspace("penalized", padded.nbytes)]
    )


@cases(
    edges={"rows": (5, 1, 300), "n": (1000, 1, 33, 4096, 4097, 50257), "greedy": (0, 1)},
    variants={"penalized": {"penalized": 1}},
)
def _cases(
    data: Data, rows: int = 64, n: int = 128256, greedy: int = 0, penalized: int = 0
) -> Arguments:
    """One logit of each row stands so high that the draw is certain, and so can be judged.

    If it is `penalized`, another stands higher before that.
    """
    logits, best = data.normal(rows, n), data.integers(n, rows)
    logits[np.arange(rows), best] = 40
    temperature = np.full(rows, 0 if greedy else 0.8, np.float32)
    given: Arguments = {"logits": logits, "temperature": temperature, "top_k": 50, "top_p": 0.9}
    if penalized:
        history = np.stack([(best + 1) % n, np.full(rows, -1, np.int32), (best + 1) % n], -1)
        logits[np.arange(rows), history[:, 0]] = 44
        given |= {"history": history, "repetition_penalty": 2.0, "frequency_penalty": 3.0}
    return given


def _draws(inputs: Mapping[str, Any]) -> bool:
    return not (is_number(temperature := inputs.get("temperature")) and temperature == 0)


sample = Definition(_plan, reference.sample, _cases, check=check_sample, draws=_draws)
