"""Sizes that note what is done with them, so that one run of a planner serves other sizes too.

Arithmetic goes on a tape. Anything else that looks at a symbol, such as a comparison, a hash or a
format, adds a guard on what it saw. So any sizes that pass the guards take the same way through the
planner, and the tape gives their numbers. `runtime/plans.pyx` replays it.

Each guard that many sizes fail costs a further trace. `below`, `least`, `most`, `norm`, `root`
and `cheapest` add none, and take plain numbers too.
"""

import math
import operator
import struct
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, TypeVar, cast

N = TypeVar("N", bound=float)
LONGEST_TAPE = 8192

MOST_KEYS = 4  # of what is remembered

# As in plans.pyx. Those from REAL_ADD to ROUND take floats.
Code = IntEnum(
    "Code",
    "CONSTANT GUARD ADD SUBTRACT MULTIPLY DIVIDE MODULO AND OR LEFT RIGHT BELOW EQUAL LEAST MOST "
    "BITS MULTIPLIER TO_REAL REAL_ADD REAL_SUBTRACT REAL_MULTIPLY REAL_DIVIDE REAL_BELOW "
    "REAL_EQUAL REAL_LEAST REAL_MOST NORM ROOT ROUND KEY RECALL REMEMBER",
    start=0,
)
_UNARY = (Code.GUARD, Code.BITS, Code.MULTIPLIER, Code.TO_REAL, Code.ROOT, Code.ROUND)


class Tape:
    """Each variable and then each instruction has a register."""

    def __init__(self, values: Iterable[int]) -> None:
        self.variables = [Symbol(self, index, value) for index, value in enumerate(values)]
        self.code: list[tuple[int, int, int]] = []
        self._made: dict[tuple[int, int, int], Symbol] = {}

    def add(self, code: int, a: int, b: int, value: Any) -> "Symbol":
        if (found := self._made.get((code, a, b))) is None:
            register = len(self.variables) + len(self.code)
            found = self._made[code, a, b] = Symbol(self, register, value)
            self.code.append((code, a, b))
        return found

    def register(self, number: Any, real: bool = False) -> int:
        """Where a number is, as a float if `real`."""
        if type(number) is Symbol and not number.pinned:
            if real and type(number.value) is not float:
                number = self.add(Code.TO_REAL, number.register, 0, float(number.value))
            return int(number.register)
        value = number.value if type(number) is Symbol else number
        bits = _bits(float(value)) if real else int(value)
        return self.add(Code.CONSTANT, 0, bits, value).register

    def remembered(self, compute: Callable[[], Any]) -> Any:
        """See the function of this name. Its KEY and RECALL are filled in afterwards."""
        start, made = len(self.code), dict(self._made)
        self.code += [(Code.CONSTANT, 0, 0)] * (MOST_KEYS + 1)
        result = compute()
        inner, first = self.code[start + MOST_KEYS + 1 :], len(self.variables) + start
        taken = (
            register
            for code, *both in inner
            for register in both[: 0 if code == Code.CONSTANT else 1 if code in _UNARY else 2]
        )
        constants = {each.register for key, each in made.items() if key[0] == Code.CONSTANT}
        keys = sorted({each for each in taken if each < first} - constants)
        guarded = any(code == Code.GUARD for code, *_ in inner)
        if guarded or type(result) is not Symbol or not 0 < len(keys) <= MOST_KEYS:
            return result
        head = [(Code.KEY, keys[index % len(keys)], 0) for index in range(MOST_KEYS)]
        self.code[start : start + MOST_KEYS + 1] = [*head, (Code.RECALL, 0, len(inner) + 1)]
        self._made = made  # since what lies between may be skipped
        return self.add(Code.REMEMBER, result.register, len(inner) + 1, result.value)

    def dump(self) -> bytes:
        if len(self.code) > LONGEST_TAPE:
            raise OverflowError("the tape is too long")
        return b"".join([struct.pack("=iiq", *each) for each in self.code])


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _apply(function: Callable[..., Any], whole: Any, real: Any, a: Any, b: Any) -> Any:
    """Note `function(a, b)`, under the code for whole or for real numbers."""
    x, y = (each.value if type(each) is Symbol else each for each in (a, b))
    if not isinstance(x, int | float) or not isinstance(y, int | float):
        return NotImplemented
    open_ones = [each for each in (a, b) if type(each) is Symbol and not each.pinned]
    if not open_ones:
        return function(x, y)
    floats = whole is None or isinstance(x, float) or isinstance(y, float)
    if (code := real if floats else whole) is None:
        return function(*(each.pin() if type(each) is Symbol else each for each in (a, b)))
    tape = open_ones[0].tape
    return tape.add(code, tape.register(a, floats), tape.register(b, floats), function(x, y))


def _arithmetic(function: Callable[..., Any], whole: Any, real: Any = None) -> tuple[Any, Any]:
    return (
        lambda self, other: _apply(function, whole, real, self, other),
        lambda self, other: _apply(function, whole, real, other, self),
    )


def _seen(truth: Any, wanted: bool = True) -> Any:
    if truth is NotImplemented:
        return truth
    return bool(truth.pin() if type(truth) is Symbol else truth) == wanted


