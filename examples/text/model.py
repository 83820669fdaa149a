"""A decoder over a paged cache. A plain Llama layer is six kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from checkpoint import Checkpoint, progress

import cuda_kernels as ck

from .families import Architecture, Kind
from .weights import Linear, Loader, stack_together, stacked

PAGE = 16  # tokens
FOLDED_ROWS = 64  # with more, a norm is quicker in a kernel of its own than in the GEMM after it


@ck.fuse
def scaled_embedding(table: Any, ids: Any, by: Any) -> Any:
    return (ck.embedding(table, ids) * by).astype(table.dtype)


@ck.fuse
def placed_embedding(table: Any, ids: Any, places: Any, positions: Any) -> Any:
    """GPT-2's residual stream is float32: rounded to float16, it moves logits by up to 0.8."""
    return (ck.embedding(table, ids) + ck.embedding(places, positions)).astype("float32")


@ck.fuse
def layer_normed(x: Any, weight: Any, bias: Any, eps: Any, dtype: str) -> Any:
    return ck.layer_norm(x, weight, bias, eps=eps).astype(dtype)


@ck.fuse
def add_normed(x: Any, y: Any, weight: Any, eps: Any) -> Any:
    return (x + y * ck.rsqrt((y * y).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


@ck.fuse
def added(x: Any, y: Any) -> Any:
    return x + y


@ck.fuse
def capped(logits: Any, cap: Any) -> Any:
    return np.tanh(logits / cap) * cap


@dataclass(frozen=True)
class Batch:
    """The new tokens of some sequences, end to end, as int32 arrays on the model's device."""

    tokens: Any
    positions: Any
    slots: Any  # of the cache; -1 for padding
    table: Any  # each sequence's pages
    lengths: Any  # of the sequences, with their new tokens
    starts: Any = None  # of each one's tokens, and their end. None if each has one
    last: Any = None  # each one's last token, if there are `starts`


@dataclass(frozen=True)
class Layer:
    """A norm is a list of its weight and any bias; it is empty if that is folded into a GEMM."""

    kind: Kind
    norms: dict[str, list[Any]]
    linears: dict[str, list[Linear]]  # several if their tensors could not be stacked


class Model:
    """The weights, on the GPU or else on the host. The same calls run on either.

    A `hollow` one has empty weights and one layer of each kind, for `ck.precompile`.
    """

    def __init__(
        self, source: Checkpoint, on_gpu: bool, dtype: str = "bfloat16", hollow: bool = False
    ) -> None:
        self.shape = shape = Architecture(source)
        self.on_gpu, self.dtype, self.names = on_gpu, dtype, shape.family.names
        self.loader = loader = Loader(source, on_gpu, dtype, hollow)
        if hollow:
            indices = {(each.window, each.sparse): i for i, each in enumerate(shape.kinds)}
            self.layers = [self._layer(index) for index in indices.values()]
        else:
            self.layers = [self._layer(index) for index in progress(len(shape.kinds), "Loading")]
        self.norm = [*map(loader.put, self._norm(self.names["norm"]))]

        # As in transformers, a stored head is used whatever the flag says, and may be the table.
        table, sizes = f"{self.names['table']}.weight", (shape.words, shape.width)
        if shape.tied and not source.has(table) and source.has("lm_head.weight"):
            table = "lm_head.weight"
        self.table = loader.floats(loader.tensor(table, *sizes))
        self.head = Linear(self.table, None, None)
        has_head = any(source.has(f"lm_head.{end}") for end in ("weight", "qweight"))
        if not shape.tied or (has_head and table != "lm_head.weight"):
            self.head = loader.linear(loader.read("lm_head", *sizes, biased=False))
        if shape.family.gpt2:
            name = f"{self.names['positions']}.weight"
            self.places = loader.floats(loader.tensor(name, shape.longest, shape.width))

    def _norm(self, name: str, size: int | None = None) -> list[np.ndarray]:
        """On the host, in float32."""
        family, ends = self.shape.family, ("weight", "bias")[: 1 + self.shape.family.gpt2]
        found = (self.loader.tensor(f"{name}.{end}", size or self.shape.width) for end in ends)
        return [each.astype("float32") + family.gemma for each in found]

    def _layer(self, index: int) -> Layer:
        shape, names, loader, gpt2 = self.shape, self.names, self.loader, self.shape.family.gpt2
        at, kind, width = f"{names['layer']}.{index}", shape.kinds[index], shape.width
        q, kv = shape.heads * shape.dim, shape.kv_heads * shape.dim
        keys = ("attention_norm", "mlp_norm", "after_attention", "after_mlp")
        norms = {key: self._norm(f"{at}.{names[key]}") for key in keys if key in names}
        if "head_norms" in names:
            weights = [self._norm(f"{at}.{each}", shape.dim)[0] for each in names["head_norms"]]
            norms["heads"] = [np.repeat(weights, [shape.heads, shape.kv_heads], 0)]

        def read(key: str, rows: Sequence[int], k: int, expert: int = 0) -> list[Any]:
            parts = zip(names[key], [sum(rows)] if gpt2 else rows, strict=True)
            options = key in shape.biased, gpt2
            return [loader.read(f"{at}.{name.format(expert)}", n, k, *options) for name, n in parts]

        def linear(key: str, rows: Sequence[int], k: int, norm: str = "") -> list[Linear]:
            parts = read(key, rows, k)
            if not stack_together(parts):
                return [loader.linear(each) for each in parts]
            whole = stacked(parts)
            folds = norm and not gpt2 and whole.keys() <= {"weight", "bias"}
            return [loader.linear(whole, norms[norm].pop() if folds else None)]

        def experts(key: str, rows: Sequence[int], k: int) -> list[Linear]:
            each = [read(key, rows, k, expert) for expert in range(shape.experts)]
            return [loader.experts(f"{at}.{names[key][0].format('*')}", each)]

        linears = {"qkv": linear("qkv", [q, kv, kv], width, "attention_norm")}
        linears["out"] = linear("out", [width], q)
        if kind.sparse:
            linears["router"] = linear("router", [shape.experts], width)
            linears["up"] = experts("expert_up", [shape.expert_inner] * 2, width)
            linears["down"] = experts("expert_down", [width], shape.expert_inner)
        else:
            linears["up"] = linear("up", [shape.inner] * (2 - gpt2), width, "mlp_norm")
            linears["down"] = linear("down", [width], shape.inner)
        return Layer(kind, {key: [*map(loader.put, each)] for key, each in norms.items()}, linears)

    def logits(self, cache: "Cache", batch: Batch) -> Any:
        """Add the new tokens to the cache. Return the float32 logits after each sequence."""
        shape = self.shape
        if shape.family.gpt2:
            x = placed_embedding(self.table, batch.tokens, self.places, batch.positions)
        elif shape.family.gemma:
            x = scaled_embedding(self.table, batch.tokens, shape.width**0.5)
        else:
            x = ck.embedding(self.table, batch.tokens)
        for layer, pages in zip(self.layers, cache.layers, strict=True):
            self._attend(x, layer, pages, cache.ropes.get(layer.kind.type), batch)
            self._mix(x, layer)
        x = x if batch.starts is None else ck.embedding(x, batch.last)
        logits = self.head(self._normed(x, self.norm), out_dtype="float32")
        return capped(logits, shape.final_softcap, out=logits) if shape.final_softcap else logits

    def _normed(self, x: Any, norm: list[Any]) -> Any:
        if self.shape.family.gpt2:
            return layer_normed(x, *norm, self.shape.eps, self.dtype)
        return ck.rms_norm(x, *norm, eps=self.shape.eps)

    def _project(self, x: Any, norm: list[Any], linear: Linear, **options: Any) -> Any:
        if not norm and len(x) <= FOLDED_ROWS:
            return linear(x, normalize=True, eps=self.shape.eps, **options)
        return linear(self._normed(x, norm), **options)

    def _add(self, x: Any, h: Any, linear: Linear, norm: list[Any] | None) -> None:
        if norm:
            add_normed(x, linear(h), *norm, self.shape.eps, out=x)
        else:
            linear(h, residual=x, out_dtype=x.dtype, out=x)

    def _attend(self, x: Any, layer: Layer, pages: Any, rope: Any, batch: Batch) -> None:
        shape, norm, parts = self.shape, layer.norms["attention_norm"], layer.linears["qkv"]
        heads, keys = shape.heads, shape.heads + shape.kv_heads
        if len(parts) == 1:
            qkv = self._project(x, norm, *parts)
        else:
            qkv = self.loader.empty((len(x), (keys + shape.kv_heads) * shape.dim), self.dtype)
            h, edges = self._normed(x, norm), [0, heads * shape.dim, keys * shape.dim, None]
            for index, part in enumerate(parts):
                part(h, out=qkv[:, edges[index] : edges[index + 1]])
        qkv = qkv.reshape(len(x), -1, shape.dim)
        if "heads" in layer.norms:
            ck.rms_norm(qkv[:, :keys], *layer.norms["heads"], eps=shape.eps, out=qkv[:, :keys])
        q, k, v = qkv[:, :heads], qkv[:, heads:keys], qkv[:, keys:]
        k_cache, v_cache = pages
        if rope:
            q = ck.rope_append_kv(
                q, k, v, rope[0], rope[1], batch.positions, k_cache, v_cache, batch.slots
            )
        else:
            ck.append_kv(k, v, k_cache, v_cache, batch.slots)
        h = ck.paged_attention(
            q,
            k_cache,
            v_cache,
            batch.table,
            batch.lengths,
            query_start=batch.starts,
            window=layer.kind.window,
            scale=layer.kind.scale,
            softcap=shape.softcap,
        )
        self._add(
            x, h.reshape(len(x), -1), layer.linears["out"][0], layer.norms.get("after_attention")
        )

    def _mix(self, x: Any, layer: Layer) -> None:
        shape, norm = self.shape, layer.norms["mlp_norm"]
        (up, *apart), (down,) = layer.linears["up"], layer.linears["down"]
        if layer.kind.sparse:
            h = self._normed(x, norm)
            scores = layer.linears["router"][0](h, out_dtype="float32")
            routing = ck.route(scores, shape.chosen, normalize=shape.normalizes_choice)
            options: dict[str, Any] = {"gate_up_scale": up.scale, "down_scale": down.scale}
            added(
                x,
                ck.moe(h, up.weight, down.weight, *routing, activation=shape.gated, **options),
                out=x,
            )
            return
        if apart:
            h = self._normed(x, norm)
            h = apart[0](h, gate=up(h, activation=shape.alone))
        else:
            h = self._project(
                x, norm, up, activation=shape.alone if shape.family.gpt2 else shape.gated
            )
        self._add(x, h, down, layer.norms.get("after_mlp"))


class Cache:
    """Each layer's keys and values, and the RoPE tables for sequences of up to `longest` tokens."""

    def __init__(self, model: Model, pages: int, longest: int) -> None:
        shape, loader = model.shape, model.loader
        sizes = (2, pages, PAGE, shape.kv_heads, shape.dim)
        self.layers = [tuple(loader.empty(sizes, model.dtype)) for _ in model.layers]
        self.ropes = {key: [*map(loader.put, e)] for key, e in shape.rope_tables(longest).items()}

    @staticmethod
    def page_bytes(model: Model) -> int:
        shape = model.shape
        return (
            2
            * len(shape.kinds)
            * PAGE
            * shape.kv_heads
            * shape.dim
            * np.dtype(model.dtype).itemsize
        )
