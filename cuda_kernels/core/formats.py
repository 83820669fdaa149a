"""The files that users keep. Each has a version and a limit of size, and none holds a pickle."""

import json
import types
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from .errors import FormatError

T = TypeVar("T")
MANIFEST = "manifest.json"
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_hints: Any = cache(get_type_hints)


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise FormatError(path, f"is too large; the limit is {limit >> 20} MiB")


def read_text(path: Path, limit: int) -> str:
    """Read UTF-8, with or without a byte order mark, and with any line ends."""
    try:
        _check_size(path, path.stat().st_size, limit)
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise FormatError(path, f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FormatError(path, f"is damaged: line {line} is not UTF-8 text") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _typed(kind: Any, value: Any, where: str) -> Any:
    """Build a `kind` from JSON's or TOML's values, or raise ValueError."""
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if origin is types.UnionType:
        return _typed(type(value) if type(value) in inner else inner[0], value, where)
    if is_dataclass(kind) and isinstance(value, dict):
        known = {each.name: each for each in fields(kind)}
        for key in value.keys() - known.keys():
            raise ValueError(f"{key!r} is not one of the keys {', '.join(known)}")
        for key, each in known.items():
            if key not in value and each.default is each.default_factory is MISSING:
                raise ValueError(f"{key} is missing")
        made = {key: _typed(_hints(kind)[key], each, key) for key, each in value.items()}
        return kind(**made)  # type: ignore[operator]
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(inner[0], each, f"an item of {where}") for each in value)
    if origin is dict and isinstance(value, dict):
        return {key: _typed(inner[1], each, key) for key, each in value.items()}
    if type(value) is kind or (kind is float and type(value) is int and abs(value) < 1 << 64):
        return value
    wanted = "a list" if origin is tuple else _KINDS.get(kind, "a table")
    raise ValueError(f"{where} is {value!r:.60}; it must be {wanted}")


@dataclass(frozen=True)
class Format(Generic[T]):
    """A kind of file, whose content is the dataclass `shape`. That may raise ValueError."""

    kind: str
    version: int
    shape: type[T]
    limit: int  # bytes

    def build(self, path: Path, content: dict[str, Any]) -> T:
        version = content.pop("format", None)
        if type(version) is not int or version < 1:
            raise FormatError(path, f"is damaged: its key format must be {self.version}")
        if version > self.version:
            known = f"this release reads up to {self.version}, so upgrade cuda_kernels"
            raise FormatError(path, f"is too new: its format is {version}, and {known}")
        try:
            made: T = _typed(self.shape, content, "the content")
        except ValueError as error:
            raise FormatError(path, f"is damaged: {error}") from None
        return made

    def parse(self, path: Path, text: str | bytes) -> T:
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(path, f"is damaged: {error}") from None
        if not isinstance(content, dict) or content.pop("kind", None) != self.kind:
            raise FormatError(path, f"is damaged, or no {self.kind}")
        return self.build(path, content)

    def text(self, content: Any, indent: int | None = 1) -> str:
        head = {"kind": self.kind, "format": self.version}
        return json.dumps(head | asdict(content), indent=indent) + "\n"

    def read(self, path: Path) -> T:
        return self.parse(path, read_text(path, self.limit))

    def write(self, path: Path, content: T) -> None:
        with replacing(path) as draft:
            draft.write_text(self.text(content))

    def read_archive(self, path: Path, wanted: Iterable[str]) -> tuple[T, dict[str, bytes]]:
        """Return a zip's manifest, and those of the wanted members that it has."""
        try:
            file = path.open("rb")
        except OSError as error:
            raise FormatError(path, f"cannot be read: {error.strerror}") from None
        try:
            with file, zipfile.ZipFile(file) as archive:
                _check_size(path, sum(each.file_size for each in archive.infolist()), self.limit)
                manifest, names = self.parse(path, archive.read(MANIFEST)), set(archive.namelist())
                return manifest, {name: archive.read(name) for name in wanted if name in names}
        except FormatError:
            raise
        except Exception as error:  # zipfile and each decompressor have types of their own
            raise FormatError(path, f"is damaged, or no {self.kind}: {error}") from None

    def write_archive(self, path: Path, manifest: T, members: Mapping[str, bytes]) -> None:
        everything = {MANIFEST: self.text(manifest).encode(), **members}
        _check_size(path, sum(map(len, everything.values())), self.limit)
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, data in everything.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
