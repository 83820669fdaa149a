"""What a traced function holds in place of an array. It answers as NumPy's arrays do."""

from collections.abc import Callable, Iterator
from functools import reduce
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from ..core import dtypes
from ..core.layout import Shape, broadcast_shapes
from ..core.symbols import Symbol
from ..core.typing import DTypeLike
from ..runtime import call, ops
from . import gathers, primitives
from .errors import refuse
from .indexing import Index, indexed, joined, sliced
from .values import Options, Stage, Value, layout_of, relabelled, traced

# Release 0.1 did + - * on these in float32, and had no other NumPy.
EXACT_IN_FLOAT32 = (
    *("float32", "float16", "bfloat16", *dtypes.FLOAT8),
    *("int8", "uint8", "int16", "uint16", "bool"),
)
_FIRST_OPERATORS = ("add", "subtract", "multiply", "divide", "negative", "positive")
_KINDS = "buif"  # a result may go to an array of its own kind or a later one


def _tracer() -> Any:
    request = call.current_request()
    if request is None or not hasattr(request.tracer, "novel"):
        refuse("a traced value that outlived its function", "return it instead of keeping it")
    return request.tracer


def note_novelty() -> None:
    """Say that the function does what release 0.1 refused."""
    _tracer().novel = True


def _kind(dtype: str) -> int:
    return _KINDS.index("f" if "float" in dtype else dtype[0])


def elementwise(name: str, *given: Any) -> Value:
    operands, tracer = [traced(each, name) for each in given], _tracer()
    arrays = [each.dtype for each in operands if not each.layout.is_number]
    if name not in _FIRST_OPERATORS or any(each not in EXACT_IN_FLOAT32 for each in arrays):
        tracer.novel = True
    elif tracer.as_released and name != "divide" and arrays:
        dtype = primitives.common_dtype(operands)
        if "float" not in dtype:
            tracer.widened = dtype
            operands = [primitives.converted(each, "float32") for each in operands]
    return primitives.apply(name, *operands)


