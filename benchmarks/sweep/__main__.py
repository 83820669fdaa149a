"""Time seeded shapes from real models beside their peers, for docs/shapes.md."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from .. import record
from . import report
from .families import FAMILIES, compile_ahead, measure

REPORTED_SEED = 2000  # tune on any other


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=REPORTED_SEED)
    parser.add_argument("--only", default="", help="the families whose names contain this")
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    options = parser.parse_args()
    chosen = {name: each for name, each in FAMILIES.items() if options.only in name}
    whole = chosen == FAMILIES and options.seed == REPORTED_SEED
    if not chosen:
        parser.error(f"the families are {'; '.join(FAMILIES)}")
    if not whole and options.results == record.RESULTS:
        parser.error("only the whole sweep on its own seed is the record; pass --results elsewhere")
    if "dense attention" in chosen and not find_spec("fa3_fwd_interface"):
        parser.error("FlashAttention-3 is a peer; `pip install fa3-fwd`")
    shapes = {name: each.shapes(f"{name} {options.seed}") for name, each in chosen.items()}
    compile_ahead([(shape, chosen[name].like) for name in chosen for shape in shapes[name]])
    families = {}
    for name, family in chosen.items():
        measured = [measure(shape, family.like) for shape in shapes[name]]
        families[name] = {"goals": family.goals, "shapes": measured}
        record.write(options.results / "sweep.json", {"seed": options.seed, "families": families})
        print(report.summary({name: families[name]}), flush=True)
    if whole:
        report.write(options.results / "sweep.json")


if __name__ == "__main__":
    main()
