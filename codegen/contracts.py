"""Read contract headers. `include/ck/contract.h` describes the notation."""

import ast
import keyword
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from clang.cindex import Cursor, CursorKind

from .errors import SourceError
from .layouts import layout
from .model import ERROR_SIZES, REQUIRED, Array, Op, Scalar
from .parsing import DEVICE, HOST, error_at, parse

_FLOATS = ("float32", "float16", "bfloat16")
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES = (*_FLOATS, *_FLOAT8, "float64", *_INTEGERS, "bool")
_DTYPE_SETS = {
    "floats": _FLOATS,
    "quantized": ("int8", *_FLOAT8),
    "integers": _INTEGERS,
    "indices": ("int32", "int64"),
    "any": _DTYPES,
}

_ARRAYS = ("In", "InOut", "Out")
_NUMBER = (int, float)
_ARRAY_KEYS = {"shape": str, "dtype": str}
_INPUT_KEYS = {
    **_ARRAY_KEYS,
    "broadcast": bool,
    "optional": bool,
    "keyword": bool,
    "number": bool,
    "nullable": bool,
    "generator": bool,
    "min": _NUMBER,
    "max": _NUMBER,
    "default": _NUMBER,
}
_OUTPUT_KEYS = {**_ARRAY_KEYS, "may_be": str, "given": str, "when": str}
_OP_KEYS = {"name": str, "error": _NUMBER, "of": str}
# For each C++ type of a scalar: its kind, and the keys it takes with the types of their values.
_SCALARS: dict[str, tuple[str, dict[str, Any]]] = {
    "float": (
        "real",
        {"default": (*_NUMBER, type(None)), "min": _NUMBER, "needs": str, "warns": bool},
    ),
    "long long": ("integer", {"default": int}),
    "bool": ("flag", {"default": bool}),
    "Choice": ("choice", {"default": (str, type(None)), "choices": str}),
    "DType": ("dtype", {"default": (str, type(None)), "choices": str}),
    "Size": ("size", {"default": (int, type(None))}),
}
# These are for the built-in ops, whose kernels have a place for such code.
_TRACED = {"Function": ("function", None), "FunctionArguments": ("arguments", ())}
# The wrappers' own arguments, and what Cython would not read as a name.
_RESERVED = {"out", "stream", "cdef", "cpdef", "cimport", "ctypedef", "include", "cython", "sizeof"}
_RESERVED |= {"NULL", "DEF", "IF", "ELIF", "ELSE", "int", "bint", "size_t", "ssize_t", "ptrdiff_t"}
_FLOAT32_LARGEST = (2 - 2.0**-23) * 2.0**127


def read(header: Path, include: Path) -> list[Op]:
    """Read the ops that `header` declares, and check that host and device agree on them."""
    try:
        header.read_bytes().decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SourceError(header, line, "this is not UTF-8 text") from None
    flags = ["-xc++", "-std=c++17", "-DCK_CODEGEN", f"-I{include}"]
    host, device = (
        list(_op_structs(parse(header, flags, target).cursor, header)) for target in (HOST, DEVICE)
    )
    if not host:
        raise SourceError(header, 1, "no struct here is marked CK_OP(...)")
    on_device = [layout(struct.type) for struct in device]
    for struct in host:
        if layout(struct.type) not in on_device:
            raise error_at(struct, f"{struct.spelling} is laid out differently on host and device")
    return [
        _op(struct, header.parent.name, header.is_relative_to(include.parent)) for struct in host
    ]


def _op_structs(scope: Cursor, header: Path) -> Iterator[Cursor]:
    for cursor in scope.get_children():
        if cursor.location.file is None or cursor.location.file.name != str(header):
            continue
        if cursor.kind == CursorKind.NAMESPACE:
            yield from _op_structs(cursor, header)
        elif cursor.kind == CursorKind.STRUCT_DECL and _annotation(cursor) is not None:
            yield cursor


def _annotation(cursor: Cursor) -> str | None:
    marks = (child for child in cursor.get_children() if child.kind == CursorKind.ANNOTATE_ATTR)
    return next((str(mark.spelling) for mark in marks), None)


