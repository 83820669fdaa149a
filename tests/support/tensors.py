"""Run a function that is written in NumPy on torch's tensors, for autograd to differentiate."""

import numpy as np
import torch

_UFUNCS = {
    "power": torch.pow,
    "rint": torch.round,
    "equal": torch.eq,
    "invert": torch.bitwise_not,
    "right_shift": torch.bitwise_right_shift,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "degrees": torch.rad2deg,
    "radians": torch.deg2rad,
    "floor_divide": lambda a, b: torch.where(b == 0, 0, a // torch.where(b == 0, 1, b)).detach(),
    "remainder": lambda a, b: torch.where(b == 0, 0, a % torch.where(b == 0, 1, b)),
}


def _reduction(function, **fixed):
    def reduce(x, axis=None, keepdims=False, ddof=0):
        more = {"correction": ddof} if fixed else {}
        return function(x, tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims, **more)

    return reduce


def _product(x, axis, keepdim):
    for each in np.atleast_1d(axis):
        x = x.prod(int(each), keepdim=True)
    return x if keepdim else x.squeeze(axis)


_FUNCTIONS = {
    **{name: _reduction(getattr(torch, name)) for name in ("sum", "any", "all")},
    "argmax": lambda x, axis: x.double().argmax(axis),
    **{name: _reduction(getattr(torch, f"a{name}")) for name in ("max", "min")},
    **{name: _reduction(getattr(torch, name), ddof=True) for name in ("var", "std")},
    "mean": _reduction(lambda x, *args, **kwargs: x.double().mean(*args, **kwargs)),
    "prod": _reduction(_product),
    "norm": _reduction(lambda x, axis, keepdim: x.square().sum(axis, keepdim).sqrt()),
    "astype": lambda x, dtype: x.double() if "float" in dtype else x.to(getattr(torch, dtype)),
    "clip": lambda x, low, high: torch.minimum(torch.maximum(x, _own(low)), _own(high)),
    "copy": torch.clone,
    "flip": lambda x, axis: x.flip(axis),
    "repeat": torch.repeat_interleave,
    "roll": lambda x, shift, axis: x.roll(shift, axis),
    "split": lambda x, count, axis: x.chunk(count, axis),
    "take_along_axis": lambda x, at, axis: x.gather(axis, at % x.shape[axis]),
    "where": lambda *given: torch.where(*map(_own, given)),
}


def _own(value):
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return _unwrapped(value)


def _unwrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    return value.own if isinstance(value, Tensor) else value


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """It notes in `all_finite` whether every value so far has been."""

    all_finite = True

    def __init__(self, own):
        self.own, self.shape, self.ndim = own, tuple(own.shape), own.ndim
        Tensor.all_finite &= bool(own.isfinite().all())

    @property
    def T(self):
        return Tensor(self.own.T)

    def __array_ufunc__(self, ufunc, method, *operands):
        name, given = ufunc.__name__, [*map(_own, operands)]
        function = _UFUNCS.get(name) or getattr(torch, name, None) or getattr(torch.special, name)
        if (
            "d" in ufunc.types[0]
            or "f" in ufunc.types[0]
            or "e" in ufunc.types[0]
            or name == "matmul"
        ):
            given = [each.double() for each in given]
        return Tensor(function(*given))

    def __array_function__(self, function, types, args, kwargs):
        return self._call(function.__name__, *args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self._call(name, self, *args, **kwargs)

    @staticmethod
    def _call(name, *args, **kwargs):
        made = (_FUNCTIONS.get(name) or getattr(torch, name))(*_unwrapped(args), **kwargs)
        return [*map(Tensor, made)] if isinstance(made, tuple) else Tensor(made)

    def __getitem__(self, key):
        if isinstance(key, tuple) and isinstance(key[-1], slice) and key[-1].step == -1:
            return Tensor(self.own.flip(-1))
        return Tensor(self.own[_unwrapped(key)])

    def __setitem__(self, key, value):
        self.own = self.own.clone()
        self.own[_unwrapped(key)] = _unwrapped(value)

    def __imul__(self, other):
        return self * other


def in_torch(function):
    def call(*args):
        made = function(*(Tensor(each) if torch.is_tensor(each) else each for each in args))
        return _unwrapped(made)

    return call
