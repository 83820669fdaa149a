"""The common variants of the ops, which a wheel built with CUDA_KERNELS_ARCHS carries.

Run as `python -m cuda_kernels.author.precompiling sm_90a,sm_80 kernels.pack`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from ..build import helper, nvrtc, pack
from ..core.cases import Data
from ..core.gpus import typical
from ..core.plan import Plan
from ..core.units import Unit
from ..dispatch.overrides import explain, force
from ..dispatch.registry import named
from ..runtime import ops

DTYPES = ("bfloat16", "float16", "float32")
WIDTHS = range(64, 8192 + 1, 64)


def _plans(dtype: str, width: int) -> Iterator[Plan]:
    for name in ops.__all__:
        definition = named(name).definition
        if definition.cases and (sizes := definition.precompiled) is not None:
            arguments = definition.cases.make(Data(dtype), rows=2, n=width, **sizes)
            yield explain(getattr(ops, name), **arguments)


def units(arch: str) -> list[Unit]:
    with force(like=arch):
        plans = [plan for dtype in DTYPES for width in WIDTHS for plan in _plans(dtype, width)]
    return list(dict.fromkeys(unit for plan in plans for unit in plan.units))


def write_pack(names: str, path: Path) -> None:
    archs = list(dict.fromkeys(typical(name).arch for name in names.replace(",", " ").split()))
    jobs = [(unit, arch) for arch in archs for unit in units(arch)]
    started = helper.on_all_cores(nvrtc.compile_unit, jobs)
    pack.write(path, {job: binary.result() for job, binary in started}, archs)


if __name__ == "__main__":
    try:
        write_pack(sys.argv[1], Path(sys.argv[2]))
    except ValueError as error:
        sys.exit(f"CUDA_KERNELS_ARCHS: {error}")
