"""torch's autograd through `cuda_kernels.torch`, eager and compiled."""

from functools import partial

import numpy as np
import pytest
from support.numerics import as_tuple

from cuda_kernels.core.dtypes import numpy_dtype

gradients = pytest.importorskip("support.gradients")
pytestmark = [pytest.mark.one_major, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

CALLS = {
    **gradients.OTHERS,
    **{
        each.name: partial(gradients.row_op, each, (3, 9, 40), "bfloat16")
        for each in gradients.ROW_OPS
    },
    **{name: partial(gradients.function, name, 24, (3, 9)) for name in ("gradients", "lookup")},
    "saved": partial(gradients.epilogue, "saved", 9, 16, 24, "bfloat16"),
    "rbf": partial(gradients.epilogue, "rbf", 9, 16, 24, "float32"),
}
COMPILED = ["linear-swiglu", "attention-bias", "attention-functions", "packed", "loss-capped"]
COMPILED += ["add_rms_norm", "embedding", "gradients", "rbf"]


@pytest.mark.parametrize(
    ("name", "compiles"), [*((each, False) for each in CALLS), *((each, True) for each in COMPILED)]
)
def test_every_gradient(torch, ckt, compiled, device, name, compiles):
    def tensor(array):
        bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(device)

    def array(tensor):
        return tensor.double().cpu().numpy().astype(numpy_dtype(str(tensor.dtype)[6:]))

    call = CALLS[name]()
    args = [
        tensor(e).requires_grad_(gradients.has_floats(e)) if isinstance(e, np.ndarray) else e
        for e in call.args
    ]
    function = call.bound(ckt.wrap(call.op))
    results = as_tuple((compiled(function, dynamic=True) if compiles else function)(*args))
    later = call.later(results)
    pairs = [(y, tensor(dy)) for y, dy in zip(results, later, strict=True) if dy is not None]
    torch.autograd.backward(*zip(*pairs, strict=True))
    found = [None if getattr(e, "grad", None) is None else array(e.grad) for e in args]
    call.judge(found, later, array(results[0].detach()))


def test_autocast(torch, ckt, compiled, device):
    functional = torch.nn.functional
    x, qkv, out = (
        torch.randn(shape, device=device) / 4 for shape in [(2, 70, 32), (96, 32), (50, 32)]
    )
    targets, leaves = (
        torch.randint(50, (2, 70), device=device),
        [e.requires_grad_() for e in (x, qkv, out)],
    )

    def ours(x, qkv, out):
        q, k, v = ckt.linear(ckt.rms_norm(x), qkv).unflatten(-1, (3, 2, 16)).unbind(2)
        y = ckt.attention(q.float(), k, v, causal=True)
        return y, ckt.linear_cross_entropy(y.flatten(2), out, targets).mean()

    def plain(x, qkv, out):
        parts = functional.linear(functional.rms_norm(x, (32,)), qkv).unflatten(-1, (3, 2, 16))
        y = functional.scaled_dot_product_attention(
            *parts.transpose(1, 3).unbind(2), is_causal=True
        )
        logits = functional.linear(y.transpose(1, 2).flatten(2), out)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    wanted = torch.autograd.grad(plain(*leaves), leaves)
    for function in (ours, compiled(ours)):
        with torch.autocast(device, torch.bfloat16):
            y, loss = function(*leaves)
        assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
        for got, exact in zip(torch.autograd.grad(loss, leaves), wanted, strict=True):
            assert got.dtype == torch.float32 and (got - exact).norm() < 0.02 * exact.norm()


def test_other_sizes_compile_nothing_anew(torch, ckt, compiled, device):
    weight = torch.randn(32, 16, device=device, requires_grad=True)
    function = compiled(
        lambda x: ckt.linear(ckt.silu(x), weight, activation="swiglu"), dynamic=True
    )
    for rows in (5, 7, 11):
        x = torch.randn(rows, 16, device=device, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            got = torch.autograd.grad(function(x).sum(), (x, weight))
        gate, up = (torch.nn.functional.silu(x) @ weight.T).chunk(2, -1)
        wanted = torch.autograd.grad((torch.nn.functional.silu(gate) * up).sum(), (x, weight))
        assert all(torch.allclose(a, b, atol=1e-3) for a, b in zip(got, wanted, strict=True))


def test_what_has_no_gradient_says_so(torch, ckt, device):
    x = torch.randn(2, 1, 32, device=device, requires_grad=True)
    _, scales = ckt.quantize(x, "int8")
    with pytest.raises(TypeError, match="quantize has no gradient"):
        scales.sum().backward()
    caches, slots = torch.zeros(2, 1, 2, 1, 32, device=device), torch.arange(2, device=device)
    with pytest.raises(TypeError, match=r"append_kv .*has no gradient"):
        ckt.append_kv(x, x, *caches, slots)
    assert not caches.any() and not ckt.sample(x).requires_grad
    (first,) = torch.autograd.grad((ckt.rms_norm(x) ** 3).sum(), x, create_graph=True)
    with pytest.raises(TypeError, match="rms_norm has no second derivative"):
        (first.sum() + x.sum()).backward()
