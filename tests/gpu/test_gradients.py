"""`vjp` on the GPU, against torch's autograd in float64 on the CPU."""

import numpy as np
import pytest
from support import epilogues
from support.guarded import check
from support.numerics import FLOATS, normal

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.core.cases import Data
from cuda_kernels.dispatch.registry import named

pytestmark = pytest.mark.gpu
if ck.is_available():
    nvrtc.find()  # before torch's, which may be of the other major
gradients = pytest.importorskip("support.gradients")


def run(call):
    call.check(ck.to_device, ck.DeviceArray.numpy)


@pytest.mark.parametrize("case", gradients.ROW_OPS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 50, 40), "float32"), ((700, 1550), "float16"), ((5, 20016), "bfloat16")],
    ids=str,
)
def test_row_ops(case, shape, dtype):
    run(gradients.row_op(case, shape, dtype))


@pytest.mark.parametrize("name", gradients.OTHERS)
def test_other_ops(name):
    run(gradients.OTHERS[name]())


@pytest.mark.parametrize("name", gradients.FUNCTIONS)
@pytest.mark.parametrize("sizes", [(264, (3, 70)), (10, (5, 7))], ids=str)
def test_fused_functions(name, sizes):
    run(gradients.function(name, *sizes))


@pytest.mark.parametrize("name", epilogues.EPILOGUES)
def test_epilogues(name):
    run(gradients.epilogue(name, 130, 136, 208, "bfloat16"))


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu", "geglu"])
@pytest.mark.parametrize("sizes", [(700, 528, 392), (3, 34, 65)], ids=str)
def test_linear(activation, sizes):
    run(gradients.linear(activation, "bfloat16", *sizes))


@pytest.mark.parametrize("seed", range(100))
def test_random_trees(seed):
    if (call := gradients.tree(seed, 3000)) is None:
        call = gradients.function("a normalised weight", 2 + seed, (2, seed + 2))
    run(call)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("like", [None, "sm_80", "sm_75"])
def test_the_loss_over_several_parts(dtype, like):
    sizes = {"m": 300, "n": 30011, "k": 72, "capped": int(dtype == "float16")}
    for name in ("linear_cross_entropy", "linear_cross_entropy_backward"):
        with ck.force(like=like):
            check(getattr(ck, name), **named(name).definition.cases.make(Data(dtype), **sizes))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [pytest.param(140, 777, 72, marks=pytest.mark.sanitized), (700, 20, 8), (300, 9216, 520)],
)
def test_the_loss_from_the_epilogue(m, n, k):
    given = named("linear_cross_entropy").definition.cases.make(Data("bfloat16"), m, n, k)
    given["targets"][3:6] = n, -1, 0
    given["x"][7] *= 64
    given["x"][8, 1] = np.nan
    check(ck.linear_cross_entropy, **given | {"return_lse": True})


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("count", "rows", "width"), [(3000, 300, 24), (70000, 70000, 3), (0, 5, 8)]
)
def test_rows_are_scattered_in_a_fixed_order(count, rows, width):
    given = named("embedding_backward").definition.cases.make(Data("float32"), count, rows, width)
    first, second = (check(ck.embedding_backward, **given) for _ in range(2))
    assert np.array_equal(first, second)


def test_gradients_come_in_each_arguments_library(cupy):
    x, weight, dy = (normal(shape, seed=seed) for seed, shape in enumerate([(9, 40), 40, (9, 40)]))
    _, pullback = ck.vjp(ck.rms_norm, cupy.asarray(x), ck.to_device(weight))
    dx, dweight = pullback(ck.to_device(dy))
    assert (type(dx), type(dweight)) == (cupy.ndarray, ck.DeviceArray)
    gradients.of_op(ck.rms_norm, x, weight).judge([dx.get(), dweight.numpy()], [dy])


def test_both_passes_in_a_graph():
    call = gradients.linear("swiglu", "bfloat16", 300, 272, 208)
    args, (dy,) = [*map(ck.to_device, call.args)], call.later(call.bound(ck.linear)(*call.args))
    later = ck.zeros(dy.shape, dy.dtype)
    with ck.Graph() as graph:
        found = ck.vjp(call.bound(ck.linear), *args)[1](later)
    later[...] = dy
    graph.launch()
    call.judge([each.numpy() for each in found], [dy])


def test_a_projects_op_declares_its_backward(tmp_path):
    pytest.importorskip("clang")
    from support.with_backward import with_backward

    run(with_backward(tmp_path))
