"""libclang, set up so that a parse does not depend on the machine's compiler or C library."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from clang import cindex

from .errors import SourceError

HOST = "x86_64-linux-gnu"
DEVICE = "nvptx64-nvidia-cuda"

# All that cuda.h wants from the C library.
_LIBC = {
    "/libc/stdlib.h": "typedef __SIZE_TYPE__ size_t;",
    "/libc/stdint.h": "typedef __UINT32_TYPE__ uint32_t; typedef __UINT64_TYPE__ uint64_t;",
}


def parse(
    file: Path, flags: Sequence[str], target: str = HOST, text: Mapping[str, str] | None = None
) -> cindex.TranslationUnit:
    """Parse `file`, raising its first error. `text` supplies files that are not on disk."""
    arguments = [f"--target={target}", "-nostdinc", "-I/libc", *flags]
    files = list({**_LIBC, **(text or {})}.items())
    unit = cindex.Index.create().parse(str(file), arguments, files)
    for problem in unit.diagnostics:
        if problem.severity >= cindex.Diagnostic.Error:
            place = problem.location
            raise SourceError(place.file.name if place.file else file, place.line, problem.spelling)
    return unit


def error_at(cursor: cindex.Cursor, message: str) -> SourceError:
    return SourceError(cursor.location.file.name, cursor.location.line, message)
