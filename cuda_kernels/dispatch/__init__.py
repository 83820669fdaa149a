"""From a new signature to a cached plan: checks, overrides, tuning tables and `explain`."""

from typing import TYPE_CHECKING

from .. import _moved

if not TYPE_CHECKING:
    __getattr__ = _moved.attributes(__name__)
