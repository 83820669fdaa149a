"""Register each op as `torch.ops.cuda_kernels.<name>`, with a schema made from its contract.

A schema has one type for each argument and a fixed number of results. So an operand that may be a
number comes twice, and a result that a call does not make is an empty tensor.
"""

import inspect
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..core import dtypes
from ..core.contract import Contract
from ..core.layout import Layout
from ..dispatch.deferred import GENERATOR_STATE, Deferred
from ..dispatch.registry import Op, operation_of, plain
from ..ops.weights.quantized import QuantizedWeight
from ..runtime import call, callers, ops
from ..runtime.generator import Lent
from .autograd import eagerly
from .traced import caller

_LIBRARY = torch.library.Library("cuda_kernels", "DEF")
_TYPES = {"real": "float?", "integer": "int", "size": "int?", "flag": "bool"}  # or a name
_NUMBER = "_number"


def _fields(contract: Contract) -> dict[str, str]:
    fields = {}
    for each in contract.inputs:
        written = f"({each.name}!)" if each.changed and not each.generator else ""
        fields[each.name] = f"Tensor{written}{'?' * (each.optional or each.number)}"
        if each.number:
            fields[each.name + _NUMBER] = "float?"
    return fields | {each.name: _TYPES.get(each.kind, "str?") for each in contract.scalars}


def _free_name(op: Op, contract: Contract) -> str:
    """A project's op is named after its project too, and may be loaded more than once."""
    if getattr(ops, contract.name, None) is op:
        return contract.name
    stem = f"{contract.family.name}_{contract.name}"
    names = (f"{stem}_{count}" if count else stem for count in itertools.count())
    return next(name for name in names if not hasattr(torch.ops.cuda_kernels, name))


class Custom:
    """What torch's dispatcher calls for one op."""

    def __init__(self, op: Op | str) -> None:
        self.op = getattr(ops, op) if isinstance(op, str) else op
        operation = operation_of(self.op)
        self.contract, self.static = operation.contract, operation.definition.static
        self.fields, self.name = _fields(self.contract), _free_name(self.op, self.contract)
        self.generators = tuple(each.name for each in self.contract.inputs if each.generator)
        arguments = ", ".join(f"{kind} {field}" for field, kind in self.fields.items())
        results = ", ".join("Tensor" for _ in self.contract.outputs)
        schema = f"{self.name}({arguments}) -> ({results})"
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(self.name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cuda_kernels::{self.name}", self.pretend, lib=_LIBRARY)

    def arguments(self, values: tuple[Any, ...]) -> dict[str, Any]:
        given = dict(zip(self.fields, values, strict=True))
        for each in self.contract.inputs:
            if (number := given.pop(each.name + _NUMBER, None)) is not None:
                given[each.name] = number
        return given

    def padded(self, made: dict[str, Any], like: Any) -> Any:
        names = (each.name for each in self.contract.outputs)
        results = [made[name] if name in made else like.new_empty(0) for name in names]
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def run(self, *values: Any) -> Any:
        given = self.arguments(values)
        for name in self.generators:
            if (seed := given[name]) is not None:
                given[name] = Lent(torch.nn.functional.pad(seed, (0, 2)).view(torch.uint64))
        returned = self.op(**given)
        results = zip(
            self.contract.outputs,
            returned if isinstance(returned, tuple) else [returned],
            strict=False,
        )
        made = {each.name: one for each, one in results if given.get(each.given or "") is None}
        return self.padded(made, next(filter(torch.is_tensor, values)))

    def pretend(self, *values: Any) -> Any:
        """Check the call and make results without data. Sizes may be symbols."""
        deferred, layouts = Deferred(self.op, **self.arguments(values)), {}
        for each in self.contract.inputs:
            if isinstance(tensor := deferred.inputs.get(each.name), torch.Tensor):
                axes = dict(enumerate(each.axes, tensor.ndim - len(each.axes)))
                shape = (
                    int(n) if axes.get(i) in self.static else n for i, n in enumerate(tensor.shape)
                )
                dtype = dtypes.named(tensor.dtype, deferred.label(each.name))
                layouts[each.name] = (
                    GENERATOR_STATE if each.generator else Layout.contiguous(dtype, (*shape,))
                )
        checked, like = deferred.bind(layouts), next(filter(torch.is_tensor, values))
        made = {
            each.name: like.new_empty(layout.shape, dtype=getattr(torch, layout.dtype))
            for each in checked.contract.outputs
            if (layout := checked.given[each.name])
        }
        return self.padded(made, like)


def _is_taken() -> bool:
    """By `explain`, or by a fused function that is being traced."""
    return bool((request := call.current_request()) and (request.explain or request.tracer))


def wrap(op: Op) -> Callable[..., Any]:
    """Make a custom op of an op or a fused function. Call this outside `torch.compile`."""
    op = plain(op)
    function = (_fused if isinstance(op, callers.Caller) else _function)(op)
    function.__name__ = function.__qualname__ = op.__name__
    function.__doc__, function.__module__ = op.__doc__, __package__
    vars(function)["_plain"] = op
    return function


def _binder(op: Op, *left_out: str) -> Callable[..., dict[str, Any]]:
    """Make what gives all of a call's arguments by name, in Python that Dynamo can follow."""
    parameters, name = inspect.signature(op).parameters.values(), op.__name__
    kept = [each for each in parameters if each.name not in ("out", "stream", *left_out)]
    names = tuple(each.name for each in kept)
    positional = tuple(each.name for each in kept if each.kind != each.KEYWORD_ONLY)
    defaults = {each.name: each.default for each in kept if each.default is not each.empty}

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}
        unknown = [key for key in kwargs if key not in names[len(args) :]]
        if unknown or len(args) > len(positional) or len(given) != len(names):
            raise TypeError(f"{name} takes {', '.join(names)}, each once, and nothing else")
        for key, value in given.items():
            if isinstance(value, torch.dtype):
                given[key] = str(value).removeprefix("torch.")
        return given

    return bind


