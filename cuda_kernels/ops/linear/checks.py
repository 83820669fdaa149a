"""What `linear` and `matmul` accept, beyond what their contracts say."""

from dataclasses import replace

from ...core.contract import Binding
from ...core.dtypes import FLOAT8
from ...engines.gemm.scales import BLOCK, blocks
from .reference import GATED
from .weights import PARTNERS, input_named, take_weight

LONGEST_INT8 = (1 << 17) - 1  # terms of up to 2^14, whose sum must fit in int32


def _take_x_scale(binding: Binding) -> None:
    operand, scale = input_named(binding, "x_scale"), binding.given["x_scale"]
    if scale and scale.shape[-1:] not in ((), (1,)):
        rows, count = binding.sizes.get(operand.shape[0], "..."), blocks(binding.sizes["k"])
        accepted = f"it must be one scale, or ({rows}, 1) with one for each row"
        if binding.dtype_of("x") not in FLOAT8:
            raise binding.wrong_shape("x_scale", f"{accepted} and no groups, which are for fp8")
        if scale.shape[-1] != count:
            raise binding.wrong_shape(
                "x_scale", f"{accepted}, or ({rows}, {count}) for groups of {BLOCK}"
            )
        operand, binding.sizes["blocks"] = (
            replace(operand, shape=(operand.shape[0], "blocks")),
            count,
        )
    binding.take(operand)


def check_linear(binding: Binding) -> None:
    """Settle the result's width and dtype, and refuse what does not go together."""
    x, weight, *others = binding.contract.inputs
    binding.take(x)
    dtype, given, options = binding.dtype_of("x"), binding.given, binding.options
    op, layout, k = binding.contract.name, given["weight"], binding.sizes["k"]
    shape = layout.shape if layout and layout.dtype != "uint8" else ()
    if len(shape) == len(weight.shape) and shape[-2] == k != shape[-1]:
        wanted = ", ".join(weight.shape[:-1])
        raise binding.wrong_shape("weight", f"it must be ({wanted}, {k}), so pass its transpose")
    take_weight(binding, replace(weight, dtypes=PARTNERS[dtype]))
    n = binding.sizes["n"]
    if dtype == "int8" and k > LONGEST_INT8:
        raise binding.wrong_shape("x", f"int8 sums are exact up to k = {LONGEST_INT8}, so split it")
    if options.get("normalize") and "8" in dtype:
        raise TypeError(f"linear: x has dtype {dtype}; normalize needs 16 or 32 bits")
    gated = options["activation"] in GATED
    if gated and n % 2:
        accepted = f"{options['activation']} needs gate then up, so an even number of rows"
        raise binding.wrong_shape("weight", accepted)
    binding.sizes["p"] = n // 2 if gated else n

    for operand in others:
        if operand.name == "x_scale":
            _take_x_scale(binding)
        elif not operand.name.startswith("weight_"):
            binding.take(operand)

    extras = [each.name for each in others if each.optional and given[each.name]]
    extras += ["activation"] if options["activation"] else []
    if options["out_dtype"] == "int32" and (dtype != "int8" or extras):
        found = f"with {extras[0]}" if dtype == "int8" else f"of {dtype}"
        raise TypeError(
            f"{op}: out_dtype is 'int32' for a GEMM {found}; "
            "that is only for int8 with nothing applied, so choose a float dtype"
        )
    options["out_dtype"] = options["out_dtype"] or ("bfloat16" if "8" in dtype else dtype)


def check_matmul(binding: Binding) -> None:
    """A 1-D operand lacks its outer axis, and so does the result."""
    contract, options = binding.contract, binding.options
    for name in "ab":
        if (layout := binding.given[name]) and not layout.shape:
            raise binding.wrong_shape(
                name, "it must have an axis; to scale, use * in a fused function"
            )
    flat = {
        axis for name, axis in ("am", "bn") if (one := binding.given[name]) and len(one.shape) == 1
    }
    a, b, y = (
        replace(each, shape=tuple(axis for axis in each.shape if axis not in flat))
        for each in contract.operands
    )
    binding.contract = replace(contract, inputs=(a, b), outputs=(y,))
    binding.take(a)
    dtype = binding.dtype_of("a")
    binding.take(replace(b, dtypes=FLOAT8 if dtype in FLOAT8 else (dtype,)))
    binding.warnings.clear()  # either operand's batch may be the larger
    if dtype == "int8" and binding.sizes["k"] > LONGEST_INT8:
        raise binding.wrong_shape("a", f"int8 sums are exact up to k = {LONGEST_INT8}, so split it")
    if options["out_dtype"] == "int32" and dtype != "int8":
        raise TypeError(f"matmul: out_dtype is 'int32' for {dtype}; that is only for int8")
    usual = "int32" if dtype == "int8" else "bfloat16" if dtype in FLOAT8 else dtype
    options["out_dtype"] = options["out_dtype"] or usual
