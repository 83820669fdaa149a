"""What a project's `definition.py` and tests import. `docs/projects.md` is the manual."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.cases import Data, cases
from ..core.contract import Binding, Call
from ..core.definition import Definition
from ..core.plan import Plan, Target, TensorMap, Workspace
from .plans import plan_exported, plan_kernel, plan_row_kernel, plan_sequence

if TYPE_CHECKING:
    from .findings import Report

__all__ = [
    "Binding",
    "Call",
    "Data",
    "Definition",
    "Plan",
    "Target",
    "TensorMap",
    "Workspace",
    "cases",
    "check",
    "plan_exported",
    "plan_kernel",
    "plan_row_kernel",
    "plan_sequence",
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
