"""A plan for the kernel that export_gluon.py writes, for a project's `definition.py` to import."""

import math

from cuda_kernels import author


def unit_rows(call: author.Call, target: author.Target) -> author.Plan:
    width = call.sizes["n"]
    # Dtypes, alignment and constants are checked for us, but not what the code takes for granted.
    contiguous = call["x"].is_contiguous and call["y"].is_contiguous
    if width > 4096 or not contiguous or call.arrays["weight"]:
        raise ValueError("unit_rows takes contiguous rows of up to 4096 columns, and no weight")
    rows = math.prod(call.leading)
    return author.plan_exported(call, target, "gluon", "unit_rows.kernel", grid=rows, n=width)
