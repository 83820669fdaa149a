"""The shapes of each format's tensors, and the check of a checkpoint's against them."""

from dataclasses import dataclass, replace

from ...core.contract import Binding
from ...core.layout import Layout, Shape
from ...engines.gemm.scales import CHUNK

_FLOATS = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Format:
    title: str
    names: tuple[str, str, str]  # of its codes, scales and zero points
    shapes: tuple[str, str, str]


FORMATS = {
    "gptq": Format("GPTQ", ("qweight", "scales", "qzeros"), ("k/8, n", "k/g, n", "k/g, n/8")),
    "awq": Format("AWQ", ("qweight", "scales", "qzeros"), ("k, n/8", "k/g, n", "k/g, n/8")),
    "compressed-tensors": Format(
        "compressed-tensors",
        ("weight_packed", "weight_scale", "weight_zero_point"),
        ("n, k/8", "n, k/g", "n/8, k/g"),
    ),
    "mxfp4": Format("MXFP4", ("blocks", "scales", "zeros"), ("n, k/32, 16", "n, k/32", "")),
}


def sizes_of(name: str, codes: Shape, scales: Shape) -> tuple[int, int, int]:
    """The weight's rows, its columns and its groups, if the tensors are of that format."""
    if name == "mxfp4":
        return codes[-3], CHUNK * codes[-2], codes[-2]
    if name == "compressed-tensors":
        return codes[-2], 8 * codes[-1], scales[-1]
    n, k = (codes[-1], 8 * codes[-2]) if name == "gptq" else (8 * codes[-1], codes[-2])
    return n, k, scales[-2]


def _fault(name: str, codes: Layout, scales: Layout, zeros: Layout | None) -> Exception | None:
    form, floats = FORMATS[name], name == "mxfp4"
    dtypes = (("uint8",), ("uint8",), ()) if floats else (("int32",), _FLOATS, ("int32",))
    given = [*zip(form.names, (codes, scales, zeros), form.shapes, dtypes, strict=True)]
    for tensor, layout, shape, accepted in given:
        if layout and layout.dtype not in accepted:
            wanted = " or ".join(accepted) or "None"
            return TypeError(f"{tensor} has dtype {layout.dtype}; it must be {wanted}")
        if layout and (len(layout.shape) <= shape.count(",") or len(layout.shape) > 7):
            return ValueError(f"{tensor} has shape {layout.shape}; it must be (..., {shape})")
    if zeros is None and name in ("gptq", "awq"):
        return TypeError(f"{form.names[2]} is None; it must be an array")

    n, k, groups = sizes_of(name, codes.shape, scales.shape)
    outer, order = codes.shape[: -2 - floats], -1 if name in ("gptq", "awq") else 1
    wanted_shapes = (
        (*codes.shape[:-1], 16) if floats else codes.shape,
        (*outer, *(n, groups)[::order]),
        (*outer, *((n + 7) // 8, groups)[::order]),
    )
    for (tensor, layout, shape, _), expected in zip(given, wanted_shapes, strict=True):
        if layout and layout.shape != expected:
            return ValueError(
                f"{tensor} has shape {layout.shape}; with 4 bits and {form.names[0]} of shape "
                f"{codes.shape} it must be ({shape}), which is {expected}"
            )
    if not n * k * groups or k % (CHUNK * groups) or max(n, k) > 1 << 30:
        return ValueError(
            f"{form.names[1]} has shape {scales.shape}, so {groups} groups for {k} columns; they "
            f"must be equal, each a multiple of {CHUNK}, and there must be rows"
        )
    return None


def check_pack(binding: Binding) -> None:
    name, (codes, scales, zeros, order) = binding.options["format"], binding.contract.inputs
    layouts = [binding.given[each.name] for each in (codes, scales, zeros)]
    for tensor, layout in zip(FORMATS[name].names[:2], layouts, strict=False):
        if layout is None:
            raise TypeError(f"{FORMATS[name].title}: {tensor} is None; it must be an array")
    first, second, third = layouts
    assert first is not None and second is not None
    if fault := _fault(name, first, second, third):
        alike = (e for e in FORMATS if not _fault(e, first, second, third))
        hint = "".join(
            f". These look like {FORMATS[e].title}'s: use from_{e.replace('-', '_')}" for e in alike
        )
        raise type(fault)(f"{FORMATS[name].title}: {fault}{hint}")
    n, k, groups = sizes_of(name, first.shape, second.shape)
    binding.sizes |= {"n": n, "k": k, "bytes": k // 2, "groups": groups}
    codes = replace(codes, shape=("...", "n", "groups", "16")) if name == "mxfp4" else codes
    for operand in (codes, scales, zeros, order):
        binding.take(operand)
