"""`linear_attention` and `causal_conv1d`, beyond the cases that `check` runs."""

import numpy as np
import pytest
from support import guarded, products
from support.attention import offsets
from support.numerics import assert_within_bound

import cuda_kernels as ck
from cuda_kernels.core.cases import Data
from cuda_kernels.dispatch.registry import named

pytestmark = pytest.mark.gpu
every_regime = pytest.mark.parametrize("regime", ["chunked", "steps"])
LENGTHS = [0, 1, 63, 64, 0, 65, 2, 300, 1]


def arguments(op, dtype="bfloat16", **sizes):
    cases = named(op.__name__).definition.cases
    return cases.make(Data(dtype), **cases.shapes()[0] | sizes)


@every_regime
@pytest.mark.parametrize("delta", [0, 1])
@pytest.mark.parametrize("decay", ["none", "steep", "resets"])
def test_long_sequences(regime, delta, decay):
    given = arguments(ck.linear_attention, batch=1, tokens=1000, k_dim=128, v_dim=128, delta=delta)
    given["log_decay"] *= {"none": 0, "steep": 400, "resets": 1}[decay]
    if decay == "resets":
        given["log_decay"][:, 5::97] = -np.inf
    with ck.force(regime):
        guarded.check(ck.linear_attention, **given, regime=regime)


@pytest.mark.parametrize("warps", [2, 4, 8])
def test_each_block_size(warps):
    with ck.force("chunked", warps=warps):
        guarded.check(ck.linear_attention, **arguments(ck.linear_attention, "float16", v_dim=136))


def uneven(op):
    given = arguments(op, batch=len(LENGTHS), tokens=56, packed=1)
    return given | {"query_start": 3 + offsets(LENGTHS)}


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("op", "regime"),
    [(ck.linear_attention, "chunked"), (ck.linear_attention, "steps"), (ck.causal_conv1d, None)],
)
def test_uneven_sequences_with_the_state_in_place(op, regime):
    given = uneven(op)
    own = products.on_device(given)
    with ck.force(regime):
        got = op(**own, out=(None, own["state"]))
    assert_within_bound(op, tuple(each.numpy() for each in got), **given)


@pytest.mark.parametrize("like", ["sm_75", "sm_86"])
@pytest.mark.parametrize("op", [ck.linear_attention, ck.causal_conv1d])
def test_older_gpus(op, like):
    with ck.force(like=like):
        guarded.check(op, **uneven(op))
