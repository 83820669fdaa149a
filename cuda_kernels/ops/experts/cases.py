"""The arguments that the ops of experts are checked and timed on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...core.cases import Arguments, Data, cases
from ..linear import definition as plain
from ..linear import errors as plain_errors
from ..linear import samples
from . import errors, reference

_GEMM = plain.linear.cases
assert _GEMM is not None
_grouped = partial(
    cases,
    edges={"m": (150, 1, 17, 300), "n": (136, 2, 264), "k": (208, 1, 65), "experts": (5, 1, 40)},
    space=_GEMM.space,
    where=_GEMM.where,
    spills=_GEMM.spills,
    operations=lambda m, n, k, **others: 2 * m * n * k,
)


def _rounding(compute: Callable[..., Any]) -> dict[str, Any]:
    return {"bound": partial(errors.bound, compute), "noise": partial(errors.noise, compute)}


def _offsets(data: Data, m: int, experts: int) -> np.ndarray:
    """The second group is empty, and the first two rows may be in none."""
    cuts = np.sort(data.integers(m + 1, experts + 1))
    cuts[0], cuts[-1] = min(cuts[0], 2), m
    cuts[2 : 3 * (experts > 2)] = cuts[1]
    return cuts


@_grouped(
    dtypes=_GEMM.dtypes,
    bound=partial(errors.of_groups, plain_errors.bound),
    noise=partial(errors.of_groups, plain_errors.noise),
    variants={"gated": {"epilogue": 2}}
    | {name: {"form": form, "n": 144, "k": 384} for form, name in enumerate(samples.FORMS) if form},
)
def grouped_linear(
    data: Data,
    m: int = 16384,
    n: int = 2048,
    k: int = 2048,
    experts: int = 16,
    epilogue: int = 0,
    form: int = 0,
) -> Arguments:
    given = samples.operands(data, m, (experts, n, k), samples.FORMS[form])
    if epilogue:
        given |= {"bias": data.normal(experts, n, dtype="float32"), "activation": "swiglu"}
    return given | {"offsets": _offsets(data, m, experts)}


@_grouped(
    bound=partial(errors.of_outer, plain_errors.bound),
    noise=partial(errors.of_outer, plain_errors.noise),
)
def grouped_outer(
    data: Data, m: int = 16384, n: int = 2048, k: int = 2048, experts: int = 16
) -> Arguments:
    return {"a": data.normal(m, n), "b": data.normal(m, k), "offsets": _offsets(data, m, experts)}


@_grouped(
    **_rounding(reference.grouped_linear_backward),
    edges={"m": (150, 1), "n": (136, 2), "k": (208, 65), "experts": (5, 1)},
    space={},
    where=None,
    variants={"gated": {"gated": 1}},
    operations=lambda m, n, k, experts, gated: (4 + 2 * gated) * m * n * k,
)
def grouped_linear_backward(
    data: Data, m: int = 16384, n: int = 2048, k: int = 2048, experts: int = 16, gated: int = 0
) -> Arguments:
    given = {"x": data.normal(m, k), "weight": data.normal(experts, n, k, scale=k**-0.5)}
    given |= {"offsets": _offsets(data, m, experts), "dy": data.normal(m, n >> gated)}
    return given | {"bias": data.normal(experts, n), "activation": "swiglu" if gated else None}


def _ids(data: Data, rows: int, k: int, experts: int) -> np.ndarray:
    """Some are -1, but none of the first token's."""
    ids = data.integers(experts, rows, k)
    ids[1:][data.integers(9, rows - 1, k) == 0] = -1
    return ids


@cases(
    edges={"rows": (70, 1, 9000), "k": (3, 1), "experts": (20, 1, 300)}, dtypes=["int32", "int64"]
)
def sort_by_expert(data: Data, rows: int = 8192, k: int = 8, experts: int = 128) -> Arguments:
    return {"ids": _ids(data, rows, k, experts).astype(data.dtype), "experts": experts}


@cases(
    edges={"rows": (70, 1), "k": (3, 1, 9), "n": (72, 1, 2049)},
    moved=lambda given: (given["ids"].size + len(given["ids"])) * given["table"][0].nbytes,
)
def embedding_bag(data: Data, rows: int = 4096, k: int = 8, n: int = 4096) -> Arguments:
    table, weights = data.normal(rows * k, n), data.normal(rows, k, dtype="float32")
    return {"table": table, "ids": _ids(data, rows, k, rows * k), "weights": weights}


_mixture = partial(
    cases,
    edges={"rows": (70, 1), "hidden": (72, 65), "inner": (40, 1), "experts": (5, 1), "k": (2, 1)},
    spills=_GEMM.spills,
)


def _operations(rows: int, hidden: int, inner: int, k: int, **others: int) -> int:
    return 6 * rows * k * hidden * inner


@_mixture(
    **_rounding(reference.moe),
    variants={"unsorted": {"rows": 2, "experts": 9}}
    | {
        name: {"form": form, "hidden": 256, "inner": 160}
        for form, name in enumerate(samples.FORMS)
        if form
    },
    operations=_operations,
)
def moe(
    data: Data,
    rows: int = 4096,
    hidden: int = 2048,
    inner: int = 768,
    experts: int = 16,
    k: int = 4,
    form: int = 0,
) -> Arguments:
    given = {"x": data.normal(rows, hidden), "ids": _ids(data, rows, k, experts)}
    for name, n, depth in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        given |= samples.weight(data, name, (experts, n, depth), samples.FORMS[form], depth**-0.5)
        given[f"{name}_bias"] = data.normal(experts, n, scale=0.5)
    return given | {"weights": data.normal(rows, k, dtype="float32")}


@_mixture(
    **_rounding(reference.moe_backward), operations=lambda **sizes: 8 / 3 * _operations(**sizes)
)
def moe_backward(
    data: Data,
    rows: int = 4096,
    hidden: int = 2048,
    inner: int = 768,
    experts: int = 16,
    k: int = 4,
) -> Arguments:
    return moe.make(data, rows, hidden, inner, experts, k) | {"dy": data.normal(rows, hidden)}
