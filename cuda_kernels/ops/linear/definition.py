from functools import partial

from ...core.cases import Arguments, Data, cases
from ...core.definition import Definition, Unimported
from ...core.dtypes import FLOAT8
from ...engines.gemm import packed, tiles
from ...engines.gemm.planner import plan_gemm
from . import errors, reference
from .batches import plan_matmul
from .checks import check_linear, check_matmul
from .samples import FORMS, operands

fused = Unimported(f"{__package__}.fused")
_TILES = [
    *(*tiles.HOPPER, *tiles.HOPPER_TIGHT, *tiles.MMA, *tiles.GENERAL),
    *packed.TILES,
    *(tile for pair in tiles.FEW_ROWS_TILES.values() for tile in pair),
    *(tile for pair in tiles.FEW_SCALED_TILES.values() for tile in pair),
]
_SHAPES = {tuple(getattr(tile, name, None) for name in tiles.FORCED) for tile in _TILES}


@cases(
    edges={
        "m": (130, 1, 8, 17, 64, 257),
        "n": (136, 1, 17, 264),
        "k": (208, 1, 16, 65, 1040),
        "epilogue": (1, 0),
    },
    dtypes=("bfloat16", "float16", "float32", "int8", *FLOAT8),
    space={name: [*{shape[i] for shape in _SHAPES}] for i, name in enumerate(tiles.FORCED)},
    where=lambda **tile: tuple(tile.values()) in _SHAPES,
    bound=errors.bound,
    noise=errors.noise,
    variants={"gated": {"epilogue": 2}, "fast": {"fast": 1}}
    | {name: {"form": form, "n": 144, "k": 384} for form, name in enumerate(FORMS) if form},
    spills=64,  # Hopper's largest tiles may, in their epilogue, once for each tile
    operations=lambda m, n, k, **switches: 2 * m * n * k,
)
def _cases(
    data: Data,
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    epilogue: int = 0,
    fast: int = 0,
    form: int = 0,
) -> Arguments:
    """`epilogue` 1 has every part, and 2 a gated activation. `form` is one of `FORMS`."""
    arguments = operands(data, m, (n, k), FORMS[form]) | {"fast": bool(fast)}
    half = "bfloat16" if "8" in data.dtype else data.dtype
    if epilogue:
        arguments |= {
            name: data.normal(m, n // epilogue, dtype=half) for name in ("gate", "residual")
        }
        arguments["bias"] = data.normal(n, dtype=half)
        arguments["activation"] = "gelu" if epilogue == 1 else "swiglu"
    return arguments


@cases(
    edges={"batch": (3, 1), "m": (130, 1, 17), "n": (136, 1, 17), "k": (208, 1, 65, 1040)},
    dtypes=_cases.dtypes,
    space=_cases.space,
    where=_cases.where,
    bound=partial(errors.of_matmul, errors.bound),
    noise=partial(errors.of_matmul, errors.noise),
    variants={"outer": {"form": 1}, "vector": {"form": 2}},
    spills=_cases.spills,
    operations=lambda batch, m, n, k, form: 2 * batch * m * n * k,
)
def _batches(
    data: Data, batch: int = 16, m: int = 2048, n: int = 2048, k: int = 1024, form: int = 0
) -> Arguments:
    """In `form` 1 each `a` meets two `b`, and in 2 `a` is a vector."""
    a = data.normal(*[(batch, m), (batch, 1, m), ()][form], k)
    return {"a": a, "b": data.normal(2 if form == 1 else batch, k, n)}


matmul = Definition(
    plan_matmul,
    reference.matmul,
    _batches,
    check=check_matmul,
    fused=fused.matmul,
    autocast=("a", "b"),
)
linear = Definition(
    plan_gemm, reference.linear, _cases, check=check_linear, fused=fused.linear, autocast=("x",)
)
