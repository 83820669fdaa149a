"""Each family of text models against transformers in float32."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

from benchmarks.text import SMOLLM2, save_random

pytestmark = pytest.mark.one_major
pytest.importorskip("tokenizers")

from checkpoint import Checkpoint, ModelError, NotFound  # noqa: E402
from safetensors.numpy import load_file, save_file  # noqa: E402
from text.families import rename  # noqa: E402
from text.model import PAGE, Batch, Cache, Model  # noqa: E402

# On any logit; docs/text.md states them. transformers' own bfloat16 is 1.06 from its float32.
BOUNDS = {"float32": 1e-3, "float16": 0.3, "bfloat16": 1.5}
# With random weights the logits reach 2, and transformers' own bfloat16 is 0.03 away.
RANDOM_BOUNDS = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.08}
SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
TRAINED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = TRAINED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]}
GEMMA = {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 20}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# Each is a model type, its config, and then keys of the saved file to change. None drops one.
CASES = {
    "llama": (
        "llama",
        {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
        {},
    ),
    "llama with yarn": (
        "llama",
        {},
        {
            "rope_parameters": None,
            "rope_theta": 90.0,
            "rope_scaling": {"type": "yarn", "factor": 4.0},
        },
    ),
    "a head beside the tied flag": ("llama", {}, {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5}, {}),
    "mistral with layer types": ("mistral", {"head_dim": 16}, MIXED),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}, {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 5}, {"sliding_window": 5}),
    "qwen2 with a window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        {"layer_types": None},
    ),
    "qwen3": (
        "qwen3",
        {"head_dim": 32, "attention_bias": True, "use_sliding_window": True} | MIXED,
        {},
    ),
    "qwen3 with experts": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, {}),
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        {"layer_types": None},
    ),
    "gemma3": ("gemma3_text", GEMMA | MIXED, {}),
    "gemma3 as first published": (
        "gemma3_text",
        GEMMA,
        dict.fromkeys(
            ("layer_types", "rope_parameters", "tie_word_embeddings", "_sliding_window_pattern")
        )
        | {"sliding_window_pattern": 2, "rope_theta": 900.0, "rope_local_base_freq": 30.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}),
}


def edit_config(folder, changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if changes.get(key, 0) is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def randomized(torch, model, spread=0.2):
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        each.data.normal_("norm" in name or "ln_" in name, spread)
    return model


def save(torch, folder, kind, settings, spread=0.2, shards="100KB"):
    transformers = pytest.importorskip("transformers")
    sizes = {
        k: v
        for k, v in SMALL.items()
        if kind != "gpt2" or k not in ("num_key_value_heads", "intermediate_size")
    }
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(sizes | settings)))
    model = randomized(torch, transformers.AutoModelForCausalLM.from_config(config), spread)
    model.save_pretrained(folder, max_shard_size=shards)


def judge_of(folder):
    """What transformers makes of the same files."""
    models = pytest.importorskip("transformers").AutoModelForCausalLM
    return models.from_pretrained(folder, dtype="float32", attn_implementation="eager").eval()


def load(folder, on_gpu=False, dtype="float32"):
    return Model(Checkpoint(str(folder), rename=rename), on_gpu, dtype)


def logits_of(model, texts, count):
    """After each text's last `count` tokens: the first from a prompt, the rest by decoding."""
    width = -(-max(map(len, texts)) // PAGE)
    table = np.random.default_rng(0).permutation(len(texts) * width).reshape(-1, width)
    cache, found = Cache(model, table.size, width * PAGE), []
    for step in range(count):
        ends = [len(each) - count + 1 + step for each in texts]
        spans = [np.arange(end - 1 if step else 0, end) for end in ends]
        tokens = [np.take(text, span) for text, span in zip(texts, spans, strict=True)]
        slots = [pages[s // PAGE] * PAGE + s % PAGE for pages, s in zip(table, spans, strict=True)]
        starts = np.cumsum([0, *map(len, spans)])
        parts = [*map(np.concatenate, (tokens, spans, slots)), table, ends]
        parts += [] if step else [starts, starts[1:] - 1]
        logits = model.logits(cache, Batch(*(model.loader.put(np.int32(each)) for each in parts)))
        found.append(logits.numpy() if model.on_gpu else logits)
    return np.stack(found, 1)


def compare(torch, judge, model, bound, texts=None, count=4):
    texts = texts or [
        np.random.default_rng(n).integers(0, 100, n).tolist() for n in (count, 19, 60)
    ]
    with torch.no_grad():
        given = [torch.tensor([each], device=judge.device) for each in texts]
        wanted = np.stack([judge(ids, use_cache=False).logits[0, -count:].cpu() for ids in given])
    error = np.abs(logits_of(model, texts, count) - wanted).max()
    print(f"Measured: {len(model.layers)} layers in {model.dtype}, logits within {error:.2g}")
    assert error <= bound < wanted.std()


@pytest.mark.parametrize("case", CASES)
def test_small_configs(torch, on_gpu, case, tmp_path):
    kind, settings, changes = CASES[case]
    save(torch, tmp_path, kind, settings)
    edit_config(tmp_path, changes)
    compare(torch, judge_of(tmp_path), load(tmp_path, on_gpu), BOUNDS["float32"])
    if on_gpu:
        compare(torch, judge_of(tmp_path), load(tmp_path, on_gpu, "float16"), BOUNDS["float16"])


def test_the_text_model_of_gemma3(torch, on_gpu, tmp_path):
    transformers = pytest.importorskip("transformers")
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=SMALL | GEMMA | MIXED,
        vision_config=vision | {"image_size": 32},
        mm_tokens_per_image=4,
    )
    randomized(torch, transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    compare(torch, judge_of(tmp_path), load(tmp_path, on_gpu), BOUNDS["float32"])


def nibbles(codes, order=range(8)):
    """Pack the last axis. test_checkpoints.py holds these layouts to their makers' own packers."""
    eights = codes.reshape(len(codes), -1, 8)[..., list(order)].astype(np.uint32)
    return (eights << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


def quantized(method, n, k, rng):
    """Random tensors of that format, and the weight that they stand for."""
    if method == "fp8":
        weight = rng.normal(0, 50, (n, k)).astype(ml_dtypes.float8_e4m3fn)
        scales = np.float32(rng.uniform(1e-3, 3e-3, (-(-n // 128), -(-k // 128))))
        values = weight.astype("float32") * scales.repeat(128, 0).repeat(128, 1)[:n, :k]
        return {"weight": weight, "weight_scale_inv": scales}, values
    codes, zeros = rng.integers(0, 16, (k, n)), rng.integers(7, 9, (k // 32, n))
    scales, groups = (
        np.float16(rng.uniform(0.01, 0.03, zeros.shape)),
        np.arange(k, dtype="i4") // 32,
    )
    groups = rng.permutation(groups) if method == "desc_act" else groups
    values = np.float32((codes - zeros[groups]) * scales[groups]).T
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": nibbles(codes, order),
            "qzeros": nibbles(zeros, order),
            "scales": scales,
        }, values
    packed = {"qweight": nibbles(codes.T).T, "qzeros": nibbles(zeros - 1)}
    return packed | {"scales": scales, "g_idx": groups}, values


@pytest.mark.parametrize(
    ("kind", "method"),
    [("qwen2", each) for each in ("gptq", "desc_act", "awq", "fp8")]
    + [("qwen3_moe", each) for each in ("gptq", "fp8")],
)
def test_quantised_checkpoints(torch, on_gpu, kind, method, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 1}
    # Every expert is chosen, so that no rounding can change the choice.
    experts = EXPERTS | {"num_experts_per_tok": 5} if kind == "qwen3_moe" else {}
    save(torch, tmp_path, kind, sizes | experts, spread=0.1, shards="1GB")
    file, rng = tmp_path / "model.safetensors", np.random.default_rng(0)
    floats, packed = load_file(file), {}
    for name in [each for each in floats if each.endswith("_proj.weight")]:
        tensors, floats[name] = quantized(method, *floats[name].shape, rng)
        packed |= {name.removesuffix("weight") + end: each for end, each in tensors.items()}

    def write(tensors):
        file.unlink()
        save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, file)

    write(floats)
    judge = judge_of(tmp_path)
    write({name: e for name, e in floats.items() if not name.endswith("_proj.weight")} | packed)
    settings = {"quant_method": "gptq" if method == "desc_act" else method}
    settings |= (
        {"weight_block_size": [128, 128]} if method == "fp8" else {"bits": 4, "group_size": 32}
    )
    edit_config(tmp_path, {"quantization_config": settings})
    compare(torch, judge, load(tmp_path, on_gpu, "float16"), 0.05)


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2"],
)
def test_published_checkpoints(torch, on_gpu, name):
    try:
        source = Checkpoint(name, rename=rename)
        assert source.files
    except NotFound as error:
        pytest.skip(str(error))
    sentences = [
        "Hi there, how are you today?",
        "Count from one to ten in French, and then in German. " * 4,
    ]
    texts = [source.tokenizer().encode(each).ids for each in sentences[: 1 + on_gpu]]
    judge = judge_of(source.folder).to("cuda" if on_gpu else "cpu")
    for dtype in (BOUNDS if "Smol" in name else ["float32", "float16"]) if on_gpu else ["float32"]:
        compare(
            torch, judge, Model(source, on_gpu, dtype), BOUNDS[dtype], texts, 7 if on_gpu else 1
        )


def test_smollm2s_shape(torch, on_gpu, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    if not on_gpu:
        monkeypatch.setitem(SMOLLM2, "num_hidden_layers", 2)
    judge = save_random(tmp_path).to("cuda" if on_gpu else "cpu")
    texts = [np.random.default_rng(n).integers(0, 49152, n).tolist() for n in (60, 73, 66)]
    for dtype, bound in (
        RANDOM_BOUNDS.items() if on_gpu else [("float16", RANDOM_BOUNDS["float16"])]
    ):
        compare(torch, judge, load(tmp_path, on_gpu, dtype), bound, texts, 30 if on_gpu else 2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model")
    save(pytest.importorskip("torch"), folder, "llama", {})
    return folder


GPTQ = {"quant_method": "gptq", "bits": 4}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ({"is_causal": False}, "is_causal is False"),
        ({"sliding_window": 8}, "sliding_window is 8"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps is 'small'"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "layer_types must list"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gpt2", "n_embd": 0}, "n_embd is 0"),
        (
            {"quantization_config": {"quant_method": "bitsandbytes"}},
            "quant_method is 'bitsandbytes'",
        ),
        ({"quantization_config": GPTQ | {"bits": 8}}, "bits is 8"),
        ({"quantization_config": GPTQ | {"checkpoint_format": "gptq_v2"}}, "checkpoint_format is"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 64]}},
            "block_size",
        ),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"intermediate_size": 90}, r"gate_proj.weight is F32 of shape \(96, 64\)"),
        ({"num_hidden_layers": 3}, "holds layers.2.input_layernorm.weight"),
    ],
)
def test_unsupported_configs(saved, change, message):
    source = Checkpoint(str(saved), rename=rename)
    source.config |= change
    with pytest.raises(ModelError, match=message):
        Model(source, False)


def test_only_the_files_of_the_index_are_read_and_none_is_copied(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    save_file({"model.norm.weight": np.zeros(64, "float32")}, tmp_path / "older.safetensors")
    (tmp_path / "consolidated.safetensors").write_text("in another format")
    model = load(tmp_path)
    assert np.array_equal(model.norm, load(saved).norm)
    assert isinstance(model.table.base, np.memmap)


@pytest.mark.parametrize("keep", [0, 20, -1, None])
def test_damaged_files(saved, tmp_path, keep):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ModelError, match=f"{file.name} is (damaged|missing)"):
        load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(SMALL)[: keep or 0])
    with pytest.raises(ModelError, match=r"cannot read .*config\.json"):
        Checkpoint(str(tmp_path))
