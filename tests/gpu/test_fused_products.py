"""Products within `fuse`, in every regime of the GEMM."""

import numpy as np
import pytest
from support import epilogues
from support.guarded import run
from support.numerics import assert_within_bound, normal

import cuda_kernels as ck

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", epilogues.EPILOGUES)
@pytest.mark.parametrize(
    ("regime", "sizes"),
    [
        pytest.param("hopper", (150, 272, 80), marks=pytest.mark.sanitized),
        (None, (1100, 2064, 136)),
        (None, (70, 134, 2100, "float16")),
        (None, (3, 48, 520)),
        ("mma", (75, 138, 72)),
        ("general", (33, 70, 19, "float32")),
    ],
    ids=str,
)
def test_epilogues(name, regime, sizes):
    plain = epilogues.EPILOGUES[name]
    args = epilogues.arguments(plain, *sizes)
    with ck.force(regime):
        epilogues.assert_same_as_plain(run(ck.fuse(plain), *args), plain, *args)


@pytest.mark.parametrize("name", ["rbf", "saved", "four results", "many operands", "gated"])
def test_the_largest_tile_over_several_waves(name):
    plain = epilogues.EPILOGUES[name]
    args = epilogues.arguments(plain, 1300, 2096, 400)
    with ck.force("hopper", rows=128, columns=256):
        epilogues.assert_same_as_plain(run(ck.fuse(plain), *args), plain, *args)


@pytest.mark.parametrize("case", epilogues.LINEAR_CASES, ids=str)
@pytest.mark.parametrize("m", [5, 300])
def test_the_epilogue_of_linear_is_an_instance(case, m):
    arguments = epilogues.linear_arguments(m, *case)
    assert_within_bound(ck.linear, run(epilogues.whole_linear, **arguments), **arguments)


def test_integers_stay_exact_and_accumulate_in_place():
    def accumulate(total, x, w):
        total += ck.matmul(x, w) >> 1
        return (total & 127).astype("int16")

    x, w = normal((300, 1040), "int8", scale=90), normal((1040, 264), "int8", 1, 90)
    total = ck.to_device(np.full((300, 264), 1 << 30, "int32"))
    low = ck.fuse(accumulate)(total, ck.to_device(x), ck.to_device(w))
    expected = (1 << 30) + ((x.astype(float) @ w).astype(int) >> 1)
    assert np.array_equal(total.numpy(), expected) and np.array_equal(low.numpy(), expected & 127)
