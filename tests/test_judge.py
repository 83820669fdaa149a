"""The judge accepts right arithmetic, and refuses the wrong results that are planted here."""

from dataclasses import replace

import numpy as np
import pytest
from support import cases
from support.numerics import assert_within_bound, exact_results, normal, rounded

import cuda_kernels as ck
from cuda_kernels.author import bounds, judge, subjects
from cuda_kernels.author.trials import Trial
from cuda_kernels.core.dtypes import convert, exact

pytestmark = pytest.mark.one_major
E4 = "float8_e4m3fn"


def swapped(y):
    """The first row and the last that differs from it."""
    rows = y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1).copy()
    other = max(i for i, row in enumerate(rows) if not np.array_equal(row, rows[0], equal_nan=True))
    rows[[0, other]] = rows[[other, 0]]
    return rows.reshape(y.shape)


def without_last(array, axis=-1):
    array = array.copy()
    np.moveaxis(array, axis, 0)[-1] = 0
    return array


def shortened(trial):
    """The calls that lose their last term, and their last key."""
    values, contract = trial.values, trial.subject.operation.contract
    first = "dy" if "dy" in values else contract.inputs[0].name
    if not contract.outputs or trial.judges()[contract.outputs[0].name].interval.slack.any():
        yield "the last term dropped", {first: without_last(values[first])}
    if "seq_lens" in values:
        yield "the last key dropped", {"seq_lens": np.maximum(values["seq_lens"] - 1, 0)}
    elif "key_start" in values:
        yield "the last key dropped", {"v": without_last(values["v"], 0)}
    elif any("keys" in a.shape for a in contract.inputs):
        yield "the last key dropped", {"v": without_last(values["v"], 1)}


def every_call():
    for op, made, name, settings in cases.variants():
        (subject,) = subjects.find(op.__name__)
        for dtype in subject.dtypes()[: 1 if settings and "fast" not in settings else None]:
            yield pytest.param(subject, dtype, made.shapes()[0] | settings, id=f"{name}-{dtype}")


@pytest.mark.parametrize(("subject", "dtype", "sizes"), [*every_call()])
def test_each_planted_result_is_refused(subject, dtype, sizes):
    trial = Trial.at(subject, dtype, sizes)
    judges, layouts = trial.judges(), trial.setup.layouts
    for name, each in judges.items():
        y, stored = exact(each.interval.value), layouts[name].dtype
        assert each.fault(convert(y, stored)) is None
        if stored == "uint8":  # codes, which may all be alike
            assert each.fault(convert(y, stored) ^ (np.arange(y.size) == 3).reshape(y.shape))
            continue
        # Rounding a result or an attention weight to fp8 moves it by more than 2%.
        factor = 1.15 if "float8" in stored or (dtype == E4 and "heads" in sizes) else 1.02
        planted = {
            "zeros": 0 * y,
            "negated": -y,
            "scaled a little": factor * y,
            "the last column dropped": without_last(y),
            "two rows swapped": swapped(y),
        }
        for fault, wrong in planted.items():
            assert each.fault(convert(wrong, stored)), f"{name}: {fault}"
    for fault, changes in shortened(trial):
        other = replace(trial, values={**trial.values, **changes})
        wrong = bounds.exact_results(subject.operation, other.arguments())
        assert any(j.fault(convert(wrong[n], layouts[n].dtype)) for n, j in judges.items()), fault


def refused(op, got, *args, **kwargs):
    with pytest.raises(AssertionError, match=r"elements are wrong|norm of the error"):
        assert_within_bound(op, rounded(got, "bfloat16"), *args, **kwargs)


@pytest.mark.parametrize("keys", [200, 1000, 4096])
def test_fp8_attention(keys):
    q, k, v = (normal((1, n, 2, 128), E4, seed) for seed, n in enumerate((32, keys, keys)))
    (y,) = exact_results(ck.attention, q, k, v)
    scores = np.einsum("bqhd,bkhd->bhqk", exact(q), exact(k)) / 128**0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    coarse = exact(rounded(256 * weights, E4)) / 256 / weights.sum(-1, keepdims=True)
    right = np.einsum("bhqk,bkhd->bqhd", coarse, exact(v))
    assert_within_bound(ck.attention, rounded(right, "bfloat16"), q, k, v)
    for wrong in (0 * y, 0.5 * y, 0.85 * right):
        refused(ck.attention, wrong, q, k, v)


def test_fast_fp8_linear():
    x, weight = normal((32, 2048), E4), normal((32, 2048), E4, 1)
    y = exact(x) @ exact(weight).T
    for wrong in (0 * y, -y, 1.02 * y, exact(x[:, :-1]) @ exact(weight[:, :-1]).T):
        refused(ck.linear, wrong, x, weight, fast=True)


def test_a_long_bfloat16_linear():
    x, weight = normal((32, 14336), "bfloat16"), normal((32, 14336), "bfloat16", 1)
    terms = x.astype("float32")[:, None] * weight.astype("float32")
    assert_within_bound(ck.linear, rounded(terms.cumsum(-1)[..., -1], "bfloat16"), x, weight)
    y = exact(terms).sum(-1)
    for wrong in (1.02 * y, 1.002 * y, y - terms[..., -1]):
        refused(ck.linear, wrong, x, weight)


def test_float32_sums_of_equal_terms_are_right_though_they_round_alike():
    x = np.full((32, 2048), 1.875) * 2.0 ** -(np.arange(32)[:, None] % 7)
    x[:, 0] = 256 * 2.0 ** -(np.arange(32) // 7)
    x = rounded(x, "bfloat16")
    in_order = (x.astype("float32")[:, None] * x.astype("float32")).cumsum(-1)[..., -1]
    assert_within_bound(ck.linear, in_order, x, x, out_dtype="float32")


def test_rounding_is_no_error_and_a_few_elements_get_more_room():
    value = np.random.default_rng(0).standard_normal(4096)
    for dtype in ("float32", "bfloat16", E4):
        assert judge.Judge(value, 1, 1e-30, dtype, (4096,)).fault(convert(value, dtype)) is None
    wrong = np.float32(value + 3e-3)
    assert "3 times" in judge.Judge(value, 1, 1e-3, "float32", (4096,)).fault(wrong)
    assert judge.Judge(value[:2], 1, 1e-3, "float32", (2,)).fault(wrong[:2]) is None
