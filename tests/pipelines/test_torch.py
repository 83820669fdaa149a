"""`cuda_kernels.torch`: custom ops under `torch.compile`, and their injection into models."""

import numpy as np
import pytest
from support import calls
from support.numerics import as_tuple
from support.two_passes import two_passes

import cuda_kernels as ck
from benchmarks import video

pytestmark = [pytest.mark.one_major, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.mark.parametrize("name", calls.CALLS)
def test_every_op_with_all_sizes_dynamic(torch, ckt, compiled, device, on_gpu, name):
    if not on_gpu and name not in ck.runtime.ops.__all__:
        pytest.skip("the host takes one call of each op, and the GPU all")

    def tensor(array):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(device)

    def array(got, like):
        if not torch.is_tensor(got):
            return got
        assert str(got.dtype) == f"torch.{like.dtype}"
        return got.view(getattr(torch, f"int{8 * like.itemsize}")).cpu().numpy().view(like.dtype)

    op, args, kwargs = calls.converted(name, tensor)
    function = getattr(ckt, op)
    returned = compiled(lambda args: function(*args, **kwargs), dynamic=True)(args)
    got = [] if returned is None else list(as_tuple(returned))
    got += calls.changed(op, args)
    wanted = calls.expected(name, on_gpu)
    calls.assert_same_bits([array(*pair) for pair in zip(got, wanted, strict=True)], wanted)


def test_new_lengths_compile_nothing(torch, ckt, compiled, device):
    def block(x, weight, mask):
        q, scale = ckt.quantize(ckt.hadamard(ckt.rms_norm(x)), torch.int8)
        h = ckt.linear(q, weight, x_scale=scale, weight_scale=0.01).unflatten(2, (2, 32))
        return ckt.attention(h, h, h, mask=mask, causal=True)

    function, weight = compiled(block), torch.randint(-99, 99, (64, 128), dtype=torch.int8)
    for index, length in enumerate((5, 7, 19)):
        arguments = torch.randn(2, length, 128), weight, torch.rand(length) > 0.3
        arguments = [each.to(device) for each in arguments]
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            assert torch.equal(function(*arguments), block(*arguments))


def test_a_quantised_weight(torch, ckt, compiled, device):
    x, values = (torch.randn(n, 128, device=device).half() for n in (5, 32))
    weight = ck.QuantizedWeight.from_float(values, "int4")
    assert weight.packed.device == x.device
    assert torch.equal(compiled(lambda x: ckt.linear(x, weight))(x), ck.linear(x, weight))


def test_the_registration(torch, ckt, device):
    k, cache = torch.randn(2, 1, 8, device=device), torch.zeros(2, 4, 1, 8, device=device)
    appended = (
        k,
        k,
        cache,
        cache.clone(),
        torch.tensor([5, 0], device=device),
        None,
        2.0,
        None,
        None,
    )
    ops = torch.ops.cuda_kernels
    for op, args in ((ops.append_kv, appended), (ops.add_rms_norm, (k, k, None, 1e-6, 0.0))):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_sampling_follows_torchs_seed(torch, ckt, compiled, device):
    logits = torch.tensor([0.6, 0.3, 0.1], device=device).log().expand(3000, 3)
    for draw in (ckt.sample, compiled(ckt.sample)):
        torch.manual_seed(1)
        first, second = draw(logits, top_k=2), draw(logits, top_k=2)
        torch.manual_seed(1)
        assert torch.equal(first, draw(logits, top_k=2)) and not torch.equal(first, second)
        assert np.allclose(first.bincount(minlength=3).cpu() / 3000, [2 / 3, 1 / 3, 0], atol=0.035)


def test_refusals(torch, ckt, compiled, device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    for function in (ck.silu, torch.ops.cuda_kernels.silu):
        with pytest.raises(
            Exception, match=r"x requires a gradient; call the op of cuda_kernels\.torch"
        ):
            function(x)
        with torch.no_grad():
            assert not function(x).requires_grad
    with torch.no_grad():
        with pytest.raises(Exception, match=r"weight has shape \(3,\)"):
            compiled(ckt.rms_norm)(x, x[0, :3])
        with pytest.raises(Exception, match="silu takes x, each once"):
            compiled(ckt.silu)(x, out=x)


def small_llama(torch, device, **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 100, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2, **changes)
    return transformers.LlamaForCausalLM(config).eval().to(device)


def test_injection_into_llama(torch, ckt, compiled, device):
    model, ids = small_llama(torch, device), torch.randint(3, 100, (2, 9), device=device)
    padded = torch.arange(9, device=device) >= torch.tensor([[0], [4]], device=device)

    def answers():
        options = {"max_new_tokens": 5, "do_sample": False, "disable_compile": True}
        options |= {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
        runs = (
            model.generate(ids, attention_mask=mask, cache_implementation=cache, **options)
            for mask in (padded, padded | True)
            for cache in ("dynamic", "static")
        )
        return torch.stack([torch.stack(each.logits) for each in runs])

    before, table = answers(), model.get_input_embeddings().weight
    (slopes,) = torch.autograd.grad(model(ids, labels=ids).loss, table)
    with ckt.inject(model) as injection:
        assert len(injection.modules) == 9
        assert torch.allclose(answers(), before, atol=1e-4) and not torch.equal(answers(), before)
        with torch.no_grad():
            whole = compiled(model)(ids, use_cache=False).logits[:, -1]
        assert torch.allclose(whole, before[2, 0], atol=1e-4)
        (got,) = torch.autograd.grad(model(ids, labels=ids).loss, table)
        assert torch.allclose(got, slopes, atol=1e-5)
        with pytest.raises(ValueError, match="has a forward of its own"):
            ckt.inject(model)
    injection.undo()
    assert torch.equal(answers(), before) and model(ids).logits.requires_grad


def test_a_refused_model_is_left_as_it_was(torch, ckt, device):
    model = small_llama(torch, device, hidden_act="gelu")
    with pytest.raises(ValueError, match=r"model\.layers\.0\.mlp: hidden_act is 'gelu'"):
        ckt.inject(model)
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(each) for each in model.modules())
    with pytest.raises(ValueError, match="Linear has none of these modules"):
        ckt.inject(model.lm_head)


@pytest.mark.parametrize("per_token", [False, True])
def test_injection_into_ltx(torch, ckt, compiled, device, per_token):
    from video_step import RandomWeights, scene

    source = RandomWeights("small")
    model = video.upstream(source, device)
    given = video.arguments(scene(source, (2, 3, 5), 9, per_token), device)
    (before,) = model(**given)
    with ckt.inject(model):
        for function in (model,) if per_token else (model, compiled(model)):
            assert 0 < video.distance(function(**given)[0].cpu(), before.cpu()) < 1e-3
        layer = model.transformer_blocks[1].attn2.to_k
        with layer.register_forward_hook(print), pytest.raises(ValueError, match="has hooks"):
            model(**given)
    assert torch.equal(model(**given)[0], before)


@pytest.mark.parametrize("on_gpu", [False])
def test_what_an_injection_would_get_wrong_is_refused(torch, ckt, on_gpu):
    from video_step import RandomWeights

    for change, message in [
        (lambda block: setattr(block.norm1, "weight", torch.ones(128)), "norm_elementwise_affine"),
        (lambda block: setattr(block.ff.net[0], "approximate", "none"), "activation_fn"),
        (lambda block: setattr(block.attn1, "processor", object()), "usual processor"),
        (lambda block: setattr(block.attn2.processor, "_parallel_config", 1), "one device"),
        (lambda block: setattr(block.attn1, "to_q", torch.nn.Identity()), "merge any adapter"),
    ]:
        model = video.upstream(RandomWeights("small"), "cpu")
        change(model.transformer_blocks[1])
        with pytest.raises(ValueError, match=rf"transformer_blocks\.1: .*{message}"):
            ckt.inject(model)
    model = small_llama(torch, "cpu", attention_dropout=0.1).train()
    with ckt.inject(model), torch.no_grad(), pytest.raises(ValueError, match="no dropout"):
        model(torch.tensor([[1, 2]]))


@pytest.mark.gpu
@pytest.mark.parametrize("on_gpu", [True])
def test_the_example(example, on_gpu, chat_model):
    folder, model, tokenizer = chat_model
    logits = model(tokenizer("The capital of France is", return_tensors="pt").input_ids).logits
    printed = example("with_torch.py", folder, "--backend", "aot_eager", without="")
    assert f"is{tokenizer.decode(logits[0, -1].argmax())}." in printed
    assert "on cuda" in printed and "Undone: True" in printed


def test_a_projects_op_with_two_passes(torch, ckt, compiled, device, tmp_path):
    pytest.importorskip("clang")
    folder, x = two_passes(tmp_path), torch.randn(300, 40, device=device)
    for op in (ck.load(folder).unit_rows, ck.load(folder).unit_rows):
        wrapped = ckt.wrap(op)
        assert ckt.wrap(wrapped) is wrapped and ck.explain(wrapped, x).op == "unit_rows"
        got = compiled(lambda x, f=wrapped: f(f(x) + 1), dynamic=True)(x)
        assert torch.equal(got, op(op(x) + 1))
    assert ck.explain(ckt.sample, x).op == "sample"


def test_fused_functions(torch, ckt, compiled, device):
    @ckt.fuse
    def scores(x, w, gain, shift=1, dtype="float32"):
        z = (x - x.mean(-1, keepdims=True)) * gain + shift
        return z[..., ::2].astype(dtype), (z * w).mean(0)

    product, alone = ckt.fuse(lambda x, w: np.tanh(x @ w.T)), ckt.fuse(lambda x: (x.argmax(-1),))

    def block(x, w, gain):
        half, means = scores(x, w[0], gain, dtype=torch.float16)
        return half + 1, means, product(ckt.erf(x), w), alone(x)[0]

    function, w = compiled(block), torch.randn(5, 24, device=device)
    for index, rows in enumerate((5, 7, 19, 33)):
        x = torch.randn(rows, 24, device=device)
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            assert all(map(torch.equal, function(x, w, 0.5), block(x, w, 0.5)))
    with pytest.raises(Exception, match="the change of x in place cannot be fused"):
        compiled(ckt.fuse(lambda x: np.exp(x, out=x)))(x)


def alibi(score, b, h, q, k, slopes, reach):
    return score + slopes[h] * (k - q)


def test_score_and_mask_functions(torch, ckt, compiled, device):
    def block(q, slopes):
        def near(b, h, q, k, slopes, reach):
            return abs(q - k) < reach

        return ckt.attention(q, q, q, score_mod=alibi, mask_mod=near, mod_args=(slopes, 5))

    q, slopes = torch.randn(2, 40, 4, 32, device=device), torch.rand(4, device=device)
    assert torch.equal(compiled(block)(q, slopes), block(q, slopes))
    assert not torch.allclose(block(q, slopes), ckt.attention(q, q, q), atol=0.01)


def test_tensors_with_no_memory_are_refused(torch, device):
    class Wrapper(torch.Tensor):
        """Made as DTensor is."""

        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(4, 8, device=device)
        hollow = [fake, fake[1:]]
    for offset in (0, 8):
        hollow.append(
            torch.Tensor._make_wrapper_subclass(Wrapper, (4, 8), (8, 1), offset, device=device)
        )
    for each in hollow:
        with pytest.raises(ValueError, match="x has no memory"):
            ck.rms_norm(each)
    real = torch.Tensor._make_subclass(Wrapper, torch.ones(4, 8, device=device)[1:])
    assert ck.rms_norm(real, eps=0).tolist() == [[1] * 8] * 3