def _needs_gradients(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.is_grad_enabled():
        for value in (*args, *kwargs.values()):
            for each in value if isinstance(value, tuple | list) else (value,):
                if isinstance(each, torch.Tensor) and each.requires_grad:
                    return True
    return False


def _placement(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in kwargs.items() if name in ("out", "stream")}


def _autocast(given: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Floats of 16 bits in the other dtype are converted too, since the op takes one kind."""
    first = given[names[0]]
    if not isinstance(first, torch.Tensor) or not torch.is_autocast_enabled(first.device.type):
        return given
    dtype, found = torch.get_autocast_dtype(first.device.type), dict(given)
    for name, each in given.items():
        kinds = (torch.float16, torch.bfloat16, *[torch.float32] * (name in names))
        if isinstance(each, torch.Tensor) and each.dtype in kinds:
            found[name] = each.to(dtype)
    return found


@cache
def _fused(op: Op) -> Callable[..., Any]:
    bind, traced = _binder(op), caller(op)

    def function(*args: Any, **kwargs: Any) -> Any:
        given, differentiated = bind(args, kwargs), _needs_gradients(args, kwargs)
        if torch.compiler.is_compiling():
            return traced(given, (), differentiated)
        return eagerly(op, given) if differentiated and not _is_taken() else op(**given)

    return function


@cache
def _function(op: Op) -> Callable[..., Any]:
    """Give a custom op the plain op's signature, in Python that Dynamo can follow."""
    custom = Custom(op)
    fields, contract, generators = tuple(custom.fields), custom.contract, custom.generators
    name, registered = contract.name, getattr(torch.ops.cuda_kernels, custom.name).default
    bind, traced = _binder(op, *generators), caller(op)
    numbers = tuple(each.name for each in contract.inputs if each.number)
    first, parameters = contract.inputs[0].name, inspect.signature(op).parameters
    functions = tuple(
        each for each in ("score_mod", "mask_mod", "activation") if each in parameters
    )
    functions *= bool(operation_of(op).definition.specialize)
    packed = tuple(each.name for each in contract.inputs if each.packed)
    autocast, changes = operation_of(op).definition.autocast, operation_of(op).changed
    outputs = tuple((each.given, each.when) for each in contract.outputs)

    def function(*args: Any, **kwargs: Any) -> Any:
        compiling, differentiated = torch.compiler.is_compiling(), _needs_gradients(args, kwargs)
        casts = bool(autocast) and any(map(torch.is_autocast_enabled, ("cuda", "cpu")))
        if not compiling and (not (generators or differentiated or casts) or _is_taken()):
            return op(*args, **kwargs)  # the same, without the dispatcher's cost
        kept = {} if compiling or differentiated or generators else _placement(kwargs)
        given = bind(args, {key: each for key, each in kwargs.items() if key not in kept})
        given = _autocast(given, autocast) if casts else given
        for key in packed:
            if isinstance(given[key], QuantizedWeight):
                parts = [f"{key}_{each}" for each in ("scale", "zero", "order")]
                parts = [each for each in parts if each in given]
                arrays = given[key]._parts(name, key, tuple([given[each] for each in parts]))
                given.update(zip([key, *parts], arrays, strict=True))
        if generators and differentiated:  # a draw has no gradient
            given = {k: e.detach() if isinstance(e, torch.Tensor) else e for k, e in given.items()}
        elif not compiling and not generators:
            return eagerly(op, given) if differentiated else op(**given, **kept)
        elif differentiated and changes:
            raise TypeError(f"{name} has no gradient; call it under torch.no_grad()")
        more = given.pop("mod_args", ()) if functions else ()
        modified = more or any(
            given[e] is not None and not isinstance(given[e], str) for e in functions
        )
        stands_in = any(given[stand_in] is not None for stand_in, _ in outputs if stand_in)
        if differentiated and stands_in:
            raise TypeError(f"{name} has no gradient; pass each tensor's .detach()")
        if modified or (differentiated and not generators):
            return traced(given, more, differentiated)
        passed = [given[stand_in] if stand_in else None for stand_in, _ in outputs]
        for key in numbers:
            if not isinstance(given[key], torch.Tensor):
                given[key], given[key + _NUMBER] = None, given[key]
        for key in generators:
            if not isinstance(given[first], torch.Tensor):
                raise TypeError(f"{name}: {first} must be a tensor")
            given[key] = torch.randint(2**63 - 1, (1,), device=given[first].device)
        made = registered(*[given.get(key) for key in fields])
        if len(outputs) < 2:
            return passed[0] if passed and passed[0] is not None else made
        results = [
            made[index] if passed[index] is None else passed[index]
            for index, (_, when) in enumerate(outputs)
            if not when or given[when]
        ]
        return tuple(results) if len(results) > 1 else results[0]

    return function


OPS = {name: wrap(getattr(ops, name)) for name in ops.__all__}
