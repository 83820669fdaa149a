from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Binding
from ...core.definition import Definition
from ...core.dtypes import convert, exact, is_float
from . import planner, reference

LARGEST_DIM, WIDEST, LONGEST = 256, 16, 1 << 29
# The root mean square error of a term, by the dtype that the tensor cores take it in.
NOISE = {"float32": 2.0**-21, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def _take_sequences(binding: Binding) -> None:
    """Packed sequences may come without a batch axis."""
    contract, starts = binding.contract, binding.given["query_start"]
    first = contract.inputs[0]
    layout = binding.given[first.name]
    if starts and layout and len(layout.shape) < len(first.shape):
        inputs, outputs = (
            tuple(
                replace(e, shape=tuple(axis for axis in e.shape if axis != "batch"))
                for e in operands
            )
            for operands in (contract.inputs, contract.outputs)
        )
        binding.contract = contract = replace(contract, inputs=inputs, outputs=outputs)
    for operand in contract.inputs:
        if operand.name != "state":
            binding.take(operand)
    sizes = binding.sizes
    if starts and sizes.get("batch", 1) != 1:
        raise binding.wrong_shape(first.name, "with query_start, its batch must be 1")
    if starts and not sizes["offsets"]:
        raise binding.wrong_shape(
            "query_start", "it must have one more entry than there are sequences"
        )
    sizes["sequences"] = sizes["offsets"] - 1 if starts else sizes["batch"]
    if max(sizes.values()) > LONGEST:
        raise ValueError(f"{contract.name}: no axis may have more than 2^29 entries")
    if "width" in sizes:
        if not 1 <= sizes["width"] <= WIDEST:
            raise binding.wrong_shape(
                "weight", f"it must be (channels, width), with 1 to {WIDEST} taps"
            )
        sizes["past"] = sizes["width"] - 1
    binding.take(next(each for each in contract.inputs if each.name == "state"))


def _check_linear_attention(binding: Binding) -> None:
    _take_sequences(binding)
    sizes = binding.sizes
    if not 1 <= sizes["k_dim"] <= LARGEST_DIM:
        raise binding.wrong_shape("q", f"a head must have from 1 to {LARGEST_DIM} channels")
    if sizes["heads"] % sizes["qk_heads"] if sizes["qk_heads"] else sizes["heads"]:
        raise binding.wrong_shape("q", f"its heads must divide the {sizes['heads']} of v")


def _errors(factor: float, arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """Terms are rounded one by one, so their errors add up like a random walk."""
    y, state, *squares = reference.scan(**arguments, with_sizes=True)
    tokens, dtype = arguments["q"].shape[-3], arguments["q"].dtype.name
    unit = factor * (NOISE[dtype] + 2.0**-24 * tokens**0.5)
    sizes = {"y": y**2 + squares[0], "new_state": state**2 + squares[1]}
    if factor > 1:  # one term's error may come from the others of its column
        sizes["new_state"] = sizes["new_state"] + sizes["new_state"].mean(-2, keepdims=True)
    return {name: unit * np.sqrt(each) for name, each in sizes.items()}


def _packed(arguments: Arguments, names: tuple[str, ...]) -> Arguments:
    """The second sequence gives tokens to the third, and a few at the start belong to none."""
    batch, tokens = arguments[names[0]].shape[:2]
    starts = np.arange(batch + 1, dtype=np.int32) * tokens
    starts[0], starts[2:-1:2] = min(tokens - 1, 3), starts[2:-1:2] - min(tokens, 5)
    flat = {
        n: each.reshape(-1, *each.shape[2:]) for n in names if (each := arguments[n]) is not None
    }
    return arguments | flat | {"query_start": starts}


@cases(
    edges={
        "batch": (3, 1),
        "tokens": (70, 1, 64, 200),
        "heads": (4, 2),
        "k_dim": (64, 8, 33, 128, 256),
        "v_dim": (40, 1, 33, 128),
    },
    space={"warps": (2, 4, 8)},
    bound=partial(_errors, 16),
    noise=partial(_errors, 1),
    variants={"mamba": {"delta": 0}, "packed": {"packed": 1}},
    spills=256,  # a state of 256 rows fills the registers
)
def _scans(
    data: Data,
    batch: int = 4,
    tokens: int = 4096,
    heads: int = 32,
    k_dim: int = 128,
    v_dim: int = 128,
    delta: int = 1,
    packed: int = 0,
) -> Arguments:
    """Keys have unit length, as the delta rule needs. Each serves two heads."""
    k = data.rng.standard_normal((batch, tokens, heads // 2, k_dim), np.float32)
    rates = data.rng.uniform(0, 1, (2, batch, tokens, heads)).astype(np.float32)
    given = {
        "q": data.normal(k.shape),
        "k": convert(k / np.linalg.norm(k, axis=-1, keepdims=True), data.dtype),
        "v": data.normal(batch, tokens, heads, v_dim),
        "log_decay": -0.2 * rates[0] ** 3,
        "beta": convert(rates[1], data.dtype) if delta else None,
        "state": data.normal(batch, heads, k_dim, v_dim, dtype="float32", scale=0.2),
    }
    return _packed(given, ("q", "k", "v", "log_decay", "beta")) if packed else given


def _conv_bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    sizes = {name: np.abs(exact(each)) for name, each in arguments.items() if is_float(each)}
    given: Arguments = arguments | sizes | {"activation": None}
    terms, _ = reference.causal_conv1d(**given)
    return {"y": 1e-5 * terms, "new_state": 0}


@cases(
    edges={
        "batch": (3, 1),
        "tokens": (70, 1, 2, 32, 33),
        "channels": (72, 1, 259),
        "width": (4, 2, 3, 7, 16),
    },
    bound=_conv_bound,
    noise=0.05,
    variants={"packed": {"packed": 1}},
)
def _convolutions(
    data: Data,
    batch: int = 4,
    tokens: int = 2048,
    channels: int = 8192,
    width: int = 4,
    packed: int = 0,
) -> Arguments:
    given = {"x": data.normal(batch, tokens, channels), "weight": data.normal(channels, width)}
    given |= {"bias": data.normal(channels), "state": data.normal(batch, width - 1, channels)}
    return _packed(given, ("x",)) if packed else given | {"activation": "silu"}


linear_attention = Definition(
    planner.plan_linear_attention,
    reference.scan,
    _scans,
    check=_check_linear_attention,
    parallel=("heads qk_heads",),
    autocast=("q", "k", "v"),
)
causal_conv1d = Definition(
    planner.plan_convolution,
    reference.causal_conv1d,
    _convolutions,
    check=_take_sequences,
    parallel=("channels",),
)
