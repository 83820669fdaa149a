"""`vjp` on the host, which runs the same calls as on a GPU, against torch's autograd."""

import numpy as np
import pytest
from support import epilogues
from support.numerics import FLOATS, normal

import cuda_kernels as ck

gradients = pytest.importorskip("support.gradients")
pytestmark = pytest.mark.one_major


@pytest.mark.parametrize("case", gradients.ROW_OPS)
def test_row_ops(case):
    for shape, dtype in zip([(3, 5, 40), (7, 130), (24,)], FLOATS, strict=True):
        gradients.row_op(case, shape, dtype).check()


@pytest.mark.parametrize("name", gradients.OTHERS)
def test_other_ops(name):
    gradients.OTHERS[name]().check()


@pytest.mark.parametrize("name", gradients.FUNCTIONS)
def test_fused_functions(name):
    for sizes in ((24, (3, 9)), (10, (2, 2))):
        gradients.function(name, *sizes).check()


@pytest.mark.parametrize("name", epilogues.EPILOGUES)
def test_epilogues(name):
    gradients.epilogue(name, 9, 16, 24, "float32").check()


def test_random_trees():
    calls = [*filter(None, (gradients.tree(seed, 50) for seed in range(150)))]
    for call in calls:
        call.check()
    assert len(calls) > 40
