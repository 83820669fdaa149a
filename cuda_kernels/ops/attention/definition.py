from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.definition import Definition
from ...core.dtypes import convert
from ...engines.attention.backward import plan_backward
from ...engines.attention.planner import plan_attention
from . import checks, errors, gradients, reference
from .work import work

PAGE_SIZE = 16
_HEADS = {"heads": (4, 2, 34), "kv_heads": (2, 1), "dim": (64, 8, 33, 128, 256)}
_DENSE = {"batch": (2, 1), "queries": (130, 1, 193), "keys": (200, 1, 128, 129), "causal": (1, 0)}
# `form` 1 has sinks, and 2 values that lack the keys' last 64 channels.
_FORMS = {"sinks": {"form": 1}, "narrow": {"form": 2, "dim": 192}, "wide": {"form": 2, "dim": 576}}


def _in_form(data: Data, arguments: Arguments, form: int) -> Arguments:
    v, heads = "v" if "v" in arguments else "v_cache", arguments["q"].shape[-2]
    if form == 1:
        return arguments | {"sinks": data.normal(heads, dtype="float32") + 4}
    return arguments | ({v: arguments[v][..., :-64].copy()} if form else {})


def _errors(op: str) -> dict[str, Any]:
    return {"bound": partial(errors.bound, op), "noise": partial(errors.noise, op)}


def _operations(batch: int, queries: int, keys: int, heads: int, dim: int, **rest: int) -> int:
    side = min(queries, keys)
    seen = side * keys - side * (side - 1) // 2 if rest["causal"] else queries * keys
    return 4 * batch * heads * seen * dim


_dense = partial(
    cases,
    edges=_DENSE | _HEADS,
    space={"stages": (2, 3, 4)},
    spills=96,  # the largest tiles of the mma regime use every register, and a few words more
    operations=_operations,
)


@_dense(
    **_errors("attention"),
    variants={"padded": {"mask": 1}, "biased": {"mask": 2}, "fast": {"fast": 1}} | _FORMS,
)
def _attention(
    data: Data,
    batch: int = 1,
    queries: int = 4096,
    keys: int = 4096,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    causal: int = 0,
    mask: int = 0,
    fast: int = 0,
    form: int = 0,
) -> Arguments:
    """`mask` 1 hides some keys, and 2 adds a bias. Either asks for `lse` too."""
    k, v = (data.normal(batch, keys, kv_heads, dim) for _ in range(2))
    v[:, -1] = data.normal(batch, kv_heads, dim, scale=16)  # so that losing the last key shows
    arguments = {
        "q": data.normal(batch, queries, heads, dim),
        "k": k,
        "v": v,
        "causal": bool(causal),
    }
    if mask == 1:
        arguments["mask"] = data.integers(4, batch, 1, 1, keys)
    elif mask:
        arguments["mask"] = data.normal(heads, queries, keys, dtype="bfloat16")
    return _in_form(data, arguments, form) | {"return_lse": bool(mask), "fast": bool(fast)}


@_dense(**_errors("varlen_attention"))
def _varlen(
    data: Data,
    batch: int = 4,
    queries: int = 2048,
    keys: int = 2048,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    causal: int = 0,
) -> Arguments:
    """Every other sequence gives a few of its queries and keys to the next."""
    dense = _attention.make(data, batch, queries, keys, heads, kv_heads, dim, causal)
    packed = {name: dense[name].reshape(-1, *dense[name].shape[2:]) for name in "qkv"}
    for name, length in (("query_start", queries), ("key_start", keys)):
        packed[name] = np.arange(batch + 1, dtype=np.int32) * length
        packed[name][1:-1:2] -= min(length, 5)
    return dense | packed


