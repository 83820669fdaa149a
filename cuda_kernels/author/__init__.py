"""What a project's `plan.py`, `cases.py` and tests import. `docs/projects.md` is the manual."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..contract import Binding, Call
from ..plan import Plan, Target, TensorMap
from .declaration import Data, cases
from .plans import plan_exported, plan_kernel, plan_row_kernel

if TYPE_CHECKING:
    from .findings import Report

__all__ = [
    "Binding",
    "Call",
    "Data",
    "Plan",
    "Target",
    "TensorMap",
    "cases",
    "check",
    "plan_exported",
    "plan_kernel",
    "plan_row_kernel",
]


def check(
    target: str | os.PathLike[str],
    *,
    op: str | None = None,
    dtypes: Sequence[str] = (),
    replays: str | os.PathLike[str] = "replays",
    sanitize: bool = True,
) -> "Report":
    """Do what `cuda-kernels check` does, and return its findings."""
    from . import checking

    return checking.check(os.fspath(target), op, dtypes, os.fspath(replays), sanitize)
