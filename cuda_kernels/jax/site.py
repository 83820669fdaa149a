"""A site: one traced call, with all that XLA's handlers need to run it."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..deferred import Deferred, is_number
from ..dispatch import Prepared
from ..layout import Exposed, Layout
from ..ops.sample.generator import Lent
from ..runtime.xla import Filled


class Site:
    """Its buffers are the arrays, then the results, the arrays that it changes, and any scratch.

    Operands go by the contract's names. `plain` are the caller's arguments that are no arrays.
    """

    def __init__(
        self,
        op: Callable[..., Any],
        plain: Mapping[str, Any],
        deferred: Deferred,
        layouts: Mapping[str, Layout],
        cards: Iterable[int],
    ) -> None:
        self.op, self.plain, self.call = op, plain, deferred.bind(layouts)
        contract = self.call.contract
        inputs = dict(zip(deferred.operation.input_names, contract.inputs, strict=True))
        self.arrays = {name: inputs[name] for name in layouts}
        self.results = [each for each in contract.outputs if self.call.given[each.name]]
        self.changed = [each for each in self.arrays.values() if each.changed]
        self.buffers = [*self.arrays.values(), *self.results, *self.changed]

        numbers = {inputs[name].name: v for name, v in deferred.inputs.items() if is_number(v)}
        prepared = {card: deferred.operation.load(self.call, card, None) for card in cards}
        self.scratch = max(
            (each.scratch[1] for each in prepared.values() if each.scratch), default=0
        )
        self.launches = {
            card: self._fill(each, numbers, deferred.values) for card, each in prepared.items()
        }

    def layout(self, name: str) -> Layout:
        layout = self.call.given[name]
        assert layout is not None
        return layout

    def _fill(
        self, prepared: Prepared, numbers: Mapping[str, Any], values: Sequence[Any]
    ) -> Filled | None:
        if prepared.launch is None:
            return None
        contract, params = self.call.contract, bytearray(prepared.launch.params)
        field = contract.struct.field
        for name, number in numbers.items():
            struct.pack_into("=fI", params, field(name).offset, np.float32(number), 0)
        for scalar, value in zip(contract.scalars, values, strict=True):
            if not scalar.is_option:
                code = "=f" if scalar.kind == "real" else "=q"
                struct.pack_into(code, params, field(scalar.name).offset, value)
        slot, _, zeroed = prepared.scratch or (-1, 0, 0)
        slots = [field(each.name).offset for each in self.buffers] + [slot] * bool(self.scratch)
        return Filled(prepared.launch, bytes(params), tuple(slots), zeroed)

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
        self.op(**self.plain, **arrays, out=out)


def _array_at(address: int, layout: Layout) -> np.ndarray:
    dtype = dtypes.numpy_dtype(layout.dtype)
    if not layout.nbytes:
        return np.empty(layout.shape, dtype)
    return np.asarray(Exposed(address, layout, False, None)).view(dtype)
