"""Text generation, against transformers in float32."""

import json

import numpy as np
import pytest

import cuda_kernels as ck
from benchmarks import text

pytestmark = pytest.mark.one_major
pytest.importorskip("tokenizers")

from checkpoint import Checkpoint, ModelError  # noqa: E402
from generate import encode, generate  # noqa: E402
from llama import Batch, Llama  # noqa: E402

# On any logit; docs/models.md states them. transformers' own bfloat16 is 1.06 from its float32.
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
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
KINDS = {
    "llama": {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
}


def compare(torch, judge, model, prompts, count, bounds=BOUNDS):
    """Generate greedily, then hold every logit and every clear choice to those of `judge`."""
    tokens = np.stack(list(generate(model, prompts, count, temperature=0)), 1)
    batch = Batch(model, prompts, count)
    logits = [batch.prefill()]
    for step in range(count - 1):
        batch.seek(step)
        logits.append(batch.decode(batch.indices(tokens[:, step])))
    logits = np.stack([each.numpy() if model.on_gpu else each for each in logits], 1)
    assert np.array_equal(logits.argmax(-1), tokens)

    with torch.no_grad():
        texts = [torch.tensor([[*p, *t[:-1]]]) for p, t in zip(prompts, tokens, strict=True)]
        wanted = np.stack([judge(ids.to(judge.device)).logits[0, -count:].cpu() for ids in texts])
    error, bound = np.abs(logits - wanted).max(), bounds[model.dtype]
    print(f"Measured: {len(model.layers)} layers in {model.dtype}, logits within {error:.2g}")
    assert error <= bound
    second, best = np.sort(wanted)[..., -2:].transpose(2, 0, 1)
    clear = best - second > bound
    assert clear.mean() > 0.2 and np.array_equal(tokens[clear], wanted.argmax(-1)[clear])


def test_smollm2(torch, on_gpu, smollm2):
    transformers, source = pytest.importorskip("transformers"), smollm2
    judge = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder)
    texts = ["Hi", "Count from one to ten in French, and then in German.", "Où est 東京?"]
    prompts = [encode(source, source.tokenizer(), each) for each in texts]
    for each, ids in zip(texts, prompts, strict=True):
        turn = [{"role": "user", "content": each}]
        assert ids == tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    judge.to("cuda" if on_gpu else "cpu")
    for dtype in BOUNDS if on_gpu else ["float16"]:
        compare(torch, judge, Llama(source, on_gpu, dtype), prompts, 30 if on_gpu else 3)


def test_smollm2s_shape(torch, on_gpu, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    if not on_gpu:
        monkeypatch.setitem(text.SMOLLM2, "num_hidden_layers", 2)
    judge = text.save_random(tmp_path).to("cuda" if on_gpu else "cpu")
    prompts = [np.random.default_rng(n).integers(0, 49152, n).tolist() for n in (31, 44, 37)]
    for dtype in RANDOM_BOUNDS if on_gpu else ["float16"]:
        model = Llama(Checkpoint(str(tmp_path)), on_gpu, dtype)
        compare(torch, judge, model, prompts, 30 if on_gpu else 3, RANDOM_BOUNDS)


def random_model(torch, folder, kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SMALL, **KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        each.data.normal_("norm" in name, 0.2)
    model.save_pretrained(folder, max_shard_size="100KB")
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_other_configs(torch, on_gpu, kind, tmp_path):
    judge = random_model(torch, tmp_path, kind)
    prompts = [np.random.default_rng(n).integers(0, 100, n).tolist() for n in (1, 16, 33)]
    compare(torch, judge, Llama(Checkpoint(str(tmp_path)), on_gpu, "float32"), prompts, 20)


def test_draws_repeat_with_their_seed(torch, on_gpu, tmp_path):
    random_model(torch, tmp_path, "llama")
    model = Llama(Checkpoint(str(tmp_path)), on_gpu, "float32")
    first, again, other = (
        np.stack(list(generate(model, [[1], [1]], 20, rng=ck.Generator(seed))))
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert not np.array_equal(*first.T)
    with pytest.raises(ModelError, match="64 at most"):
        next(generate(model, [[1] * 60], 5))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model")
    random_model(pytest.importorskip("torch"), folder, "llama")
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"intermediate_size": 90}, r"gate_proj.weight is F32 of shape \(96, 64\)"),
        ({"num_hidden_layers": 3}, "holds model.layers.2.self_attn.q_proj.weight"),
    ],
)
def test_unsupported_configs(saved, change, message):
    source = Checkpoint(str(saved))
    source.config |= change
    with pytest.raises(ModelError, match=message):
        Llama(source, False)


@pytest.mark.parametrize("keep", [0, 20, -1])
def test_damaged_files(saved, tmp_path, keep):
    for file in saved.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ModelError, match=f"{file.name} is damaged"):
        Llama(Checkpoint(str(tmp_path)), False)
    (tmp_path / "config.json").write_text(json.dumps(SMALL)[:keep])
    with pytest.raises(ModelError, match=r"cannot read .*config\.json"):
        Checkpoint(str(tmp_path))


def test_the_demo_with_its_own_model(example, smollm2):
    assert "Paris" in example("generate.py")


def test_the_demo(example, on_gpu, chat_model, tmp_path):
    (folder, judge, tokenizer), prompt = chat_model, "The capital of France is"
    turn = [{"role": "user", "content": prompt}]
    given = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    wanted = judge.generate(**given, max_new_tokens=10, do_sample=False)[0, -10:]
    options = ("--model", folder, "--temperature", 0, "--dtype", "float32", "--tokens", 10)
    printed = example("generate.py", prompt, *options)
    assert f"> {prompt}\n{tokenizer.decode(wanted)}\n" in printed
    assert ("No usable GPU" in printed) != on_gpu
    complaint = example("generate.py", "--model", tmp_path, fails=True)
    assert "config.json" in complaint and "Traceback" not in complaint
