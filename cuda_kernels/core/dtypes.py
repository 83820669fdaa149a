"""The element types, which the package knows by name."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from .typing import DTypeLike

# name: size, DLPack's code, and the type in device code
_TABLE = {
    "float32": (4, 2, "float"),
    "float16": (2, 2, "ck::f16"),
    "bfloat16": (2, 4, "ck::bf16"),
    "float8_e4m3fn": (1, 10, "ck::e4m3"),
    "float8_e5m2": (1, 12, "ck::e5m2"),
    "float64": (8, 2, "double"),
    **{f"int{8 * size}": (size, 0, f"ck::i{8 * size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": (size, 1, f"ck::u{8 * size}") for size in (1, 2, 4, 8)},
    "bool": (1, 6, "ck::boolean"),
}
NAMES = tuple(_TABLE)
ITEMSIZES = {name: size for name, (size, _, _) in _TABLE.items()}
DLPACK = {name: (code, 8 * size) for name, (size, code, _) in _TABLE.items()}
DEVICE_TYPES = {name: type for name, (_, _, type) in _TABLE.items()}
FLOAT8_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
FLOAT8 = tuple(FLOAT8_LARGEST)
EXTENDED = ("bfloat16", *FLOAT8)  # NumPy has these only through ml_dtypes


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in EXTENDED:
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def unsupported(label: str, what: object, accepted: Sequence[str] = NAMES) -> TypeError:
    return TypeError(f"{label} has dtype {what}; it must be {' or '.join(accepted)}")


def of_array(dtype: np.dtype[Any], label: str) -> str:
    if not dtype.isnative:
        raise TypeError(f"{label} has swapped bytes ({dtype.str}); use its .astype({dtype.name!r})")
    if dtype.name not in _TABLE:
        raise unsupported(label, dtype)
    return dtype.name


def of_interface(array: object, typestr: str) -> np.dtype[Any]:
    """Read an array interface's type, which cannot name the extended dtypes by itself."""
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.name in EXTENDED:
        return dtype
    return numpy_dtype("bfloat16") if typestr[1:] == "V2" else np.dtype(typestr)


def named(dtype: DTypeLike, label: str = "dtype", accepted: Sequence[str] = NAMES) -> str:
    """Read a dtype argument."""
    name = dtype
    if dtype is not None and not (isinstance(dtype, str) and dtype in _TABLE):
        try:
            resolved = np.dtype(dtype)
            name = resolved.name if resolved.isnative else resolved.str
        except (TypeError, ValueError):
            name = str(dtype).removeprefix("torch.")
    if name not in accepted:
        raise TypeError(f"{label} is {name!r}; it must be {' or '.join(accepted)}")
    return str(name)


def is_number(value: object) -> bool:
    """Whether `value` is a real NumPy scalar, ml_dtypes' too, or a 0-d array of one."""
    if not isinstance(value, np.generic | np.ndarray):
        return False
    return value.ndim == 0 and value.dtype.name in _TABLE and value.dtype.name != "bool"


def is_float(value: object) -> bool:
    """Whether `value` is an array of any float type."""
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def convert(values: np.ndarray, name: str) -> np.ndarray:
    """Convert elements as `cast` documents."""
    target = numpy_dtype(name)
    if values.dtype == target:
        return values
    with np.errstate(all="ignore"):
        if "float" in values.dtype.name and "int" in name:
            whole, limits = np.trunc(values.astype(np.float64)), np.iinfo(target)
            result = np.where(np.abs(whole) >= 0, whole, 0).clip(limits.min, None).astype(target)
            return np.where(whole >= float(limits.max), target.type(limits.max), result)
        if values.dtype.name in EXTENDED or ("float" in name and target.itemsize < 4):
            values = values.astype(np.float32)
        if name in FLOAT8_LARGEST:
            values = values.clip(-FLOAT8_LARGEST[name], FLOAT8_LARGEST[name])
        return np.asarray(values).astype(target)


def exact(values: np.ndarray) -> np.ndarray:
    """Upcast to float64, in which the references compute."""
    return np.asarray(values, np.float64)
