"""Plan attention's backward pass; see backward.cuh."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from ...core.contract import Call
from ...core.gpus import Card
from ...core.plan import Launch, Plan, Target, Workspace
from ...core.symbols import least, most
from ...runtime import sizes
from ..regimes import Need, Regime, Steps, plan_regime
from ..rows.regimes import ceil_div
from ..simple import spell
from .heads import Heads, Mods
from .planner import CACHED_BYTES, MOST_BLOCKS, half_type, hopper_needs, mma_needs, rows_map
from .surveys import LARGEST_LISTS

CELL = sizes.backward_cell()
_GRADIENTS = ("dy", "dlse", "dq", "dk", "dv", "dmask")


@dataclass(frozen=True)
class Tile:
    """Of the regimes `mma` and `general`."""

    warps: int
    step: int
    stages: int


@dataclass(frozen=True)
class HopperTile:
    """See `BackwardTile` in backward_hopper.cu."""

    groups: int
    step: int
    stages: int
    turns: bool


# By the size of a head, and whether the pass holds keys.
HOPPER = {
    (64, True): HopperTile(2, 128, 4, False),
    (64, False): HopperTile(2, 128, 4, False),
    (128, True): HopperTile(2, 64, 4, True),
    (128, False): HopperTile(2, 64, 4, True),
}
MMA = {32: Tile(4, 64, 2), 64: Tile(4, 32, 2), 128: Tile(4, 32, 2), 256: Tile(4, 16, 1)}
FLOAT32 = {32: Tile(4, 32, 1), 64: Tile(4, 32, 1), 128: Tile(2, 16, 1), 256: Tile(1, 8, 1)}
TF32 = FLOAT32 | {256: Tile(1, 16, 1)}


class Backward:
    """What the regimes share. `call` says whether its mask function's cells are listed."""

    def __init__(self, call: Heads, tf32: bool = False) -> None:
        self.cells, self.survey = call.tiles(CELL, 1), {}
        self.sequences = 1 if call.packed else call.batch
        if call.mods and call.mods.masks:
            reads = call.mods.mask_reads
            survey = {
                "sequences": self.sequences if "batch" in reads else 1,
                "heads": call.sizes["heads"] if "head" in reads else 1,
                "pitch": ceil_div(call.keys, CELL),
                "pack": 1,
            }
            survey["lists"] = survey["sequences"] * survey["heads"] * self.cells
            if 0 < survey["lists"] * survey["pitch"] <= LARGEST_LISTS:
                call, self.survey = replace(call, mods=replace(call.mods, listed=True)), survey
        self.call, self.plane = call, self.sequences * call.sizes["heads"] * self.cells * CELL
        operands = (call.operand((name,)) for name in _GRADIENTS)
        self.problem = f"ck::attention::Gradients<{spell(call.problem(False, 1, tf32), *operands)}>"

    def params(self, **passes: int) -> dict[str, Any]:
        params = self.call.params(tiles=self.cells)
        params["sizes"]["survey"] = self.survey
        return params | {"passes": {"plane": self.plane, **passes}}

    def start(self) -> Steps:
        kernel = f"ck::kernels::attention_deltas<{self.problem}, {self.call.dim}>"
        launch = partial(Launch, block=256, params=self.params())
        steps: list[Launch | Workspace] = [
            Workspace("tickets", 16),
            Workspace("statistics", 8 * self.plane),
            *[launch(kernel, (self.plane // CELL, 1, 1))] * bool(self.plane),
        ]
        if survey := self.survey:
            steps += [
                launch(f"ck::kernels::attention_cells<{self.problem}>", (survey["lists"], 1, 1)),
                Workspace("sizes.survey.steps", survey["lists"] * survey["pitch"]),
            ]
        return steps

    def items(self, holds_keys: bool, rows: int) -> tuple[int, dict[str, Any]]:
        """The number of a pass's tiles, and its parameter."""
        call, group = self.call, self.call.group
        held, streamed = (call.keys, call.sizes["queries"])[:: 1 if holds_keys else -1]
        tiles = held // rows + call.batch + 2 if call.packed else ceil_div(held, rows)
        lists = self.sequences * call.sizes["kv_heads" if holds_keys else "heads"]
        each = 2 * streamed * call.sizes["dim"] * call.layout("q").itemsize
        chunk = CACHED_BYTES // most(each * group if holds_keys else each // group, 1)
        chunk = most(least(chunk, lists), 1)
        return lists * tiles, self.params(lists=lists, tiles=tiles, chunk=chunk)


def _tiled(regime: str, call: Heads, target: Target) -> Steps:
    tf32 = regime == "mma" and call.fast
    element, size = (half_type(call), 2) if regime == "mma" and not tf32 else ("float", 4)
    tile, own = (MMA if size == 2 else TF32 if tf32 else FLOAT32)[call.dim], Backward(call, tf32)
    rows, steps = 16 * tile.warps, [*own.start()]
    if call.mods or call.is_masked:  # for their registers
        tile = replace(tile, step=min(tile.step, 32 if call.dim < 128 else 16))
    shared = sizes.backward_tiled_bytes(rows, tile.step, tile.stages, call.dim, size)
    for name in ("kQueries", *(["kKeysAndValues"] if call.dim <= 128 else ["kKeys", "kValues"])):
        blocks, params = own.items(name != "kQueries", rows)
        shape = spell(
            own.problem, f"ck::attention::Pass::{name}", element, call.dim, *astuple(tile)
        )
        kernel = f"ck::kernels::attention_backward_tiled<{shape}>"
        launch = Launch(kernel, (blocks, 1, 1), 32 * max(tile.warps, 2), 1, shared, params=params)
        steps += [launch] * bool(blocks)
    return steps


def _hopper_tile(call: Heads, holds_keys: bool, tuning: Mapping[str, int]) -> HopperTile:
    dim, plain = max(call.dim, 64), not (call.mods or call.is_masked)
    usual = HOPPER[dim, holds_keys] if plain else HopperTile(2, 64, 4, True)
    groups = tuning.get("groups", usual.groups)
    if groups == 3 and not (plain and dim == 64):
        raise ValueError("the backward pass takes groups=3 only for heads of 64 with no mask")
    roomy = plain and groups == 2 and not (holds_keys and dim > 64)
    step = min(tuning.get("keys", usual.step), 128 if roomy else 64)
    stages = min(tuning.get("stages", usual.stages), 2 if step * dim == 128 * 128 else 4)
    return HopperTile(groups, step, stages, bool(tuning.get("turns", usual.turns)))


def _hopper(call: Heads, target: Target) -> Steps:
    own, dim = Backward(call), max(call.dim, 64)
    steps = [*own.start()]
    for holds_keys in (True, False):
        chosen = _hopper_tile(call, holds_keys, target.tuning)
        groups, step, stages, _ = astuple(chosen)
        rows = 64 * groups
        items, params = own.items(holds_keys, rows)
        shape = spell(own.problem, holds_keys, dim, *astuple(chosen))
        shared = sizes.backward_hopper_bytes(rows, step, stages, dim)
        tile = f"ck::attention::BackwardTile<{shape}>"
        of_keys, of_queries = (rows, step) if holds_keys else (step, rows)
        boxes = {"q": of_queries, "dy": of_queries, "k": of_keys, "v": of_keys}
        launch = Launch(
            f"ck::kernels::attention_backward_hopper<{tile}, {shared}>",
            (least(items, target.card.multiprocessors) if items <= MOST_BLOCKS else items, 1, 1),
            128 * (groups + 1),
            shared_memory=shared,
            params=params,
            maps=tuple(rows_map(call, role, (box,)) for role, box in boxes.items()),
        )
        steps.append(launch)
    return steps


def _hopper_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield from hopper_needs(call, gpu)
    yield call.dim <= 128, "heads of 128 or fewer channels"
    yield call.sizes["queries"] > 0, "queries"
    yield call.layout("dy").dtype == call.layout("q").dtype, "dy in the dtype of q"


REGIMES: dict[str, Regime[Heads]] = {
    "hopper": Regime(
        "attention/backward_hopper.cu",
        _hopper,
        _hopper_needs,
        lambda call, gpu: most(call.queries, call.seen) > 64,
    ),
    "mma": Regime("attention/backward_tiled.cu", partial(_tiled, "mma"), mma_needs),
    "general": Regime("attention/backward_tiled.cu", partial(_tiled, "general")),
}


def plan_backward(call: Call, target: Target, mods: Mods | None = None) -> Plan:
    op = call.contract.name
    target.check_tuning(op, keys=(64, 128), stages=(2, 3, 4), groups=(2, 3), turns=(0, 1))
    plan = plan_regime(call, target, Heads(call, mods=mods), REGIMES)
    if plan.regime != "hopper" and (given := target.tuning.keys() - {"overlap"}):
        raise ValueError(f"{op}: {min(given)} is for the regime hopper")
    if any(each.grid[0] > MOST_BLOCKS for each in plan.launches):
        raise ValueError(f"{op}: this call has 2^31 tiles or more; split its batch")
    return plan
