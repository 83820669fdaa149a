"""The graph that a traced function leaves: values, and the stages that make them."""

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np

from .. import _moved
from ..core import dtypes
from ..core.layout import Layout, Shape
from ..core.symbols import Symbol
from .errors import Line, refuse, users_line

FLOATS = ("float32", "float16", "bfloat16")
ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}

Inputs = dict[str, "Value | None"]  # numbers too
Options = Mapping[str, Any]
__getattr__ = _moved.attributes(__name__)
T = TypeVar("T")
Recursion = Generator[Any, Any, T]


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a fused kernel. Calling it with inputs, options and a layout gives its result.

    By `reach`, it works on each "element" of operands that broadcast, on each element of a full
    "tile", along the "row", "across" rows, or as a "product". Inputs have their columns last.
    """

    name: str
    reference: Callable[..., Any]  # takes its inputs and options by name
    header: str = ""  # that has its device code
    reach: Literal["element", "tile", "row", "across", "product"] = "row"
    code: str = ""  # of one element: C++ in which {0} and on are the inputs, and {T} their type
    quick: str = ""  # the same with a larger error, which rounding to 16 bits hides
    cost: int = 1  # in instructions
    # Otherwise: given the `Lowering`, the value and its inputs' terms, its term.
    spell: Callable[..., Any] | None = None
    floats: int = 0  # tiles of floats that it keeps alive
    span: str = ""  # the option that cuts the row into runs, if one does
    gathered: tuple[str, ...] = ()  # arguments that `spell` reads in place
    tables: tuple[str, ...] = ()  # those of them that lack the leading axes
    pairs: bool = False  # it needs a row's halves side by side
    sliceable: Callable[["Value"], "Value"] | None = None  # the same value from simpler stages
    # What makes the `Kernel` of a function that has this stage, if that is no row kernel.
    kernel: Callable[..., Any] | None = None
    # Given `g`, the `result` whose gradient that is, and the inputs and options by name: the
    # inputs' gradients by name. They are `Traced`; see derivatives.py.
    derivative: Callable[..., Mapping[str, Any]] | None = None

    def __call__(self, inputs: Inputs, options: Options, layout: Layout) -> "Value":
        return Value(self, layout, inputs, options)


def _itself(x: Any, **options: Any) -> Any:
    return x


def passed_on(g: Any, **others: Any) -> Mapping[str, Any]:
    return {"x": g}


# An argument has a `name`, and an `index` if it is a view. The column is `start + step · column`.
ARGUMENT = Stage("argument", _itself, reach="element")
CONSTANT = Stage("constant", lambda value: value, reach="element")
COLUMN = Stage("column", lambda start, step, count: start + step * np.arange(count))
# With the option `saved`, the forward pass stores it in that dtype if a derivative needs it.
SAME = Stage("broadcast", _itself, reach="element", code="{0}", cost=0, derivative=passed_on)
# It drops the last axis of a value that a row stage made. What follows from it is called flat.
SQUEEZE = Stage("squeeze", lambda x: x[..., 0])


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An array or a number, of which only the shape and dtype are known."""

    stage: Stage
    layout: Layout
    inputs: Mapping[str, "Value | None"] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    line: Line | None = field(default_factory=users_line)
    views: dict[Any, Any] = field(default_factory=dict, init=False)  # those made so far
    flat: bool = field(init=False)
    total: "Value | None" = field(init=False)  # a reduction across rows that it follows

    def __post_init__(self) -> None:
        flat = self.stage.reach == "element" and any(each.flat for each in self.operands)
        total = next((each.total for each in self.operands if each.total), None)
        vars(self)["flat"] = flat or self.stage is SQUEEZE
        vars(self)["total"] = self if self.stage.reach == "across" else total
        if total and (flat or self.stage.reach != "element" or not alike(self.rows, total.rows)):
            what = f"{self.op} of a {total.op} across rows"
            refuse(what, "that is known only at the end, so return it and pass it to a second call")

    @property
    def op(self) -> str:
        return str(self.options.get("op", self.stage.name))

    @property
    def operands(self) -> list["Value"]:
        return [each for each in self.inputs.values() if each is not None]

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> Shape:
        return self.shape[:-1]

    @property
    def held(self) -> str:
        """The dtype that it is computed in."""
        if self.layout.is_number and self.dtype != "bool":
            return "float64"
        return held_as(self.dtype)

    def __getitem__(self, name: str) -> "Value":
        value = self.inputs[name]
        assert value is not None
        return value

    def having(self, shape: Shape, inputs: Mapping[str, "Value | None"], **options: Any) -> "Value":
        layout = Layout.contiguous(self.dtype, shape)
        return Value(self.stage, layout, inputs, {**self.options, **options}, self.line)


def alike(a: Shape, b: Shape) -> bool:
    """But for leading axes of size 1."""
    count = max(len(a), len(b))
    return (1,) * (count - len(a)) + a == (1,) * (count - len(b)) + b


def held_as(dtype: str) -> str:
    return "float32" if "float" in dtype and dtype != "float64" else dtype


def layout_of(dtype: str, shape: Shape = (), number: bool = False) -> Layout:
    return replace(Layout.contiguous(dtype, shape), is_number=number)


def constant(number: Any, dtype: str | None = None) -> Value:
    """A number, or given a `dtype`, an array of no axes."""
    if dtype is None:
        plain = number.value if type(number) is Symbol else number
        whole = isinstance(plain, int) or type(plain).__name__ == "SymInt"
        kind = "bool" if isinstance(plain, bool) else "int64" if whole else "float64"
        return CONSTANT({}, {"value": number}, layout_of(kind, number=True))
    return CONSTANT({}, {"value": number}, layout_of(dtype))


def traced(value: Any, user: str) -> Value:
    """Take an operand of `user` into the trace."""
    if isinstance(value := getattr(value, "_traced", value), Value):
        return value
    if isinstance(value, np.bool_) or dtypes.is_number(value):
        return constant(value.item())
    if isinstance(value, int | float | Symbol) or type(value).__name__ in ("SymInt", "SymFloat"):
        return constant(value)
    kind = type(value).__name__
    refuse(f"{user} of a {kind} from outside the function", "pass each array as an argument")


def relabelled(value: Value, dtype: str, shape: Shape) -> Value:
    """Broadcast a value, and give it another dtype that is computed alike."""
    if (value.dtype, value.shape) == (dtype, shape) and not value.layout.is_number:
        return value
    return SAME({"x": value}, {}, layout_of(dtype, shape))


def ancestors(
    values: Iterable[T],
    inputs: Callable[[T], Iterable[T]] = lambda each: each.operands,  # type: ignore[attr-defined]
) -> list[T]:
    """List the values and all that they need, each after its inputs."""
    done: dict[T, None] = {}
    pending = list(values)[::-1]
    while pending:
        if missing := [each for each in inputs(pending[-1]) if each not in done]:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def rebuilt(values: Iterable[Value], replaced: dict[Value, Value]) -> list[Value]:
    """The same values, made of the `replaced` ones. That mapping is kept for a later call."""
    values = list(values)
    for each in ancestors(values, lambda each: () if each in replaced else each.operands):
        if each not in replaced:
            inputs = {name: one and replaced[one] for name, one in each.inputs.items()}
            same = all(inputs[name] is one for name, one in each.inputs.items())
            replaced[each] = each if same else each.having(each.shape, inputs)
    return [replaced[each] for each in values]


def unwind(recursion: Recursion[T]) -> T:
    """Run a generator that yields its recursive calls. Graphs are deeper than Python's stack."""
    stack, result = [recursion], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result  # type: ignore[return-value]
