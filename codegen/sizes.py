"""Read the engines' `sizes.h`, whose functions kernels and plans both use.

Each is `constexpr int name(int a, ...) { return <expression>; }`, on numbers that are not negative.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from clang.cindex import Cursor, CursorKind

from .parsing import error_at, parse

# What means the same in C++ and Python.
_TOKEN = re.compile(r"[a-z_]+|[1-9][0-9]*|0|[-+*/(),]|==")


def read(header: Path) -> Iterator[str]:
    """Yield each function as Python."""
    for cursor in parse(header, ["-xc++", "-std=c++17"]).cursor.walk_preorder():
        if cursor.kind == CursorKind.FUNCTION_DECL:
            yield _translated(cursor)


def _translated(function: Cursor) -> str:
    tokens = [each.spelling for each in function.get_tokens()]
    first, *words, end = tokens[tokens.index("{") + 1 : -1]
    if (first, end) != ("return", ";") or not all(map(_TOKEN.fullmatch, words)):
        raise error_at(function, f"{function.spelling} must return one expression of + - * / ==")
    names = ", ".join(each.spelling for each in function.get_arguments())
    expression = re.sub(r"(?<=\() | (?=[),])|(?<=\w) (?=\()", "", " ".join(words))
    return f"def {function.spelling}({names}):\n    return {expression.replace('/', '//')}"
