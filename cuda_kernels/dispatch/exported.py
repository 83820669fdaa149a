"""A kernel that Triton or Gluon compiled: its file, its assumptions and its launch."""

import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.contract import Call, Contract, Operand, Scalar, check_writable
from ..core.definition import Definition
from ..core.errors import FormatError
from ..core.families import Family
from ..core.formats import Format
from ..core.layout import Layout
from ..core.params import Field, Struct
from ..core.plan import Plan, Target, check_grid
from ..core.typing import StreamLike
from ..core.units import Binary
from ..runtime import callers
from .operation import Operation

CUBIN = "kernel.cubin"
MOST_ARRAYS, MOST_NUMBERS = 23, 61  # what `runtime/programs.pxd` has room for, beside the grid
_GRID = ("grid.x", "grid.y", "grid.z")
_LATE = object()  # a number that each call writes into the parameter


@dataclass(frozen=True)
class Argument:
    """Its `kind` is "array", "number" or "constant"."""

    name: str
    kind: str
    dtype: str = ""
    multiple: int = 1  # that an address or an integer was assumed to be of
    written: bool = False
    value: bool | int | float | str | None = None  # of a constant
    declared: bool = False  # as a constant, so that a call may leave it out

    def __post_init__(self) -> None:
        typed = self.kind in ("array", "number") and self.dtype in dtypes.NAMES
        if not (typed or self.kind == "constant") or self.multiple not in (1, 2, 4, 8, 16):
            raise ValueError(f"{self.name} is no argument that can be launched")

    def check_constant(self, op: str, value: Any) -> None:
        given = str(value) if isinstance(self.value, str) else value
        if getattr(given, "ndim", 0) or given != self.value:
            raise ValueError(
                f"{op}: {self.name} is {value!r}, but the kernel was compiled for {self.value!r}"
            )

    def bits(self, op: str, value: Any) -> int:
        """Check a number, and return the word whose low bytes the kernel reads."""
        label, floating = f"{op}: {self.name}", "float" in self.dtype
        accepted: Any = Real if floating else Integral | np.bool_
        if not isinstance(value, accepted):
            kind = "a number" if floating else "an integer"
            raise TypeError(f"{label} is of type {type(value).__name__}; it must be {kind}")
        if floating:
            return int.from_bytes(
                dtypes.convert(np.array(float(value)), self.dtype).tobytes(), "little", signed=True
            )
        value, width = int(value), 1 if self.dtype == "bool" else 8 * dtypes.ITEMSIZES[self.dtype]
        least = -(1 << width - 1) if self.dtype.startswith("int") else 0
        if not least <= value < least + (1 << width):
            raise ValueError(f"{label} is {value}, but the kernel was compiled for {self.dtype}")
        if value % self.multiple:
            raise ValueError(
                f"{label} is {value}, but the kernel was compiled for multiples of {self.multiple}"
            )
        return int(value - (1 << 64) if value >= 1 << 63 else value)

    def check_array(self, op: str, layout: Layout | None) -> None:
        label = f"{op}: {self.name}"
        if layout is None or layout.is_number:
            raise TypeError(f"{label} must be an array of {self.dtype}")
        if layout.dtype != self.dtype:
            raise dtypes.unsupported(label, layout.dtype, [self.dtype])
        alignment = max(self.multiple, layout.itemsize)
        if layout.misalignment % alignment:
            raise ValueError(
                f"{label} starts {layout.misalignment % alignment} bytes past a multiple of "
                f"{alignment}, but the kernel was compiled for such a multiple; pass a copy"
            )


@dataclass(frozen=True)
class Manifest:
    name: str
    compiler: str
    capability: int
    threads: int
    shared_memory: int
    arguments: tuple[Argument, ...]
    null_pointers: int  # that follow the arguments, for scratch that the kernel does not use
    registers: int | None = None
    local_bytes: int | None = None
    cuda: int | None = None  # the major that the driver must support; format 1 lacks it

    def __post_init__(self) -> None:
        kinds = [each.kind for each in self.arguments]
        if kinds.count("array") > MOST_ARRAYS or kinds.count("number") > MOST_NUMBERS:
            raise ValueError(f"a kernel takes {MOST_ARRAYS} arrays and {MOST_NUMBERS} numbers")
        if not any(each.written for each in self.arguments if each.kind == "array"):
            raise ValueError("the kernel writes no array")
        sizes = (self.threads - 1, 1024), (self.shared_memory, 1 << 20), (self.null_pointers, 8)
        if not all(0 <= size < limit for size, limit in sizes):
            raise ValueError("its launch shape is impossible")


FORMAT = Format("exported kernel", 2, Manifest, 64 << 20)


def cuda_major(cubin: bytes) -> int:
    """That of the assembler, which signs its cubins. Those with no such note are of CUDA 12."""
    signed = re.search(rb"Cuda compilation tools, release (\d+)\.", cubin)
    return int(signed[1]) if signed else 12