@cases(
    edges={"batch": (3, 1, 70), "keys": (700, 1, 16, 17, 2100)} | _HEADS,
    **_errors("paged_attention"),
    variants=_FORMS,
)
def _paged(
    data: Data,
    batch: int = 16,
    keys: int = 4096,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    form: int = 0,
) -> Arguments:
    """A step of decoding, over shuffled pages."""
    width = -(-keys // PAGE_SIZE)
    caches = {f"{n}_cache": data.normal(batch * width, PAGE_SIZE, kv_heads, dim) for n in "kv"}
    arguments = caches | {
        "q": data.normal(batch, heads, dim),
        "block_table": data.rng.permutation(batch * width).reshape(batch, width).astype(np.int32),
        "seq_lens": np.maximum(keys - np.arange(batch, dtype=np.int32) % 4 * 5, 0),
        "return_lse": True,
    }
    return _in_form(data, arguments, form)


def _with_results(op: str, data: Data, arguments: Arguments) -> Arguments:
    """Add the forward pass's results, and gradients for them."""
    plain = dict.fromkeys(("scale", "window", "softcap", "q_scale", "k_scale", "v_scale"))
    plain |= {"mask": None} if op == "attention" else {}
    with np.errstate(all="ignore"):  # a query may see no key
        y, lse = getattr(reference, op)(**plain | arguments | {"return_lse": True})
    dlse = data.normal(lse.shape, dtype="float32") if arguments.pop("return_lse") else None
    results = {"y": convert(y, data.dtype), "lse": convert(lse, "float32")}
    return arguments | results | {"dy": data.normal(y.shape), "dlse": dlse}


_backward = partial(
    _dense,
    space={"keys": (64, 128), "turns": (0, 1)},
    bound=gradients.bound,
    noise=gradients.noise,
    operations=lambda **sizes: 2.5 * _operations(**sizes),
)


@_backward(variants={"padded": {"mask": 1}, "biased": {"mask": 2}, "fast": {"fast": 1}})
def _attention_backward(
    data: Data,
    batch: int = 1,
    queries: int = 2048,
    keys: int = 2048,
    heads: int = 16,
    kv_heads: int = 8,
    dim: int = 128,
    causal: int = 0,
    mask: int = 0,
    fast: int = 0,
) -> Arguments:
    given = _attention.make(data, batch, queries, keys, heads, kv_heads, dim, causal, mask, fast)
    return _with_results("attention", data, given) | {"mask_gradient": mask == 2}


@_backward()
def _varlen_backward(
    data: Data,
    batch: int = 4,
    queries: int = 1024,
    keys: int = 1024,
    heads: int = 16,
    kv_heads: int = 8,
    dim: int = 128,
    causal: int = 0,
) -> Arguments:
    given = _varlen.make(data, batch, queries, keys, heads, kv_heads, dim, causal)
    return _with_results("varlen_attention", data, given)


def _specialize(*given: Any) -> Any:
    from .modified import Modified  # other calls need not import the tracer

    return Modified(*given)


def _parallel(options: Mapping[str, Any]) -> tuple[str, ...]:
    by_place = any(options[name] for name in ("causal", "window", "radius"))
    return "batch", "heads kv_heads", *["queries"] * (not by_place)


_define = partial(Definition, specialize=_specialize, parallel=("heads kv_heads",), work=work)
_trained = partial(
    _define,
    plan_attention,
    forward_only=("q_scale", "k_scale", "v_scale"),
    autocast=("q", "k", "v"),
)
attention = _trained(
    reference.attention,
    _attention,
    check=checks.check_attention,
    backward="attention_backward",
    parallel=_parallel,
)
varlen_attention = _trained(
    reference.varlen_attention,
    _varlen,
    check=checks.check_varlen_attention,
    backward="varlen_attention_backward",
)
paged_attention = _define(
    plan_attention, reference.paged_attention, _paged, check=checks.check_paged_attention
)
attention_backward = _define(
    plan_backward,
    gradients.reference,
    _attention_backward,
    check=checks.check_attention,
    parallel=("batch", "heads kv_heads"),
)
varlen_attention_backward = _define(
    plan_backward, gradients.reference, _varlen_backward, check=checks.check_varlen_attention
)
