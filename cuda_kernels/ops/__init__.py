"""The built-in ops. Each folder is a family: `contract.h`, `definition.py`, and what those need."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from .. import runtime
from ..dispatch import registry
from ..runtime import ops as wrappers

if TYPE_CHECKING:
    from ..dispatch.operation import Operation


@cache
def _built_in(name: str) -> "Operation":
    from ..dispatch.operation import Operation

    contract = runtime.generated("contracts").CONTRACTS[name]
    definitions = import_module(f"{__name__}.{contract.family.name}.definition")
    return Operation(contract, getattr(definitions, name), _built_in)


registry.register(wrappers, _built_in)
