"""A site: one traced call, with all that XLA's handlers need to run it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.layout import Layout
from ..dispatch.deferred import Deferred, is_number
from ..dispatch.requests import Request
from ..runtime.generator import Lent
from ..runtime.xla import Filled


class Site:
    """Its buffers are the arrays, then the results, the arrays that it changes, and any workspace.

    Operands go by the contract's names. `plain` are the caller's arguments that are no arrays.
    """

    def __init__(
        self,
        op: Callable[..., Any],
        plain: Mapping[str, Any],
        deferred: Deferred,
        layouts: Mapping[str, Layout],
        gpus: Iterable[int],
        request: Request | None = None,
    ) -> None:
        self.op, self.plain, self.call = op, plain, deferred.bind(layouts)
        contract = self.call.contract
        inputs = dict(zip(deferred.operation.input_names, contract.inputs, strict=True))
        self.arrays = {name: inputs[name] for name in layouts}
        self.results = [each for each in contract.outputs if self.call.given[each.name]]
        self.changed = [each for each in self.arrays.values() if each.changed]
        self.buffers = [*self.arrays.values(), *self.results, *self.changed]

        place = contract.operands.index
        numbers = {
            place(inputs[name]): (value, deferred.is_exact(name))
            for name, value in deferred.inputs.items()
            if is_number(value)
        }
        programs = {gpu: deferred.operation.load(self.call, gpu, request).program for gpu in gpus}
        self.scratch = max((p.counters + p.scratch for p in programs.values() if p), default=0)
        self.launches = {
            gpu: each and Filled(each, numbers, deferred.values, tuple(map(place, self.buffers)))
            for gpu, each in programs.items()
        }

    def layout(self, name: str) -> Layout:
        layout = self.call.given[name]
        assert layout is not None
        return layout

    def run_on_host(self, addresses: Sequence[int]) -> None:
        found = {
            each.name: _array_at(address, self.layout(each.name))
            for each, address in zip(self.buffers, addresses, strict=False)
        }
        arrays = {
            name: Lent(found[each.name]) if each.generator else found[each.name]
            for name, each in self.arrays.items()
        }
        contract = self.call.contract
        outs = tuple(found.get(each.name) for each in contract.outputs)
        out = outs if contract.returns_tuple else outs[0] if outs else None
        plain = dict(self.plain)
        if "mod_args" in plain:
            places = enumerate(plain["mod_args"])
            plain["mod_args"] = tuple(arrays.pop(f"mod_args[{i}]", each) for i, each in places)
        self.op(**plain, **arrays, out=out)


def _array_at(address: int, layout: Layout) -> np.ndarray:
    dtype = dtypes.numpy_dtype(layout.dtype)
    if not layout.nbytes:
        return np.empty(layout.shape, dtype)
    return layout.at(address).view(dtype)
