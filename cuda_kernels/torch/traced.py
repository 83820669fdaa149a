"""One custom op for all calls that no schema describes: fused functions, and ops given functions.

Its first argument names the callee, with the arguments that are neither tensors nor numbers.
"""

import hashlib
import inspect
import marshal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..core import dtypes
from ..core.layout import Layout
from ..dispatch.deferred import Deferred
from ..dispatch.registry import Op
from ..fusion.errors import refuse

_LIBRARY = torch.library.Library("cuda_kernels", "FRAGMENT")
_LIBRARY.define(
    "traced(str callee, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_ops: dict[str, Op] = {}  # Dynamo could make a symbol of a number
_callees: dict[str, tuple[Op, tuple[str, ...], str, tuple[Any, ...]]] = {}


def _name(op: str, names: tuple[str, ...], kinds: str, *settings: Any) -> str:
    """Other code gets another name, as torch keeps compiled graphs on disk."""
    callee = _ops[op], names, kinds, settings
    known = next((name for name, each in _callees.items() if each == callee), None)
    if known is None:
        parts = (inspect.unwrap(_ops[op]), *settings)
        codes = [marshal.dumps(e.__code__) if inspect.isfunction(e) else repr(e) for e in parts]
        digest = hashlib.sha256(repr((len(_callees), names, kinds, codes)).encode()).hexdigest()
        _callees[known := f"{_ops[op].__name__}.{digest[:16]}"] = callee
    return known


_constant_name: Callable[..., str] = torch.compiler.assume_constant_result(_name)


def arguments_of(callee: str, tensors: list[Any], numbers: list[Any]) -> tuple[Op, dict[str, Any]]:
    """`kinds` has a letter for each argument. Those without a name are the `mod_args`."""
    op, names, kinds, settings = _callees[callee]
    sources = {"t": iter(tensors), "n": iter(numbers), "s": iter(settings)}
    values = [next(sources[kind]) for kind in kinds]
    more = {"mod_args": tuple(values[len(names) :])} if len(values) > len(names) else {}
    return op, dict(zip(names, values, strict=False)) | more


def _listed(results: Any, like: Any) -> list[Any]:
    """A tuple ends in an empty tensor, so that one of a single result shows."""
    return [*results, like.new_empty(0)] if isinstance(results, tuple) else [results]


def _run(callee: str, tensors: list[Any], numbers: list[Any]) -> list[Any]:
    op, arguments = arguments_of(callee, tensors, numbers)
    return _listed(op(**arguments), tensors[0])


def _results(deferred: Deferred, size: Callable[[Any], Any]) -> tuple[list[Any], bool]:
    """Their layouts, and whether they are a tuple. `size` reads the sizes but the last."""
    operation, layouts = deferred.operation, {}
    for name, each in deferred.inputs.items():
        if isinstance(each, torch.Tensor):
            shape = (
                *map(size, each.shape[:-1]),
                *map(size if each.ndim < 2 else int, each.shape[-1:]),
            )
            layouts[name] = Layout.contiguous(dtypes.named(each.dtype, deferred.label(name)), shape)
    if not hasattr(operation, "traced"):
        call = deferred.bind(layouts)
        return [call.given[e.name] for e in call.contract.outputs], call.contract.returns_tuple
    trace = operation.traced(deferred.layouts(layouts))
    if trace.updates:
        what = f"under torch.compile, the change of {trace.updates[0]} in place"
        refuse(what, "return the new value, and copy_ it", trace.results[-1].line)
    return [each.layout for each in trace.results], trace.returns_tuple


def plain(numbers: list[Any]) -> list[Any]:
    """A symbolic number stands with its present value, or else with any of its kind."""
    kinds = {torch.SymInt: int, torch.SymFloat: float}
    return [
        kind(1 if each.node.hint is None else each.node.hint)
        if (kind := kinds.get(type(each)))
        else each
        for each in numbers
    ]


def results_of(deferred: Deferred) -> tuple[list[Any], bool]:
    """Symbolic sizes stay so, unless the function does with one what only an int allows."""
    with suppress(TypeError, AttributeError):
        return _results(deferred, lambda size: size)
    return _results(deferred, int)


def _pretend(callee: str, tensors: list[Any], numbers: list[Any]) -> list[Any]:
    op, arguments = arguments_of(callee, tensors, plain(numbers))
    layouts, many = results_of(Deferred(op, **arguments))
    made = [tensors[0].new_empty(e.shape, dtype=getattr(torch, e.dtype)) for e in layouts]
    return _listed(tuple(made) if many else made[0], tensors[0])


_LIBRARY.impl("traced", _run, "CompositeExplicitAutograd")
torch.library.register_fake("cuda_kernels::traced", _pretend, lib=_LIBRARY)


def caller(op: Op) -> Callable[..., Any]:
    """Make what calls `op` with arguments by name and any `mod_args`, as Dynamo can follow."""
    _ops[key := str(len(_ops))] = op

    def call(
        given: dict[str, Any], more: tuple[Any, ...] = (), differentiated: bool = False
    ) -> Any:
        kinds, tensors, numbers, settings = "", [], [], []
        for each in (*given.values(), *more):
            if isinstance(each, torch.Tensor):
                kinds += "t"
                tensors.append(each)
            elif isinstance(each, int | float) and not isinstance(each, bool):
                kinds += "n"
                numbers.append(each)
            else:
                kinds += "s"
                settings.append(each)
        callee = _constant_name(key, tuple(given), kinds, *settings)
        if differentiated:  # see autograd.py
            wanted = [each.requires_grad for each in tensors]
            made = torch.ops.cuda_kernels.forward(callee, tensors, numbers, wanted)
            return tuple(made[: made[-1].shape[1]]) if made[-1].shape[2] else made[0]
        made = torch.ops.cuda_kernels.traced(callee, tensors, numbers)
        return made[0] if len(made) == 1 else tuple(made[:-1])

    return call
