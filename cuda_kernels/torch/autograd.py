"""Gradients for autograd: a `Function` for eager calls, and custom ops for compiled ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from ..core import dtypes
from ..core.layout import Layout
from ..dispatch.deferred import Deferred
from ..dispatch.instances import Instance, instance_of
from ..dispatch.registry import Op
from ..fusion.errors import NoGradient
from ..gradients.backward import Backward, Flags, backward_of, is_float, saving
from . import traced

_LIBRARY = torch.library.Library("cuda_kernels", "FRAGMENT")
_CALL = "str callee, Tensor[] tensors, Scalar[] numbers, bool[] wanted"
_TAGS = (torch.Tag.pt2_compliant_tag,)
# The last tensor that it gives is empty. Its shape says how many of the others the caller gets, and
# whether as a tuple.
_LIBRARY.define(f"forward({_CALL}) -> Tensor[]", tags=_TAGS)
# A tensor that is not `read` is empty, and has its shape in all axes but the last.
_LIBRARY.define(f"backward({_CALL}, bool[] read, Tensor?[] later) -> Tensor[]", tags=_TAGS)


class Taken:
    """A call's instance and inputs. A symbolic size counts with the value that it has now."""

    def __init__(self, op: Op, arguments: Mapping[str, Any]) -> None:
        self.deferred = deferred = Deferred(op, **arguments)
        self.inputs = [deferred.inputs.get(name) for name in deferred.operation.input_names]
        layouts = {
            name: Layout.contiguous(
                dtypes.named(each.dtype, deferred.label(name)),
                tuple(n if isinstance(n, int) else int(n.node.hint) for n in each.shape),
            )
            for name, each in deferred.inputs.items()
            if isinstance(each, torch.Tensor)
        }
        signature = tuple(deferred.layouts(layouts))
        self.instance = instance_of(deferred.operation, deferred.values, signature)


def _reads(forward: Instance, wanted: Flags, count: int) -> Sequence[int]:
    """What has no gradient says so only if one is asked of it, and until then keeps everything."""
    present = tuple(i < count and is_float(e) for i, e in enumerate(forward.results.values()))
    with suppress(NoGradient):
        return backward_of(forward, wanted, present, True).reads if any(present) else ()
    return range(len(wanted) + len(present))


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, instance: Instance, *inputs: Any) -> tuple[Any, ...]:
        wanted, count = tuple(context.needs_input_grad[1:]), len(instance.results)
        forward = saving(instance, wanted)
        row = [*inputs, *forward(*inputs)]
        reads = _reads(forward, wanted, count)
        context.forward, context.numbers = forward, [None if torch.is_tensor(e) else e for e in row]
        context.save_for_backward(
            *(e if place in reads and torch.is_tensor(e) else None for place, e in enumerate(row))
        )
        context.set_materialize_grads(False)
        return tuple(row[len(inputs) : len(inputs) + count])

    @staticmethod
    def backward(context: Any, *later: Any) -> tuple[Any, ...]:
        forward, wanted = context.forward, tuple(context.needs_input_grad[1:])
        later += (None,) * (len(forward.results) - len(later))
        if not any(present := tuple(each is not None for each in later)):
            return (None,) * (1 + len(wanted))
        backward = backward_of(forward, wanted, present, True)
        pairs = zip(context.saved_tensors, context.numbers, strict=True)
        row = [*(number if tensor is None else tensor for tensor, number in pairs), *later]
        reads = [row[place] for place in backward.reads]
        if not backward.made:
            made = ()
        elif torch.is_grad_enabled():  # so that a second derivative is refused, and is not zero
            made = _Call.apply(backward.instance, *reads)
        else:
            made = backward.instance(*reads)
        return None, *backward.gradients(row, made)


def eagerly(op: Op, arguments: Mapping[str, Any]) -> Any:
    taken = Taken(op, arguments)
    contract = taken.instance.call.contract
    if contract.updates or taken.instance.operation.changed:
        raise NoGradient(
            f"{contract.name} changes an argument in place, and so has no gradient; "
            "pass each tensor's .detach(), or call under torch.no_grad()"
        )
    made = taken.instance.returned(_Call.apply(taken.instance, *taken.inputs), taken.inputs)
    return tuple(made) if contract.returns_tuple else made[0]


