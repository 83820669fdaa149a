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

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Of each field, and as "outer.inner" of those within a struct."""
        found = {field.name: field.offset for field in self.fields}
        for field in self.fields:
            inner = field.kind.offsets if isinstance(field.kind, Struct) else {}
            found |= {f"{field.name}.{name}": field.offset + at for name, at in inner.items()}
        return found

    def pack(self, values: Mapping[str, Any]) -> bytes:
        """Lay out `values`: numbers, lists for arrays, mappings for structs. The rest is zero."""
        buffer = bytearray(self.size)
        for offset, code, number in self.places(values):
            # What an address is added to may be negative.
            code = "q" if code == "Q" and number < 0 else code
            struct.pack_into(f"={code}", buffer, offset, number)
        return bytes(buffer)

    def places(self, values: Mapping[str, Any], start: int = 0) -> list[tuple[int, str, Any]]:
        """The offset, the code and the value of each number."""
        found = []
        for field in self.fields:
            if field.name not in values:
                continue
            items = [values[field.name]] if field.count is None else values[field.name]
            if len(items) > (field.count or 1):
                raise ValueError(f"{self.name}::{field.name} holds {field.count} items")
            at, kind = start + field.offset, field.kind
            for index, item in enumerate(items):
                if isinstance(kind, Struct):
                    found += kind.places(item, at + index * kind.size)
                else:
                    found.append((at + index * struct.calcsize(f"={kind}"), kind, item))
        return found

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
