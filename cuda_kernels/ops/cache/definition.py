from dataclasses import replace

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Binding, Call
from ...core.definition import Definition, Work
from ...core.plan import Early, Plan, Target
from ...core.symbols import below
from ...engines.rows.arrays import RowArray, divisor
from ...engines.rows.cases import NOISE
from ...engines.simple import plan_template
from ..rope.tables import rope_tables
from . import reference

THREADS = 256
MOST_BLOCKS = 1 << 20
FEW_TOKENS = 128  # up to which a token has a thread for each unit, so that no load waits its turn
LARGEST_TOKEN = 1 << 28  # elements in all its heads
PAGE_SIZE = 16
EDGES = {"tokens": (7, 1, 300), "kv_heads": (2, 1, 33), "dim": (64, 2, 21, 80, 256)}


def check_append_kv(binding: Binding) -> None:
    binding.take_inputs()
    sizes, first = binding.sizes, binding.contract.inputs[0].name
    if max(sizes.get("heads", 0), sizes["kv_heads"]) * sizes["dim"] > LARGEST_TOKEN:
        raise binding.wrong_shape(first, "a token's heads may have 2^28 elements at most")
    if 2 * sizes.get("pairs", 0) > sizes["dim"]:
        raise binding.wrong_shape("cos", f"its last axis must be at most {sizes['dim'] // 2}")


def _plan(call: Call, target: Target) -> Plan:
    rotates = "pairs" in call.sizes
    pairs = 1 if call.sizes.get("pairs", 0) % 4 else 4  # that a thread turns at once
    constants = (pairs, call.options["interleaved"]) if rotates else ()
    arrays = [
        RowArray(name, layout.broadcast_to((1, *layout.shape)), "side")
        if len(layout.shape) == 1
        else RowArray(name, layout)
        for name, layout in call.arrays.items()
        if layout
    ]
    tokens, page_size = call.sizes["tokens"], call.sizes["page_size"]
    slots = call.sizes["pages"] * page_size
    sizes = {"tokens": tokens, "slots": slots, "page_size": divisor(page_size or 1)}
    regime = target.choose(call.contract.name, ["general"], "general")
    blocks = min(tokens, MOST_BLOCKS) if call.sizes["dim"] else 0
    heads = call.sizes.get("heads", 0) + 2 * call.sizes["kv_heads"]
    wanted = heads * call.sizes["dim"] // (2 * (pairs if rotates else 8) * THREADS)
    parts = 1 + ((1 << min(int(wanted).bit_length(), 4)) - 1) * below(tokens, FEW_TOKENS + 1)
    target.check_tuning(call.contract.name)
    grid = blocks, parts, 1
    plan = plan_template(call, target, regime, arrays, grid, THREADS, {"sizes": sizes}, constants)
    early = Early(("positions", "slots")) if rotates else None
    return replace(plan, launches=tuple(replace(each, early=early) for each in plan.launches))


def _moved(arguments: Arguments) -> int:
    return int(2 * sum(arguments[name].nbytes for name in "qkv" if name in arguments))


@cases(edges=EDGES, moved=_moved, noise=NOISE)
def _append(data: Data, tokens: int = 16384, kv_heads: int = 8, dim: int = 128) -> Arguments:
    """Some slots are out of range, on either side."""
    pages = tokens // PAGE_SIZE + 1
    slots = data.rng.permutation(pages * PAGE_SIZE + 4)[:tokens] - 2
    new = {name: data.normal(tokens, kv_heads, dim) for name in "kv"}
    caches = {f"{name}_cache": data.normal(pages, PAGE_SIZE, kv_heads, dim) for name in "kv"}
    return new | caches | {"slots": slots.astype(np.int32), "k_scale": 2.0}


@cases(edges=EDGES, moved=_moved, noise=NOISE)
def _rope_append(data: Data, tokens: int = 16384, kv_heads: int = 8, dim: int = 128) -> Arguments:
    cos, sin = rope_tables(99, dim // 2 * 2)
    turned = {"cos": cos, "sin": sin, "positions": data.integers(99, tokens)}
    q = data.normal(tokens, 4 * kv_heads, dim)
    return _append.make(data, tokens, kv_heads, dim) | turned | {"q": q}


def _work(call: Call, read: object) -> Work:
    caches = dict.fromkeys(
        ("k_cache", "v_cache"), call["k"].nbytes * call["k_cache"].itemsize / call["k"].itemsize
    )
    row = call.sizes["tokens"] * call.sizes.get("pairs", 0)
    return Work(caches | {n: row * call[n].itemsize for n in ("cos", "sin") if n in call.arrays})


append_kv = Definition(_plan, reference.append_kv, _append, check=check_append_kv, work=_work)
rope_append_kv = Definition(
    _plan, reference.rope_append_kv, _rope_append, check=check_append_kv, work=_work
)
