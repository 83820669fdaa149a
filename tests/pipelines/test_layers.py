"""Layers of today's models, made of these ops, against transformers on small random configs."""

import importlib

import numpy as np
import pytest

import cuda_kernels as ck

BATCH, TOKENS, HIDDEN = 2, 75, 64
SMALL = {"hidden_size": HIDDEN, "num_hidden_layers": 1, "vocab_size": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
EXPERTS = {"intermediate_size": 32, "moe_intermediate_size": 32, "num_experts_per_tok": 3}


@pytest.fixture
def layer(torch, device):
    """Make a layer with random weights. Return it, an input, and its result for that."""
    transformers = pytest.importorskip("transformers")

    def make(family, name, *args, call=lambda made, x: made(x), **settings):
        config = transformers.AutoConfig.for_model(family, **SMALL | settings)
        config._attn_implementation = config._experts_implementation = "eager"
        source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        made = getattr(source, name)(config, *args).eval().requires_grad_(False)
        torch.manual_seed(0)
        for each in made.state_dict().values():
            each.normal_(std=each.shape[-1] ** -0.5 if each.ndim > 1 else 0.5)
        wanted = call(made, x := torch.randn(BATCH, TOKENS, HIDDEN))
        return made.to(device), x.to(device), wanted[0] if isinstance(wanted, tuple) else wanted

    return make


def assert_matches(got, wanted):
    assert (got.cpu() - wanted).abs().max() < 2e-5 * wanted.abs().max()


def through(experts, x, routing):
    return ck.moe(x, experts.gate_up_proj, experts.down_proj, *routing)


def test_mixtral(layer):
    block, x, wanted = layer("mixtral", "MixtralSparseMoeBlock", **EXPERTS)
    assert_matches(through(block.experts, x, ck.route(ck.linear(x, block.gate.weight), 3)), wanted)


@pytest.mark.parametrize("normalize", [False, True])
def test_qwen3_moe(layer, normalize):
    settings = EXPERTS | {"num_experts": 40, "norm_topk_prob": normalize}
    block, x, wanted = layer("qwen3_moe", "Qwen3MoeSparseMoeBlock", **settings)
    routing = ck.route(ck.linear(x, block.gate.weight), 3, normalize=normalize)
    assert_matches(through(block.experts, x, routing), wanted)


def test_deepseek_experts(layer):
    settings = EXPERTS | {"n_routed_experts": 32, "n_group": 8, "topk_group": 2}
    block, x, wanted = layer("deepseek_v3", "DeepseekV3MoE", **settings)
    routing = ck.route(
        ck.linear(x, block.gate.weight),
        3,
        score="sigmoid",
        bias=block.gate.e_score_correction_bias,
        groups=8,
        top_groups=2,
        scale=block.gate.routed_scaling_factor,
    )
    assert_matches(through(block.experts, x, routing) + block.shared_experts(x), wanted)


def test_gpt_oss_experts(layer):
    def activation(h):
        gate, up = np.minimum(h[:, ::2], 1.0), np.clip(h[:, 1::2], -1.0, 1.0)
        return (up + 1) * gate * ck.sigmoid(1.702 * gate)

    def call(made, x):
        made.experts.limit = 1.0  # some versions take no limit from the config
        return made(x)

    block, x, wanted = layer("gpt_oss", "GptOssMLP", call=call, **EXPERTS, num_local_experts=8)
    own, routing = block.experts, ck.route(ck.linear(x, block.router.weight, block.router.bias), 3)
    biases = {"gate_up_bias": own.gate_up_proj_bias, "down_bias": own.down_proj_bias}
    got = ck.moe(
        x, own.gate_up_proj.mT, own.down_proj.mT, *routing, activation=activation, **biases
    )
    assert_matches(got, wanted)


def attending(torch, window, width):
    """Call an attention layer with a causal mask, and rotations that change nothing."""
    apart = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)
    mask = torch.where((apart >= 0) & (apart < window), 0, -torch.inf)[None, None]
    cos = torch.ones(BATCH, TOKENS, width)
    return lambda made, x: made(x, (cos, 0 * cos), mask)


def test_gpt_oss_sinks(torch, layer):
    settings = HEADS | {"num_key_value_heads": 2, "head_dim": 16}
    own, x, wanted = layer("gpt_oss", "GptOssAttention", 0, call=attending(torch, 9, 8), **settings)
    q, k, v = (each(x).unflatten(-1, (-1, 16)) for each in (own.q_proj, own.k_proj, own.v_proj))
    assert_matches(own.o_proj(ck.attention(q, k, v, window=9, sinks=own.sinks).flatten(-2)), wanted)


