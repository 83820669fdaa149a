"""The common variants of the ops, which a wheel built with CUDA_KERNELS_ARCHS carries.

Run as `python -m cuda_kernels.ops.common sm_90a,sm_80 kernels.pack`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import dtypes
from ..build import helper, nvrtc, pack
from ..build.units import Unit
from ..cards import typical
from ..overrides import explain, force
from ..plan import Plan
from ..runtime import ops

DTYPES = ("bfloat16", "float16", "float32")
WIDTHS = range(64, 8192 + 1, 64)


def _plans(dtype: str, width: int) -> Iterator[Plan]:
    x = np.empty((2, width), dtypes.numpy_dtype(dtype))
    yield explain(ops.rms_norm, x, x[0])
    yield explain(ops.add_rms_norm, x, x, x[0])
    yield explain(ops.layer_norm, x, x[0], x[0])
    yield explain(ops.softmax, x)
    yield explain(ops.swiglu, x, x)
    yield explain(ops.cast, x, dtype)


def units(arch: str) -> list[Unit]:
    with force(like=arch):
        plans = [plan for dtype in DTYPES for width in WIDTHS for plan in _plans(dtype, width)]
    return list(dict.fromkeys(plan.unit for plan in plans if plan.unit))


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
