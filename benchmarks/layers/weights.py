"""4-bit and block-scaled weights in `linear`."""

from functools import partial
from typing import Any

import torch

import cuda_kernels as ck

from ..timing import random
from .work import Work, beside_a_copy, rotated


def weight(form: str, *shape: int) -> Any:
    values = random(*shape).mul_(shape[-1] ** -0.5)
    return values if form == "bf16" else ck.QuantizedWeight.from_float(values, form)  # type: ignore[arg-type]


def _linear(form: str, m: int, n: int, k: int) -> Any:
    size = 2 * n * k if form == "bf16" else n * k // 2
    return rotated(ck.linear, lambda: (random(m, k), weight(form, n, k)), size)


def few_rows(form: str, m: int, n: int, k: int) -> Work:
    launches = _linear(form, m, n, k)
    return beside_a_copy(launches, launches[0].args[1].nbytes)


def any_rows(form: str, m: int, n: int, k: int) -> Work:
    return Work(_linear(form, m, n, k), {"our bf16": _linear("bf16", m, n, k)})


def blocks(m: int, n: int, k: int) -> Work:
    def scaled(x_scale: tuple[int, int], weight_scale: tuple[int, int]) -> Any:
        given: dict[str, Any] = {"x_scale": x_scale, "weight_scale": weight_scale}
        given = {name: torch.rand(shape, device="cuda") for name, shape in given.items()}
        return [partial(ck.linear, *each, **given) for each in sets]

    sets = [[random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n)] for _ in range(4)]
    ours = scaled((m, k // 128), (-(-n // 128), k // 128))
    return Work(ours, {"row scales": scaled((m, 1), (n, 1))})


FEW_ROWS = [
    *(("int4", m, 14336, 4096) for m in (1, 8, 16)),
    *(("int4", 1, 8192, 28672), ("int4", 4, 3584, 18944), ("int4", 12, 51200, 5120)),
    *(("mxfp4", 1, 28672, 4096), ("mxfp4", 16, 8192, 8192)),
    *(("int4", 2, 5120, 25600), ("int4", 6, 22016, 4096)),
]
ANY_ROWS = [
    *(("int4", m, 4096, 4096) for m in (1, 48, 256, 1024, 4096)),
    *(("int4", m, 14336, 4096) for m in (32, 128, 512, 2048)),
    *(("int4", 200, 3584, 18944), ("mxfp4", 700, 5760, 2880), ("int4", 8, 1536, 896)),
    *(("int4", 90, 10240, 5120), ("int4", 1500, 3072, 9216)),
    *(("int4", 830, 5120, 13824), ("mxfp4", 2600, 7168, 2048), ("int4", 370, 3584, 3584)),
]
BLOCKS = [
    *((1024, 7168, 2048), (4096, 4096, 4096), (4096, 2112, 7168), (3000, 24576, 1536)),
    *((2500, 5120, 12288), (8192, 1536, 4096)),
]