def test_deepseek_attention_for_a_prompt_and_over_the_latent_cache(torch, device, layer):
    settings = HEADS | {"q_lora_rank": None, "rope_interleave": False}
    call = attending(torch, TOKENS, 64)
    own, x, wanted = layer("deepseek_v3", "DeepseekV3Attention", 0, call=call, **settings)
    q, latent = own.q_proj(x).unflatten(-1, (4, 192)), own.kv_a_proj_with_mqa(x)[:, :, None]
    latent[..., :512] = own.kv_a_layernorm(latent[..., :512])
    k, v = own.kv_b_proj(latent[:, :, 0, :512]).unflatten(-1, (4, 256)).split(128, -1)
    k = torch.cat([k, latent[..., 512:].expand(-1, -1, 4, -1)], -1)
    assert_matches(own.o_proj(ck.attention(q, k, v, causal=True).flatten(-2)), wanted)

    keys, values = own.kv_b_proj.weight.unflatten(0, (4, 256)).split(128, 1)
    q = torch.cat([torch.einsum("bhd,hdc->bhc", q[:, -1, :, :128], keys), q[:, -1, :, 128:]], -1)
    cache, table = latent.view(-1, 15, 1, 576), torch.arange(10, device=device).view(BATCH, 5)
    lengths = torch.full((BATCH,), TOKENS, device=device)
    y = ck.paged_attention(q, cache, cache[..., :512], table, lengths, scale=own.scaling)
    assert_matches(own.o_proj(torch.einsum("bhc,hdc->bhd", y, values).flatten(-2)), wanted[:, -1])


def in_steps(torch, step, x):
    """A prompt, and then one token at a time."""
    states, results = [None, None], []
    for piece in x.split([TOKENS - 2, 1, 1], 1):
        y, *states = step(piece, *states)
        results.append(y)
    return torch.cat(results, 1)


def test_qwen3_next(torch, layer):
    settings = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    settings |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
    own, x, wanted = layer("qwen3_next", "Qwen3NextGatedDeltaNet", 0, **settings)

    def step(x, past, state):
        *qkv, z, b, a = own.fix_query_key_value_ordering(own.in_proj_qkvz(x), own.in_proj_ba(x))
        mixed = torch.cat([each.flatten(2) for each in qkv], -1)
        mixed, past = ck.causal_conv1d(
            mixed, own.conv1d.weight[:, 0], activation="silu", state=past
        )
        q, k, v = (e.view(s.shape) for e, s in zip(mixed.split([32, 32, 96], -1), qkv, strict=True))
        q, k = (ck.rms_norm(each, eps=1e-6 / 16) / 4 for each in (q, k))
        log_decay = -own.A_log.exp() * torch.nn.functional.softplus(a + own.dt_bias)
        y, state = ck.linear_attention(q, k, v, log_decay, b.sigmoid(), state=state)
        return own.out_proj(own.norm(y, z).flatten(2)), past, state

    assert_matches(in_steps(torch, step, x), wanted)


def test_mamba2(torch, layer):
    settings = {"num_heads": 8, "head_dim": 16, "state_size": 24, "n_groups": 2, "chunk_size": 16}
    own, x, wanted = layer("mamba2", "Mamba2Mixer", 0, **settings)

    def step(x, past, state):
        gate, mixed, dt = own.in_proj(x).split([128, 224, 8], -1)
        taps = own.conv1d.weight[:, 0], own.conv1d.bias
        mixed, past = ck.causal_conv1d(mixed, *taps, activation="silu", state=past)
        v, b, c = mixed.split([128, 48, 48], -1)
        v, b, c = v.unflatten(-1, (8, 16)), b.unflatten(-1, (2, 24)), c.unflatten(-1, (2, 24))
        dt = torch.nn.functional.softplus(dt + own.dt_bias)
        log_decay = -own.A_log.exp() * dt
        y, state = ck.linear_attention(c, b, v * dt[..., None], log_decay, state=state, scale=1.0)
        return own.out_proj(own.norm((y + own.D[:, None] * v).flatten(2), gate)), past, state

    assert_matches(in_steps(torch, step, x), wanted)
