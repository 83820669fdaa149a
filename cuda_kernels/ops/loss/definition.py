from functools import partial

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.dtypes import convert
from ...core.plan import Plan, Target
from . import parts, reference


def _check(binding: Binding) -> None:
    binding.take_inputs()
    if not 0 < binding.sizes["n"] < 1 << 30:
        raise binding.wrong_shape("weight", "it must have from 1 to 2^30 rows")


def _plan_forward(call: Call, target: Target) -> Plan:
    return parts.forward(call, target).plan(call.contract.name, target)


def _plan_backward(call: Call, target: Target) -> Plan:
    return parts.backward(call).plan(call.contract.name, target)


_cases = partial(
    cases,
    edges={"m": (130, 1, 17), "n": (264, 1, 40000), "k": (72, 1, 65)},
    bound=reference.bound,
    noise=reference.noise,
    variants={"capped": {"capped": 1}},
    spills=64,  # as `linear`
)


@_cases(operations=lambda m, n, k, capped: 2 * m * n * k)
def _forward(
    data: Data, m: int = 2048, n: int = 32000, k: int = 1024, capped: int = 0
) -> Arguments:
    """Every seventh row is ignored."""
    targets = np.where(np.arange(m) % 7 == 2, -100, data.integers(n, m)).astype(np.int32)
    targets[0] = n - 1
    given = {"x": data.normal(m, k), "weight": data.normal(n, k, scale=2 * k**-0.5)}
    return given | {
        "targets": targets,
        "softcap": 3.0 if capped else None,
        "return_lse": bool(capped),
    }


@_cases(operations=lambda m, n, k, capped: 6 * m * n * k)
def _backward(
    data: Data, m: int = 2048, n: int = 32000, k: int = 1024, capped: int = 0
) -> Arguments:
    given = _forward.make(data, m, n, k, capped) | {"return_lse": True}
    _, lse = reference.linear_cross_entropy(**given, ignore_index=-100)
    dloss, dlse = (data.normal(m, dtype="float32") for _ in range(2))
    del given["return_lse"]
    return given | {
        "lse": convert(lse, "float32"),
        "dloss": dloss,
        "dlse": dlse if capped else None,
    }


linear_cross_entropy = Definition(
    _plan_forward,
    reference.linear_cross_entropy,
    _forward,
    check=_check,
    backward="linear_cross_entropy_backward",
    parallel=("...",),
    autocast=("x",),
)
linear_cross_entropy_backward = Definition(
    _plan_backward, reference.linear_cross_entropy_backward, _backward, check=_check
)
