"""Export a kernel that Triton or Gluon compiled, for `load` in a process that has neither."""

import os
import re
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..core.dtypes import ITEMSIZES
from ..dispatch.exported import CUBIN, FORMAT, Argument, Manifest, cuda_major

__all__ = ["export"]

_DTYPES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "i1": "bool",
    "u1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# By their names in Triton's metadata.
_REFUSED = {
    "tensordesc_meta": "takes a tensor descriptor",
    "global_scratch_size": "needs scratch memory, as a descriptor made on the device does",
    "profile_scratch_size": "is instrumented for a profiler",
    "instrumentation_mode": "is instrumented",
    "launch_cooperative_grid": "needs a cooperative launch",
}


def _argument(source: Any, index: int, writes: Collection[str]) -> Argument:
    parameter = source.fn.params[index]
    name, kind = parameter.name, source.signature.get(parameter.name, "constexpr")
    if (index,) in source.constants:
        value = getattr(source.constants[index,], "value", source.constants[index,])
        value = value if isinstance(value, bool | int | float | None) else str(value)
        return Argument(name, "constant", value=value, declared=parameter.is_constexpr)
    dtype = _DTYPES.get(re.sub(r"^\*k?", "", kind)) if isinstance(kind, str) else None
    if dtype is None:
        raise ValueError(f"its argument {name} is of type {kind}")
    assumed = dict(map(tuple, source.attrs.get((index,), ())))
    multiple = assumed.pop("tt.divisibility", 1)
    if assumed or 16 % multiple:
        raise ValueError(f"what it assumes of {name} cannot be checked: {source.attrs[index,]}")
    return Argument(name, "array" if kind[0] == "*" else "number", dtype, multiple, name in writes)


def _null_pointers(ptx: str, arguments: Collection[Argument]) -> int:
    """Hold the arguments against those of the code, which may take more pointers after them."""
    entry = re.search(r"\.entry\s+\S+?\((.*?)\)", ptx, re.DOTALL)
    found = re.findall(r"\.[bsuf](\d+)\s[^,\[]*(?:\[(\d+))?", entry[1] if entry else "")
    taken = [int(bits) // 8 * int(count or 1) for bits, count in found]
    passed = [8 if a.kind == "array" else ITEMSIZES[a.dtype] for a in arguments if a.dtype]
    more = len(taken) - len(passed)
    if not 0 <= more <= 2 or taken != passed + [8] * more:
        raise ValueError(
            f"its code takes parameters of {taken} bytes, where {passed} were expected"
        )
    return more


def _usage(cubin: bytes) -> tuple[int | None, int | None]:
    """The registers and the bytes of local memory, if Triton's own cuobjdump tells."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True).stdout
    found = re.search(r"REG:(\d+) STACK:(\d+)", report)
    return (int(found[1]), int(found[2])) if found else (None, None)


def _manifest(kernel: Any, writes: Collection[str]) -> Manifest:
    facts, source = kernel.metadata, kernel.src
    if facts.target.backend != "cuda" or not hasattr(source, "fn"):
        raise ValueError("it was not compiled for CUDA from a jit function")
    for key, why in _REFUSED.items():
        if getattr(facts, key, None):
            raise ValueError(f"it {why}")
    if facts.num_ctas != 1:
        raise ValueError(f"its num_ctas is {facts.num_ctas}, and only 1 is launched")
    arguments = tuple(_argument(source, index, writes) for index in range(len(source.fn.params)))
    arrays = [each.name for each in arguments if each.kind == "array"]
    if not writes or not {*writes} <= {*arrays}:
        raise ValueError(f"writes is {writes!r}; it must list some of {', '.join(arrays)}")
    if any(each.name == "stream" for each in arguments):
        raise ValueError("an argument is named stream, which is the call's own")
    return Manifest(
        facts.name,
        f"Triton {facts.triton_version}",
        facts.target.arch,
        32 * facts.num_warps,
        facts.shared,
        arguments,
        _null_pointers(kernel.asm["ptx"], arguments),
        *_usage(kernel.asm["cubin"]),
        cuda_major(kernel.asm["cubin"]),
    )


def export(kernel: Any, path: str | os.PathLike[str], *, writes: Collection[str]) -> None:
    """Write a compiled kernel with its cubin, its launch shape and what it was specialised on.

    Parameters
    ----------
    kernel
        What `triton.compile`, a jit function's `warmup` or a launch of one returns.
    path
        The file to write. Its name should end in `.kernel`.
    writes
        The names of the arrays that the kernel writes, by which calls are ordered and checked.
    """
    if not all(hasattr(kernel, each) for each in ("asm", "metadata", "src")):
        raise TypeError(f"kernel is {kernel!r}; pass what triton.compile or its warmup returns")
    try:
        manifest = _manifest(kernel, [writes] if isinstance(writes, str) else writes)
    except ValueError as error:
        raise ValueError(f"{kernel.metadata.name} cannot be exported: {error}") from None
    FORMAT.write_archive(Path(path), manifest, {CUBIN: kernel.asm["cubin"]})
