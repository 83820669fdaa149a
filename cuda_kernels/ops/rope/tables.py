"""The tables that `rope` takes."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.typing import DTypeLike

_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# The lengths only describe the model, unless its rope_type lists them.
_ALWAYS = (
    "rope_type",
    "type",
    "rope_theta",
    "original_max_position_embeddings",
    "max_position_embeddings",
)
_ADVICE = {
    "partial_rotary_factor": "leave it out, and pass dim=int(head_dim * partial_rotary_factor)"
}


def rope_tables(
    positions: int,
    dim: int,
    *,
    base: float | None = None,
    scaling: Mapping[str, Any] | None = None,
    dtype: DTypeLike = "float32",
) -> tuple[np.ndarray, np.ndarray]:
    """Return NumPy tables `(cos, sin)` of shape `(positions, dim / 2)`, computed in float64.

    Parameters
    ----------
    positions : int
        The number of positions, counted from 0.
    dim : int
        The number of channels to rotate, which is even.
    base : float, optional
        Pair `i` turns by `base ** (-2 i / dim)` for each position. By default the `rope_theta`
        of `scaling`, or else 10000.
    scaling : mapping, optional
        A model config's `rope_scaling` or `rope_parameters`. Its `rope_type` is "default";
        "linear", with `factor`; or "llama3", with `factor`, `low_freq_factor`, `high_freq_factor`
        and `original_max_position_embeddings`. Any other key that could matter is refused.
    dtype : float32, float16 or bfloat16
    """
    name = dtypes.named(dtype, "rope_tables: dtype", ("float32", "float16", "bfloat16"))
    if operator.index(positions) < 0:
        raise ValueError(f"rope_tables: positions is {positions}; it must not be negative")
    if operator.index(dim) < 2 or dim % 2:
        raise ValueError(f"rope_tables: dim is {dim}; it must be even and positive")
    if not isinstance(scaling, Mapping | None):
        raise TypeError(f"rope_tables: scaling is {scaling!r}; it must be a mapping with rope_type")
    theta = (scaling or {}).get("rope_theta")
    if None not in (base, theta) and base != theta:
        raise ValueError(f"rope_tables: base is {base}, but rope_theta is {theta}; pass only one")
    base = next(each for each in (base, theta, 10000.0) if each is not None)
    rates = _positive("base", base) ** (-np.arange(0, dim, 2) / dim)
    angles = np.outer(np.arange(positions), rates if scaling is None else _scaled(rates, scaling))
    return dtypes.convert(np.cos(angles), name), dtypes.convert(np.sin(angles), name)


def _positive(name: str, value: Any) -> float:
    if not (isinstance(value, int | float) or dtypes.is_number(value)) or not 0 < value < math.inf:
        raise ValueError(f"rope_tables: {name} is {value!r}; it must be a positive number")
    return float(value)


def _scaled(rates: np.ndarray, scaling: Mapping[str, Any]) -> np.ndarray:
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind not in _KEYS:
        raise ValueError(f"rope_tables: rope_type is {kind!r}; it must be one of {tuple(_KEYS)}")
    for key, value in scaling.items():
        neutral = value is None or (key.endswith("factor") and value == 1)
        if key not in (*_KEYS[kind], *_ALWAYS) and not neutral:
            advice = _ADVICE.get(key, f"rope_type {kind!r} has no such setting")
            raise ValueError(f"rope_tables: scaling has {key}={value!r}; {advice}")
    values = [_positive(f"scaling[{key!r}]", scaling.get(key)) for key in _KEYS[kind]]
    if kind != "llama3":
        return rates / values[0] if values else rates
    factor, low, high, trained = values
    if high <= low:
        raise ValueError("rope_tables: high_freq_factor must be greater than low_freq_factor")
    # Pairs that turned often within the trained length keep their rate; slow ones are stretched.
    kept = np.clip((trained * rates / (2 * np.pi) - low) / (high - low), 0, 1)
    return dtypes.exact(rates * (kept + (1 - kept) / factor))
