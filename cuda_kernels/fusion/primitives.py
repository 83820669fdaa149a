"""The elementwise primitives: their dtypes, meanings in NumPy, device code and derivatives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.layout import Shape, broadcast_shapes
from .values import (
    ARITHMETIC,
    CONSTANT,
    FLOATS,
    Stage,
    Value,
    constant,
    held_as,
    layout_of,
    passed_on,
    relabelled,
    traced,
)

LARGEST_EXPANDED_POWER = 16
_erf = np.vectorize(math.erf, otypes=[np.float64])  # NumPy has none


@dataclass(frozen=True)
class Primitive:
    """Its code for floats, integers and bools; see `Stage.code`. {f} ends a function's name."""

    real: str = ""
    whole: str = ""
    truth: str = ""
    cost: int = 1
    tests: bool = False  # its result is a bool
    quick: str = ""
    reference: Callable[..., Any] | None = None  # if it is no ufunc of NumPy's
    # Given the result's gradient, the result and the operands: their gradients, or none for a step.
    slopes: Callable[..., Sequence[Any]] = lambda *given: ()


def _everywhere(code: str, tests: bool = False) -> Primitive:
    return Primitive(code, code, code, tests=tests)


def _wrapping(
    symbol: str, intrinsic: str, slopes: Callable[..., Any], truth: str = ""
) -> Primitive:
    """The intrinsic keeps the compiler from contracting one copy of a term and not another."""
    whole = f"math::Bits<{{T}}>({{0}}) {symbol} math::Bits<{{T}}>({{1}})"
    real = f"__{{p}}{intrinsic}_rn({{0}}, {{1}})"
    return Primitive(real, whole, truth and f"{{0}} {truth} {{1}}", slopes=slopes)


def _unary(code: str, cost: int, slope: Callable[[Any, Any], Any], **more: Any) -> Primitive:
    """`code` may be the name of CUDA's function. `slope` takes the operand and the result."""
    code = code if "{" in code else f"{code}{{f}}({{0}})"
    return Primitive(code, cost=cost, slopes=lambda g, y, x: (g * slope(x, y),), **more)


def _ours(name: str, cost: int, whole: bool = True, truth: str = "", **more: Any) -> Primitive:
    code = f"math::{name}({{0}}, {{1}})"
    return Primitive(code, code * whole, truth, cost, **more)


def _of(name: str, x: Any) -> Any:
    """A primitive that NumPy lacks, of a traced array."""
    return type(x)(apply(name, x))


