"""Register each op as `torch.ops.cuda_kernels.<name>`, with a schema made from its contract.

A schema has one type for each argument and a fixed number of results. So an operand that may be a
number comes twice, and a result that a call does not make is an empty tensor.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import dispatch, dtypes
from ..contract import Contract
from ..deferred import Deferred
from ..layout import Layout
from ..ops.sample.generator import Lent
from ..runtime import ops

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


class Custom:
    """What torch's dispatcher calls for one op."""

    def __init__(self, name: str) -> None:
        self.op, self.contract = getattr(ops, name), dispatch.named(name).contract
        self.fields = _fields(self.contract)
        arguments = ", ".join(f"{kind} {field}" for field, kind in self.fields.items())
        results = ", ".join("Tensor" for _ in self.contract.outputs)
        _LIBRARY.define(f"{name}({arguments}) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cuda_kernels::{name}", self.pretend, lib=_LIBRARY)

    def arguments(self, values: tuple[Any, ...]) -> dict[str, Any]:
        given = dict(zip(self.fields, values, strict=True))
        for each in self.contract.inputs:
            if (number := given.pop(each.name + _NUMBER, None)) is not None:
                given[each.name] = number
        return given

    def padded(self, results: list[Any], like: Any) -> Any:
        results += [like.new_empty(0) for _ in self.contract.outputs[len(results) :]]
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def run(self, *values: Any) -> Any:
        given = self.arguments(values)
        if (seed := given.get("rng")) is not None:
            given["rng"] = Lent(torch.nn.functional.pad(seed, (0, 2)).view(torch.uint64))
        returned = self.op(**given)
        results = zip(
            self.contract.outputs,
            returned if isinstance(returned, tuple) else [returned],
            strict=False,
        )
        made = [result for each, result in results if given.get(each.given or "") is None]
        return self.padded(made, values[0])

    def pretend(self, *values: Any) -> Any:
        """Check the call and make results without data. Sizes may be symbols."""
        deferred = Deferred(self.op, **self.arguments(values))
        layouts = {
            name: Layout.contiguous(dtypes.named(each.dtype, deferred.label(name)), (*each.shape,))
            for name, each in deferred.inputs.items()
            if isinstance(each, torch.Tensor)
        }
        if self.contract.name == "hadamard" and layouts["x"].shape:  # its width cannot be a symbol
            *leading, width = layouts["x"].shape
            layouts["x"] = Layout.contiguous(layouts["x"].dtype, (*leading, int(width)))
        if "rng" in layouts:
            layouts["rng"] = Layout.contiguous("uint64", (3,))
        call = deferred.bind(layouts)
        made = [
            values[0].new_empty(layout.shape, dtype=getattr(torch, layout.dtype))
            for each in call.contract.outputs
            if (layout := call.given[each.name])
        ]
        return self.padded(made, values[0])


def _function(name: str) -> Callable[..., Any]:
    """Wrap a custom op in the plain op's signature, in Python that Dynamo can follow."""
    custom = Custom(name)
    op, fields, contract = custom.op, tuple(custom.fields), custom.contract
    registered = getattr(torch.ops.cuda_kernels, name).default
    signature = inspect.signature(op)
    kept = [p for p in signature.parameters.values() if p.name not in ("out", "stream", "rng")]
    names = tuple(each.name for each in kept)
    positional = tuple(each.name for each in kept if each.kind != each.KEYWORD_ONLY)
    defaults = {each.name: each.default for each in kept if each.default is not each.empty}
    numbers = tuple(each.name for each in contract.inputs if each.number)
    typed = tuple(each.name for each in contract.scalars if each.kind == "dtype")
    first = contract.inputs[0].name
    last = contract.outputs[-1] if contract.outputs else None
    when, stand_in = (last.when, last.given) if last else (None, None)

    def function(*args: Any, **kwargs: Any) -> Any:
        if name != "sample" and not torch.compiler.is_compiling():
            return op(*args, **kwargs)  # the same, without the dispatcher's cost
        given = {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}
        unknown = [key for key in kwargs if key not in names[len(args) :]]
        if unknown or len(args) > len(positional) or len(given) != len(names):
            raise TypeError(f"{name} takes {', '.join(names)}, each once, and nothing else")
        for key, value in given.items():
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise TypeError(
                    f"{name}: {key} requires a gradient, which these ops do not compute; "
                    "pass its .detach() or call under torch.no_grad()"
                )
        passed = given.get(stand_in) if stand_in else None
        for key in numbers:
            if not isinstance(given[key], torch.Tensor):
                given[key], given[key + _NUMBER] = None, given[key]
        for key in typed:
            if isinstance(given[key], torch.dtype):
                given[key] = str(given[key]).removeprefix("torch.")
        if name == "sample":
            if not isinstance(given[first], torch.Tensor):
                raise TypeError(f"sample: {first} must be a tensor")
            given["rng"] = torch.randint(2**63 - 1, (1,), device=given[first].device)
        results = registered(*[given.get(key) for key in fields])
        if passed is not None:
            return results[0], passed
        return results[0] if when and not given[when] else results

    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = op.__doc__, __package__
    return function


OPS = {name: _function(name) for name in ops.__all__}
