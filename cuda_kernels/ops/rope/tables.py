"""The tables that `rope` takes."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.typing import DTypeLike

_TRAINED = "original_max_position_embeddings"
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _TRAINED),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
# The lengths only describe the model, unless its rope_type needs them.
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
        A model config's `rope_scaling` or `rope_parameters`, as transformers reads it. Its
        `rope_type` is "default", "linear", "llama3", "yarn" or "longrope". The last three need
        `original_max_position_embeddings` in it, and the last two multiply both tables by their
        attention factor. LongRoPE takes `long_factor` if `positions` is beyond that length. Any
        other key that could matter is refused.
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
    rates, size = (rates, 1) if scaling is None else _scaled(rates, base, positions, scaling)
    angles = np.outer(np.arange(positions), rates)
    return dtypes.convert(size * np.cos(angles), name), dtypes.convert(size * np.sin(angles), name)


def _positive(name: str, value: Any) -> float:
    if not (isinstance(value, int | float) or dtypes.is_number(value)) or not 0 < value < math.inf:
        raise ValueError(f"rope_tables: {name} is {value!r}; it must be a positive number")
    return float(value)


def _kind(scaling: Mapping[str, Any]) -> str:
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind not in _KEYS:
        raise ValueError(f"rope_tables: rope_type is {kind!r}; it must be one of {tuple(_KEYS)}")
    for key, value in scaling.items():
        neutral = value is None or (key.endswith("factor") and np.isscalar(value) and value == 1)
        if key not in (*_KEYS[kind], *_ALWAYS) and not neutral:
            advice = _ADVICE.get(key, f"rope_type {kind!r} has no such setting")
            raise ValueError(f"rope_tables: scaling has {key}={value!r}; {advice}")
    return str(kind)


def _setting(scaling: Mapping[str, Any], key: str, usual: float | None = None) -> float:
    given = scaling.get(key)
    return _positive(f"scaling[{key!r}]", usual if given is None else given)


def _stretch(scaling: Mapping[str, Any]) -> float:
    if scaling.get("factor") is None and "max_position_embeddings" in scaling:
        return _setting(scaling, "max_position_embeddings") / _setting(scaling, _TRAINED)
    return _setting(scaling, "factor")


def _yarn(rates: np.ndarray, base: float, scaling: Mapping[str, Any]) -> tuple[np.ndarray, float]:
    factor, trained, pairs = _stretch(scaling), _setting(scaling, _TRAINED), len(rates)
    # The pairs that turn so many times within the trained length.
    low, high = (
        pairs * math.log(trained / (2 * math.pi * _setting(scaling, key, turns))) / math.log(base)
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - low) / ((high - low) or 0.001), 0, 1)
    growth, both = 0.1 * math.log(max(factor, 1)), ("mscale", "mscale_all_dim")
    over, under = (
        (_setting(scaling, key) for key in both) if all(map(scaling.get, both)) else (1, 0)
    )
    size = _setting(scaling, "attention_factor", (1 + growth * over) / (1 + growth * under))
    return rates * (1 - stretched + stretched / factor), size


def _longrope(
    rates: np.ndarray, positions: int, scaling: Mapping[str, Any]
) -> tuple[np.ndarray, float]:
    trained, factors = _setting(scaling, _TRAINED), []
    for key in ("short_factor", "long_factor"):
        if np.shape(scaling.get(key)) != rates.shape:  # type: ignore[arg-type]
            raise ValueError(
                f"rope_tables: scaling[{key!r}] must list {len(rates)} numbers, one for each pair"
            )
        factors.append([_positive(f"an entry of scaling[{key!r}]", each) for each in scaling[key]])
    usual = None
    if scaling.get("attention_factor") is None:
        usual = math.sqrt(1 + math.log(max(_stretch(scaling), 1)) / math.log(trained))
    return rates / factors[positions > trained], _setting(scaling, "attention_factor", usual)


def _scaled(
    rates: np.ndarray, base: float, positions: int, scaling: Mapping[str, Any]
) -> tuple[np.ndarray, float]:
    """The pairs' new rates, and what multiplies both tables."""
    if (kind := _kind(scaling)) == "yarn":
        return _yarn(rates, base, scaling)
    if kind == "longrope":
        return _longrope(rates, positions, scaling)
    values = [_setting(scaling, key) for key in _KEYS[kind]]
    if kind != "llama3":
        return rates / values[0] if values else rates, 1
    factor, low, high, trained = values
    if high <= low:
        raise ValueError("rope_tables: high_freq_factor must be greater than low_freq_factor")
    # Pairs that turned often within the trained length keep their rate; slow ones are stretched.
    kept = np.clip((trained * rates / (2 * np.pi) - low) / (high - low), 0, 1)
    return dtypes.exact(rates * (kept + (1 - kept) / factor)), 1
