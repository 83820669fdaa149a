"""Refusals, which name the operation, the user's source line and the way round."""

import linecache
import sys
from types import FrameType
from typing import NamedTuple, NoReturn

_LIBRARIES = (f"{__name__.rsplit('.', 2)[0]}.", "numpy.")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f'\n  File "{self.file}", line {self.number}' + f"\n    {source}" * bool(source)


def users_line() -> Line | None:
    """Where the innermost caller outside this package and NumPy is."""
    frame: FrameType | None = sys._getframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    return frame and Line(frame.f_code.co_filename, frame.f_lineno)


def refuse(
    what: str, advice: str = "", line: Line | None = None, kind: type[TypeError] = TypeError
) -> NoReturn:
    """Give `line` if the function has already returned."""
    advice = advice or "do that before or after the call"
    raise kind(f"{what} cannot be fused; {advice}{line or users_line() or ''}")


class NoGraph(TypeError):
    """An op that can mostly be fused has no graph for these arguments."""


class NoGradient(TypeError):
    """A gradient is needed of what has none."""