class Symbol:
    """An int or a float. Once it is `pinned` by a guard on its value, it acts as that."""

    __slots__ = ("pinned", "register", "tape", "value")

    def __init__(self, tape: Tape, register: int, value: Any) -> None:
        self.tape, self.register, self.value, self.pinned = tape, register, value, False

    def pin(self) -> Any:
        if not self.pinned:
            bits = _bits(self.value) if type(self.value) is float else int(self.value)
            self.tape.add(Code.GUARD, self.register, bits, None)
            self.pinned = True
        return self.value

    def _unary(self, code: int, value: Any) -> Any:
        return value if self.pinned else self.tape.add(code, self.register, 0, value)

    __add__, __radd__ = _arithmetic(operator.add, Code.ADD, Code.REAL_ADD)
    __sub__, __rsub__ = _arithmetic(operator.sub, Code.SUBTRACT, Code.REAL_SUBTRACT)
    __mul__, __rmul__ = _arithmetic(operator.mul, Code.MULTIPLY, Code.REAL_MULTIPLY)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, None, Code.REAL_DIVIDE)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, Code.DIVIDE)
    __mod__, __rmod__ = _arithmetic(operator.mod, Code.MODULO)
    __and__, __rand__ = _arithmetic(operator.and_, Code.AND)
    __or__, __ror__ = _arithmetic(operator.or_, Code.OR)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, Code.LEFT)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, Code.RIGHT)

    def __pow__(self, exponent: Any) -> Any:
        return self.pin() ** exponent

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __round__(self) -> Any:
        return self._unary(Code.ROUND, round(self.value)) if type(self.value) is float else self

    def bit_length(self) -> Any:
        return self._unary(Code.BITS, self.value.bit_length())

    def __lt__(self, other: Any) -> Any:
        return _seen(_below(self, other))

    def __gt__(self, other: Any) -> Any:
        return _seen(_below(other, self))

    def __le__(self, other: Any) -> Any:
        return _seen(_below(other, self), False)

    def __ge__(self, other: Any) -> Any:
        return _seen(_below(self, other), False)

    def __eq__(self, other: Any) -> Any:
        equal = _seen(_apply(operator.eq, Code.EQUAL, Code.REAL_EQUAL, self, other))
        if equal is True and (type(other) is not Symbol or other.pinned):
            self.pinned = True  # by that guard
        return equal

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __hash__(self) -> int:
        return hash(self.pin())

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin())

    def __format__(self, spec: str) -> str:
        return format(self.pin(), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.pin(), name)


def _below(a: Any, b: Any) -> Any:
    return _apply(lambda x, y: int(x < y), Code.BELOW, Code.REAL_BELOW, a, b)


def below(a: float, b: float) -> int:
    """1 if `a < b`, and else 0."""
    return _below(a, b) if Symbol in (type(a), type(b)) else int(a < b)  # type: ignore[comparison-overlap]


def _extreme(pick: Callable[[Any, Any], Any], whole: int, real: int, a: Any, b: Any) -> Any:
    if Symbol not in (type(a), type(b)):
        return pick(a, b)

    def of_one_kind(x: float, y: float) -> Any:
        return float(pick(x, y)) if float in (type(x), type(y)) else pick(x, y)

    return _apply(of_one_kind, whole, real, a, b)


def least(a: N, b: N) -> N:
    """Of two ints, or of two floats."""
    return cast(N, _extreme(min, Code.LEAST, Code.REAL_LEAST, a, b))


def most(a: N, b: N) -> N:
    return cast(N, _extreme(max, Code.MOST, Code.REAL_MOST, a, b))


def _norm(a: float, b: float) -> float:
    a, b = float(a) * a, float(b) * b
    return math.sqrt(math.sqrt(a * a + b * b))


def norm(a: float, b: float) -> float:
    """The 4-norm."""
    return cast(float, _apply(_norm, None, Code.NORM, a, b))


def root(number: float) -> float:
    """The square root of a float."""
    symbol: Any = number
    if type(symbol) is Symbol:
        return cast(float, symbol._unary(Code.ROOT, math.sqrt(symbol.value)))
    return math.sqrt(number)


def cheapest(choices: Iterable[tuple[float, int]]) -> int:
    """Of pairs of a cost and a number, the number that is first with the least cost."""
    (lowest, best), *others = choices
    for cost, number in others:
        best += below(cost, lowest) * (number - best)
        lowest = least(lowest, cost)
    return best


def remembered(size: int, compute: Callable[[], int]) -> int:
    """`compute()`, which a replay skips if it has lately run on the same numbers.

    `size` is one of those. Nothing else that `compute` makes may be used after it.
    """
    symbol: Any = size
    return cast(int, symbol.tape.remembered(compute)) if type(symbol) is Symbol else compute()


def multiplier(value: int) -> int:
    """For dividing by `value`, above 1, by Granlund and Montgomery's method. It has 64 bits."""
    symbol: Any = value
    if type(symbol) is Symbol:
        return symbol._unary(Code.MULTIPLIER, multiplier(symbol.value))  # type: ignore[no-any-return]
    return -(-(1 << 63 + (value - 1).bit_length()) // value)
