"""examples/finetune.py, on a small random GPT-2."""

import re

import numpy as np
import pytest

pytestmark = pytest.mark.one_major
WORDS = [f"word{n}" for n in range(90)]


@pytest.fixture
def model(torch, jax, tmp_path):
    transformers, tokenizers, _ = map(pytest.importorskip, ("transformers", "tokenizers", "optax"))
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 80, "vocab_size": 90}
    made = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.2))
    made.save_pretrained(tmp_path)
    plain = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(90), strict=True)))
    )
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    plain.save(str(tmp_path / "tokenizer.json"))
    return made.eval()


def test_the_loss_and_its_gradients_are_those_of_transformers(model, torch, jax, ckj, tmp_path):
    from checkpoint import Checkpoint
    from training.gpt2 import GPT2

    source = Checkpoint(str(tmp_path), rename=lambda key: key.removeprefix("transformer."))
    ours, tokens = GPT2.of(source), np.random.default_rng(0).integers(0, 90, (3, 80))
    loss, got = jax.value_and_grad(lambda w: ours.loss(ckj, w, tokens))(ours.load(source.tensor))
    theirs = model.double()(torch.tensor(tokens), labels=torch.tensor(tokens)).loss
    theirs.backward()
    assert abs(float(loss) - theirs.item()) < 0.01
    slopes = {name: each.grad.numpy() for name, each in model.transformer.named_parameters()}
    wanted = jax.tree.leaves(ours.load(lambda name, *shape: slopes[name]))
    for found, exact in zip(jax.tree.leaves(got), wanted, strict=True):
        # The keys' bias has no gradient, so there only the rounding is left.
        assert np.linalg.norm(found - exact) < 0.06 * np.linalg.norm(exact) + 2e-3


def test_both_curves_fall_together(model, example, tmp_path):
    text, plot = tmp_path / "text.txt", tmp_path / "losses.png"
    text.write_text("\r\n\r\n".join([" ".join(WORDS[::7])] * 30), "utf-8-sig")
    given = text, "--model", tmp_path, "--plot", plot, "--batch=2", "--rate=3e-3"
    printed = example("finetune.py", *given, "--length=72", "--steps=12")
    first, last, _, plain_last, _, farthest = map(float, re.findall(r"\d+\.\d{4}", printed))
    assert max(last, plain_last) < first / 2 and farthest < 0.05
    assert plot.read_bytes().startswith(b"\x89PNG")
    text.write_text("word1", "utf-16")
    assert "is not UTF-8" in example("finetune.py", *given, "--length=72", fails=True)
