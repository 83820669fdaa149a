"""The launches of `linear_attention` and `causal_conv1d`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...core.contract import Call
from ...core.gpus import Card
from ...core.plan import Launch, Plan, Target, Workspace
from ...core.symbols import most
from ...engines.regimes import Need, Regime, Steps, plan_regime
from ...engines.rows.arrays import RowArray
from ...engines.rows.regimes import ceil_div
from ...engines.simple import plain_type, spell
from ...runtime import sizes

CHUNK = 64  # kChunk in chunked.cu
TRIANGLE_BYTES = 10 * 512
CONV_RUN, CONV_THREADS = 32, 64
# Which of an array's `strides` each named axis goes to, unless it is the last, which is its `step`.
_STRIDES = {
    **dict.fromkeys(("tokens", "k_dim", "past", "channels"), 0),
    **dict.fromkeys(("heads", "qk_heads"), 1),
    **dict.fromkeys(("batch", "sequences"), 2),
}


@dataclass(frozen=True)
class Scan:
    call: Call

    @property
    def packed(self) -> bool:
        return self.call.arrays["query_start"] is not None

    @property
    def pieces(self) -> int:
        """See runs.cuh."""
        return self.call.sizes["sequences"] + 2 * self.packed

    @property
    def dim(self) -> int:
        return next(size for size in (64, 128, 256) if self.call.sizes["k_dim"] <= size)

    def runs(self, length: int) -> int:
        """In each sequence, or in all if they are packed."""
        tokens = self.call.sizes["tokens"]
        return tokens // length + self.pieces if self.packed else most(ceil_div(tokens, length), 1)

    def all_runs(self, length: int) -> int:
        return self.runs(length) * (1 if self.packed else self.pieces)

    def types(self, **alignments: int) -> str:
        def one(name: str) -> str:
            layout, aside = self.call.arrays[name], name in ("log_decay", "beta", "query_start")
            array = RowArray(name, layout, "side" if aside else "row") if layout else None
            return plain_type(array, alignments.get(name, 16))

        return spell(*(one(each.name) for each in self.call.contract.operands))

    def params(self, length: int) -> dict[str, Any]:
        named, found = self.call.sizes, dict[str, Any]()
        for operand in self.call.contract.operands:
            if layout := self.call.arrays[operand.name]:
                strides = dict(zip(operand.shape, layout.strides, strict=True))
                step = 0 if operand.shape[-1] == "heads" else strides.pop(operand.shape[-1])
                own = {_STRIDES[axis]: stride for axis, stride in strides.items()}
                found[operand.name] = {"strides": [own.get(i, 0) for i in range(3)], "step": step}
        found["sizes"] = {
            "batch": named["sequences"],
            "pieces": self.pieces,
            "tokens": named["tokens"],
            "runs": self.runs(length),
            "heads": named.get("heads", 1),
            "group": named.get("heads", 1) // named.get("qk_heads", 1),
            "k_dim": named.get("k_dim", 0),
            "v_dim": named["v_dim" if "v_dim" in named else "channels"],
        }
        return found

    def slices(self, columns: int) -> int:
        return self.pieces * self.call.sizes["heads"] * ceil_div(self.call.sizes["v_dim"], columns)


def _steps(scan: Scan, target: Target) -> Steps:
    if "warps" in target.tuning:
        raise ValueError("linear_attention: warps is for the regime chunked")
    across = 512 // scan.dim
    shape = spell(f"ck::recurrence::Problem<{scan.types()}>", scan.dim, across)
    grid = (ceil_div(scan.slices(4 * across), 4), 1, 1)
    return [
        Launch(f"ck::kernels::linear_attention_steps<{shape}>", grid, 128, params=scan.params(1))
    ]


def _chunked(scan: Scan, target: Target) -> Steps:
    gpu, delta = target.card, scan.call.arrays["beta"] is not None
    prepared = 8 * CHUNK + TRIANGLE_BYTES * (1 + delta)
    tiles = 2 * CHUNK * sizes.row_pitch(scan.dim, 2)
    # More warps share each chunk's loads, but must leave a block for each SM.
    real = scan.call.sizes["sequences"] * scan.call.sizes["heads"] * scan.call.sizes["v_dim"]
    fills = (
        n
        for n in (8, 4)
        if 16 * n <= scan.call.sizes["v_dim"] and real >= 14 * n * gpu.multiprocessors
    )
    warps = target.tuning.get("warps") or next((n for n in fills if n * scan.dim <= 1024), 2)
    stage = tiles + CHUNK * sizes.row_pitch(16 * warps, 2) + prepared
    stages = min(gpu.shared_memory // stage, 2)
    first = tiles + 12 * CHUNK
    problem, params = f"ck::recurrence::Problem<{scan.types()}>", scan.params(CHUNK)
    chunks = scan.all_runs(CHUNK) * scan.call.sizes["heads"]
    handed = warps * (64 * scan.dim + 2048)
    paired = warps <= 4 and 2 * stage + handed <= gpu.shared_memory
    shared = stages * stage + paired * handed
    shape = spell(problem, scan.dim, warps, stages, paired, shared)
    return [
        Workspace("chunks", chunks * prepared),
        Launch(
            f"ck::kernels::linear_attention_prepare<{spell(problem, scan.dim, first)}>",
            (chunks, 1, 1),
            128,
            shared_memory=first,
            params=params,
        ),
        Launch(
            f"ck::kernels::linear_attention_scan<{shape}>",
            (scan.slices(16 * warps), 1, 1),
            32 * warps << paired,
            shared_memory=shared,
            params=params,
        ),
    ]


def _chunked_needs(scan: Scan, gpu: Card) -> Iterator[Need]:
    yield gpu.capability >= 80, "sm_80 or later"
    yield scan.call["q"].itemsize == 2, "16 bits"


def _has_a_prompt(scan: Scan, gpu: Card) -> bool:
    """If they are packed, one sequence may have all tokens but one for each of the others."""
    named = scan.call.sizes
    return (
        named["tokens"] - scan.packed * named["sequences"]
        > 8 + 2 * scan.packed * named["sequences"]
    )


REGIMES: dict[str, Regime[Scan]] = {
    "chunked": Regime("recurrence/chunked.cu", _chunked, _chunked_needs, _has_a_prompt),
    "steps": Regime("recurrence/steps.cu", _steps),
}


def _convolution(scan: Scan, target: Target) -> Steps:
    call, width = scan.call, scan.call.sizes["width"]
    taps, length = 1 << (width - 1).bit_length(), 4 if width <= 4 else 2
    vectors = dict.fromkeys(("x", "state", "y", "new_state"), length * call["x"].itemsize)
    types = scan.types(weight=min(taps * call["weight"].itemsize, 16), **vectors)
    shape = spell(
        CONV_THREADS, types, width, taps, length, CONV_RUN, bool(call.options["activation"])
    )
    blocks = scan.all_runs(CONV_RUN) * ceil_div(call.sizes["channels"], CONV_THREADS * length)
    kernel = f"ck::kernels::causal_conv1d<{shape}>"
    return [Launch(kernel, (blocks, 1, 1), CONV_THREADS, params=scan.params(CONV_RUN))]


def _checked(plan: Plan) -> Plan:
    if any(each.grid[0] >= 1 << 29 for each in plan.launches):
        raise ValueError(f"{plan.op}: it needs 2^29 blocks or more; split its batch")
    return plan


def plan_linear_attention(call: Call, target: Target) -> Plan:
    target.check_tuning("linear_attention", warps=(2, 4, 8))
    return _checked(plan_regime(call, target, Scan(call), REGIMES))


def plan_convolution(call: Call, target: Target) -> Plan:
    target.check_tuning("causal_conv1d")
    regimes = {"general": Regime("recurrence/conv.cu", _convolution)}
    return _checked(plan_regime(call, target, Scan(call), regimes))