class Traced:
    """A view reads through to its `base`, and writes through, so changes show as in NumPy."""

    __array_priority__ = 1000

    def __init__(self, value: Value | Index, base: "Traced | None" = None) -> None:
        self._held, self._base = value, base
        self._scalar = False  # as NumPy's scalars, which never change
        self._row: tuple[Value, Value, list[Value]] | None = None  # itself, its table, its indices

    @property
    def _traced(self) -> Value:
        if isinstance(self._held, Index):
            assert self._base is not None
            return indexed(self._base._traced, self._held)
        return self._held

    @property
    def shape(self) -> Shape:
        return self._traced.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._traced.layout.nbytes // self._traced.layout.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.numpy_dtype(self._traced.dtype)

    @property
    def T(self) -> "Traced":
        return self.transpose()

    @property
    def mT(self) -> "Traced":
        return self.swapaxes(-1, -2)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        value = self._traced
        kind = "number" if value.layout.is_number else f"{value.dtype} array {value.shape}"
        return f"<traced {kind}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __hash__(self) -> int:
        return id(self)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "Traced":
        name, value = dtypes.named(dtype, "astype: dtype"), self._traced
        if name not in EXACT_IN_FLOAT32 or not copy:
            note_novelty()
        return self if name == value.dtype and not copy else Traced(primitives.cast(value, name))

    def transpose(self, *axes: Any) -> "Traced":
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], Integral) else axes or None
        count = self.ndim
        order = [*range(count)][::-1] if given is None else [each % count for each in given]
        if sorted(order) != [*range(count)]:
            raise ValueError(f"axes {given} do not match an array of shape {self.shape}")
        places = tuple((0, 1, order.index(axis) - count) for axis in range(count))
        return self._view(Index(places, tuple(self.shape[axis] for axis in order)))

    def _view(self, index: Index) -> "Traced":
        note_novelty()
        indexed(self._traced, index)  # so that a refusal names this line
        if isinstance(self._held, Index):
            return Traced(self._held.then(index), self._base)
        return Traced(index, self)

    def __getitem__(self, key: Any) -> "Traced":
        items = [*key] if isinstance(key, tuple) else [key]
        places = [i for i, each in enumerate(items) if not _is_basic(each)]
        if not places:
            view = self._view(Index.of(self.shape, items))
            return (
                view if view.shape or any(each is ... for each in items) else result(view._traced)
            )
        note_novelty()
        indices = [traced(items[i], "indexing") for i in places]
        # With an array among them, NumPy takes integers as arrays too.
        fixed = [i for i, each in enumerate(items) if _is_integer(each)]
        together = sorted(places + fixed)
        rest = [slice(None) if i in places else each for i, each in enumerate(items)]
        if self._row and self._row[0] is self._held and len(items) == 1:  # table[i][j]
            return Traced(gathers.gather(self._row[1], [*self._row[2], *indices]))
        table = indexed(self._traced, Index.of(self.shape, rest))
        if together == [*range(len(together))]:
            found = Traced(gathers.gather(table, indices))
            if found.shape and not any(each.shape for each in indices):
                found._row = found._traced, table, indices
            return found
        last = places == [len(items) - 1] and not fixed and len(indices[0].shape) == 1
        if last and (
            any(e is ... for e in items) or sum(e is not None for e in items) == self.ndim
        ):
            return Traced(gathers.take_along(table, indices[0]))
        refuse("this form of indexing", "index the first axes, or the last with a 1-D array")

    def __setitem__(self, key: Any, new: Any) -> None:
        note_novelty()
        value = traced(new, "an assignment")
        if isinstance(key, Traced) and key.dtype == bool and not value.shape:
            mask = key[(..., *[None] * (self.ndim - key.ndim))]
            return self._assign(primitives.where(mask, self._as_own(value), self))
        items = [*key] if isinstance(key, tuple) else [key]
        if not all(map(_is_basic, items)):
            refuse("an assignment through an array of indices", "use numpy.where")
        view = self._view(Index.of(self.shape, items))
        view._assign(view._as_own(value))

    def _as_own(self, value: Value) -> Value:
        dtype = self._traced.dtype
        rounds = dtype in dtypes.FLOAT8 and value.dtype != dtype
        value = primitives.cast(value, dtype) if rounds else primitives.converted(value, dtype)
        return relabelled(value, dtype, value.shape)

    def _update(self, name: str, value: Value) -> "Traced":
        """As a ufunc's `out`."""
        if _kind(value.dtype) > _kind(own := self._traced.dtype):
            raise TypeError(
                f"the {value.dtype} result of {name} cannot be stored in place in {own}"
            )
        self._assign(self._as_own(value))
        return self

    def _assign(self, value: Value) -> None:
        old = self._traced
        if primitives.common_shape("an assignment", [old, value]) != old.shape:
            raise ValueError(f"shape {value.shape} cannot be stored in place in shape {old.shape}")
        if self._scalar or old.layout.is_number:
            raise TypeError("a number cannot be changed in place")
        value = relabelled(value, old.dtype, old.shape)
        if not isinstance(index := self._held, Index):
            self._held = value
            return
        assert self._base is not None
        whole = self._base._traced
        first, step, to = index.axes[-1] if index.axes else (0, 1, -1)
        if to is None:
            index, value = index.with_columns((0, 1, -1), 1), Traced(value)[..., None]._traced
            index = Index((*index.axes[:-2], (first, 1, -1)), index.shape)
        rows = Index.whole(whole.shape)
        same_rows = index.axes[:-1] == rows.axes[:-1] and index.shape[:-1] == whole.shape[:-1]
        if not same_rows or step not in (0, 1) or to not in (None, -1) or not whole.shape:
            refuse("a change through this view", "assign to x[..., a:b], or use numpy.where")
        parts = sliced(whole, 0, first), value, sliced(whole, first + value.columns, whole.columns)
        self._base._assign(value if value.columns == whole.columns else joined(parts))

    def _through(
        self,
        stage: Stage,
        columns: int | None = None,
        dtype: str = "float32",
        options: Options | None = None,
        **others: Any,
    ) -> "Traced":
        """Apply an op's own stage, whose inputs are this as `x` and the `others`."""
        x, inputs = self._traced, {}
        if x.flat and stage.reach != "element":
            what = "a reduction that has lost its axis, such as a loss, combined with rows,"
            refuse(what, "return it and go on outside")
        for name, each in others.items():
            value = None if each is None else traced(each, stage.name)
            if value and name in stage.gathered:
                gathers.require_argument(value, stage.name)
            inputs[name] = (
                value
                if not value or name in stage.gathered
                else primitives.converted(value, "float32")
            )
        rows = [v.shape[:-1] for k, v in inputs.items() if v and k not in stage.tables]
        leading: Any = reduce(broadcast_shapes, rows, x.shape[:-1])  # type: ignore[arg-type]
        shape = (*leading, columns or x.columns) if x.shape else ()
        return Traced(stage({"x": x, **inputs}, options or {}, layout_of(dtype, shape)))

    def _as_scalar(self, op: str, name: str, least: float | None) -> float:
        """Stand in for an op's scalar argument, which `runtime/scalars.pyx` is checking."""
        if not self._traced.layout.is_number or least is None:
            refuse(f"{op} with {name}={self!r}", "make it a constant of the function")
        _tracer().scalars[name] = self._traced, least
        return 0.0

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return _tracer().numpy.call_ufunc(ufunc, method, operands, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _tracer().numpy.call_function(
            function.__name__, f"{function.__module__}.", args, kwargs
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in (numpy := _tracer().numpy).METHODS:
            refuse(f".{name}")
        return lambda *args, **kwargs: numpy.call_function(name, ".", (self, *args), kwargs)

    def __iter__(self) -> Iterator["Traced"]:
        refuse("a loop over an array", "work on all rows at once, or use numpy.split")

    def __bool__(self) -> NoReturn:
        refuse("a branch on a value", "use numpy.where, and & | ~ in place of and, or and not")


def matmul(a: Any, b: Any) -> Any:
    """As NumPy's, whose product of int8 would wrap."""
    if "float" not in (dtype := traced(a, "@").dtype):
        refuse(f"a product of {dtype}", "for int8, call ck.matmul, which gives int32")
    return ops.matmul(a, b)


def result(value: Value) -> Traced:
    made = Traced(value)
    made._scalar = not value.shape
    return made


def _is_integer(item: object) -> bool:
    return isinstance(item, Integral | Symbol) and not isinstance(item, bool)


def _is_basic(item: object) -> bool:
    return item is None or item is ... or isinstance(item, slice) or _is_integer(item)


def _in_place(name: str, x: Traced, other: Any) -> Traced:
    value = elementwise(name, x, other)
    return result(value) if x._scalar or x._traced.layout.is_number else x._update(name, value)


def _define_operators() -> None:
    def define(method: str, function: Callable[..., Any]) -> None:
        setattr(Traced, f"__{method}__", function)

    binary = {
        "add": "add",
        "sub": "subtract",
        "mul": "multiply",
        "truediv": "divide",
        "pow": "power",
        "floordiv": "floor_divide",
        "mod": "remainder",
        "lshift": "left_shift",
        "rshift": "right_shift",
        **{each: f"bitwise_{each}" for each in ("and", "or", "xor")},
    }
    others = {
        "lt": "less",
        "le": "less_equal",
        "gt": "greater",
        "ge": "greater_equal",
        "eq": "equal",
        "ne": "not_equal",
        "neg": "negative",
        "pos": "positive",
        "abs": "absolute",
        "invert": "invert",
    }
    for method, name in (binary | others).items():
        define(method, lambda *given, name=name: result(elementwise(name, *given)))
    for method, name in binary.items():
        define(f"r{method}", lambda a, b, name=name: result(elementwise(name, b, a)))
        define(f"i{method}", lambda a, b, name=name: _in_place(name, a, b))
    reading = (
        "use NumPy's functions and not math's, keep slices constant, and pass tables as arguments"
    )
    for method in ("float", "int", "index", "round"):
        define(method, lambda *_: refuse("reading a value on the host", reading))
    advice = (
        "leave out asarray, call NumPy's functions and not CuPy's, and pass tables as arguments"
    )
    define("array", lambda *_, **__: refuse("making a NumPy array of a value", advice))


_define_operators()
