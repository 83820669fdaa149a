"""What `vjp` does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ..core.layout import Layout
from ..core.plan import Plan
from ..dispatch.deferred import Deferred, is_number
from ..dispatch.instances import Instance, instance_of
from ..dispatch.operation import spread_out
from ..dispatch.requests import Request, asking
from ..fusion.errors import NoGradient
from ..fusion.function import fuse
from ..runtime import buffers
from .backward import Flags, backward_of, is_float, saving


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "vjp takes an op, a fused function, or a function that only passes its arguments on to one "
        "of those; decorate other work with fuse"
    )


@dataclass(frozen=True, eq=False)
class _Passed:
    """Stands for a positional array, or for the result."""

    place: int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse()


for _name in (
    "getitem",
    "array",
    "neg",
    *(p + n for p in ("", "r") for n in ("add", "sub", "mul", "truediv", "matmul", "pow")),
):
    setattr(_Passed, f"__{_name}__", _refuse)
_RESULT = _Passed(-1)


class _OneCall(Deferred):
    def __init__(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with asking(Request(tracer=self)):
            if op(*args, **kwargs) is not _RESULT:
                _refuse()

    def record(self, *given: Any) -> Any:
        if hasattr(self, "operation"):
            _refuse()
        super().record(*given)
        return _RESULT


def _is_array(value: Any) -> bool:
    return not (
        value is None
        or callable(value)
        or isinstance(value, int | float | str | tuple | np.generic | np.dtype)
    )


@fuse
def _beside(like: Any, g: Any) -> Any:
    """A copy in the library of `like`."""
    return g.copy()


@fuse
def _sum(a: Any, b: Any) -> Any:
    return a + b


@dataclass(frozen=True)
class Pullback:
    """`places` has the positional argument that each of the forward pass's inputs is."""

    forward: Instance
    arguments: Sequence[Any]
    places: Sequence[int | None]
    wanted: Flags
    known: Sequence[Any]  # its inputs and its results
    returned: Sequence[str | None]  # each result that the caller got, unless it was an input
    many: bool
    _explains = True

    def _later(self, name: str, dy: Any) -> list[Any]:
        """The gradient of each of the forward pass's results, or None."""
        count = len(self.returned)
        if self.many != isinstance(dy, tuple | list) or (self.many and len(dy) != count):
            wanted = f"a tuple of {count}, one for each result" if self.many else "one array"
            raise TypeError(f"{name} takes {wanted}")
        given = dict(zip(self.returned, dy if self.many else [dy], strict=True))
        found = [given.get(n) if is_float(e) else None for n, e in self.forward.results.items()]
        if all(each is None for each in found):
            raise TypeError(f"{name} needs the gradient of a result that has floats")
        return found

    def __call__(self, dy: Any, *, out: Any = None, stream: Any = None) -> Any:
        name = f"the pullback of {self.forward.name}"
        later = self._later(name, dy)
        present = tuple(each is not None for each in later)
        backward = backward_of(self.forward, self.wanted, present, False)
        places = [self.places[each] or 0 for each in backward.made]
        outs = [None] * len(self.arguments) if out is None else out
        if not isinstance(outs, tuple | list) or len(outs) != len(self.arguments):
            raise TypeError(f"{name}: out must have an array or None for each positional argument")
        for place, each in enumerate(outs):
            if each is not None and place not in places:
                raise TypeError(f"{name}: out[{place}] must be None, as there is no such gradient")
        row = [*self.known, *later]
        reads = [row[place] for place in backward.reads]
        direct = [outs[place] if places.count(place) == 1 else None for place in places]
        made = backward.instance(*reads, out=direct, stream=stream)
        if isinstance(made, Plan):
            return made
        found: list[Any] = [None] * len(self.arguments)
        first = next(each for each in reads if not is_number(each))
        for place, g in zip(places, made, strict=True):
            like = self.arguments[place]
            if found[place] is not None:
                g = _sum(found[place], g, out=outs[place], stream=stream)
            elif outs[place] is None and type(like) is not type(first):
                g = _beside(like, g, stream=stream)
            found[place] = g
        return tuple(found)


def differentiate(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], out: Any, stream: Any
) -> tuple[Any, Pullback]:
    passed = [_Passed(place) if _is_array(each) else each for place, each in enumerate(args)]
    deferred = _OneCall(op, *passed, **kwargs)
    operation = deferred.operation
    if operation.changed:
        raise NoGradient(f"{operation.name} has no gradient")
    given = [deferred.inputs.get(name) for name in operation.input_names]
    places = [each.place if isinstance(each, _Passed) else None for each in given]
    inputs = [
        each if place is None else args[place] for place, each in zip(places, given, strict=True)
    ]
    views = {
        name: buffers.adopt(each, deferred.label(name))
        for name, each in zip(operation.input_names, inputs, strict=True)
        if each is not None and not is_number(each)
    }
    layouts = deferred.layouts({n: Layout.contiguous(v.dtype, v.shape) for n, v in views.items()})
    instance = instance_of(operation, deferred.values, tuple(layouts))
    wanted = tuple(
        place is not None and is_float(e) for place, e in zip(places, layouts, strict=True)
    )
    contract = instance.call.contract
    floats = tuple(map(is_float, instance.results.values()))
    if not any(floats) and not contract.updates:
        raise NoGradient(f"{operation.name} has no gradient, as its results are not floats")
    if not any(wanted):
        raise NoGradient(f"{operation.name} has no gradient, as no positional argument has floats")
    forward = saving(instance, wanted)
    saved = len(forward.results) - len(floats)
    backward_of(forward, wanted, (*floats, *[False] * saved), False)  # refuses before anything runs

    names = [each.name for each in contract.outputs]
    many, outs = contract.returns_tuple, None
    if out is not None:
        listed = spread_out(
            operation.name, names, many, tuple(out) if isinstance(out, list) else out
        )
        outs = [
            *(each for name, each in zip(names, listed, strict=True) if name in instance.results),
            *[None] * saved,
        ]
        starts = {view.ptr: name for name, view in views.items() if 0 not in view.shape}
        for each in outs:
            if each is not None and (name := starts.get(buffers.adopt(each, "out").ptr)):
                raise ValueError(f"{operation.name}: out is {name}, which the pullback reads again")
    made = forward(*inputs, out=outs, stream=stream)
    returned = instance.returned(made, inputs)
    own = dict(zip(instance.results, forward.results, strict=False))
    pullback = Pullback(
        forward, args, places, wanted, [*inputs, *made], [*map(own.get, names)], many
    )
    return tuple(returned) if many else returned[0], pullback
