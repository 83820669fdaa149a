"""The bytes and FLOPs of a call of attention. Masks and mask functions are not counted."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.contract import Call
from ...core.definition import Work


def _pairs(queries: Any, keys: Any, ahead: Any, width: Any) -> int:
    """Of a query and a key. A query sees `width` keys, of which the last is `ahead` of its own."""

    def up_to(last: Any) -> Any:
        """The sum of `clip(i, 0, keys)` for each `i` up to `last`."""
        within = np.clip(last, 0, keys)
        return within * (within + 1) // 2 + np.maximum(last - keys, 0) * keys

    def seen(shift: Any) -> Any:
        return up_to(keys + shift) - up_to(keys - queries + shift)

    return int((seen(ahead) - seen(ahead - width)).sum())


def work(call: Call, read: Callable[[str], Any]) -> Work:
    sizes, options, paged = call.sizes, call.options, "seq_lens" in call.arrays

    def lengths(name: str, count: int, otherwise: int) -> Any:
        given = np.diff(read(name)) if call.arrays.get(name) else np.full(count, otherwise)
        return np.maximum(given, 0).astype(np.int64)

    count = sizes.get("batch", 0)
    queries = lengths("query_start", count, 1 if paged else sizes["queries"])
    if paged:
        keys = np.clip(read("seq_lens"), 0, sizes["width"] * sizes["page_size"]).astype(np.int64)
    else:
        keys = lengths("key_start", count, sizes["keys"])
    window, radius, everything = options["window"], options.get("radius"), queries + keys
    ahead = 0 if options["causal"] or window else radius or everything
    width = window or (ahead + radius + 1 if radius else 2 * everything)
    each = sizes["dim"] + sizes.get("v_dim", sizes["dim"])
    flops = 2 * sizes["heads"] * each * _pairs(queries, keys, ahead, width)
    if not paged:
        return Work({}, flops * 5 // 2 if "dy" in call.arrays else flops)
    tokens = int(np.minimum(keys, width + queries - 1).sum())
    share = tokens / max(sizes["pages"] * sizes["page_size"], 1)
    return Work({name: share * call[name].nbytes for name in ("k_cache", "v_cache")}, flops)
