"""Compute values of a graph in as few fused kernels as will take them."""

from collections.abc import Callable, Mapping, Sequence

from ..core import dtypes
from ..core.layout import Shape
from ..dispatch.composite import Buffer, Composite
from ..fusion.indexing import Index
from ..fusion.operation import TracedOperation
from ..fusion.primitives import cast, converted
from ..fusion.trace import Trace
from ..fusion.values import ARGUMENT, CONSTANT, SAME, Value, ancestors, layout_of, relabelled

Writer = Callable[[Buffer], object]  # adds the calls that fill a buffer
Write = tuple[Value, Buffer]


def view_of(buffer: Buffer, index: Index | None) -> Buffer:
    return buffer.at(*index.locate(buffer.layout)) if index else buffer


def names_in(values: Sequence[Value]) -> list[str]:
    return [*dict.fromkeys(e.options["name"] for e in ancestors(values) if e.stage is ARGUMENT)]


def bare(value: Value) -> Value:
    """Without the steps that change nothing."""
    while (
        value.stage is SAME and value["x"].shape == value.shape and not value["x"].layout.is_number
    ):
        value = value["x"]
    return value


class Schedule:
    """Each argument of the graph names one of the `buffers`, or one to be filled when read."""

    def __init__(self, name: str, composite: Composite, buffers: Mapping[str, Buffer]) -> None:
        self.name, self.composite, self.buffers = name, composite, dict(buffers)
        self.promised: dict[str, tuple[Value, Writer]] = {}
        self.alone: set[str] = set()
        self._count = 0
        self._stored: dict[Value, Value] = {}

    def _argument(self, dtype: str, shape: Shape) -> Value:
        self._count += 1
        return ARGUMENT({}, {"name": f"made {self._count}"}, layout_of(dtype, shape))

    def read(self, buffer: Buffer) -> Value:
        value = self._argument(buffer.dtype, buffer.shape)
        self.buffers[value.options["name"]] = buffer
        return value

    def promise(self, dtype: str, shape: Shape, writer: Writer, alone: bool = False) -> Value:
        """`alone` says that no other promise will read it."""
        value = self._argument(dtype, shape)
        self.alone |= {value.options["name"]} if alone else set()
        self.promised[value.options["name"]] = value, writer
        return value

    def stored(self, value: Value) -> Value:
        """The same value as an argument."""
        if (found := bare(value)).stage is ARGUMENT:
            return found
        if value not in self._stored:
            self._stored[value] = self.promise(
                value.held, value.shape, lambda out: self.write([(value, out)])
            )
        return self._stored[value]

    def _named(self, name: str) -> Buffer:
        if name not in self.buffers:
            value, writer = self.promised.pop(name)
            self.buffers[name] = self.composite.temporary(value.dtype, value.shape)
            writer(self.buffers[name])
        return self.buffers[name]

    def buffer(self, value: Value) -> Buffer:
        value = self.stored(value)
        return view_of(self._named(value.options["name"]), value.options.get("index"))

    def _add(self, writes: Sequence[Write], composite: Composite) -> None:
        results, outs = [], []
        for value, out in writes:
            value = (
                cast(value, out.dtype)
                if out.dtype in dtypes.FLOAT8
                else converted(value, out.dtype)
            )
            results.append(relabelled(value, out.dtype, value.shape))
            outs.append(out.reshaped(value.shape))
        inputs = {name: self._named(name) for name in names_in(results)}
        operation = TracedOperation(self.name, [*inputs], Trace((*results,), True, (), novel=False))
        composite.add(operation, inputs, (), (*outs,))

    def _fits(self, writes: Sequence[Write]) -> bool:
        try:
            self._add(writes, Composite())
        except TypeError:
            return False
        return True

    def write(self, writes: Sequence[Write]) -> None:
        """Each buffer has its value's shape, but for axes of size 1."""
        writes = [each for each in writes if each[1].layout.nbytes]
        kernels = [writes] if writes and self._fits(writes) else []
        for each in () if kernels else writes:
            if (own := next((k for k in kernels if self._fits([*k, each])), None)) is not None:
                own.append(each)
            elif self._fits([each]):
                kernels.append([each])
            else:
                self._add([(self._alone(each[0]), each[1])], self.composite)
        for kernel in kernels:
            self._add(kernel, self.composite)

    def _alone(self, value: Value) -> Value:
        """Its own stage, on stored operands."""
        value = bare(value)
        inputs = {
            name: e if e is None or e.layout.is_number or e.stage is CONSTANT else self.stored(e)
            for name, e in value.inputs.items()
        }
        return value.having(value.shape, inputs)
