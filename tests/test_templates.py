"""A plan that a template makes for new sizes is the one that Python would have made."""

import math
import random

import numpy as np
import pytest
from support.cases import split

import cuda_kernels as ck
from cuda_kernels.core import dtypes, symbols
from cuda_kernels.core.cases import Data
from cuda_kernels.dispatch import registry
from cuda_kernels.dispatch.operation import Operation

pytestmark = pytest.mark.one_major
VARYING = ("rows", "m", "tokens", "queries", "keys", "batch", "experts")


def counts(seed, most, many=90):
    rng = random.Random(seed)
    return [math.floor((most + 1) ** rng.random()) for _ in range(many)]


def assert_templates_agree(driver, op, calls, size, most_plans):
    """Each call is made as usual, and then under a request whose plans are never traced."""
    driver.skip_compiling()
    driver.set(digested=size)
    made, prepare, trace = [], Operation.prepare, Operation.trace
    Operation.prepare = lambda self, *given: made.append(given[-1]) or prepare(self, *given)
    Operation.trace = lambda self, *given: None if made[-1] else trace(self, *given)
    for args, kwargs in calls:
        out = op(*args, **kwargs)
        kwargs = kwargs | ({} if out is None else {"out": out})
        driver.digest()
        op(*args, **kwargs)
        quick = driver.digest()
        with ck.force(overlap=1):
            again = op(*args, **kwargs)
            assert driver.digest() == quick != 0
        assert again is out or all(a is b for a, b in zip(again, out, strict=True))
    assert made.count(None) <= 2 * most_plans, made.count(None)  # with `out` and without


class Blank(Data):
    def normal(self, *shape, dtype=None, scale=1):
        return np.zeros(
            np.r_[shape].astype(int) if shape else (), dtypes.numpy_dtype(dtype or self.dtype)
        )


def placed(value):
    return ck.empty(value.shape, value.dtype) if isinstance(value, np.ndarray) else value


# These plans are other ops' calls, and are made in Python for each size.
UNTRACED = ("linear_cross_entropy", "moe", "grouped_linear_backward")


@pytest.mark.parametrize("name", [n for n in ck.runtime.ops.__all__ if not n.startswith(UNTRACED)])
def test_every_op(driver, name):
    op, operation = getattr(ck, name), registry.named(name)
    cases = operation.definition.cases
    first, dtype = cases.shapes()[0], "int32" if "sort" in name else "bfloat16"
    varying = next(size for size in VARYING if size in first)

    def calls():
        for count in counts(name, 30 if varying == "experts" else 3000):
            made = cases.make(Blank(dtype), **first | {varying: count})
            yield split(op, {key: placed(value) for key, value in made.items()})

    is_gemm = name in ("matmul", "grouped_linear", "grouped_outer", "dequantize_weight")
    size = registry.named("linear" if is_gemm else name).contract.struct.size
    assert_templates_agree(
        driver, op, calls(), size, 30 if "attention" in name or "m" in first else 8
    )


def empty(*shape, dtype="bfloat16"):
    return ck.empty(shape, dtype)


def paged(count):
    batch, width = 1 + count // 5, 1 + count % 50 * 9
    pages, table = empty(50, 16, 8, 128), empty(batch, width, dtype="int32")
    starts = {"query_start": empty(batch + 1, dtype="int32")}
    return (empty(count, 32, 128), pages, pages, table, empty(batch, dtype="int32")), starts


OTHERS = {
    "linear": (lambda m: ((empty(m, 4096), empty(6144, 4096)), {}), 25),
    "linear, repacked": (lambda m: ((empty(m, 1027), empty(1027, 521).T), {}), 25),
    "layer_norm, transposed": (lambda m: ((empty(9000, m + 3).T,), {}), 14),
    "softmax, wide": (lambda m: ((empty(m % 40 + 1, 1 << 19),), {}), 8),
    "softmax, narrow": (lambda m: ((empty(m, 3, 10),), {}), 8),
    "paged_attention": (paged, 40),
}


@pytest.mark.parametrize("case", OTHERS)
def test_other_regimes(driver, case):
    name, (call, most_plans) = case.partition(",")[0], OTHERS[case]
    size = registry.named(name).contract.struct.size
    assert_templates_agree(driver, getattr(ck, name), map(call, counts(1, 3000)), size, most_plans)


def test_fused_functions_whatever_they_do_with_shapes(driver):
    def calls():
        return (((empty(m, 2, 512), empty(512)), {}) for m in counts(2, 3000, 60))

    usual = ck.fuse(lambda x, w: ck.quantize(ck.rms_norm(x, w) + x / x.shape[-1], "int8"))
    assert_templates_agree(driver, usual, calls(), 512, 6)
    for function in (lambda x, w: x * w / x.shape[0], lambda x, w: x * np.log(x.shape[0]) - w):
        assert_templates_agree(driver, ck.fuse(function), calls(), 512, 60)


def test_a_template_gives_results_their_shapes_and_refuses_what_python_does(driver):
    driver.skip_compiling()
    x = empty(100, 2, 64)
    for rows in range(2, 12):
        q, scales = ck.quantize(x[:rows], "int8")
        assert (q.shape, q.nbytes, scales.shape) == ((rows, 2, 64), rows * 128, (rows, 2, 1))
        ck.rms_norm(x[:rows, 0], out=x[:rows, 1])
        ck.rms_norm(x[:rows, 0], out=x[rows : 2 * rows, 0])
    before = len(driver.log("launch"))
    with pytest.raises(ValueError, match="out overlaps x"):
        ck.rms_norm(x[:40, 0], out=x[39:79, 0])
    with pytest.raises(ValueError, match=r"it must be \(41, 64\)"):
        ck.rms_norm(x[:41, 0], out=x[:42, 1])
    assert len(driver.log("launch")) == before


def test_a_remembered_choice_serves_only_the_sizes_that_it_was_made_for(driver):
    def calls():
        for m, n in zip(counts(3, 700, 400), counts(4, 5, 400), strict=True):
            yield (empty(m + 64, 2048), empty(1536 * n, 2048)), {}

    assert_templates_agree(
        driver, ck.linear, calls(), registry.named("linear").contract.struct.size, 60
    )


def test_only_work_without_guards_is_remembered():
    for compute, skippable in [(lambda a, b: a * b + 1, True), (lambda a, b: max(a, b) + 1, False)]:
        tape = symbols.Tape([6, 4])
        a, b = tape.variables
        result = symbols.remembered(a, lambda: compute(a, b))  # noqa: B023
        assert result.value == compute(6, 4)
        keys = {register for code, register, _ in tape.code if code == symbols.Code.KEY}
        assert keys == ({0, 1} if skippable else set())
        assert (a * b).register > result.register


def test_whatever_looks_at_a_symbol_leaves_a_guard():
    for look in (hash, str, int, float, range, np.zeros, "{:x}".format, "a".__mul__, math.isqrt):
        tape = symbols.Tape([6])
        assert np.all(look(tape.variables[0]) == look(6))
        assert tape.code == [(symbols.Code.GUARD, 0, 6)]
    tape = symbols.Tape([6, 4])
    a, b = tape.variables
    assert symbols.cheapest([(a * 0.5, a), (b / 2, -b // 3), (2.0, 9)]).value == -2
    assert symbols.Code.GUARD not in [code for code, *_ in tape.code]
