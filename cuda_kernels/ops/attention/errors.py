"""How far attention may err, at worst and typically. docs/attention.md has the table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.cases import Arguments
from ...core.dtypes import exact
from . import reference

# By the dtype of `q`: the errors of a weight, of a tiny weight and of a dot product.
ERRORS = {
    "float32": (0, 0, 2e-6),
    "tf32": (2.0**-10 + 2.0**-20, 0, 2.0**-10 + 4e-6),
    "float16": (2.0**-11, 2.0**-33, 4e-6),
    "bfloat16": (2.0**-8, 0, 4e-6),
    "float8_e4m3fn": (2.0**-4 + 2.0**-6, 2.0**-18, 2.0**-6),
}
# The root mean square error of a weight and of a dot product.
NOISE = {
    "float32": (0, 2.0**-23),
    "tf32": (2.0**-11, 2.0**-11),  # the second over the square root of the dim
    "float16": (2.0**-12, 2.0**-23),
    "bfloat16": (2.0**-9, 2.0**-23),
    "float8_e4m3fn": (2.0**-5, 2.0**-13),
}


def largest(values: np.ndarray) -> Any:
    return values.max(initial=0, where=np.isfinite(values))


@dataclass(frozen=True)
class _Sizes:
    """What the errors of a call are relative to."""

    op: str
    arguments: Arguments

    def __call__(self, name: str, otherwise: float = 1) -> Any:
        given = self.arguments.get(name)
        return np.abs(exact(np.asarray(otherwise if given is None else given)))

    @property
    def kind(self) -> str:
        dtype: str = self.arguments["q"].dtype.name
        return "tf32" if dtype == "float32" and self.arguments.get("fast") else dtype

    @property
    def v(self) -> str:
        return "v_cache" if "v_cache" in self.arguments else "v"

    @property
    def keys(self) -> int:
        lengths = self.arguments.get("seq_lens")
        return int(self.arguments["k"].shape[-3] if lengths is None else lengths.max(initial=0))

    @property
    def scale(self) -> Any:
        given = self.arguments["scale"]
        return self.arguments["q"].shape[-1] ** -0.5 if given is None else given

    def attend(self, **changes: Any) -> Any:
        return getattr(reference, self.op)(**self.arguments | changes | {"return_lse": True})

    def of_score(self, of_product: float, lse: np.ndarray) -> Any:
        q_norms = np.linalg.norm(self("q") * self("q_scale"), axis=-1)
        k_norms = np.linalg.norm(self(self.v.replace("v", "k")), axis=-1)
        error = of_product * abs(self.scale) * q_norms * largest(k_norms) * self("k_scale").max()
        return error + 1e-5 * self("softcap", 0) + 2e-7 * np.where(np.isfinite(lse), np.abs(lse), 0)

    @property
    def largest_value(self) -> Any:
        return largest(self(self.v)) * self("v_scale").max()


def bound(op: str, arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    size = _Sizes(op, arguments)
    mean_size, lse = size.attend(**{size.v: size(size.v)}, v_scale=size("v_scale"))
    of_weight, of_tiny, of_product = ERRORS[size.kind]
    of_score, of_sum = size.of_score(of_product, lse), 2e-5 * max(1, size.keys / 256)
    slack = (of_weight + of_sum + np.expm1(2 * np.minimum(of_score, 40)))[..., None] * mean_size
    slack += of_tiny * size.keys * size.largest_value * (mean_size > 0)
    return {"y": slack, "lse": of_score + of_sum}


def noise(op: str, arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """Each weight `p` is rounded by itself, so the errors add up like `sqrt(Σ p² v²)`."""
    size = _Sizes(op, arguments)
    lse = results["lse"] if "lse" in results else size.attend()[1]
    # Doubling the scores squares the weights, up to their sum.
    doubled = {
        name: 2 * exact(np.asarray(given))
        for name in ("softcap", "mask", "sinks")
        if (given := arguments.get(name)) is not None and "float" in np.asarray(given).dtype.name
    }
    squares = {size.v: size(size.v) ** 2, "v_scale": size("v_scale") ** 2}
    mean_square, lse_doubled = size.attend(scale=2 * size.scale, **doubled, **squares)
    focus = np.nan_to_num(np.exp(np.minimum(lse_doubled / 2 - lse, 0)))[..., None]  # sqrt(Σ p²)
    walk, total = focus * np.sqrt(mean_square), np.abs(results["y"])

    (of_weight, of_product), of_tiny = NOISE[size.kind], ERRORS[size.kind][1]
    of_product /= arguments["q"].shape[-1] ** 0.5 if size.kind == "tf32" else 1
    of_score, of_sum = size.of_score(of_product, lse), 2.0**-24 * (16 + size.keys / 4)
    error = (of_weight + of_score[..., None]) * walk + (of_score[..., None] + of_sum) * total
    error += of_sum * walk + of_tiny * focus * size.keys**0.5 * size.largest_value
    # Equal weights round alike, and fp8 tensor cores truncate.
    return {"y": error + of_weight / 8 * total, "lse": of_score + of_sum}
