"""An op's contract, and the check of one call's arrays against it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .dtypes import unsupported
from .errors import warn
from .families import Family
from .layout import Layout, Shape, broadcast_shapes
from .params import Struct

MAX_BYTES = 1 << 56
FLOAT32_LARGEST = (2 - 2.0**-23) * 2.0**127


@dataclass(frozen=True)
class Operand:
    """An array argument or result. `include/ck/contract.h` explains the fields."""

    name: str
    shape: tuple[str, ...]
    dtypes: tuple[str, ...]
    broadcast: bool = False
    optional: bool = False
    number: bool = False
    may_be: tuple[str, ...] = ()
    given: str | None = None
    changed: bool = False
    generator: bool = False
    when: str | None = None
    least: float | None = None
    most: float | None = None
    label: str = ""  # what the caller calls it, if not `name`
    packed: bool = False

    @property
    def has_leading(self) -> bool:
        return self.shape[:1] == ("...",)

    @property
    def axes(self) -> tuple[str, ...]:
        return self.shape[self.has_leading :]


@dataclass(frozen=True)
class Scalar:
    name: str
    kind: str
    choices: tuple[str | None, ...] = ()
    least: float | None = None
    optional: bool = False  # it may be None
    needs: str | None = None  # a flag or an input, without which a real must keep its default
    default: float = 0.0
    warns: bool = False  # in place of refusing that

    @property
    def is_option(self) -> bool:
        """Whether plans depend on it. Other scalars reach only the kernel."""
        return self.kind not in ("real", "integer")

    def decode(self, value: Any) -> Any:
        """Turn what the kernel takes back into what the caller meant."""
        if self.choices:
            return self.choices[value]
        if self.kind == "real":
            return None if math.isnan(value) else value
        return bool(value) if self.kind == "flag" else value or None if self.is_option else value


@dataclass(frozen=True)
class Contract:
    name: str
    family: Family
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scalars: tuple[Scalar, ...]
    error: float | None
    error_of: str
    struct: Struct
    always_tuple: bool = False  # even for one result
    updates: tuple[str, ...] = ()  # inputs that the last results go to, in place of being returned

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def returns_tuple(self) -> bool:
        return len(self.outputs) - len(self.updates) > 1 or self.always_tuple

    def under(self, options: Mapping[str, Any]) -> "Contract":
        """Leave out the results that these options do not ask for."""
        outputs = tuple(each for each in self.outputs if not each.when or options[each.when])
        return replace(self, outputs=outputs)

    @property
    def labels(self) -> tuple[str, ...]:
        inputs = {each.name: each.label or each.name for each in self.inputs}
        returned = len(self.outputs) - len(self.updates)
        updated = tuple(f"{self.name}: {inputs[name]}" for name in self.updates)
        return labels(self.name, [*inputs.values()], self.returns_tuple, returned) + updated


def labels(op: str, inputs: Sequence[str], many: bool, results: int) -> tuple[str, ...]:
    """How errors name each input and each `out`."""
    outs = [f"out[{index}]" for index in range(results)] if many else ["out"] * results
    return tuple(f"{op}: {name}" for name in (*inputs, *outs))


def check_result(label: str, out: Layout | None, wanted: Layout, advice: str = "") -> Layout:
    """Return the layout that a result gets: that of `out`, if it suits, or else `wanted`."""
    if wanted.nbytes >= MAX_BYTES:
        raise ValueError(f"{label} would have shape {wanted.shape}; the limit is 2^56 bytes")
    if out is None:
        return wanted
    if out.dtype != wanted.dtype:
        raise TypeError(f"{unsupported(label, out.dtype, [wanted.dtype])}{advice}")
    if out.shape != wanted.shape:
        raise ValueError(f"{label} has shape {out.shape}; it must be {wanted.shape}")
    check_writable(label, out)
    return out


def check_writable(label: str, layout: Layout) -> None:
    if layout.overlaps_itself():
        raise ValueError(
            f"{label} overlaps itself (shape {layout.shape}, strides {layout.strides}); "
            "each element needs its own memory"
        )


@dataclass(frozen=True)
class Bound:
    """The values that an operand may have when it is a number."""

    least: float
    most: float = FLOAT32_LARGEST
    whole: bool = False

    def check(self, label: str, value: float) -> None:
        if self.least <= value <= self.most and not (self.whole and value % 1):
            return
        limits = "a whole number" if self.whole else "finite in float32"
        limits += f" and at least {self.least}" * (self.least > -FLOAT32_LARGEST)
        limits += f" and at most {self.most}" * (self.most < FLOAT32_LARGEST)
        raise ValueError(f"{label} is {value}; it must be {limits}")


@dataclass(frozen=True)
class Call:
    """A call that has passed its checks, without its data."""

    contract: Contract
    given: Mapping[str, Layout | None]  # by operand, with the results that are to be allocated
    arrays: Mapping[str, Layout | None]  # the same, broadcast to the full shape
    leading: Shape
    sizes: Mapping[str, int]  # of the named axes
    options: Mapping[str, Any]
    bounds: Mapping[str, Bound]  # of some operands that are numbers
    warnings: tuple[str, ...] = field(default=(), kw_only=True)  # for each such call

    @property
    def idle(self) -> list[tuple[int, float]]:
        """The index and default of each scalar that has no effect in this call."""
        present = {**self.given, **self.options}
        scalars = enumerate(self.contract.scalars)
        return [(i, each.default) for i, each in scalars if each.needs and not present[each.needs]]

    def review(self, values: Sequence[Any]) -> None:
        """Given its scalars, refuse or warn of what does not do as the caller would expect."""
        for index, default in self.idle:
            if np.float32(values[index]) != np.float32(default):
                scalar = self.contract.scalars[index]
                needed = f"{scalar.needs}=True" if scalar.needs in self.options else scalar.needs
                message = (
                    f"{self.contract.name}: {scalar.name} has no effect without {needed}; "
                    f"pass that too, or leave {scalar.name} out"
                )
                if not scalar.warns:
                    raise ValueError(message)
                warn(message)
        for message in self.warnings:
            warn(message)

    def __getitem__(self, name: str) -> Layout:
        layout = self.arrays[name]
        assert layout is not None
        return layout


class Binding:
    """The sizes and dtypes that the operands seen so far have settled."""

    def __init__(
        self, contract: Contract, given: Sequence[Layout | None], options: Mapping[str, Any]
    ) -> None:
        names = [operand.name for operand in contract.operands]
        self.contract, self.options = contract, dict(options)
        self.given = dict(zip(names, given, strict=True))
        self.labels = dict(zip(names, contract.labels, strict=True))
        self.taken: list[Operand] = []
        self.leading: Shape = ()
        self.sizes: dict[str, int] = {}
        self.warnings: list[str] = []

    def wrong_shape(self, name: str, accepted: str) -> ValueError:
        layout = self.given[name]
        return ValueError(f"{self.labels[name]} has shape {layout and layout.shape}; {accepted}")

    def dtypes(self, operand: Operand) -> list[str]:
        known = {name: layout.dtype for name, layout in self.given.items() if layout}
        return list(dict.fromkeys(known.get(n) or self.options.get(n, n) for n in operand.dtypes))

    def dtype_of(self, name: str) -> str:
        layout = self.given[name]
        assert layout is not None
        return layout.dtype

    def size(self, axis: str) -> int | None:
        return int(axis) if axis.isdecimal() else self.sizes.get(axis)

    def take_inputs(self) -> None:
        for operand in self.contract.inputs:
            self.take(operand)

    def take(self, operand: Operand) -> None:
        layout, label = self.given[operand.name], self.labels[operand.name]
        if layout is None:
            if not operand.optional:
                raise TypeError(f"{label} is None; it must be an array")
            return
        if layout.is_number and not operand.number:
            raise TypeError(f"{label} is a number; it must be an array")
        if operand.changed:
            check_writable(label, layout)
        if layout.dtype not in self.dtypes(operand) and not layout.is_number:
            advice = unsupported(label, layout.dtype, self.dtypes(operand))
            raise TypeError(f"{advice}; {self._swap(operand) or 'convert it with astype()'}")

        def mismatch(sizes: Mapping[str, int] = dict(self.sizes)) -> ValueError:
            spelled = ", ".join(str(sizes.get(axis, axis)) for axis in operand.shape)
            verb = "broadcast to" if operand.broadcast else "be"
            return self.wrong_shape(operand.name, f"it must {verb} ({spelled})")

        missing = len(operand.axes) - len(layout.shape)
        if (missing > 0 and not operand.broadcast) or (missing < 0 and not operand.has_leading):
            raise mismatch()
        shape = (1,) * missing + layout.shape
        split = len(shape) - len(operand.axes)
        for axis, size in zip(operand.axes, shape[split:], strict=True):
            if self.size(axis) is None:
                self.sizes[axis] = size
            elif size != self.size(axis) and not (operand.broadcast and size == 1):
                raise mismatch()

        leading = broadcast_shapes(self.leading, shape[:split])
        if leading is None:
            accepted = f"its leading axes must broadcast against {self.leading}"
            raise self.wrong_shape(operand.name, accepted)
        before, self.leading = (1,) * (len(leading) - len(self.leading)) + self.leading, leading
        main = next((each for each in self.taken if each.has_leading), operand)
        is_side = main is not operand and (operand.broadcast or operand.shape != main.shape)
        if is_side and any(was == 1 and now > 1 for was, now in zip(before, leading, strict=True)):
            self.warnings.append(
                f"{label} has shape {layout.shape}, which enlarges the leading axes of {main.name} "
                f"to {self.leading}; reshape it, or if that is meant, broadcast {main.name} first"
            )
        self.taken.append(operand)

    def _swap(self, operand: Operand) -> str | None:
        """Spot two inputs that each have the other's dtype."""
        for other in self.contract.inputs:
            layout = self.given[other.name]
            crossed = layout and layout.dtype in operand.dtypes and layout.dtype not in other.dtypes
            if crossed and self.dtype_of(operand.name) in other.dtypes:
                return f"are {operand.name} and {other.name} swapped? Pass {operand.name} first"
        return None

    def _dtype_advice(self, result: Operand, out: Layout | None) -> str:
        for scalar in self.contract.scalars:
            if out and scalar.name == result.dtypes[0] and out.dtype in scalar.choices:
                return f", unless you pass {scalar.name}={out.dtype!r}"
        return ""

    def full_shape(self, operand: Operand) -> Shape:
        sizes = tuple(self.size(axis) or 0 for axis in operand.axes)
        return self.leading + sizes if operand.has_leading else sizes

    def finish(self) -> Call:
        for operand in self.contract.outputs:
            name, out = operand.name, self.given[operand.name]
            if passed := self.given.get(operand.given or ""):
                if out not in (None, passed):
                    raise ValueError(f"{self.labels[name]} must be None or {operand.given} itself")
                self.given[name] = None
            else:
                wanted = Layout.contiguous(self.dtypes(operand)[0], self.full_shape(operand))
                advice = self._dtype_advice(operand, out)
                self.given[name] = check_result(self.labels[name], out, wanted, advice)
        arrays = dict.fromkeys(self.given, None) | {
            operand.name: given.broadcast_to(self.full_shape(operand))
            for operand in (*self.taken, *self.contract.outputs)
            if (given := self.given[operand.name])
        }
        bounds = {
            each.name: Bound(each.least, each.most or FLOAT32_LARGEST, "float32" not in each.dtypes)
            for each in self.taken
            if each.least is not None and (given := self.given[each.name]) and given.is_number
        }
        return Call(
            self.contract,
            self.given,
            arrays,
            self.leading,
            self.sizes,
            self.options,
            bounds,
            warnings=tuple(self.warnings),
        )