def _chosen(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    """Equal operands share the gradient."""
    share = np.where(a == b, 0.5 * g, g)
    return np.where(y == a, share, 0), np.where(y == b, share, 0)


def _of_power(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    return g * np.where(b == 0, 0, b * a ** (b - 1)), g * np.where(a == 0, 0, y * np.log(a))


def _of_angle(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    length = np.hypot(a, b)
    return g * (b / length / length), -g * (a / length / length)


_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_NEGATED = "-math::Bits<{T}>({0})"

PRIMITIVES = {
    "add": _wrapping("+", "add", lambda g, y, a, b: (g, g), "|"),
    "subtract": _wrapping("-", "sub", lambda g, y, a, b: (g, -g)),
    "multiply": _wrapping("*", "mul", lambda g, y, a, b: (g * b, g * a), "&"),
    "divide": Primitive(
        "math::divide({0}, {1})",
        cost=5,
        quick="{0} * quick_inverse({1})",
        slopes=lambda g, y, a, b: (g / b, -(g / b) * y),
    ),
    "floor_divide": _ours("floor_divide", 20),
    "remainder": _ours("remainder", 20, slopes=lambda g, y, a, b: (g, -g * (a // b))),
    "power": Primitive(
        "pow{f}({0}, {1})",
        "math::whole_power({0}, {1})",
        cost=40,
        quick="math::quick_power({0}, {1})",
        slopes=_of_power,
    ),
    "maximum": _ours("maximum", 1, truth="{0} | {1}", slopes=_chosen),
    "minimum": _ours("minimum", 1, truth="{0} & {1}", slopes=_chosen),
    "logaddexp": _ours(
        "logaddexp",
        25,
        whole=False,
        slopes=lambda g, y, a, b: [
            g * _of("sigmoid", np.where(a == b, 0, e)) for e in (a - b, b - a)
        ],
    ),
    "negative": Primitive("-{0}", _NEGATED, slopes=lambda g, y, x: (-g,)),
    "positive": Primitive("{0}", "{0}", slopes=lambda g, y, x: (g,)),
    "absolute": _unary(
        "fabs",
        1,
        lambda x, y: np.sign(x),
        whole=f"{{0}} < 0 ? {{T}}({_NEGATED}) : {{0}}",
        truth="{0}",
    ),
    "sign": Primitive("math::sign({0})", "math::sign({0})", cost=3),
    "reciprocal": _unary(
        "math::divide({T}(1), {0})", 8, lambda x, y: -y * y, whole="math::whole_power({0}, {T}(-1))"
    ),
    "copysign": Primitive(
        "copysign{f}({0}, {1})", slopes=lambda g, y, a, b: (g * np.sign(a) * np.sign(y),)
    ),
    "hypot": Primitive(
        "hypot{f}({0}, {1})", cost=20, slopes=lambda g, y, a, b: (g * (a / y), g * (b / y))
    ),
    "arctan2": Primitive("atan2{f}({0}, {1})", cost=40, slopes=_of_angle),
    **{name: Primitive(f"{name}{{f}}({{0}})", "{0}", "{0}") for name in ("floor", "ceil", "trunc")},
    "rint": Primitive("rint{f}({0})"),
    "sqrt": _unary("math::sqrt({0})", 10, lambda x, y: 0.5 / y),
    "cbrt": _unary("cbrt", 15, lambda x, y: 1 / (3 * y * y)),
    "exp": _unary("exp", 7, lambda x, y: y, quick="quick_exp2({0} * kLog2E)"),
    "exp2": _unary("exp2", 4, lambda x, y: y * math.log(2)),
    "expm1": _unary("expm1", 20, lambda x, y: np.exp(x)),
    "log": _unary("math::log({0})", 14, lambda x, y: 1 / x),
    "log2": _unary("math::log2({0})", 14, lambda x, y: 1 / math.log(2) / x),
    "log10": _unary("log10", 25, lambda x, y: 1 / math.log(10) / x),
    "log1p": _unary("math::log1p({0})", 14, lambda x, y: 1 / (1 + x)),
    "sin": _unary("math::wave<false>({0})", 18, lambda x, y: np.cos(x)),
    "cos": _unary("math::wave<true>({0})", 18, lambda x, y: -np.sin(x)),
    "sinh": _unary("sinh", 25, lambda x, y: np.cosh(x)),
    "cosh": _unary("cosh", 25, lambda x, y: np.sinh(x)),
    "tanh": _unary("tanh", 16, lambda x, y: 1 - y * y, quick="quick_tanh({0})"),
    "arcsin": _unary("asin", 25, lambda x, y: _of("rsqrt", (1 - x) * (1 + x))),
    "arccos": _unary("acos", 25, lambda x, y: -_of("rsqrt", (1 - x) * (1 + x))),
    "arctan": _unary("atan", 25, lambda x, y: 1 / (1 + x * x)),
    "arcsinh": _unary("asinh", 25, lambda x, y: 1 / np.hypot(x, 1)),
    "arccosh": _unary("acosh", 25, lambda x, y: _of("rsqrt", x - 1) * _of("rsqrt", x + 1)),
    "arctanh": _unary("atanh", 25, lambda x, y: 1 / ((1 - x) * (1 + x))),
    "erf": _unary("erf", 20, lambda x, y: 2 / math.sqrt(math.pi) * np.exp(-x * x), reference=_erf),
    "rsqrt": _unary("rsqrt", 4, lambda x, y: -0.5 * y * y * y, reference=lambda x: 1 / np.sqrt(x)),
    "sigmoid": _unary(
        "math::sigmoid({0})",
        12,
        lambda x, y: y * (1 - y),
        quick="quick_inverse(1.0f + quick_exp2({0} * -kLog2E))",
        reference=lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    ),
    "isnan": _everywhere("{0} != {0}", tests=True),
    "isinf": Primitive("fabs{f}({0}) == infinity()", "false", "false", tests=True),
    "isfinite": Primitive("fabs{f}({0}) < infinity()", "true", "true", tests=True),
    **{name: _everywhere(f"{{0}} {sign} {{1}}", True) for name, sign in _COMPARISONS.items()},
    **{
        f"bitwise_{name}": Primitive("", *[f"{{0}} {sign} {{1}}"] * 2)  # type: ignore[arg-type]
        for name, sign in _BITWISE.items()
    },
    "invert": Primitive("", "~{0}", "!{0}"),
    **{
        name: Primitive("", f"math::{name}({{0}}, {{1}})") for name in ("left_shift", "right_shift")
    },
}
# The second operand of these is written into the code if it is a constant integer.
INLINED = ("floor_divide", "remainder", "left_shift", "right_shift")
WHERE = Stage(
    "where",
    lambda condition, x, y: np.where(condition, x, y),
    reach="element",
    code="{0} ? {1} : {2}",
    derivative=lambda g, result, condition, x, y: {
        "x": np.where(condition, g, 0),
        "y": np.where(condition, 0, g),
    },
)


def c_type(dtype: str) -> str:
    """The device type that `dtype` is computed in."""
    return "bool" if dtype == "bool" else dtypes.DEVICE_TYPES[held_as(dtype)].removeprefix("ck::")


def spelled(code: str, dtype: str) -> str:
    wide = dtype == "float64"
    code = code.replace("{f}", "" if wide else "f").replace("{p}", "d" if wide else "f")
    return code.replace("{T}", c_type(dtype))


@cache
def stage_of(name: str, dtype: str) -> Stage:
    """A primitive on operands that are held as `dtype`."""
    each = PRIMITIVES[name]
    code = each.real if "float" in dtype else each.truth if dtype == "bool" else each.whole
    function = each.reference or getattr(np, name)
    if name == "power" and "int" in dtype:
        function = _whole_power
    return Stage(
        name,
        lambda **operands: function(*operands.values()),
        reach="element",
        code=spelled(code, dtype),
        quick=each.quick * (dtype == "float32"),
        cost=each.cost,
        derivative=lambda g, result, **operands: dict(
            zip(operands, each.slopes(g, result, *operands.values()), strict=False)
        ),
    )


def _whole_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """NumPy refuses a negative exponent, which a kernel cannot."""
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def common_dtype(operands: Sequence[Value], real: bool = False) -> str:
    """NumPy's, except that a float array keeps its dtype and float32 stands in for any other."""
    arrays = {each.dtype for each in operands if not each.layout.is_number}
    numbers = {each.dtype for each in operands if each.layout.is_number}
    floats = {each for each in arrays if "float" in each}
    if floats or real or "float64" in numbers:
        if "float64" in floats or not arrays:
            return "float64"
        floats &= {*FLOATS}
        return floats.pop() if len(floats) == 1 else "float32"
    return np.result_type(*arrays, 0 if "int64" in numbers else False).name


def common_shape(user: str, operands: Sequence[Value]) -> Shape:
    shape: Shape | None = ()
    for each in operands:
        shape = None if shape is None else broadcast_shapes(shape, each.shape)
    if shape is None:
        shapes = " and ".join(str(each.shape) for each in operands)
        raise ValueError(f"the operands of {user} have shapes {shapes}, which do not broadcast")
    return shape


@cache
def _conversion(dtype: str) -> Stage:
    code = f"widen(narrow<{dtypes.DEVICE_TYPES[dtype]}>({{0}}))"
    return Stage(
        "cast", lambda x: dtypes.convert(x, dtype), reach="element", code=code, derivative=passed_on
    )


def cast(value: Value, dtype: str) -> Value:
    """Round as the op does."""
    return _conversion(dtype)({"x": value}, {}, layout_of(dtype, value.shape))


def unrounded(result: Value) -> Value:
    """A store rounds anyway, and two elements at a time."""
    rounds = result.op == "cast" and result.held == "float32" == result["x"].held
    return result["x"] if rounds else result


def converted(value: Value, dtype: str) -> Value:
    """Make it ready for arithmetic in `dtype`."""
    if value.held == (held := held_as(dtype)):
        return value
    if value.stage is not CONSTANT or value.shape:
        return cast(value, held)
    number = value.options["value"]
    if "int" in held and not _fits(value, held):
        raise OverflowError(f"Python integer {number} out of bounds for {held}")
    if held == "float32" and isinstance(number, int | float):
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    return constant(number, held)


def _fits(number: Value, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    return bool(limits.min <= number.options["value"] <= limits.max)


def _compared_as(operands: list[Value], dtype: str) -> str:
    """A dtype that holds both sides."""
    arrays = [each.dtype for each in operands if not each.layout.is_number]
    numbers = [each for each in operands if each.layout.is_number]
    if "float" in dtype:
        wide = any("int" in each and dtypes.ITEMSIZES[each] > 2 for each in arrays)
        return "float64" if wide else dtype
    if not numbers or dtype == "bool":
        return dtype
    if numbers[0].stage is CONSTANT:
        return dtype if _fits(numbers[0], dtype) else "float64"
    return "int32" if dtypes.ITEMSIZES[dtype] < 4 else dtype


def _loop_dtype(name: str, operands: list[Value]) -> str:
    each = PRIMITIVES[name]
    dtype = common_dtype(operands, real=not each.whole)
    if name in _COMPARISONS:
        return _compared_as(operands, dtype)
    if "float" in dtype and not each.real:
        raise TypeError(f"{name} is for integers and bools, and its operands give {dtype}")
    if dtype == "bool" and not each.truth:  # NumPy refuses it, or takes it as int8
        ufunc = getattr(np, name)
        return str(ufunc.resolve_dtypes((np.dtype(bool),) * ufunc.nin + (None,))[0].name)
    return dtype


def apply(name: str, *given: Any) -> Value:
    """Apply one of `PRIMITIVES` to values and numbers."""
    operands, each = [traced(value, name) for value in given], PRIMITIVES[name]
    shape, number = common_shape(name, operands), all(v.layout.is_number for v in operands)
    dtype = loop = _loop_dtype(name, operands)
    if name == "power" and (expanded := _power(operands[0], operands[1], dtype)):
        return expanded
    if number and each.real and dtype != "bool":
        dtype, loop = "float64" if name == "power" else dtype, "float64"
    if name in _COMPARISONS and loop in FLOATS[1:]:  # NumPy rounds a number to the array's dtype
        operands = [cast(v, loop) if v.layout.is_number else v for v in operands]
    inputs = {str(index): converted(v, loop) for index, v in enumerate(operands)}
    stage, dtype = stage_of(name, held_as(loop)), "bool" if each.tests else dtype
    if number and loop == "int64":  # whole numbers are held as float64
        whole = stage({**inputs}, {}, layout_of(loop))
        return _conversion("float64")({"x": whole}, {}, layout_of(dtype, number=True))
    return stage({**inputs}, {}, layout_of(dtype, shape, number))


def arithmetic(symbol: str, left: Any, right: Any, dtype: str | None = None) -> Value:
    """Apply one of `ARITHMETIC`."""
    result = apply(ARITHMETIC[symbol].__name__, left, right)
    return relabelled(result, dtype, result.shape) if dtype else result


def _power(base: Value, exponent: Value, dtype: str) -> Value | None:
    """A small constant power as products, and a half as a root."""
    power: Any = exponent.options["value"] if exponent.stage is CONSTANT else None
    if not isinstance(power, int | float):
        return None
    if power < 0 and "int" in dtype and not base.layout.is_number:
        raise ValueError("Integers to negative integer powers are not allowed.")
    if not base.layout.is_number:
        base = relabelled(converted(base, dtype), dtype, base.shape)
    elif dtype != base.dtype:
        base = apply("multiply", base, 1.0)
    if power in (0.5, -0.5):
        return apply("sqrt" if power > 0 else "rsqrt", base)
    if not 1 <= abs(power) <= LARGEST_EXPANDED_POWER or power % 1:
        return None
    squares = [base if power > 0 else apply("divide", 1.0, base)]
    while 1 << len(squares) <= abs(power):
        squares.append(apply("multiply", squares[-1], squares[-1]))
    factors = (each for bit, each in enumerate(squares) if int(abs(power)) >> bit & 1)
    return reduce(lambda a, b: apply("multiply", a, b), factors)


def where(condition: Any, x: Any, y: Any) -> Value:
    test, *both = operands = [traced(each, "where") for each in (condition, x, y)]
    number = all(each.layout.is_number for each in operands)
    dtype = common_dtype(both)
    if dtype == "float64" and not number and all(each.layout.is_number for each in both):
        dtype = "float32"
    held = "float64" if number and dtype != "bool" else dtype
    inputs = {"x": converted(both[0], held), "y": converted(both[1], held)}
    layout = layout_of(dtype, common_shape("where", operands), number)
    return WHERE({"condition": converted(test, "bool"), **inputs}, {}, layout)


def full(shape: Shape, number: Any, dtype: str) -> Value:
    return relabelled(converted(traced(number, "full_like"), dtype), dtype, shape)
