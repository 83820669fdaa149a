"""Turn an op's model into its signature and its documentation."""

import textwrap
from collections.abc import Sequence

from .model import ERROR_SIZES, REQUIRED, Array, Op, Scalar

_TYPES = {"real": "float", "integer": "int", "flag": "bool", "dtype": "DTypeLike", "size": "int"}
_TYPES |= {"function": "Callable[..., Any]", "arguments": "tuple[Array | float, ...]"}


def annotation(field: Array | Scalar) -> str:
    if isinstance(field, Array):
        name = "Generator" if field.generator else "Array | float" if field.number else "Array"
        name += " | QuantizedWeight" * field.packed + " | None" * field.nullable
    elif field.kind == "choice":
        name = f"Literal[{', '.join(map(repr, field.choices))}]"
        name += " | Callable[..., Any]" * field.function
    else:
        name = _TYPES[field.kind]
    return name + (" | None" if field.default is None else "")


def signature(op: Op, typed: bool = False) -> str:
    """Spell the argument list, with annotations if `typed`."""

    def spell(name: str, type: str, default: object) -> str:
        value = "" if default is REQUIRED else f" = {default!r}" if typed else f"={default!r}"
        return f"{name}: {type}{value}" if typed else name + value

    parts = [spell(field.name, annotation(field), field.default) for field in op.arguments]
    parts.insert(sum(not field.keyword for field in op.arguments), "*")
    out = results(op, "Array" if len(op.outputs) == 1 else "Array | None")
    out = "Any" if out == "Any" else f"{out} | None".removeprefix("None | ")
    parts += [spell("out", out, None), spell("stream", "StreamLike | None", None)]
    return ", ".join(parts)


def mistaken(op: Op) -> list[str]:
    """The keywords by which NumPy and torch would choose a row op's axis."""
    by_rows = op.inputs[0].shape[:1] == ("...",) and len(op.inputs[0].shape) == 2
    names = [field.name for field in op.fields]
    return [name for name in ("axis", "dim") if by_rows and name not in names]


def results(op: Op, type: str) -> str:
    if not op.outputs or op.outputs[-1].when:
        return "Any" if op.outputs else "None"
    return type if len(op.outputs) == 1 else f"tuple[{', '.join([type] * len(op.outputs))}]"


def accepts(op: Op, field: Array | Scalar) -> str:
    """Say in a line what an argument takes, or what a result is."""
    if isinstance(field, Scalar):
        least = "" if field.min is None else f", at least {field.min}"
        choices = [*map(str, field.encoded), *["a function"] * field.function]
        if field in op.traced:
            return "function or None" if field.kind == "function" else "tuple of arrays or numbers"
        return _either(choices) or annotation(field).replace("|", "or") + least
    if field.generator:
        return "Generator, optional"
    arrays = {array.name for array in op.inputs}
    scalars = {scalar.name for scalar in op.scalars}
    dtypes = [
        f"`{name}`'s dtype" if name in arrays else f"`{name}`" if name in scalars else name
        for name in field.dtypes
    ]
    shape = f"{'broadcast to ' if field.broadcast else ''}({', '.join(field.shape)})"
    also = ", or a number" * field.number + ", or a QuantizedWeight" * field.packed
    also += f" from {field.min}" * (field.min is not None) + f" to {field.max}" * bool(field.max)
    also += ", optional" * field.optional + f", if `{field.when}`" * bool(field.when)
    return f"array {shape} of {_either(dtypes)}{also}"


def _either(choices: Sequence[str]) -> str:
    if {"float64", "bool"} <= {*choices}:
        return "any dtype"
    if "uint64" in choices and len(choices) > 8:
        choices = [*(each for each in choices if "int" not in each), "any integer"]
    return " or ".join(filter(None, (", ".join(choices[:-1]), *choices[-1:])))


def meaning(field: Array | Scalar) -> str:
    text = " ".join(field.doc.split())
    if isinstance(field, Array) and field.may_be:
        text += f" Its `out` may be {' or '.join(f'`{name}`' for name in field.may_be)} itself."
    if isinstance(field, Scalar) and field.needs:
        text += (
            f" Without `{field.needs}`, another value {'warns' if field.warns else 'is refused'}."
        )
    return text


def error_bound(op: Op) -> str:
    if op.error is None:
        return ""
    if not op.error:
        return "The only error is that of rounding to the result's dtype."
    size = ERROR_SIZES[op.error_of]
    return (
        f"Before its one rounding, a result differs from float64 by at most {op.error} of {size}."
    )


def docstring(op: Op) -> str:
    """Write a NumPy-style docstring, safe to put between triple quotes."""

    def entry(heading: str, text: str) -> str:
        return heading + "\n" + textwrap.indent(textwrap.fill(text, 88), "    ")

    def entries(fields: list[Array] | list[Array | Scalar]) -> str:
        return "\n".join(entry(f"{f.name} : {accepts(op, f)}", meaning(f)) for f in fields)

    out = "array" if len(op.outputs) == 1 else "tuple of arrays"
    where = "Where to write. By default results are allocated."
    text = "\n".join(
        [
            op.doc,
            "\nParameters\n----------",
            entries(op.arguments),
            *[entry(f"out : {out}, optional", where)] * bool(op.outputs),
            entry("stream : stream, optional", "Where to run. By default the current stream."),
            *(["\nReturns\n-------", entries(op.outputs)] if op.outputs else []),
            *(["\nNotes\n-----", textwrap.fill(error_bound(op), 92)] if error_bound(op) else []),
        ]
    )
    return escaped(text)


def escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
