"""Check and plan `embedding_backward`; see backward.cu."""

import math
from dataclasses import replace

from ...core.contract import Binding, Call
from ...core.plan import Launch, Plan, Target, Workspace
from ...core.symbols import least, most
from ...engines.rows.arrays import RowArray, divisor
from ...engines.rows.regimes import ceil_div
from ...engines.simple import LeadingAxes, has_aligned_rows, plain_type, spell

MOST = (1 << 31) - (1 << 16)
DIGITS, WARPS = 256, 4  # of a block, as in backward.cu
MOST_WARPS, LEAST_SPAN = 2048, 128


def check(binding: Binding) -> None:
    binding.take_inputs()
    for name, size in (("table", binding.sizes["v"]), ("ids", math.prod(binding.leading))):
        if size > MOST:
            raise binding.wrong_shape(name, "it must have under 2^31 rows")


def plan(call: Call, target: Target) -> Plan:
    op, rows, width = call.contract.name, call.sizes["v"], call.sizes["n"]
    target.check_tuning(op)
    axes = LeadingAxes.of(op, [RowArray("dy", call["dy"]), RowArray.for_each_row(call, "ids")])
    (dy, ids), table, count = axes.arrays, RowArray("dtable", call["dtable"]), axes.count
    count = count if all(call.leading) else 0
    wide = max(dy.layout.itemsize, table.layout.itemsize) == 8
    vector = 16 // min(dy.layout.itemsize, table.layout.itemsize)
    if wide or width % vector or not (has_aligned_rows(dy) and has_aligned_rows(table)):
        vector = 1
    warps = WARPS * least(ceil_div(most(count, 1), WARPS * LEAST_SPAN), MOST_WARPS // WARPS)
    chunk_bits = 5 if count < 1 << 16 else 8 if count < 1 << 22 else 12
    sizes = {
        "count": count,
        "rows": rows,
        "warps": warps,
        "span": 32 * ceil_div(count, 32 * warps),
        "chunk_bits": chunk_bits,
        "width": width,
        "vectors": divisor(width // vector),
    }
    params = axes.params() | {each.name: each.params() for each in (dy, ids, table)}
    launches: list[Launch] = []
    buffers = ["unsorted", "sorted"]

    def add(kernel: str, arguments: str, blocks: int, threads: int, shift: int = 0) -> None:
        launch = Launch(
            f"ck::kernels::{kernel}<{arguments}>",
            (blocks, 1, 1),
            threads,
            overlap=target.overlaps,
            params=params | {"sizes": sizes | {"shift": shift}},
            sources=dict(zip(("unsorted", "sorted"), buffers, strict=True)),
        )
        launches.append(launch)

    of_ids = plain_type(ids)
    for shift in range(0, 32, 8):
        if not shift or rows >= 1 << shift:
            buffers.reverse()
            add("count_digits", of_ids, warps // WARPS, 32 * WARPS, shift)
            add("add_counts", of_ids, DIGITS // WARPS, 32 * WARPS, shift)
            add("place_pairs", of_ids, warps // WARPS, 32 * WARPS, shift)
    add("find_starts", of_ids, rows // 256 + 1, 256)
    of_dy, of_table = (
        plain_type(e if vector > 1 else replace(e, role="side")) for e in (dy, table)
    )
    adding, chunks = spell(of_dy, "double" if wide else "float", vector), count // (1 << chunk_bits)
    for kernel, arguments, number in (
        ("add_chunks", adding, chunks),
        ("add_runs", spell(adding, of_table), rows),
    ):
        add(kernel, arguments, least(number * (width // vector) // 256 + 1, 1 << 20), 256)

    kernels = tuple(dict.fromkeys(each.kernel for each in launches))
    unit = call.contract.family.unit("backward.cu", call.contract.struct, kernels)
    workspaces = [
        *(Workspace(name, 8 * count + 8) for name in sorted(buffers)),
        Workspace("counts", 4 * DIGITS * (warps + 1)),
        Workspace("starts", 4 * rows + 4),
        Workspace("partials", (8 if wide else 4) * chunks * width + 8),
    ]
    regime = target.choose(op, ["general"], "general")
    return Plan(
        op, regime, launches=[replace(e, unit=unit) for e in launches], workspaces=workspaces
    )
