"""What `linear` and `matmul` accept, beyond what their contracts say."""

from dataclasses import replace

from ...core.contract import Binding
from ...core.dtypes import FLOAT8
from .reference import GATED

# For each dtype of `x`, those of `weight`.
PARTNERS = {
    "float32": ("float32",),
    **{half: (half, "int8", *FLOAT8, "float32") for half in ("float16", "bfloat16")},
    **dict.fromkeys(FLOAT8, FLOAT8),
    "int8": ("int8",),
}
LONGEST_INT8 = (1 << 17) - 1  # terms of up to 2^14, whose sum must fit in int32


def check_linear(binding: Binding) -> None:
    """Settle the result's width and dtype, and refuse what does not go together."""
    x, weight, *others = binding.contract.inputs
    binding.take(x)
    dtype, given, options = binding.dtype_of("x"), binding.given, binding.options
    layout, k = given["weight"], binding.sizes["k"]
    if layout and len(layout.shape) == 2 and layout.shape[0] == k != layout.shape[1]:
        raise binding.wrong_shape("weight", f"it must be (n, {k}), so pass its transpose")
    binding.take(replace(weight, dtypes=PARTNERS[dtype]))
    n = binding.sizes["n"]
    if dtype == "int8" and k > LONGEST_INT8:
        raise binding.wrong_shape("x", f"int8 sums are exact up to k = {LONGEST_INT8}, so split it")
    if options["normalize"] and "8" in dtype:
        raise TypeError(f"linear: x has dtype {dtype}; normalize needs 16 or 32 bits")
    gated = options["activation"] in GATED
    if gated and n % 2:
        accepted = f"{options['activation']} needs gate then up, so an even number of rows"
        raise binding.wrong_shape("weight", accepted)
    binding.sizes["p"] = n // 2 if gated else n

    if (scale := given["weight_scale"]) and len(scale.shape) == 1 and scale.shape[0] == n:
        given["weight_scale"] = replace(scale, shape=(n, 1), strides=(*scale.strides, 0))
    for name in ("x_scale", "weight_scale"):
        if (scale := given[name]) and scale.shape[-1:] not in ((), (1,)):
            rows = "..." if name == "x_scale" else n
            accepted = f"it must be one scale, or ({rows}, 1) with one for each row and no groups"
            raise binding.wrong_shape(name, accepted)
    for operand in others:
        binding.take(operand)

    extras = [each.name for each in others if given[each.name]]
    extras += ["activation"] if options["activation"] else []
    if options["out_dtype"] == "int32" and (dtype != "int8" or extras):
        found = f"with {extras[0]}" if dtype == "int8" else f"of {dtype}"
        raise TypeError(
            f"linear: out_dtype is 'int32' for a GEMM {found}; "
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
