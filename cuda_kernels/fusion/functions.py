"""NumPy's functions on traced values, in terms of the primitives."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from ..core import dtypes
from . import gathers, reductions
from .arrays import Traced, elementwise, matmul, note_novelty, result
from .errors import refuse
from .indexing import Index, joined
from .primitives import PRIMITIVES, apply, cast, common_shape, converted, full, where
from .reductions import Over
from .values import Value, relabelled, traced


def _truth(x: Any) -> Value:
    value = traced(x, "a logical function")
    return value if value.dtype == "bool" else apply("not_equal", value, 0)


def _ignoring_nan(name: str, a: Any, b: Any) -> Value:
    return where(apply("isnan", a), b, where(apply("isnan", b), a, apply(name, a, b)))


def _times_log(name: str, x: Any, y: Any) -> Value:
    zero = apply("bitwise_and", apply("equal", x, 0), apply("equal", y, y))
    return where(zero, 0, apply("multiply", x, apply(name, y)))


def _times(factor: float, x: Any) -> Value:
    return apply("multiply", x, factor)


# The ufuncs that are no primitives themselves. The last three are SciPy's, like `erf`.
UFUNCS: dict[str, Callable[..., Value]] = {
    "square": lambda x: apply("multiply", x, x),
    "fabs": lambda x: apply("absolute", _times(1.0, x)),
    "fmax": partial(_ignoring_nan, "maximum"),
    "fmin": partial(_ignoring_nan, "minimum"),
    "logical_not": lambda x: apply("invert", _truth(x)),
    **{
        f"logical_{name}": lambda a, b, name=name: apply(f"bitwise_{name}", _truth(a), _truth(b))
        for name in ("and", "or", "xor")
    },
    **dict.fromkeys(("radians", "deg2rad"), partial(_times, math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), partial(_times, 180 / math.pi)),
    "tan": lambda x: apply("divide", apply("sin", x), apply("cos", x)),
    "expit": partial(apply, "sigmoid"),
    "xlogy": partial(_times_log, "log"),
    "xlog1py": partial(_times_log, "log1p"),
}


def call_ufunc(ufunc: Any, method: str, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    name, (out, *_) = ufunc.__name__, options.pop("out", [None])
    if method != "__call__":
        refuse(f"numpy.{name}.{method}", "use sum, prod, max, min, any or all, or broadcasting")
    if options:
        refuse(f"numpy.{name} with {next(iter(options))}=", "use astype or numpy.where instead")
    if name == "matmul":
        value = traced(matmul(*operands), name)
    elif name in PRIMITIVES:
        value = elementwise(name, *operands)
    elif name in UFUNCS:
        note_novelty()
        value = UFUNCS[name](*operands)
    else:
        refuse(f"numpy.{name}")
    return result(value) if out is None else _stored(name, out, value)


def _stored(name: str, out: Any, value: Value) -> Traced:
    traced(out, f"the out= of {name}")
    return out._update(name, value)  # type: ignore[no-any-return]


def _reduction(op: str, compute: Callable[..., Value], *names: str) -> Callable[..., Traced]:
    """`names` are the options that it takes after `axis`. Only `dtype` may come by position."""

    def function(
        a: Any, axis: Any = None, *more: Any, keepdims: bool = False, **given: Any
    ) -> Traced:
        if len(more) > ("dtype" in names):
            refuse(f"{op} with so many arguments by position", "pass them by name")
        given |= dict(zip(["dtype"], more, strict=False))
        given = {name: each for name, each in given.items() if each is not None}
        for name in given.keys() - names:
            refuse(f"{op} with {name}=", "leave it out, or use numpy.where")
        if "dtype" in given:
            given["dtype"] = dtypes.named(given["dtype"], f"{op}: dtype")
        x = traced(a, op)
        over = Over(op, x, axis, keepdims)
        return result(over.finish(compute(x, over, **given)))

    return function


def _std(x: Value, over: Over, **options: Any) -> Value:
    return apply("sqrt", reductions.var(x, over, **options))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    value = traced(x, "norm")
    axes = len(value.shape) if axis is None else len(axis) if isinstance(axis, tuple) else 1
    if axes != 1 and ord not in (None, "fro"):
        refuse(f"a matrix norm with ord={ord!r}", "pass axis=-1 for the norms of the rows")
    over = Over("norm", value, axis, keepdims)
    return result(over.finish(reductions.norm(value, over, ord)))


def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    value = traced(a, "clip")
    for name, *limits in (("maximum", a_min, min), ("minimum", a_max, max)):
        for limit in (each for each in limits if each is not None):
            value = apply(name, value, limit)
    return value if out is None else _stored("clip", out, value)


def _round(a: Any, decimals: int = 0) -> Value:
    value = traced(a, "round")
    if decimals:
        refuse("round with decimals", "multiply, round and divide")
    return apply("rint", value) if "float" in value.dtype else value


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    import ml_dtypes

    value = traced(x, "nan_to_num")
    if "float" not in value.dtype:
        return value
    largest = float(ml_dtypes.finfo(dtypes.numpy_dtype(value.dtype)).max)  # type: ignore[no-untyped-call]
    fixed = where(apply("isnan", value), nan, value)
    for sign, given in ((1, posinf), (-1, neginf)):
        new = sign * largest if given is None else given
        fixed = where(apply("equal", value, sign * math.inf), new, fixed)
    return fixed


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Value:
    like = traced(a, "full_like")
    return full(like.shape, fill_value, dtypes.named(like.dtype if dtype is None else dtype))


def _require_last(op: str, axis: Any, count: int) -> None:
    if axis not in (-1, count - 1):
        refuse(f"{op} along axis {axis}", "it may go along the last axis, with axis=-1")


def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> Value:
    parts = [traced(each, "concatenate") for each in arrays]
    _require_last("concatenate", axis, len(parts[0].shape))
    return joined(parts)


def _stack(arrays: Sequence[Any], axis: Any = 0) -> Value:
    _require_last("stack", axis, len(traced(arrays[0], "stack").shape) + 1)
    return _concatenate([Traced(traced(each, "stack"))[..., None] for each in arrays], -1)


def _along(x: Traced, axis: int, item: Any) -> Traced:
    if not -x.ndim <= axis < x.ndim:
        raise np.exceptions.AxisError(axis, x.ndim)
    return x[(*[slice(None)] * (axis % x.ndim), item)]


def _split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    size, cuts = ary.shape[axis], indices_or_sections
    if isinstance(cuts, int | np.integer):
        if size % cuts:
            raise ValueError("array split does not result in an equal division")
        cuts = [size // cuts * each for each in range(1, cuts)]
    return [_along(ary, axis, slice(*each)) for each in pairwise([None, *cuts, None])]


def _roll(a: Traced, shift: int, axis: Any = None) -> Value:
    _require_last("roll", 0 if axis is None and a.ndim == 1 else axis, a.ndim)
    cut = -shift % max(a.shape[-1], 1)
    return _concatenate([a[..., cut:], a[..., :cut]], -1)


def _diff(a: Traced, *, axis: int = -1) -> Value:
    ends = (_along(a, axis, each) for each in (slice(1, None), slice(-1)))
    return apply("not_equal" if a.dtype == bool else "subtract", *ends)


def _expand_dims(a: Traced, axis: int) -> Traced:
    return a[(*[slice(None)] * range(a.ndim + 1)[axis], None)]


def _reshape(a: Traced, *shape: Any) -> Traced:
    """Only one that adds or drops axes of size 1."""
    sizes = [*shape[0]] if isinstance(shape[0], tuple | list) else [*shape]
    sizes = [a.size // -math.prod(sizes) if each == -1 else each for each in sizes]
    places = [i - len(sizes) for i, each in enumerate(sizes) if each != 1]
    if [sizes[i] for i in places] != [each for each in a.shape if each != 1]:
        refuse(".reshape", "reshape the argument or the result instead: views cost nothing")
    axes = [(0, 0, None) if each == 1 else (0, 1, places.pop(0)) for each in a.shape]
    return a._view(Index(tuple(axes), tuple(sizes)))


def _squeeze(a: Traced, axis: int) -> Traced:
    if a.shape[axis] != 1:
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return _along(a, axis, 0)


def _swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    order = [*range(a.ndim)]
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return a.transpose(order)


def _broadcast_to(array: Any, shape: Sequence[int]) -> Value:
    value = traced(array, "broadcast_to")
    if common_shape("broadcast_to", [value, full((*shape,), 0, "bool")]) != (*shape,):
        raise ValueError(f"shape {value.shape} does not broadcast to {shape}")
    return relabelled(value, value.dtype, (*shape,))


def _take(a: Any, indices: Any, axis: int | None = None) -> Traced:
    table = Traced(traced(a, "take"))
    if axis is None and table.ndim != 1:
        refuse("take with no axis", "name the axis")
    return _along(table, axis or 0, indices)


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Value:
    x, index = (traced(each, "take_along_axis") for each in (arr, indices))
    if len(x.shape) != len(index.shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    _require_last("take_along_axis", axis, len(x.shape))
    return gathers.take_along(x, index)


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Value:
    x = traced(a, "repeat")
    _require_last("repeat", 0 if axis is None and len(x.shape) == 1 else axis, len(x.shape))
    return gathers.repeat(x, range(repeats).stop)


def _dot(a: Any, b: Any) -> Any:
    x, y = (traced(each, "dot") for each in (a, b))
    if len(x.shape) == len(y.shape) == 1 and x.shape == y.shape:
        total = FUNCTIONS["sum"](apply("multiply", x, y))._traced
        return total if "float" in total.dtype else converted(total, apply("add", x, y).dtype)
    if not x.shape or not 0 < len(y.shape) <= 2:
        refuse("dot of these shapes", "use @ or *")
    return matmul(a, b)


def _of_truths(how: str, x: Value, over: Over) -> Value:
    return over(how, _truth(x))


_REDUCTIONS = {
    **{how: _reduction(how, partial(reductions.plain, how), "dtype") for how in ("sum", "prod")},
    **{how: _reduction(how, partial(reductions.plain, how)) for how in ("max", "min")},
    **{
        f"arg{how}": _reduction(f"arg{how}", partial(reductions.position, how))
        for how in ("max", "min")
    },
    "any": _reduction("any", partial(_of_truths, "max")),
    "all": _reduction("all", partial(_of_truths, "min")),
    "mean": _reduction("mean", reductions.mean, "dtype"),
    "var": _reduction("var", reductions.var, "dtype", "ddof"),
    "std": _reduction("std", _std, "dtype", "ddof"),
}
METHODS: dict[str, Callable[..., Any]] = _REDUCTIONS | {
    "clip": _clip,
    "copy": lambda a: Traced(traced(a, "copy")),
    "dot": _dot,
    "repeat": _repeat,
    "reshape": _reshape,
    "round": _round,
    "squeeze": _squeeze,
    "swapaxes": _swapaxes,
    "take": _take,
}
FUNCTIONS: dict[str, Callable[..., Any]] = METHODS | {
    "amax": _REDUCTIONS["max"],
    "amin": _REDUCTIONS["min"],
    "around": _round,
    "astype": lambda x, dtype: cast(traced(x, "astype"), dtypes.named(dtype)),
    "broadcast_to": _broadcast_to,
    "concatenate": _concatenate,
    "count_nonzero": _reduction(
        "count_nonzero", lambda x, over: reductions.plain("sum", _truth(x), over)
    ),
    "diff": _diff,
    "expand_dims": _expand_dims,
    "flip": lambda m, axis: _along(m, axis, slice(None, None, -1)),
    "full_like": _full_like,
    "nan_to_num": _nan_to_num,
    "ndim": lambda a: a.ndim,
    "norm": _norm,
    "ones_like": lambda a, dtype=None: _full_like(a, 1, dtype),
    "roll": _roll,
    "shape": lambda a: a.shape,
    "split": _split,
    "stack": _stack,
    "take_along_axis": _take_along_axis,
    "transpose": lambda a, axes=None: a.transpose(axes),
    "where": where,
    "zeros_like": lambda a, dtype=None: _full_like(a, 0, dtype),
}
_signature = cache(inspect.signature)


def call_function(name: str, prefix: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name not in FUNCTIONS or prefix not in (".", "numpy.", "numpy.linalg."):
        refuse(prefix + name)
    note_novelty()
    function = FUNCTIONS[name]
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        names = ", ".join(_signature(function).parameters)
        refuse(f"{prefix}{name} with these arguments", f"it may take {names}")
    made = function(*args, **kwargs)
    return Traced(made) if isinstance(made, Value) else made