class Kernel:
    """`kernel[grid](*arguments, stream=None)` launches it, as in Triton."""

    def __init__(self, path: Path) -> None:
        self.manifest, members = FORMAT.read_archive(path, [CUBIN])
        facts, name = self.manifest, self.manifest.name
        if not members.get(CUBIN, b"").startswith(b"\x7fELF"):
            raise FormatError(path, "is damaged: it holds no cubin")
        self.cuda = facts.cuda or cuda_major(members[CUBIN])
        usage = [{} if n is None else {name: n} for n in (facts.registers, facts.local_bytes)]
        self.binary = Binary(members[CUBIN], {name: name}, *usage)
        self._names = tuple(each.name for each in facts.arguments)
        self._defaults = {each.name: each.value for each in facts.arguments if each.declared}
        operation = _Bare(self)
        names = (*operation.input_names, *(each.name for each in operation.scalars))
        self._launch = callers.Loaded(operation, names, len(names), {})

    def __repr__(self) -> str:
        facts = self.manifest
        return (
            f"<{facts.name}({', '.join(self._names)}) of {facts.compiler}, sm_{facts.capability}>"
        )

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._call, grid)

    def _call(
        self, grid: Any, /, *args: Any, stream: StreamLike | None = None, **kwargs: Any
    ) -> None:
        op, names = self.manifest.name, self._names
        given = {**self._defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if len(args) > len(names) or len(given) != len(names) or kwargs.keys() - names[len(args) :]:
            raise TypeError(f"{op} takes {', '.join(names)}, each once")
        arrays, numbers = [], []
        for each in self.manifest.arguments:
            if each.kind == "array":
                arrays.append(given[each.name])
            elif each.kind == "number":
                numbers.append(each.bits(op, given[each.name]))
            else:
                each.check_constant(op, given[each.name])
        sizes = check_grid(op, grid(given) if callable(grid) else grid)
        self._launch(*arrays, *numbers, *(size or None for size in sizes), stream=stream)

    def plan(
        self, call: Call, target: Target, regime: str, grid: Any, values: Mapping[str, Any]
    ) -> Plan:
        """Each argument comes from `values`, or else from the call, by its name."""
        facts, contract = self.manifest, call.contract
        op, gpu = contract.name, target.card
        if gpu.capability != facts.capability or facts.shared_memory > gpu.shared_memory:
            raise ValueError(
                f"{op}: the GPU is {gpu.arch}, but the kernel was compiled for "
                f"sm_{facts.capability} with {facts.shared_memory} bytes of shared memory"
            )
        if gpu.driver < 1000 * self.cuda:
            raise ValueError(
                f"{op}: the kernel was compiled with CUDA {self.cuda}, and the driver supports "
                f"{gpu.driver // 1000}; upgrade it, or export with a Triton built on that CUDA"
            )
        for name in values.keys() - self._names:
            raise TypeError(f"{op}: {facts.name} has no argument {name}")
        known = {**call.given, **call.options, **values}
        places = [self._place(each, call, known) for each in facts.arguments]
        grid = check_grid(op, grid)
        if not all(grid):
            return Plan(op, "empty")
        return Plan(
            op,
            regime,
            facts.name,
            grid,
            facts.threads,
            shared_memory=facts.shared_memory,
            binary=self.binary,
            arguments=(*(p for p in places if p is not None), *[bytes(8)] * facts.null_pointers),
        )

    def _place(self, each: Argument, call: Call, known: Mapping[str, Any]) -> int | bytes | None:
        """Check an argument, and return its offset in the contract's struct, or its bytes."""
        contract, name = call.contract, each.name
        op, value = contract.name, known.get(name)
        if each.kind == "array":
            each.check_array(op, call.given.get(name))
            if each.written and any(o.name == name and not o.changed for o in contract.inputs):
                raise TypeError(f"{op}: the kernel writes {name}, so it must be an Out or an InOut")
            return contract.struct.field(name).offset
        kind = next((s.kind for s in contract.scalars if s.name == name), None)
        # Only these reach the kernel at each call with no assumption left to check.
        free = (kind, each.dtype, each.multiple) in (
            ("real", "float32", 1),
            ("integer", "int64", 1),
        )
        if each.kind == "number" and (value is _LATE or (free and name not in known)):
            return contract.struct.field(name).offset
        if name not in known and (kind or not each.declared):
            raise TypeError(f"{op}: the plan must give {self.manifest.name} its {name}")
        if each.kind == "number":
            return struct.pack("q", each.bits(op, value))
        each.check_constant(op, known.get(name, each.value))
        return None


class _Bare(Operation):
    """An exported kernel that is called as it is, with no contract but its signature."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, arguments = kernel, kernel.manifest.arguments
        arrays = [each for each in arguments if each.kind == "array"]
        names = tuple(each.name for each in arrays)
        scalars = [Scalar(each.name, "integer") for each in arguments if each.kind == "number"]
        scalars += [Scalar(axis, "size", optional=True) for axis in _GRID]
        slots = [*names, *(each.name for each in scalars)]
        fields = tuple(Field(name, 8 * index, "Q", None) for index, name in enumerate(slots))
        inputs = tuple(
            Operand(each.name, (), (), changed=each.written, may_be=names) for each in arrays
        )
        name, params = kernel.manifest.name, Struct("", 8 * len(slots), fields)
        contract = Contract(name, Family("exported"), inputs, (), tuple(scalars), None, "", params)
        super().__init__(contract, Definition(self._plan, self._refuse_host))

    def bind(self, inputs: Sequence[Layout | None], out: Any, options: Mapping[str, Any]) -> Call:
        given = dict(zip(self.input_names, inputs, strict=True))
        for each in self.kernel.manifest.arguments:
            if each.written and (layout := given.get(each.name)):
                check_writable(f"{self.name}: {each.name}", layout)
        return Call(self.contract, given, given, (), {}, options, {})

    def _plan(self, call: Call, target: Target) -> Plan:
        checked = {
            each.name: _LATE if each.kind == "number" else each.value
            for each in self.kernel.manifest.arguments
            if each.kind != "array"
        }
        grid = [call.options[axis] or 0 for axis in _GRID]
        return self.kernel.plan(call, target, "exported", grid, checked)

    def _refuse_host(self, **arguments: Any) -> Any:
        raise TypeError(f"{self.name} has no NumPy reference; move host arrays with to_device()")