def _is_in_range(value: object) -> bool:
    if isinstance(value, str):
        return value.isprintable()
    if isinstance(value, float):
        return abs(value) <= _FLOAT32_LARGEST
    return not isinstance(value, int) or -(1 << 63) <= value < 1 << 63


def _keys(cursor: Cursor, accepted: dict[str, Any], required: tuple[str, ...]) -> dict[str, Any]:
    """Read an annotation, which has the syntax of a Python call with literal keywords."""
    try:
        call = ast.parse(_annotation(cursor) or "", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError
        keys = {str(item.arg): ast.literal_eval(item.value) for item in call.keywords}
        if len(keys) != len(call.keywords):
            raise ValueError
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise error_at(cursor, f"{cursor.spelling}: write key=literal, each key once") from None
    for key, value in keys.items():
        if key not in accepted:
            known = ", ".join(accepted)
            raise error_at(cursor, f"{cursor.spelling}: unknown key {key!r}; it takes {known}")
        kinds = accepted[key] if isinstance(accepted[key], tuple) else (accepted[key],)
        if type(value) not in kinds or not _is_in_range(value):
            listed = str in kinds and isinstance(value, tuple | list)
            advice = f'; write one string, {key}="{" ".join(map(str, value))}"' if listed else ""
            raise error_at(cursor, f"{cursor.spelling}: {key} cannot be {value!r}{advice}")
    for key in required:
        if key not in keys:
            raise error_at(cursor, f"{cursor.spelling}: {key}= is missing")
    return keys


def is_free(name: str) -> bool:
    """Whether an op or an argument may have this name."""
    taken = keyword.iskeyword(name) or name in _RESERVED or name.startswith("Py_")
    return bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and not taken


def _name(cursor: Cursor, name: str) -> str:
    if not is_free(name):
        raise error_at(cursor, f"{name!r} cannot be the name of an op or an argument")
    return name


def _doc(cursor: Cursor) -> str:
    lines = (cursor.raw_comment or "").splitlines()
    lines = ["".join(each if each.isprintable() else " " for each in line) for line in lines]
    text = "\n".join(line.strip().removeprefix("///").removeprefix(" ") for line in lines).strip()
    if not text:
        raise error_at(cursor, f"{cursor.spelling} needs a /// comment above it")
    return text


def _dtypes(cursor: Cursor, text: str, fields: list[str]) -> tuple[str, ...]:
    names = tuple(name for word in text.split() for name in _DTYPE_SETS.get(word, (word,)))
    for name in names or ("",):
        if name not in _DTYPES and name not in fields:
            raise error_at(cursor, f"{name!r} is no dtype, set of dtypes or earlier field")
    return names


def _array(
    cursor: Cursor, type: str, earlier: list[Array | Scalar], derived: list[str], built_in: bool
) -> Array:
    written = type == "Out"
    accepted = _OUTPUT_KEYS if written else _INPUT_KEYS | ({"packed": bool} if built_in else {})
    keys = _keys(cursor, accepted, ("shape", "dtype"))
    inputs = [field for field in earlier if isinstance(field, Array) and not field.written]
    typed = [field.name for field in inputs if not field.may_be_none]
    typed += [f.name for f in earlier if isinstance(f, Scalar) and f.kind == "dtype"]

    dtypes = _dtypes(cursor, keys.pop("dtype"), typed)
    if written and len(dtypes) != 1:
        raise error_at(cursor, f"{cursor.spelling} is written, so it needs exactly one dtype")
    shape = tuple(keys.pop("shape").split())
    known = {axis for field in inputs if not field.may_be_none for axis in field.shape} | {*derived}
    for index, axis in enumerate(shape):
        if not (
            axis.isidentifier()
            or re.fullmatch("[0-9]{1,18}", axis)
            or (axis == "..." and index == 0)
        ):
            raise error_at(cursor, f"{axis!r} is no axis: use a name, a number or a first `...`")
        if (written or keys.get("broadcast")) and not axis.isdecimal() and axis not in known:
            raise error_at(cursor, f"axis {axis!r} is not set by an earlier, required input")
    may_be = tuple(keys.pop("may_be", "").split())
    for name in (*may_be, *keys.get("given", "").split()):
        if name not in (field.name for field in inputs):
            raise error_at(cursor, f"{name!r} is not an earlier input")
    flags = [f.name for f in earlier if isinstance(f, Scalar) and f.kind == "flag"]
    if "when" in keys and keys["when"] not in flags:
        raise error_at(cursor, f"{keys['when']!r} is not an earlier bool")
    if {"min", "max", "default"} & set(keys) and not keys.get("number"):
        raise error_at(cursor, f"{cursor.spelling}: min, max and default need number=True")
    keys |= {"preset": keys.pop("default", None), "changed": type == "InOut"}
    name = _name(cursor, cursor.spelling)
    return Array(name, _doc(cursor), written, shape, dtypes, may_be=may_be, **keys)


def _scalar(
    cursor: Cursor, earlier: list[Array | Scalar], kind: str, accepted: dict[str, Any]
) -> Scalar:
    listed = "choices" in accepted
    keys = _keys(cursor, {**accepted, "keyword": bool}, ("choices",) if listed else ())
    if listed:
        text = keys["choices"]
        choices = _dtypes(cursor, text, []) if kind == "dtype" else tuple(text.split())
        if not choices or keys.get("default") not in (None, *choices):
            raise error_at(cursor, f"{cursor.spelling}: the default must be among the choices")
        keys["choices"] = choices
    least, default = 1 if kind == "size" else keys.get("min"), keys.get("default")
    if least is not None and default is not None and default < least:
        raise error_at(cursor, f"{cursor.spelling}: the default must be at least {least}")
    switches = [
        f.name for f in earlier if (f.may_be_none if isinstance(f, Array) else f.kind == "flag")
    ]
    if {"needs", "warns"} & {*keys} and (keys.get("needs") not in switches or default is None):
        raise error_at(
            cursor,
            f"{cursor.spelling}: needs= takes an earlier bool or optional input, and a default",
        )
    return Scalar(_name(cursor, cursor.spelling), _doc(cursor), kind, **keys)


def _op(struct: Cursor, family: str, built_in: bool) -> Op:
    keys = _keys(struct, {**_OP_KEYS, "derived": str}, ("name",))
    if ("error" in keys or "of" in keys) and keys.setdefault("of", "") not in ERROR_SIZES:
        raise error_at(struct, f"of must be one of {tuple(ERROR_SIZES)}, not {keys['of']!r}")
    if keys.get("error", 0) < 0:
        raise error_at(struct, "error must not be negative")
    fields: list[Array | Scalar] = []
    for cursor in struct.type.get_fields():
        type = cursor.type.spelling.removeprefix("ck::")
        if _annotation(cursor) is None:
            if type in _ARRAYS:
                raise error_at(cursor, f"{cursor.spelling} needs CK(shape=..., dtype=...)")
            continue  # the plan fills it
        field: Array | Scalar
        if type in _ARRAYS:
            field = _array(cursor, type, fields, keys.get("derived", "").split(), built_in)
        elif type in _SCALARS:
            kind, accepted = _SCALARS[type]
            more = {"function": bool} if built_in and kind == "choice" else {}
            field = _scalar(cursor, fields, kind, accepted | more)
        elif type in _TRACED and built_in:
            field = Scalar(_name(cursor, cursor.spelling), _doc(cursor), *_TRACED[type])
        else:
            raise error_at(
                cursor, f"an argument is In, Out, InOut, {', '.join(_SCALARS)}; not {type}"
            )
        optional = any(not other.keyword and other.default is not REQUIRED for other in fields)
        if optional and type != "Out" and not field.keyword and field.default is REQUIRED:
            raise error_at(cursor, f"{field.name} is required but follows an optional argument")
        fields.append(field)
    name, params = _name(struct, keys["name"]), layout(struct.type)
    op = Op(
        name, family, _doc(struct), keys.get("error"), keys.get("of", ""), tuple(fields), params
    )
    writes = op.outputs or any(each.changed for each in op.inputs)
    if not op.inputs or op.inputs[0].may_be_none or not writes:
        raise error_at(struct, f"{op.name} needs a required In first, and an Out or an InOut")
    flags = [each.when for each in op.outputs]
    if any(flags[:1]) or any(one and one != later for one, later in pairwise(flags)):
        raise error_at(struct, f"{op.name}: only the last of several results may have when=")
    return op
