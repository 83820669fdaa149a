"""The backward pass of an op whose definition names another op for it; see `Definition`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..dispatch.composite import Buffer
from ..dispatch.instances import Instance, instance_of
from ..dispatch.operation import Operation
from ..fusion.errors import NoGradient
from ..fusion.primitives import full
from .derived import summed
from .schedule import Schedule


def backward_of(instance: Instance) -> Operation | None:
    name = getattr(getattr(instance.operation, "definition", None), "backward", None)
    return instance.operation.sibling(name) if name else None


def saving(instance: Instance) -> Instance:
    """Ask for any optional result that the backward op takes."""
    operation, backward = instance.operation, backward_of(instance)
    assert backward is not None
    flags = {each.when for each in operation.contract.outputs if each.name in backward.input_names}
    pairs = zip(operation.scalars, instance.values, strict=True)
    values = [1 if scalar.name in flags else value for scalar, value in pairs]
    return instance_of(operation, values, instance.signature)


def _scalars(forward: Instance, backward: Operation, wanted: Sequence[str]) -> list[Any]:
    known = dict(zip(forward.scalars, forward.values, strict=True))
    optional = [each for each in backward.contract.outputs if each.when]
    known |= {str(e.when): any(each.name[1:] in wanted for each in optional) for e in optional}
    for each in backward.scalars:
        if each.name not in known:
            raise TypeError(f"{backward.name} takes {each.name}, which {forward.name} does not")
    return [known[each.name] for each in backward.scalars]


def write(
    schedule: Schedule,
    forward: Instance,
    row: Sequence[Buffer | None],
    gradients: Mapping[str, Buffer],
) -> None:
    """`row` has the inputs, the results and their gradients."""
    backward, composite = backward_of(forward), schedule.composite
    if backward is None:
        fused = getattr(getattr(forward.operation, "definition", None), "fused", None)
        second = forward.name.endswith("_backward")
        raise NoGradient(
            f"{forward.name.removesuffix('_backward')} has no second derivative"
            if second
            else f"{forward.name} has no gradient" + " with these arguments" * bool(fused)
        )
    names = [*forward.operation.input_names, *forward.results, *(f"d{n}" for n in forward.results)]
    known = dict(zip(names, row, strict=True))
    results = {each.name[1:] for each in backward.contract.outputs}
    for name in gradients.keys() - results:
        raise NoGradient(f"{forward.name} has no gradient with respect to {name}")
    for name in filter(known.get, forward.operation.definition.forward_only):
        raise NoGradient(f"{forward.name} has no gradient when it is given {name}")
    for name in forward.results:
        if known[f"d{name}"] and f"d{name}" not in backward.input_names:
            raise NoGradient(f"{forward.name} has no gradient through its result {name}")

    for operand in backward.contract.inputs:
        if operand.name not in known:
            raise TypeError(f"{backward.name} takes {operand.name}, which {forward.name} lacks")
        own, result = known[operand.name], forward.results.get(operand.name[1:])
        narrow = own and own.layout.itemsize == 1 and operand.name != "mask"
        if own and narrow and own.dtype not in operand.dtypes:
            raise NoGradient(f"{forward.name} has no gradient when {operand.name} is {own.dtype}")
        if result and operand.name[0] == "d" and not (own is None and operand.optional):
            dense = own and (not own.shape or own.layout.strides[-1] == own.layout.itemsize)
            if not dense:  # such as the broadcast one of a sum
                made = known[operand.name] = composite.temporary(result.dtype, result.shape)
                value = schedule.read(own) if own else full(result.shape, 0, result.dtype)
                schedule.write([(value, made)])

    values = _scalars(forward, backward, [*gradients])
    inputs = [known[name] for name in backward.input_names]
    call = backward.bind([e.layout if e else None for e in inputs], None, backward.options(values))
    outs: dict[str, Buffer | None] = {}
    for each in call.contract.outputs:
        out, layout = gradients.get(each.name[1:]), call[each.name]
        outs[each.name[1:]] = (
            out if out and (out.dtype, out.shape) == (layout.dtype, layout.shape) else None
        )
    listed = tuple(outs.values())
    made_all = composite.add(
        backward, known, values, listed if call.contract.returns_tuple else listed[0]
    )
    for name, whole in zip(outs, made_all, strict=True):
        if name in gradients and not outs[name]:
            out = gradients[name]
            schedule.write([(summed(schedule, schedule.read(whole), out.shape), out)])
