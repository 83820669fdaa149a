"""Time every regime and tile that can take a product, to set the tables of `linear`.

python -m benchmarks.sweep_products bf16:4096x4096x4096 fp8:16x14336x4096
"""

import sys
from contextlib import suppress
from typing import Any

import cuda_kernels as ck
from cuda_kernels.ops.linear import tiles

from .products import REST, Product
from .timing import Recording, race
from .workloads import compile_ahead

TILES = {
    "hopper": (*tiles.HOPPER, *tiles.HOPPER_TIGHT),
    "few_rows": [tile for pair in tiles.FEW_ROWS_TILES.values() for tile in pair],
    "mma": tiles.MMA,
    "general": tiles.GENERAL,
}


def candidates(product: Product) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {"as planned": {}}
    for regime, choices in TILES.items():
        for tile in choices if regime != "few_rows" or product.m <= tiles.FEW_ROWS else ():
            sizes = {name: getattr(tile, name) for name in tiles.FORCED if hasattr(tile, name)}
            found[f"{regime}:{'x'.join(map(str, sizes.values()))}"] = {"regime": regime, **sizes}
    return found


def sweep(product: Product) -> str:
    inputs, tried, plans = product.inputs(), candidates(product), {}
    for name, candidate in tried.items():
        with suppress(ValueError), ck.force(**candidate):
            plans[name] = product.plan(inputs)
    compile_ahead(plans.values())
    recordings = {"peer": Recording(product.peer_launches(inputs))}
    for name in plans:
        with ck.force(**tried[name]):
            recordings[name] = Recording(product.launches(inputs))
    times = race(recordings, 3, REST)
    peer = times.pop("peer")
    ranked = sorted(times, key=times.__getitem__)
    ratios = " ".join(f"{name}={peer / times[name]:.3f}" for name in ranked)
    return f"{product.name} peer {peer:.2f} us: {ratios}"


if __name__ == "__main__":
    print("regime:rows x columns (x warps) = our speed over the peer's")
    for argument in sys.argv[1:]:
        kind, _, shape = argument.partition(":")
        m, n, k = map(int, shape.split("x"))
        print(sweep(Product(kind, m, n, k)), flush=True)