class Compiled:
    """The call that the custom ops' first arguments describe."""

    def __init__(
        self, callee: str, tensors: list[Any], numbers: list[Any], wanted: list[bool]
    ) -> None:
        tensors = [each.detach() for each in tensors]  # also, no two are then one object
        self.taken = taken = Taken(*traced.arguments_of(callee, tensors, traced.plain(numbers)))
        self.places = [next(i for i, e in enumerate(taken.inputs) if e is own) for own in tensors]
        asked = [place for place, flag in zip(self.places, wanted, strict=True) if flag]
        self.wanted = tuple(place in asked for place in range(len(taken.inputs)))
        self.forward, self.count = saving(taken.instance, self.wanted), len(taken.instance.results)

    def marker(self, like: Any) -> Any:
        return like.new_empty((0, self.count, int(self.taken.instance.call.contract.returns_tuple)))


def _forward(*given: Any) -> list[Any]:
    own = Compiled(*given)
    return [*own.forward(*own.taken.inputs), own.marker(given[1][0])]


def _pretend_forward(*given: Any) -> list[Any]:
    """What is saved has the shape of the first result, or of its first axes."""
    own, like = Compiled(*given), given[1][0]
    shapes = [each.shape for each in traced.results_of(own.taken.deferred)[0] if each]
    first, *_ = layouts = [*own.forward.results.values()]
    for each in layouts[len(shapes) :]:
        follows = each.shape == first.shape[: len(each.shape)]
        shapes.append(
            shapes[0][: len(each.shape)] if follows else _specialized(given[1], each.shape)
        )
    pairs = zip(shapes, layouts, strict=True)
    return [
        *(like.new_empty(shape, dtype=getattr(torch, e.dtype)) for shape, e in pairs),
        own.marker(like),
    ]


def _specialized(tensors: Sequence[Any], shape: Any) -> Any:
    """Have the program compiled for these sizes alone."""
    for each in tensors:
        [*map(int, each.shape)]
    return shape


def _restored(*given: Any) -> tuple[Compiled, Backward, list[Any]]:
    callee, tensors, numbers, wanted, read, later = given
    pairs = zip(tensors, read, strict=True)
    whole = [e if flag else e.new_empty(()).expand(e.shape[:-1]) for e, flag in pairs]
    own = Compiled(callee, whole, numbers, wanted)
    present = tuple(each is not None for each in later[len(later) // 2 :])
    return own, backward_of(own.forward, own.wanted, present, True), [*own.taken.inputs, *later]


def _backward(*given: Any) -> list[Any]:
    _, backward, row = _restored(*given)
    return [*backward.instance(*(row[place] for place in backward.reads))]


def _pretend_backward(*given: Any) -> list[Any]:
    _, backward, row = _restored(*given)
    return [row[place].new_empty(row[place].shape) for place in backward.made]


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    callee, tensors, numbers, wanted = inputs
    own = Compiled(*inputs)
    reads, first = _reads(own.forward, own.wanted, own.count), len(own.wanted)
    read = [place in reads for place in own.places]
    kept = [
        e if flag else e.new_empty((*e.shape, 0)) for e, flag in zip(tensors, read, strict=True)
    ]
    results = [each if place in reads else None for place, each in enumerate(output[:-1], first)]
    ctx.call = callee, numbers, wanted, read, own.count
    ctx.save_for_backward(*kept, *results)
    ctx.set_materialize_grads(False)


def _differentiate(context: Any, later: list[Any]) -> tuple[Any, ...]:
    callee, numbers, wanted, read, count = context.call
    saved = [*context.saved_tensors]
    later = [
        e if i < count and e is not None and e.is_floating_point() else None
        for i, e in enumerate(later[:-1])
    ]
    given = callee, saved[: len(read)], numbers, wanted, read, [*saved[len(read) :], *later]
    found = [None] * len(read)
    if any(each is not None for each in later):
        own, backward, row = _restored(*given)
        made = torch.ops.cuda_kernels.backward(*given) if backward.made else []
        gradients = backward.gradients(row, made)
        found = [gradients[place] for place in own.places]
    return None, found, None if numbers else [], None


for _name, _run, _pretend in (
    ("forward", _forward, _pretend_forward),
    ("backward", _backward, _pretend_backward),
):
    _LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cuda_kernels::{_name}", _pretend, lib=_LIBRARY)
torch.library.register_autograd(
    "cuda_kernels::forward", _differentiate, setup_context=_remember, lib=_LIBRARY
)
