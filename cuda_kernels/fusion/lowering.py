"""Turn a traced graph into the body of a kernel, and a job for the row engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.dtypes import FLOAT8
from ..core.layout import Layout, Shape
from ..engines.rows.arrays import RowArray
from ..engines.rows.job import LANE_COLUMNS, MOST_REDUCTIONS, Job
from ..engines.rows.packing import find_anchor
from ..engines.simple import spell
from .trace import ancestors
from .values import FLOATS, Value, refuse

EXACT_IN_FLOAT32 = (*FLOATS, *FLOAT8, "int8", "uint8", "int16", "uint16", "bool")


def _is_elementwise(value: Value) -> bool:
    return value.stage.reach == "element"


def _is_lane_local(extent: int) -> bool:
    return extent.bit_count() == 1 and extent <= LANE_COLUMNS


class Lowering:
    """The kernel of one trace.

    Every array value is a tile of the rows' width: one with fewer columns repeats each of them. A
    loss has no axis for the columns at all, and neither has what it is combined with; such values
    are called flat.

    `given` has the layouts of the arguments, under the names of `fields`, and of the results.
    The public methods are for stages, to spell themselves with.
    """

    def __init__(
        self,
        results: Sequence[Value | None],
        fields: Mapping[str, str],
        given: Mapping[str, Layout],
    ) -> None:
        self.fields, self.given = fields, given
        self.loads: list[str] = []
        self.steps: list[str] = []
        self.stores: list[str] = []
        self.full_results: list[str] = []  # those as wide as the rows
        self.constants: dict[str, float | int] = {}
        self.roles: dict[str, Any] = {}  # how each field is read
        self._names: dict[tuple[int, bool], str] = {}
        self._flat: set[int] = set()

        written = {f"out{i}": each for i, each in enumerate(results) if each is not None}
        self.results = list(written.values())
        self._survey(self.results)
        self.job = Job([], self.width, floats=sum(each.stage.floats for each in self.stages))
        self.headers = sorted({each.stage.header for each in self.stages} - {""})
        self._shape_rows(written)
        for value in self.stages:
            self._names[id(value), id(value) in self._flat] = self._emit(value)
        for name, value in written.items():
            self._store(name, value)
        self._finish()

    def _survey(self, results: list[Value]) -> None:
        """Find the flat values, the tiles, and the width of the rows."""
        values = ancestors(results)
        for value in values:
            inputs = map(id, value.inputs.values())
            if value.stage.flat or (_is_elementwise(value) and self._flat & {*inputs}):
                self._flat.add(id(value))
        self.stages = [each for each in values if each.op not in ("argument", "constant")]
        tiles = {id(each): each for each in results if id(each) not in self._flat}
        for stage in reversed(self.stages):
            spreads = _is_elementwise(stage) and id(stage) in self._flat
            if not _is_elementwise(stage) or id(stage) in tiles:
                tiles |= {id(each): each for each in self._operands(stage)}
            elif spreads:
                self._flat |= {id(each) for each in self._operands(stage)}
        for value in values:
            mixed = id(value) in tiles or not (_is_elementwise(value) or value.stage.flat)
            if id(value) in self._flat and mixed:
                source = next(each.op for each in values if each.stage.flat)
                refuse(f"{source}'s loss, combined with rows,", "return it and go on outside")
        self.tiles = list(tiles.values())
        self.width = max(map(self._columns, self.tiles))

    @staticmethod
    def _operands(stage: Value) -> list[Value]:
        named = stage.inputs.items()
        found = (
            each for name, each in named if each is not None and name not in stage.stage.gathered
        )
        return [each for each in found if not each.layout.is_number]

    def _columns(self, value: Value) -> int:
        return 1 if id(value) in self._flat or not value.shape else value.shape[-1]

    def _leading(self, value: Value) -> Shape:
        return value.shape if id(value) in self._flat else value.shape[:-1]

    def _shape_rows(self, written: Mapping[str, Value]) -> None:
        """Settle the leading axes, and `unit`, the columns that a team of threads takes."""
        leadings = {name: self._leading(value) for name, value in written.items()}
        self.leading = max(leadings.values(), key=lambda shape: (math.prod(shape), len(shape)))
        for value, leading in zip(written.values(), leadings.values(), strict=True):
            if (1,) * (len(self.leading) - len(leading)) + leading != self.leading:
                what = f"a result of shape {value.shape} beside rows of {self.leading}"
                refuse(what, "all results must have the same leading axes")
        for value in self.tiles:
            if not self._columns(value) or self.width % self._columns(value):
                refuse(
                    f"an array of shape {value.shape} beside rows of width {self.width}",
                    "use two calls",
                )

        extents = [self.width // self._columns(value) for value in written.values()]
        extents += [
            self.width // value.shape[-1] for value in self.tiles if self._columns(value) > 1
        ]
        splitting = []
        for stage in self.stages:
            if _is_elementwise(stage):
                continue
            rows = (*self._operands(stage), stage)[0]  # a lookup has no operand with rows
            if self._columns(rows) != self.width:
                what = f"{stage.op} of shape {rows.shape} beside rows of width {self.width}"
                refuse(what, "row ops must share one width")
            if stage.stage.reach == "row":
                splitting.append(stage.options.get(stage.stage.span) or self.width)
        self.extents = [*extents, *splitting]
        self.unit = self.width if all(map(_is_lane_local, splitting)) else math.lcm(*self.extents)
        self.paired = any(each.stage.pairs(each.options) for each in self.stages)

    def _name(self, value: Value | None) -> str:
        """Spell a value in the kernel, loading it if it is an argument."""
        if value is None:
            return "Nothing{}"
        key = id(value), id(value) in self._flat
        if key not in self._names and value.op == "constant":
            self._names[key] = self.constant(value.options["value"])
        elif key not in self._names:
            self._names[key] = self._load(value)
        return self._names[key]

    def constant(self, number: float | int) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = number
        return f"p.{name}"

    def _declare(self, lines: list[str], stem: str, expression: str) -> str:
        name = f"{stem}{len(self.loads) + len(self.steps)}"
        lines.append(f"const auto {name} = {expression};")
        return name

    def _array(self, name: str, value: Value, *, flat: bool, written: bool = False) -> RowArray:
        """Describe an argument or a result to the engine."""
        layout = self.given[name]
        shared = not written and len(layout.shape) <= 1 - flat
        if flat or not layout.shape:
            layout = replace(layout, shape=(*layout.shape, 1), strides=(*layout.strides, 0))
        columns = layout.shape[-1]
        full = columns == self.width or (columns == 1 and not written and not flat)
        layout = layout.broadcast_to((*self.leading, self.width if full else columns))
        return RowArray(name, layout, "row" if full else "side", written, shared, share=int(full))

    def claim(self, value: Value, role: object, user: str) -> tuple[str, bool]:
        """Return an argument's field, and whether this is its first use."""
        if value.op != "argument" or (value.layout.is_number and role != "number"):
            refuse(f"{user} with a computed table or index", "pass that as an array argument")
        field = self.fields[value.options["name"]]
        first = field not in self.roles
        if self.roles.setdefault(field, role) != role:
            refuse(f"{user} of {value.options['name']}, which has another use,", "pass it twice")
        return field, first

    def _load(self, value: Value) -> str:
        flat, number = id(value) in self._flat, value.layout.is_number
        if value.layout.dtype not in EXACT_IN_FLOAT32:
            refuse(f"arithmetic on {value.layout.dtype}", "float32 cannot hold it; cast it first")
        field, _ = self.claim(
            value, "number" if number else "index" if flat else "tile", "arithmetic"
        )
        array, operand = self._array(field, value, flat=flat), spell_operand(field)
        if field not in (each.name for each in self.job.arrays):
            self.job.arrays.append(array)
        if number:
            return self._declare(self.loads, "number", f"row.value({operand})")
        if flat:
            return self._declare(self.loads, "x", f"filled<S>(row.value({operand}))")
        if array.role == "row":
            uses = [
                name in stage.stage.weights
                for stage in self.stages
                for name, each in stage.inputs.items()
                if each is value
            ]
            late = uses == [True] and not any(value is each for each in self.results)
            self.job.arrays[-1] = replace(array, weight=late)
            return self._declare(self.loads, "x", f"row.load{'_weight' * late}({operand})")
        self.roles[field] = "groups"
        grain = self._grain(value)
        return self._declare(self.loads, "x", f"row.template load_groups<{grain}>({operand})")

    def _grain(self, value: Value) -> int:
        """Columns for each element of a value that has fewer than the rows."""
        self.job.aligned = True
        return self.width // self._columns(value)

    def index(self, value: Value | None, user: str) -> str:
        if value is None:
            return "Operand<i64, Access::kAbsent>{p.out0}"
        field, _ = self.claim(value, "index", user)
        if field not in (each.name for each in self.job.arrays):
            self.job.arrays.append(
                replace(self._array(field, value, flat=True), role="side", share=0)
            )
        return spell_operand(field)

    def _store(self, name: str, value: Value) -> None:
        array = self._array(name, value, flat=id(value) in self._flat, written=True)
        self.job.arrays.append(array)
        arguments = f"{spell_operand(name)}, {self._name(value)}"
        if array.role == "row":
            self.full_results.append(name)
            self.stores.append(f"row.store({arguments});")
        else:
            whole = self.width // self._columns(value) == self.unit
            group = "kWholeRow" if whole else self._grain(value)
            self.stores.append(f"row.template store_groups<{group}>({arguments});")

    def _emit(self, value: Value) -> str:
        spelled = (value.stage.spell or Lowering.call)(self, value)
        return spelled if spelled.isidentifier() else self._declare(self.steps, "v", spelled)

    def names(self, value: Value) -> list[str]:
        """Spell a value's inputs, less those that it gathers."""
        return [self._name(v) for key, v in value.inputs.items() if key not in value.stage.gathered]

    def call(self, value: Value, *more: str, template: Sequence[object] = ()) -> str:
        """Spell a call of the stage's device function, with `more` arguments after its inputs."""
        arguments = [*["row"] * (value.stage.reach == "row"), *self.names(value), *more]
        return f"ck::{value.op}{f'<{spell(*template)}>' * bool(template)}({', '.join(arguments)})"

    def preload(self, stem: str, expression: str) -> str:
        """Declare something among the loads, which come before all arithmetic."""
        return self._declare(self.loads, stem, expression)

    def group(self, group: int | None) -> str:
        if (group or self.width) == self.unit:
            self.job.reduces = True
            return "kWholeRow"
        assert group is not None
        if not _is_lane_local(group):
            advice = f"beside other row ops a group must be a power of two up to {LANE_COLUMNS}"
            refuse(f"quantize with group={group}", advice)
        self.job.aligned, self.job.lane_columns = True, max(self.job.lane_columns, group)
        return str(group)

    def _finish(self) -> None:
        job = self.job
        reductions = sum(each.stage.reductions for each in self.stages)
        if reductions > MOST_REDUCTIONS:
            refuse(f"a chain of {reductions} reductions", f"the limit is {MOST_REDUCTIONS}")
        job.reductions = reductions
        job.reduces |= any(each.stage.reductions and not each.stage.span for each in self.stages)
        if job.half is not None:
            groups = [extent for extent in self.extents if 1 < extent < self.width]
            grouped = any(
                array.role == "side" and self.roles.get(array.name) == "groups"
                for array in job.arrays
            )
            run = math.lcm(8 if job.exchanges or grouped else 1, job.lane_columns)
            if job.half % run or (self.width - 2 * job.half) % (2 * run):
                what = "hadamard" if job.exchanges else f"groups of {max(groups)}"
                refuse(f"half-split rope with {what}", f"each half must be a multiple of {run}")
        if job.vector == 4 and job.lane_columns > LANE_COLUMNS // 2:
            refuse("a hadamard block this short beside a group or block of 256", "use two calls")
        job.joinable = not (job.reduces or job.exchanges) and all(
            array.role == "row" for array in job.arrays
        )
        job.arrays.sort(key=lambda array: array.role != "row")
        self.job = job.split(self.unit)
        self.anchor = spell_operand(find_anchor(self.job.arrays).name)


def spell_operand(field: str) -> str:
    return f"{field.capitalize()}{{p.{field}}}"
