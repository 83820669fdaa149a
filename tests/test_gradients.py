"""`vjp` on the host, which runs the same calls as on a GPU, against torch's autograd."""

from functools import partial

import numpy as np
import pytest
from support import epilogues
from support.numerics import FLOATS, assert_within_bound, blank, normal
from support.weights import assert_compiles

import cuda_kernels as ck
from cuda_kernels.build import helper
from cuda_kernels.core.cases import Data
from cuda_kernels.core.gpus import typical
from cuda_kernels.core.layout import Layout
from cuda_kernels.core.plan import Target
from cuda_kernels.dispatch.deferred import Deferred
from cuda_kernels.dispatch.registry import named
from cuda_kernels.ops.loss import parts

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


def plan(op, *args, like="sm_90a", **options):
    results, pullback = ck.vjp(op, *args, **options)
    with ck.force(like=like):
        return ck.explain(pullback, results)


def kernels(found):
    return [each.kernel.partition("<")[0].rpartition("::")[2] for each in found.launches]


def test_a_norms_backward_is_one_pass_and_its_totals():
    x, weight, scale = normal((4, 64, 256), "bfloat16"), normal(256), normal((4, 1, 256))
    for op, *args in [(ck.layer_norm, weight, weight), (ck.adaln, scale, scale)]:
        name = f"fused_{op.__name__}_backward"
        assert kernels(plan(op, x, *args)) == [name, f"{name}_totals"]
    assert len(plan(ck.swiglu, x, x).launches) == 1


@pytest.mark.parametrize(("activation", "others"), [(None, 0), ("gelu", 1), ("swiglu", 1)])
def test_linears_backward_is_two_gemms_and_repacks_nothing(activation, others):
    x, weight = normal((2, 256, 512), "bfloat16"), normal((1024, 512), "bfloat16")
    for stored in (weight, np.asfortranarray(weight)):
        found = kernels(plan(ck.linear, x, stored, activation=activation))
        assert found[others:] == ["linear_hopper"] * 2


@pytest.mark.parametrize(
    ("name", "like"),
    [
        *(("attention-bias", like) for like in ("sm_75", "sm_90a")),
        ("packed-functions", "sm_86"),
        *((name, "sm_90a") for name in ("attention", "embedding", "adaln", "rope-channels")),
    ],
)
def test_backward_kernels_compile(name, like):
    call = gradients.OTHERS[name]()
    for unit in plan(call.bound(call.op), *call.args, like=like).units:
        assert max(helper.compiled(unit, like).local_bytes.values()) <= 160


def test_the_loss_stores_no_logits_on_hopper():
    given = named("linear_cross_entropy").definition.cases.make(Data("bfloat16"), 512, 9000, 64)
    found = assert_compiles(ck.linear_cross_entropy, **given)
    assert len(found.launches) == 2 and found.scratch.size < 512 * 9000 // 16


