"""Sentence embeddings, against sentence-transformers."""

import numpy as np
import pytest

pytestmark = pytest.mark.one_major
pytest.importorskip("tokenizers")

from checkpoint import Checkpoint, ModelError  # noqa: E402
from embed import MODEL, SENTENCES  # noqa: E402
from embedding.encoder import Encoder  # noqa: E402


def test_minilm(on_gpu):
    xp, source = pytest.importorskip("cupy" if on_gpu else "numpy"), Checkpoint(MODEL)
    library = pytest.importorskip("sentence_transformers")
    sentences = [*SENTENCES, "", "Ça va, 世界?", "word by word, " * 90]  # the last is truncated
    wanted = library.SentenceTransformer(str(source.folder), device="cpu").encode(sentences)
    encoder = Encoder(source, xp)
    got = encoder(sentences, batch=5)
    assert isinstance(got, xp.ndarray) and encoder([]).shape == (0, 384)
    cosines = (np.array(got.tolist()) * wanted).sum(-1)
    print(f"Measured: the least cosine is {cosines.min():.6f}")
    assert cosines.min() >= 0.999 and cosines.max() <= 1.0001


def test_minilm_as_sentence_transformers_saves_it_with_a_dense_module(on_gpu, tmp_path):
    xp, library = map(pytest.importorskip, ("cupy" if on_gpu else "numpy", "sentence_transformers"))
    theirs = library.SentenceTransformer(MODEL, device="cpu")
    theirs.append(library.base.modules.Dense(384, 48))
    theirs.max_seq_length = 20
    theirs.save(str(tmp_path))
    sentences = [SENTENCES[0], " ".join(SENTENCES * 2)]
    got = np.array(Encoder(Checkpoint(str(tmp_path)), xp)(sentences).tolist())
    assert np.abs(got - theirs.encode(sentences, normalize_embeddings=True)).max() < 2e-3
    listed = tmp_path / "modules.json"
    listed.write_text(listed.read_text().replace(".Dense", ".LayerNorm"))
    with pytest.raises(ModelError, match="has a LayerNorm"):
        Encoder(Checkpoint(str(tmp_path)), xp)


def test_another_pooling_is_refused(tmp_path):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "config.json").write_text('{"model_type": "bert", "hidden_act": "gelu"}')
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    with pytest.raises(ModelError, match="pooling_mode_cls_token"):
        Encoder(Checkpoint(str(tmp_path)), np)


def test_the_example(example, on_gpu):
    printed = example("embed.py")
    assert " 1.00  0.75 " in printed and ("No usable GPU" in printed) != on_gpu
