"""The values that a traced function computes with, and the arithmetic on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn

import numpy as np

from ..core import dtypes
from ..core.layout import NUMBER, Layout, Shape, broadcast_shapes
from ..core.typing import DTypeLike
from ..runtime import call, ops

FLOATS = ("float32", "float16", "bfloat16")
ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


def refuse(what: str, advice: str = "") -> NoReturn:
    advice = advice or "a fused function may use the row ops, + - * / and astype"
    raise TypeError(f"{what} cannot be fused; {advice}")


Inputs = dict[str, "Value | None"]  # numbers too
Options = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a fused row kernel, as an op's definition describes it.

    Calling it with inputs, options and a layout gives its result. By `reach`, it works on each
    "element" of operands that broadcast, on each element of a full "tile", or along the "row".
    """

    name: str
    reference: Callable[..., Any]  # takes its inputs and options by name
    header: str = ""  # that has its device code
    reach: Literal["element", "tile", "row"] = "row"
    # Given the `Lowering` and the value, its C++. By default a call of `ck::<name>`.
    spell: Callable[[Any, "Value"], str] | None = None
    reductions: int = 0  # the most that it makes
    floats: int = 0  # tiles of floats that it keeps alive
    span: str = ""  # the option that cuts the row into runs, if one does
    weights: tuple[str, ...] = ()  # inputs that may be loaded late, with `load_weight`
    gathered: tuple[str, ...] = ()  # inputs that `spell` reads in place: tables and indices
    flat: bool = False  # its result has no axis for the columns
    pairs: Callable[[Options], bool] = lambda options: False  # it needs a row's halves side by side

    def __call__(self, inputs: Inputs, options: Options, layout: Layout) -> "Value":
        return Value(self, layout, inputs, options)


# The values that have no inputs. Their options hold a `name` and a `value`.
ARGUMENT = Stage("argument", lambda name: name, reach="element")
CONSTANT = Stage("constant", lambda value: dtypes.exact(value), reach="element")


def _operator(symbol: str) -> Stage:
    return Stage(
        symbol,
        lambda left, right: ARITHMETIC[symbol](dtypes.exact(left), dtypes.exact(right)),
        reach="element",
        spell=lambda lowering, value: f" {symbol} ".join(lowering.names(value)),
    )


_OPERATORS = {symbol: _operator(symbol) for symbol in ARITHMETIC}


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An array or a number while a function is traced. Only its shape and dtype are known."""

    stage: Stage
    layout: Layout
    inputs: Mapping[str, "Value | None"] = field(default_factory=dict)  # numbers too
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def op(self) -> str:
        return self.stage.name

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.numpy_dtype(self.layout.dtype)

    def astype(self, dtype: DTypeLike) -> "Value":
        result: Value = ops.cast(self, dtype)
        return result

    def __repr__(self) -> str:
        kind = "number" if self.layout.is_number else f"{self.layout.dtype} array {self.shape}"
        return f"<traced {kind}>"

    def _as_scalar(self, op: str, name: str, least: float | None) -> float:
        """Stand in for an op's scalar argument, which `runtime/scalars.pyx` is checking."""
        request = call.current_request()
        if not self.layout.is_number or least is None or request is None or not request.tracer:
            refuse(f"{op} with {name}={self!r}", "make it a constant of the function")
        request.tracer.scalars[name] = self, least
        return 0.0

    def __neg__(self) -> "Value":
        return arithmetic("*", self, -1.0)

    def __pos__(self) -> "Value":
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Value":
        for symbol, known in ARITHMETIC.items():
            if ufunc is known and method == "__call__" and not options:
                return arithmetic(symbol, *operands)
        refuse(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        refuse(f"numpy.{function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f".{name}")

    def __hash__(self) -> int:
        return id(self)


def _define_operators() -> None:
    for name, symbol in (("add", "+"), ("sub", "-"), ("mul", "*"), ("truediv", "/")):
        setattr(Value, f"__{name}__", lambda a, b, s=symbol: arithmetic(s, a, b))
        setattr(Value, f"__r{name}__", lambda a, b, s=symbol: arithmetic(s, b, a))
    binary = {"pow": "**", "matmul": "@", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
    refused = {
        **{name: f"the operator {symbol}" for name, symbol in binary.items()},
        **{f"r{name}": f"the operator {symbol}" for name, symbol in binary.items()},
        **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), "a comparison"),
        **dict.fromkeys(("getitem", "setitem", "iter"), "indexing"),
        **dict.fromkeys(("float", "int", "index", "array"), "reading a value on the host"),
        "bool": "a branch on a value",
        "abs": "abs",
        "invert": "the operator ~",
    }
    for name, what in refused.items():
        setattr(Value, f"__{name}__", lambda *_, what=what, **__: refuse(what))


_define_operators()


def traced(value: Any, user: str) -> Value:
    """Take an operand of `user` into the trace."""
    if isinstance(value, Value):
        return value
    if isinstance(value, int | float) or dtypes.is_number(value):
        with np.errstate(over="ignore"):
            return Value(CONSTANT, NUMBER, options={"value": float(np.float32(value))})
    kind = type(value).__name__
    refuse(f"{user} of a {kind} from outside the function", "pass each array as an argument")


def arithmetic(symbol: str, left: Any, right: Any, dtype: str | None = None) -> Value:
    a, b = traced(left, symbol), traced(right, symbol)
    if (shape := broadcast_shapes(a.shape, b.shape)) is None:
        message = f"the operands of {symbol} have shapes {a.shape} and {b.shape}"
        raise ValueError(f"{message}, which do not broadcast")
    arrays = [each.layout for each in (a, b) if not each.layout.is_number]
    floats = {each.dtype for each in arrays if each.dtype in FLOATS}
    layout = Layout.contiguous(dtype or (floats.pop() if len(floats) == 1 else "float32"), shape)
    return Value(_OPERATORS[symbol], replace(layout, is_number=not arrays), {"left": a, "right": b})