def test_the_loss_in_parts_is_its_reference(monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_PART", 0)
    for name, compose in [
        ("", lambda call: parts.forward(call, Target(typical("sm_80")))),
        ("_backward", parts.backward),
    ]:
        operation = named(f"linear_cross_entropy{name}")
        for dtype, capped in [("bfloat16", 0), ("float16", 1)]:
            given = operation.definition.cases.make(Data(dtype), 20, 2500, 24, capped)
            deferred = Deferred(op := getattr(ck, operation.name), **given)
            arrays = {n: e for n, e in deferred.inputs.items() if isinstance(e, np.ndarray)}
            call = deferred.bind(
                {n: Layout.contiguous(e.dtype.name, e.shape) for n, e in arrays.items()}
            )
            composite = compose(call)
            assert len(composite.steps) > 6
            with np.errstate(all="ignore"):
                got = composite.run_on_host(
                    call, {n: np.asarray(e) for n, e in deferred.inputs.items()}
                )
            assert_within_bound(op, got, **given)


def test_the_loss_never_holds_all_logits():
    x, weight = (blank(n, 4096) for n in (8192, 128256))
    targets, losses = np.zeros(8192, "int32"), np.zeros(8192, "float32")
    with ck.force(like="sm_90a"):
        forward = ck.explain(ck.linear_cross_entropy, x, weight, targets)
        backward = ck.explain(ck.linear_cross_entropy_backward, x, weight, targets, losses, losses)
    assert max(forward.scratch.size, backward.scratch.size) < 8192 * 128256 * 2 / 4


@pytest.mark.parametrize("name", ["linear-swiglu", "attention", "adaln"])
def test_the_judge_refuses_planted_gradients(name):
    call = gradients.OTHERS[name]()
    results, pullback = ck.vjp(call.bound(call.op), *call.args)
    right = [*pullback(*(later := call.later(results)))]
    for place, each in enumerate(right):
        for wrong in (0 * each, -each, 1.04 * each, np.roll(each, 1)):
            with pytest.raises(AssertionError, match=r"elements are wrong|norm of the error"):
                call.judge([*right[:place], wrong.astype(each.dtype), *right[place + 1 :]], later)


def test_what_a_pullback_takes_and_gives():
    x, dy = normal((3, 8)), normal((3, 8), seed=1)
    both = ck.fuse(lambda x, gain, unused, ids: (x * gain, x.argmax(-1), x * x))
    _, pullback = ck.vjp(both, x, 2.0, None, np.int32([1]))
    dx, *others = pullback((dy, None, None))
    assert np.array_equal(dx, 2 * dy) and others == [None] * 3
    assert pullback((None, None, dy), out=(dx, None, None, None))[0] is dx
    assert np.allclose(dx, 2 * x * dy)
    (twice,) = ck.vjp(lambda x: ck.swiglu(x, x), x)[1](dy)
    assert np.allclose(twice, sum(ck.vjp(ck.swiglu, x, x)[1](dy)))
    for given, out, message in [
        (dy, None, "takes a tuple of 3"),
        ((None, None, None), None, "needs the gradient of a result"),
        ((dy[:2], None, None), None, r"the gradient of result 0 has shape \(2, 8\)"),
        ((dy.astype("float16"), None, None), None, "the gradient of result 0 has dtype float16"),
        ((dy, None, None), (dx,), "for each positional argument"),
        ((dy, None, None), (dx, dx, None, None), r"out\[1\] must be None"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pullback(given, out=out)


def test_empty_arrays_have_gradients_of_zero():
    x, weight = np.zeros((0, 8), "float32"), normal((8, 8))
    for op, *args in [(ck.rms_norm, weight[0]), (ck.linear, weight, weight[0])]:
        y, pullback = ck.vjp(op, x, *args)
        dx, *others = pullback(y)
        assert dx.shape == x.shape and not any(each.any() for each in others)


def _in_place(x):
    x += 1


_X = normal((2, 1, 32))


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (ck.sample, (_X,), "sample has no gradient"),
        (ck.append_kv, (_X, _X, _X[None], _X[None], np.int32([0, 1])), "append_kv has no gradient"),
        (ck.cast, (_X, "int32"), "cast has no gradient, as its results are not floats"),
        (ck.quantize, (_X, "int8"), "quantize has no gradient"),
        (ck.causal_conv1d, (_X, normal((32, 4))), "causal_conv1d has no gradient"),
        (ck.linear_attention, (*[_X[None]] * 3, _X[None, ..., 0]), "has no gradient"),
        (
            ck.fuse(lambda x: ck.dequantize(*ck.quantize(x, "int8"), "float32")),
            (_X,),
            "quantize, in",
        ),
        (ck.fuse(_in_place), (_X,), "changes x in place"),
        (ck.attention, (_X[None].astype("float8_e4m3fn"),) * 3, "when q is float8_e4m3fn"),
        (
            ck.embedding_backward,
            (_X[0], np.int32([0]), _X[0]),
            "embedding has no second derivative",
        ),
        (lambda x: ck.silu(2 * x), (_X,), "only passes its arguments on"),
        (lambda x: ck.silu(ck.silu(x)), (_X,), "only passes its arguments on"),
        (partial(ck.vjp, ck.silu, out=_X), None, "out is x, which the pullback reads again"),
    ],
)
def test_refusals(op, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op(_X) if args is None else ck.vjp(op, *args)


def test_a_projects_op_declares_its_backward(tmp_path):
    from support.with_backward import with_backward

    call = with_backward(tmp_path)
    call.check()
    found = plan(call.op, *call.args)
    assert kernels(found)[0] == "unit_rows_backward"
    helper.compiled(found.units[0], "sm_90a")
