"""Turn a traced graph into the body of a kernel, and a job for the row engine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..dtypes import DEVICE_TYPES, FLOAT8_LARGEST
from ..layout import Layout, Shape
from ..ops.hadamard.plan import add_transform
from ..ops.rope.plan import add_rotation
from ..rows.arrays import WEIGHTS, RowArray
from ..rows.job import LANE_COLUMNS, Job
from ..rows.planner import find_anchor
from .trace import ancestors
from .values import ARITHMETIC, FLOATS, Value, refuse

ELEMENTWISE = (*ARITHMETIC, "silu", "gelu", "cast")
# Stages over whole rows, with the most reductions that each makes.
WHOLE_ROW = {
    "rms_norm": 2,
    "layer_norm": 6,
    "adaln": 6,
    "softmax": 1,
    "log_softmax": 1,
    "cross_entropy": 2,
    "rope": 0,
    "embedding": 0,
}
MOST_REDUCTIONS = 64  # kMostReductions in engine.cuh
EXACT_IN_FLOAT32 = (*FLOATS, *FLOAT8_LARGEST, "int8", "uint8", "int16", "uint16", "bool")
READ_IN_PLACE = ("cos", "sin", "positions", "table", "ids", "targets")  # these are not tiles


def _is_lane_local(extent: int) -> bool:
    return extent.bit_count() == 1 and extent <= LANE_COLUMNS


class Lowering:
    """The kernel of one trace.

    Every array value is a tile of the rows' width: one with fewer columns repeats each of them. A
    loss has no axis for the columns at all, and neither has what it is combined with; such values
    are called flat.

    `given` has the layouts of the arguments, under the names of `fields`, and of the results.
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
        self.job = Job([], self.width, floats=sum(stage.op == "softmax" for stage in self.stages))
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
            if value.op == "cross_entropy" or (value.op in ELEMENTWISE and self._flat & {*inputs}):
                self._flat.add(id(value))
        self.stages = [each for each in values if each.op not in ("argument", "constant")]
        tiles = {id(each): each for each in results if id(each) not in self._flat}
        for stage in reversed(self.stages):
            spreads = stage.op in ELEMENTWISE and id(stage) in self._flat
            if stage.op not in ELEMENTWISE or id(stage) in tiles:
                tiles |= {id(each): each for each in self._operands(stage)}
            elif spreads:
                self._flat |= {id(each) for each in self._operands(stage)}
        for value in values:
            mixed = id(value) in tiles or value.op not in (
                *ELEMENTWISE,
                "argument",
                "cross_entropy",
            )
            if id(value) in self._flat and mixed:
                refuse("cross_entropy's loss, combined with rows,", "return it and go on outside")
        self.tiles = list(tiles.values())
        self.width = max(map(self._columns, self.tiles))

    @staticmethod
    def _operands(stage: Value) -> list[Value]:
        named = stage.inputs.items()
        found = (each for name, each in named if each is not None and name not in READ_IN_PLACE)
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
            if stage.op in ELEMENTWISE:
                continue
            rows = stage if stage.op == "embedding" else self._operands(stage)[0]
            if self._columns(rows) != self.width:
                what = f"{stage.op} of shape {rows.shape} beside rows of width {self.width}"
                refuse(what, "row ops must share one width")
            if stage.op in (*WHOLE_ROW, "hadamard", "scales"):
                splitting.append(
                    stage.options.get("block") or stage.options.get("group") or self.width
                )
        self.extents = [*extents, *splitting]
        self.unit = self.width if all(map(_is_lane_local, splitting)) else math.lcm(*self.extents)
        self.paired = any(s.op == "rope" and not s.options["interleaved"] for s in self.stages)

    def _name(self, value: Value | None) -> str:
        """Spell a value in the kernel, loading it if it is an argument."""
        if value is None:
            return "Nothing{}"
        key = id(value), id(value) in self._flat
        if key not in self._names and value.op == "constant":
            self._names[key] = self._constant(value.options["value"])
        elif key not in self._names:
            self._names[key] = self._load(value)
        return self._names[key]

    def _constant(self, number: float | int) -> str:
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

    def _claim(self, value: Value, role: object, user: str) -> tuple[str, bool]:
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
        field, _ = self._claim(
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
                name
                for stage in self.stages
                for name, each in stage.inputs.items()
                if each is value
            ]
            late = (
                len(uses) == 1
                and uses[0] in WEIGHTS
                and not any(value is each for each in self.results)
            )
            self.job.arrays[-1] = replace(array, weight=late)
            return self._declare(self.loads, "x", f"row.load{'_weight' * late}({operand})")
        self.roles[field] = "groups"
        grain = self._grain(value)
        return self._declare(self.loads, "x", f"row.template load_groups<{grain}>({operand})")

    def _grain(self, value: Value) -> int:
        """Columns for each element of a value that has fewer than the rows."""
        self.job.aligned = True
        return self.width // self._columns(value)

    def _index(self, value: Value | None, user: str) -> str:
        if value is None:
            return "Operand<i64, Access::kAbsent>{p.out0}"
        field, _ = self._claim(value, "index", user)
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

    def _emit(self, stage: Value) -> str:
        special = {"rope": self._rope, "embedding": self._embedding}.get(stage.op)
        return (
            special(stage) if special else self._declare(self.steps, "v", self._expression(stage))
        )

    def _expression(self, stage: Value) -> str:
        op, options = stage.op, stage.options
        names = [self._name(v) for key, v in stage.inputs.items() if key not in READ_IN_PLACE]
        listed = ", ".join(names)
        element = DEVICE_TYPES[options.get("dtype", "float32")]
        if op in (*ARITHMETIC, "dequantize"):
            return f" {'*' if op == 'dequantize' else op} ".join(names)
        if op == "cast":
            if options["dtype"] not in EXACT_IN_FLOAT32:
                refuse(f"a cast to {options['dtype']}", "cast the result outside the function")
            return f"rounded_to<{element}>({listed})"
        if op == "quantize":
            scale = stage.inputs["scale"]
            assert scale is not None
            fitted = scale.op == "scales" and scale.inputs["x"] is stage.inputs["x"]
            fitted = fitted and scale.options["dtype"] == options["dtype"]
            return f"quantize_{'fitted' if fitted else 'saturating'}<{element}>({listed})"
        if op == "scales":
            return f"scales_for<{element}, {self._group(options['group'])}>(row, {listed})"
        if op == "hadamard":
            odd, power, exchange = add_transform(
                self.job, options["block"] or self.width, self.paired
            )
            scale_too = listed if len(names) > 1 else f"{listed}, not_a_number()"
            return f"ck::hadamard<{odd}, {power}, {'Unit' if exchange else 0}>(row, {scale_too})"
        if op == "cross_entropy":
            target = f"row.value({self._index(stage.inputs['targets'], op)})"
            listed += f", {self._declare(self.loads, 'target', target)}"
            listed += f", {self._constant(options['ignore_index'])}"
        if op not in (*WHOLE_ROW, *ELEMENTWISE):
            refuse(op)
        flag = {"gelu": options.get("approximate"), "adaln": options.get("norm") == "layer"}.get(op)
        template = "" if flag is None else f"<{str(flag).lower()}>"
        return f"ck::{op}{template}({'row, ' * (op in WHOLE_ROW)}{listed})"

    def _group(self, group: int | None) -> str:
        if (group or self.width) == self.unit:
            self.job.reduces = True
            return "kWholeRow"
        assert group is not None
        if not _is_lane_local(group):
            advice = f"beside other row ops a group must be a power of two up to {LANE_COLUMNS}"
            refuse(f"quantize with group={group}", advice)
        self.job.aligned, self.job.lane_columns = True, max(self.job.lane_columns, group)
        return str(group)

    def _embedding(self, stage: Value) -> str:
        table, ids = stage.inputs["table"], stage.inputs["ids"]
        assert table is not None
        field, first = self._claim(table, "table", "embedding")
        if first:
            self.job.arrays.append(RowArray(field, self.given[field], "table"))
        lookup = f"ck::embedding(row, {spell_operand(field)}, {self._index(ids, 'embedding')})"
        return self._declare(self.loads, "x", lookup)

    def _rope(self, stage: Value) -> str:
        interleaved, positions = stage.options["interleaved"], stage.inputs["positions"]
        picked, half, tables, fields = positions is not None, self.job.half, [], []
        for table in (stage.inputs["cos"], stage.inputs["sin"]):
            assert table is not None
            field, _ = self._claim(table, ("rope", interleaved, picked), "rope")
            layout = self.given[field]
            layout = layout if picked else layout.broadcast_to((*self.leading, layout.shape[-1]))
            tables.append(RowArray(field, layout))
            fields.append(spell_operand(field))
        per_channel = add_rotation(self.job, tables, interleaved, picked)
        self.job.arrays = list({array.name: array for array in self.job.arrays}.values())
        if interleaved == self.paired or half not in (None, self.job.half):
            refuse("rope with two different pairings", "use a call for each")
        flags = f"{interleaved}, {per_channel}".lower()
        load = f"load_rotation<{flags}>(row, {', '.join(fields)}, {self._index(positions, 'rope')})"
        rotate = self._declare(self.loads, "rotate", load)
        return self._declare(self.steps, "v", f"{rotate}({self._name(stage.inputs['x'])})")

    def _finish(self) -> None:
        job = self.job
        reductions = sum(WHOLE_ROW.get(stage.op, stage.op == "scales") for stage in self.stages)
        if reductions > MOST_REDUCTIONS:
            refuse(f"a chain of {reductions} reductions", f"the limit is {MOST_REDUCTIONS}")
        job.reduces |= any(WHOLE_ROW.get(stage.op) for stage in self.stages)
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
        stages = {stage.op for stage in self.stages}
        job.joinable = not (job.reduces or job.exchanges or stages & {"rope", "embedding"}) and all(
            array.role == "row" for array in job.arrays
        )
        job.arrays.sort(key=lambda array: array.role != "row")
        self.job = job.split(self.unit)
        self.anchor = spell_operand(find_anchor(self.job.arrays).name)


def spell_operand(field: str) -> str:
    return f"{field.capitalize()}{{p.{field}}}"
