"""Put our ops into another library's model, and take them out again."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch

from . import llama, ltx

_FORWARDS = llama.FORWARDS | ltx.FORWARDS  # by package and class


class Injection:
    """What `inject` changed. `undo` restores it, as does the end of a `with` block."""

    def __init__(self, modules: tuple[str, ...], changes: ExitStack) -> None:
        self.modules = modules  # their names in the model
        self._changes = changes

    def undo(self) -> None:
        self._changes.close()

    def __enter__(self) -> "Injection":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def inject(model: Any) -> Injection:
    """Make a transformers Llama or a diffusers LTX-Video transformer run on our ops.

    No weight is copied or changed. A module that cannot be run is refused by name, and the model
    is then left as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; it must be a torch.nn.Module")
    names = []
    with ExitStack() as changes:
        for name, module in model.named_modules():
            kind = type(module).__module__.partition(".")[0], type(module).__name__
            if kind not in _FORWARDS:
                continue
            if "forward" in vars(module):
                raise ValueError(f"{name} has a forward of its own, from a hook or an injection")
            try:
                forward: Callable[..., Any] = _FORWARDS[kind](module, changes)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            module.forward = MethodType(forward, module)
            changes.callback(vars(module).pop, "forward", None)
            names.append(name)
        if not names:
            known = ", ".join(name for _, name in _FORWARDS)
            raise ValueError(f"{type(model).__name__} has none of these modules: {known}")
        return Injection(tuple(names), changes.pop_all())
