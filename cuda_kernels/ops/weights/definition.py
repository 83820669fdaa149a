import math
from dataclasses import replace

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.layout import Layout
from ...core.plan import Plan, Target
from ...dispatch.registry import named
from ...engines.gemm.dequantizing import write_values
from ...engines.gemm.matrices import Matrices, arrays_of
from ...engines.gemm.scales import CHUNK
from ...engines.rows.arrays import RowArray
from ...engines.rows.regimes import ceil_div
from ...engines.simple import leading, plan_simple
from ..linear import samples
from ..linear.weights import take_weight
from . import reference
from .formats import FORMATS, check_pack

THREADS = 256
LONGEST = 1 << 30
_EDGES = {"experts": (2, 1), "n": (24, 8, 136), "k": (256, 128, 1152)}


def _check_quantize(binding: Binding) -> None:
    binding.take_inputs()
    options, k, floats = binding.options, binding.sizes["k"], binding.options["format"] == "mxfp4"
    group = options["group"] or (CHUNK if floats else 128)
    if group % CHUNK or (floats and group != CHUNK):
        wanted = "32 for MXFP4" if floats else "a multiple of 32"
        raise ValueError(f"quantize_weight: group is {group}; it must be {wanted}")
    if (
        not 0 < k <= LONGEST
        or k % group
        or binding.sizes["n"] > LONGEST
        or len(binding.leading) > 5
    ):
        raise binding.wrong_shape("weight", f"it must be (..., n, k), with k a multiple of {group}")
    if floats and options["symmetric"]:
        raise ValueError("quantize_weight: symmetric is for int4; MXFP4 always is")
    usual = (
        "uint8" if floats else "float16" if binding.dtype_of("weight") == "float16" else "bfloat16"
    )
    options["scale_dtype"] = options["scale_dtype"] or usual
    if (options["scale_dtype"] == "uint8") != floats:
        raise TypeError(
            "quantize_weight: scale_dtype must be uint8 for MXFP4, and a float for int4"
        )
    binding.sizes |= {"bytes": k // 2, "groups": k // group}


def _plan(call: Call, target: Target, threads: int, constant: object) -> Plan:
    """For a kernel with so many `threads` to each row."""
    op, kept = call.contract.name, [axis for axis, size in enumerate(call.leading) if size != 1]

    def array(name: str, layout: Layout) -> RowArray:
        axes = [0, 0] if name == "order" else [*kept, *range(len(call.leading), len(layout.shape))]
        shape, strides = (tuple(each[i] for i in axes) for each in (layout.shape, layout.strides))
        return RowArray(name, replace(layout, shape=shape, strides=strides), "side")

    sizes = {name: call.sizes[name] for name in ("n", "k", "groups")}
    blocks = ceil_div(math.prod(call.leading) * sizes["n"] * threads, THREADS)
    if blocks >= 1 << 31:
        raise ValueError(f"{op}: it needs 2^31 blocks or more; split the call")
    params = {"sizes": sizes | {"matrices": leading([call.leading[axis] for axis in kept])}}
    arrays = [array(name, layout) for name, layout in call.arrays.items() if layout]
    regime = target.choose(op, ["general"], "general")
    return plan_simple(call, target, regime, arrays, blocks, THREADS, params, [constant])


def _plan_quantize(call: Call, target: Target) -> Plan:
    return _plan(call, target, 32 * call.sizes["groups"], call.options["symmetric"])


def _plan_pack(call: Call, target: Target) -> Plan:
    form = call.options["format"].replace("-", "_")
    return _plan(call, target, call.sizes["k"] // 8, f"ck::Format::{form}")


def _check_dequantize(binding: Binding) -> None:
    if binding.given["weight_scale"] is None:
        raise TypeError("dequantize_weight: weight_scale is None; pass it, or a QuantizedWeight")
    weight = replace(binding.contract.inputs[0], shape=("...", "n", "k"))
    take_weight(binding, weight)
    if binding.warnings:  # the scales have more matrices than the weight
        raise binding.wrong_shape("weight_scale", "it must have the weight's leading axes")


def _plan_dequantize(call: Call, target: Target) -> Plan:
    linear, arrays = named("linear").contract, arrays_of(call)
    order = {name: arrays.pop(name) for name in arrays.keys() & {"weight_order"}}
    options = {"fast": False, "activation": None}
    inner = replace(call, contract=replace(linear, name="dequantize_weight"), options=options)
    inner = replace(inner, arrays={"x": call["y"]}, sizes={**call.sizes, "p": call.sizes["n"]})
    matrices = Matrices.batched(inner, [*arrays.values(), replace(arrays["y"], name="x")])
    matrices = replace(matrices, arrays={**matrices.arrays, **order})
    regime = target.choose("dequantize_weight", ["general"], "general")
    target.check_tuning("dequantize_weight")
    launch = replace(write_values(matrices, matrices.arrays["y"]), overlap=target.overlaps)
    names = {each.name: each.name for each in call.contract.operands}
    return Plan("dequantize_weight", regime, launches=[launch.borrowed(linear.struct, names)])


@cases(edges=_EDGES, variants={"symmetric": {"form": 1}, "mxfp4": {"form": 2}})
def _floats(data: Data, experts: int = 1, n: int = 4096, k: int = 4096, form: int = 0) -> Arguments:
    weight, name = data.normal(experts, n, k), "mxfp4" if form == 2 else "int4"
    return {"weight": weight, "format": name, "symmetric": form == 1}


@cases(
    edges=_EDGES,
    dtypes=["int32"],
    variants={name: {"form": form} for form, name in enumerate(FORMATS) if form},
)
def _checkpoints(
    data: Data, experts: int = 1, n: int = 4096, k: int = 4096, form: int = 0
) -> Arguments:
    name, groups = [*FORMATS][form], k // 128
    if name == "mxfp4":
        shapes = {"codes": (n, k // CHUNK, 16), "scales": (n, k // CHUNK)}
        return {"format": name} | {
            key: data.integers(255, experts, shape, dtype="uint8") for key, shape in shapes.items()
        }
    way = -1 if name == "compressed-tensors" else 1
    shapes = {
        "codes": (k, n // 8) if name == "awq" else (k // 8, n)[::way],
        "zeros": (groups, n // 8)[::way],
    }
    words = {key: data.integers(1 << 32, experts, shape) for key, shape in shapes.items()}
    scales = data.normal(experts, (groups, n)[::way], dtype="float16")
    order = data.rng.permutation(k).astype(np.int32) if name == "gptq" else None
    return words | {"scales": scales, "format": name, "order": order}


@cases(
    edges=_EDGES,
    dtypes=["bfloat16", "float16", "float32"],
    variants={"mxfp4": {"form": 2}, "blocks": {"form": 3}},
)
def _weights(
    data: Data, experts: int = 1, n: int = 4096, k: int = 4096, form: int = 1
) -> Arguments:
    given = samples.weight(Data("bfloat16"), "weight", (experts, n, k), samples.FORMS[form])
    order = data.rng.permutation(k).astype(np.int32) if form == 1 and experts > 1 else None
    return given | {"dtype": data.dtype, "weight_order": order}


quantize_weight = Definition(
    _plan_quantize, reference.quantize_weight, _floats, check=_check_quantize
)
pack_weight = Definition(_plan_pack, reference.pack_weight, _checkpoints, check=check_pack)
dequantize_weight = Definition(
    _plan_dequantize, reference.dequantize_weight, _weights, check=_check_dequantize
)
