"""Seeded random expression trees of plain NumPy, and a bound on what float32 may make of them.

The bound is a running error analysis in float64: each step gives its value and how far rounding
can have moved it. Where that could cross a pole, a jump or an overflow, it is infinite.
"""

import itertools
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from scipy import special

import cuda_kernels as ck

from .chains import VIEWS, viewed
from .numerics import FLOATS, as_tuple, normal

EPS = 2.0**-23
NAMES = ("x", "y", "w", "r", "i", "table", "gain")


def _special(name, otherwise):
    """Ours on traced values, and SciPy's on arrays."""
    return lambda a: otherwise(a) if isinstance(a, np.ndarray) else getattr(ck, name)(a)


def _row(name, **options):
    return lambda a: getattr(a, name)(-1, keepdims=True, **options)


# The kinds of the operands and of the result (real, whole, truth): the last places lost, and steps.
ELEMENTWISE = {
    "r:r": {
        0: {"-a", "abs(a)", "np.floor(a)", "np.ceil(a)", "np.rint(a)", "np.sign(a)"},
        1: {"a * gain", "2 - a", "np.square(a)", "np.clip(a, -1, 0.5)", "a / 3"},
        4: {"np.exp(a)", "np.exp2(a)", "np.expm1(a)", "np.tanh(a)", "np.sin(a)", "np.cos(a)"}
        | {"np.sqrt(abs(a))", "np.reciprocal(a)", "erf(a)", "sigmoid(a)", "rsqrt(a * a + 1)"},
        8: {"np.log(abs(a))", "np.log2(a)", "np.log1p(a)", "a**3", "a**-2", "np.arctan(a)"},
    },
    "rr:r": {
        0: {"np.maximum(a, b)", "np.minimum(a, b)"},
        1: {"a + b", "a - b", "a * b", "a / b"},
        8: {"np.logaddexp(abs(a), b)", "np.power(abs(a), np.tanh(b))", "np.hypot(a, b)"},
    },
    "rr:t": {0: {"a < b", "a >= b"}},
    "r:t": {0: {"a > 0.25", "np.isnan(a)", "np.isfinite(a)"}},
    "trr:r": {0: {"np.where(a, b, c)"}},
    "tt:t": {0: {"a & b", "a | ~b"}},
    "w:w": {0: {"-a", "abs(a)", "a // 3", "a % 8", "a * 100003", "a >> 1", "~a"}},
    "ww:w": {0: {"a + b", "a - b", "a * b", "a // b", "a % b", "a & b", "np.maximum(a, b)"}},
    "ww:t": {0: {"a == b", "a <= b"}},
    "tww:w": {0: {"np.where(a, b, c)"}},
    "wr:r": {2: {"a * b"}},
    "tr:r": {0: {"a * b"}},
}
# These only move elements.
MOVES = (
    "a[..., ::-1]",
    "np.roll(a, 3, axis=-1)",
    "np.concatenate([a[..., 1::2], a[..., ::2]], -1)",
    "a[..., -1:]",
)
REDUCTIONS = {
    "r:r": ("sum", "mean", "max", "min", "var", "std"),
    "w:w": ("max", "min"),
    "t:t": ("any", "all"),
}
# What may be made of a result: an expression, and the reduction and axis that it amounts to.
ENDINGS = {
    "a": None,
    "a[..., 1:]": None,
    "a[..., ::2]": None,
    "a.sum(-1)": ("sum", -1),
    "a.max(-1)": ("max", -1),
    "a.argmax(-1)": ("argmax", -1),
    "a.sum(tuple(range(a.ndim - 1)))": ("sum", "rows"),
    "a.mean(tuple(range(a.ndim - 1)))": ("mean", "rows"),
    "a.mean()": ("mean", None),
}
SCOPE = {
    "np": np,
    "erf": _special("erf", special.erf),
    "sigmoid": _special("sigmoid", special.expit),
    "rsqrt": _special("rsqrt", lambda a: a**-0.5),
}


def _run(text, operands, gain=None):
    return eval(text, SCOPE | {"gain": gain} | dict(zip("abc", operands, strict=False)))


