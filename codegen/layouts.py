"""The memory layout of a parameter struct, as clang computes it for one target."""

import re
from dataclasses import dataclass

from clang.cindex import Cursor, Type, TypeKind

from .parsing import error_at

# The `struct` module's codes. `long` is left out since its size varies between hosts.
_CODES = {
    TypeKind.BOOL: "?",
    TypeKind.INT: "i",
    TypeKind.UINT: "I",
    TypeKind.LONGLONG: "q",
    TypeKind.ULONGLONG: "Q",
    TypeKind.FLOAT: "f",
    TypeKind.DOUBLE: "d",
    TypeKind.POINTER: "Q",
}


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    kind: "str | Struct"
    count: int | None  # None unless the field is an array


@dataclass(frozen=True)
class Struct:
    name: str
    size: int
    fields: tuple[Field, ...]

    def nested(self) -> list["Struct"]:
        """List this struct and those inside it, each after the ones it contains."""
        inner = [field.kind for field in self.fields if isinstance(field.kind, Struct)]
        return [*(struct for kind in inner for struct in kind.nested()), self]


def layout(record: Type) -> Struct:
    record = record.get_canonical()
    if not record.is_pod():
        raise error_at(record.get_declaration(), f"{record.spelling} must be plain data")
    if not re.fullmatch(r"\w+(::\w+)*", record.spelling, re.ASCII):
        raise error_at(record.get_declaration(), "this struct needs a plain ASCII name")
    return Struct(record.spelling, record.get_size(), tuple(map(_field, record.get_fields())))


def _field(member: Cursor) -> Field:
    type, count = member.type.get_canonical(), None
    if type.kind == TypeKind.CONSTANTARRAY:
        type, count = type.element_type, type.element_count
    if member.is_bitfield() or (type.kind != TypeKind.RECORD and type.kind not in _CODES):
        accepted = "bool, int, long long, their unsigned forms, float, double, pointers, structs"
        raise error_at(member, f"{member.spelling} has no portable layout; use {accepted}")
    if not re.fullmatch(r"\w+", member.spelling, re.ASCII):
        raise error_at(member, "this field needs a plain ASCII name")
    kind = layout(type) if type.kind == TypeKind.RECORD else _CODES[type.kind]
    return Field(member.spelling, member.get_field_offsetof() // 8, kind, count)
