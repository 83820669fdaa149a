"""A kernel's parameter struct: where its fields lie, and its bytes."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Field:
    name: str
    offset: int
    kind: "str | Struct"  # a code of the `struct` module, or a struct
    count: int | None  # None unless the field is an array


@dataclass(frozen=True)
class Struct:
    name: str
    size: int
    fields: tuple[Field, ...]

    @cached_property
    def _by_name(self) -> dict[str, Field]:
        return {field.name: field for field in self.fields}

    def field(self, name: str) -> Field:
        return self._by_name[name]

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Lay out `values`: numbers, lists for arrays, mappings for structs. The rest is zero."""
        buffer = bytearray(self.size)
        self._pack_into(buffer, 0, values)
        return bytes(buffer)

    def _pack_into(self, buffer: bytearray, start: int, values: Mapping[str, Any]) -> None:
        for field in self.fields:
            if field.name not in values:
                continue
            items = [values[field.name]] if field.count is None else values[field.name]
            if len(items) > (field.count or 1):
                raise ValueError(f"{self.name}::{field.name} holds {field.count} items")
            at = start + field.offset
            if isinstance(field.kind, Struct):
                for index, item in enumerate(items):
                    field.kind._pack_into(buffer, at + index * field.kind.size, item)
            else:
                struct.pack_into(f"={len(items)}{field.kind}", buffer, at, *items)

    def proof(self) -> str:
        """Write assertions that fail to compile unless device code has this layout."""
        return self._proof

    @cached_property
    def _proof(self) -> str:
        return "".join(dict.fromkeys(self._assertions()))

    def _assertions(self) -> Iterator[str]:
        yield f"static_assert(sizeof({self.name}) == {self.size});\n"
        for field in self.fields:
            offset = f"__INTADDR__(&(({self.name}*)0)->{field.name})"  # NVRTC's offsetof
            yield f"static_assert({offset} == {field.offset});\n"
            if isinstance(field.kind, Struct):
                yield from field.kind._assertions()