def _apart(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _rounded(value, error, places):
    """Add a step's own rounding. Exact steps leave float32 values as they are."""
    if value.dtype.kind != "f":
        return value, np.where(error > 0, np.inf, 0.0)
    size = np.where(np.isfinite(value), np.abs(value), 0)
    error = error + places * (EPS * size + 1e-37 * np.isfinite(value))
    return value, np.where(size > 1e30, np.inf, error)


def _elementwise(text, places, gain, *operands):
    value = np.asarray(_run(text, [each for each, _ in operands], gain))
    error = np.zeros(value.shape)
    ends = [(v - e, v, v + e) if v.dtype.kind == "f" else (v,) for v, e in operands]
    for corner in itertools.product(*ends):
        error = np.maximum(error, _apart(_run(text, corner, gain), value))
    for v, e in operands:  # near zero lie poles, and far from the value whole periods
        error = np.where((e > 0) & ~(e < 0.1 * np.minimum(np.abs(v), 1)), np.inf, error)
    return _rounded(value, error, places)


def _reduced(how, operand, axis, keepdims=False):
    x, e = operand
    axis = tuple(range(x.ndim - 1)) if axis == "rows" else axis
    over = {"axis": axis, "keepdims": keepdims}
    value, worst = np.asarray(getattr(x, how)(**over)), e.max(**over)
    if how == "argmax":
        rivals = (x + e >= (x - e).max(-1, keepdims=True)).sum(-1)
        return value, np.where((worst > 0) & ((rivals > 1) | np.isinf(worst)), np.inf, 0.0)
    if how in ("var", "std"):
        centred = _elementwise("a - b", 1, None, operand, _reduced("mean", operand, -1, True))
        size = np.nan_to_num(np.abs(centred[0]), posinf=0)
        squares = _rounded(centred[0] ** 2, centred[1] * (2 * size + centred[1]), 1)
        var = _reduced("mean", squares, -1, keepdims)
        return var if how == "var" else _elementwise("np.sqrt(a)", 1, None, var)
    if how in ("sum", "mean") and x.dtype.kind == "f":
        terms = e + 8 * EPS * np.where(np.isfinite(x), np.abs(x), 0)
        return _rounded(value, getattr(terms, how)(**over), 1)
    return _rounded(value, worst, 0)


@dataclass
class Tree:
    arguments: list
    steps: list  # each a form, its text, the last places that it loses, and its operands' numbers
    endings: list  # each an expression and its operand's number

    def __repr__(self):
        layouts = [(a.dtype.name, a.shape, a.strides) for a in self.arguments[:-1]]
        return f"{layouts}\n{self.steps}\n{self.endings}"

    def function(self, x, y, w, r, i, table, gain):
        """It runs on traced values and on NumPy's arrays alike."""
        values = [x, y, w, r, i, table[i % table.shape[0]]]
        for form, text, _, operands in self.steps:
            given = [values[each] for each in operands]
            values.append(_row(text)(*given) if form == "row" else _run(text, given, gain))
        return tuple(_run(text, [values[each]]) for text, each in self.endings)

    def bounded(self):
        *arrays, gain = self.arguments
        x, y, w, r, i, table = (a if a.dtype.kind == "i" else a.astype(float) for a in arrays)
        values = [(a, np.zeros(a.shape)) for a in (x, y, w, r, i, table[i % len(table)])]
        for form, text, places, operands in self.steps:
            given = [values[each] for each in operands]
            if form == "row":
                values.append(_reduced(text, *given, -1, True))
            elif form == "move":
                values.append(tuple(_run(text, [each]) for each in given[0]))
            else:
                values.append(_elementwise(text, places, gain, *given))
        for text, each in self.endings:
            if ENDINGS[text]:
                yield _reduced(ENDINGS[text][0], values[each], ENDINGS[text][1])
            else:
                yield tuple(_run(text, [part]) for part in values[each])

    def check(self, got):
        """Return the share of the elements that the bound could judge."""
        judged = []
        with np.errstate(all="ignore"):
            for result, (exact, error) in zip(as_tuple(got), self.bounded(), strict=True):
                result = np.asarray(result)
                assert result.shape == exact.shape, self
                if exact.dtype.kind == "f":
                    form = ml_dtypes.finfo(result.dtype)
                    size = np.where(np.isfinite(exact), np.abs(exact), 0)
                    error = error + float(form.eps) / 2 * (size + error)
                    error += float(form.smallest_subnormal)
                    error = np.where(size + error > float(form.max), np.inf, error)
                else:
                    assert result.dtype == exact.dtype, self
                wrong = _apart(result, exact) > error
                assert not wrong.any(), (
                    self,
                    result[wrong][:4],
                    exact[wrong][:4],
                    error[wrong][:4],
                )
                judged.append(np.mean(error <= 0.01 * (1 + np.nan_to_num(np.abs(exact)))))
        return np.mean(judged)


def _arguments(chance, seed, widest):
    width = chance.choice(
        [chance.randint(2, 40), 8 * chance.randint(5, 300), chance.randint(2, widest)]
    )
    rows = [chance.randint(2, 5) for _ in range(chance.randint(1, 2))]
    rows[0] *= chance.choice([1, 1, 1 + 20000 // width])
    shapes = [(*rows, width)] * 2 + [(width,), (*rows, 1)]
    arrays = [normal(shape, chance.choice(FLOATS), 9 * seed + n) for n, shape in enumerate(shapes)]
    for array in arrays[:2] * chance.randint(0, 1):
        places = [chance.randrange(array.size) for _ in range(4)]
        array.reshape(-1)[places] = np.nan, np.inf, -np.inf, 0
    arrays.append(np.random.default_rng(seed).integers(-50, 50, shapes[0], "int32"))
    arrays.append(normal(11, chance.choice(FLOATS), seed))
    views = ["plain"] * 8 + [*VIEWS]
    return [*(viewed(chance.choice(views), each) for each in arrays), chance.choice([0.75, -2.0])]


def tree(seed, widest=70000):
    chance = random.Random(seed)
    kinds, wide, steps = [*"rrrrwr"], [True, True, False, False, True, True], []
    choices = [
        ("each", signature, text, places)
        for signature, groups in ELEMENTWISE.items()
        for places, texts in groups.items()
        for text in sorted(texts)
    ]
    rows = [("row", key, how, 0) for key, names in REDUCTIONS.items() for how in names]
    choices += 2 * rows + [("move", f"{k}:{k}", text, 0) for k in "rw" for text in MOVES]
    count = chance.randint(2, 10)
    while len(steps) < count or not wide[-1]:
        form, signature, text, places = chance.choice(choices)
        taken, made = signature.split(":")
        suited = [
            [n for n, each in enumerate(kinds) if each == kind and (form == "each" or wide[n])]
            for kind in taken
        ]
        if not all(suited):
            continue
        operands = [chance.choice(each) for each in suited]
        if len(kinds) - 1 in suited[0] and chance.random() < 0.8:
            operands[0] = len(kinds) - 1
        steps.append((form, text, places, operands))
        kinds.append(made)
        wide.append(form != "row" and text != MOVES[-1] and any(wide[n] for n in operands))
    last = [n for n in range(len(kinds)) if wide[n]][-chance.randint(1, 3) :]
    return Tree(
        _arguments(chance, seed, widest), steps, [(chance.choice([*ENDINGS]), n) for n in last]
    )
