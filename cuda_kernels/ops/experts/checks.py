"""What the ops of experts accept, beyond what their contracts say."""

import math
from dataclasses import replace

from ...core.contract import Binding
from ...core.layout import Layout
from ..linear.checks import check_linear
from ..linear.reference import GATED
from ..linear.weights import PARTNERS, take_weight
from .activations import Activation, operation_of

MOST_EXPERTS, MOST_ROWS = 1 << 16, (1 << 30) - 1


def _check_counts(binding: Binding, name: str, experts: int, rows: int) -> None:
    if not 1 <= experts <= MOST_EXPERTS:
        raise binding.wrong_shape(
            name, f"there must be from 1 to {MOST_EXPERTS} experts, not {experts}"
        )
    if rows > MOST_ROWS:
        raise ValueError(f"{binding.contract.name}: there are {rows} rows; 2^30 - 1 is the limit")


def _check_offsets(binding: Binding) -> None:
    experts = binding.sizes.setdefault("experts", binding.sizes["bounds"] - 1)
    if binding.sizes["bounds"] != experts + 1:
        accepted = f"it must be ({experts + 1},), as there are {experts} experts"
        raise binding.wrong_shape("offsets", f"{accepted}. From counts, pass cumsum([0, *counts])")
    _check_counts(binding, "offsets", experts, binding.sizes["m"])


def check_grouped_linear(binding: Binding) -> None:
    check_linear(binding)
    _check_offsets(binding)


def check_grouped_outer(binding: Binding) -> None:
    binding.take_inputs()
    _check_offsets(binding)
    binding.options["out_dtype"] = binding.options["out_dtype"] or binding.dtype_of("a")


def check_grouped_linear_backward(binding: Binding) -> None:
    binding.take_inputs()
    _check_offsets(binding)
    n = binding.sizes["n"]
    if binding.sizes["p"] * (1 + (binding.options["activation"] in GATED)) != n:
        raise binding.wrong_shape("dy", "it must be that of the forward pass's result")
    binding.sizes["biases"] = n if binding.given["bias"] else 0


def choices_of(binding: Binding) -> int:
    return math.prod(binding.leading) * binding.sizes["k"]


def check_sort(binding: Binding) -> None:
    binding.take_inputs()
    experts, rows = binding.options["experts"], choices_of(binding)
    _check_counts(binding, "ids", experts, rows)
    binding.sizes |= {"bounds": experts + 1, "rows": rows}


def check_moe(binding: Binding, function: Activation | None = None) -> None:
    x, gate_up, down, *others = binding.contract.inputs
    binding.take(x)
    dtype, sizes = binding.dtype_of("x"), binding.sizes
    for weight in (gate_up, down):
        layout = binding.given[weight.name]
        shape = layout.shape if layout and layout.dtype != "uint8" else ()
        if weight is gate_up and len(shape) == 3 and shape[1] == sizes["hidden"] != shape[2]:
            raise binding.wrong_shape(
                "gate_up", "it must be (experts, n, hidden), so swap its last axes"
            )
        if weight.packed:
            take_weight(binding, replace(weight, dtypes=PARTNERS[dtype]))
        else:
            binding.take(weight)
    for operand in others:
        if not operand.name.endswith(("_scale", "_zero")):
            binding.take(operand)
    _check_counts(binding, "gate_up", sizes["experts"], choices_of(binding))

    activation = binding.options["activation"]
    made: object = sizes["n"]
    if activation in GATED:
        made = sizes["n"] / 2 if sizes["n"] % 2 else sizes["n"] // 2
    if function:
        traced = operation_of(function).traced([Layout.contiguous(dtype, (2, int(sizes["n"])))])
        shape = traced.results[0].shape
        made, activation = shape[1] if shape[:-1] == (2,) else shape, "the function"
    if made != sizes["inner"]:
        raise ValueError(
            f"{binding.contract.name}: down has {sizes['inner']} columns, but of gate_up's "
            f"{sizes['n']} rows {activation} makes {made}"
        )
    sizes["biases"] = sizes["n"] if binding.given["gate_up_bias"] else 0
    sizes["down_biases"] = sizes["hidden"] if binding.given["down_bias"] else 0
