"""The launch that prepares for score and mask functions; see survey.cuh."""

from dataclasses import dataclass, replace
from typing import Any

from ...core.plan import Launch, Workspace
from ..regimes import Steps
from ..rows.regimes import ceil_div
from .heads import Heads

THREADS = 1024
# Bytes. Beyond them no tile is skipped, and each score computes its own terms.
LARGEST_LISTS, LARGEST_TABLES = 256 << 20, 64 << 20
_MARGIN = 256  # keys, by which a step may pass the last


@dataclass(frozen=True)
class Survey:
    """For a kernel that takes steps of `keys` keys."""

    call: Heads  # whose `mods` say what there is
    keys: int
    fields: dict[str, int]  # of the `Survey` in contract.h
    tables: int = 0

    @classmethod
    def of(cls, call: Heads, rows: int, group: int, pack: int, keys: int, box: int = 1) -> "Survey":
        """A tile has `pack` heads, and `rows` and `group` as `Heads.tiles` takes them."""
        if (mods := call.mods) is None:
            return cls(call, keys, {})
        heads, queries = call.sizes["heads"], call.sizes["queries"]
        fields = {"rows": rows, "group": group, "alignment": box, "pack": 1, "heads": 1}
        if "head" in mods.mask_reads:
            fields |= {"pack": pack, "heads": heads // pack}
        apart = not call.packed and (call.paged or "batch" in mods.mask_reads)
        fields["sequences"] = call.batch if apart else 1
        fields["pitch"] = 2 + ceil_div(call.keys, keys)
        lists = fields["sequences"] * fields["heads"] * call.tiles(rows, group)
        listed = mods.masks and 4 * lists * fields["pitch"] <= LARGEST_LISTS

        # Offsets that decrease may give a tile the keys of another sequence.
        ahead = queries + call.keys * call.packed + _MARGIN
        fields["table_heads"] = heads if "head" in mods.table_reads else 1
        fields["width"] = THREADS * ceil_div(call.keys + ahead, THREADS)
        tables = fields["table_heads"] * (call.batch if "batch" in mods.table_reads else 1)
        tabled = 0 < 8 * mods.tables * tables * fields["width"] <= LARGEST_TABLES
        fields |= {"lists": lists * listed, "origin": call.keys}
        settled = replace(mods, listed=bool(listed), tabled=bool(tabled))
        return cls(replace(call, mods=settled), keys, fields, tables * tabled)

    def steps(self, problem: str, params: dict[str, Any]) -> Steps:
        """Given the other kernel's, to which it adds."""
        mods, fields = self.call.mods, self.fields
        if mods is None or not (mods.listed or mods.tabled):
            return []
        params["sizes"]["survey"] = fields
        blocks = fields["lists"] + self.tables * fields["width"] // THREADS
        kernel = f"ck::kernels::attention_survey<{problem}, {self.keys}>"
        return [
            Launch(kernel, (blocks, 1, 1), THREADS, params=params),
            Workspace("sizes.survey.steps", 4 * fields["lists"] * fields["pitch"]),
            Workspace("sizes.survey.diagonals", 8 * mods.tables * self.tables * fields["width"]),
        ]
