"""The LTX-Video transformer against diffusers' in float32, on the same random weights."""

import json

import numpy as np
import pytest

import cuda_kernels as ck
from benchmarks import video

pytestmark = pytest.mark.one_major
pytest.importorskip("safetensors")

from checkpoint import Checkpoint, ModelError  # noqa: E402
from video.ltx import FP8, NAMES, Transformer, rename  # noqa: E402
from video_step import RandomWeights, scene, step  # noqa: E402

# The norm of the error over that of the result; docs/models.md states them.
BOUNDS = {"float32": 1e-3, "bfloat16": 0.03, "int8": 0.08, "fp8": 0.08}


def compare(torch, on_gpu, size, forms, grid, words):
    source, device = RandomWeights(size), "cuda" if on_gpu else "cpu"
    judge = video.upstream(source, device)
    scenes = [scene(source, grid, words, per_token) for per_token in (False, True)]
    with torch.no_grad():
        wanted = [judge(**video.arguments(each, device))[0].cpu().numpy() for each in scenes]
    assert video.distance(*wanted) > 2 * max(BOUNDS.values()), "timesteps must matter"
    for form in forms:
        model = Transformer(source, on_gpu, form)
        errors = [video.distance(step(model, **s), w) for s, w in zip(scenes, wanted, strict=True)]
        print(
            f"Measured: {size} in {form}, {errors[0]:.2g} per batch and {errors[1]:.2g} per token"
        )
        assert max(errors) <= BOUNDS[form]


def test_small(torch, on_gpu):
    compare(torch, on_gpu, "small", BOUNDS, (2, 3, 5), 9)


@pytest.mark.gpu
@pytest.mark.parametrize("on_gpu", [True])
def test_2b(torch, on_gpu):
    compare(torch, on_gpu, "2b", list(BOUNDS)[1:], (7, 16, 24), 128)


def test_the_peer_gives_the_same_from_precomputed_tables():
    torch, source = pytest.importorskip("torch"), RandomWeights("small")
    model = video.upstream(source, "cpu")
    given = video.arguments(scene(source, (2, 3, 5), 9, False), "cpu")
    moved = given | {"video_coords": 2 * given["video_coords"], "timestep": given["timestep"] / 2}
    with video.precomputed(model, given)():
        kept = model(**moved)[0]
    assert torch.equal(kept, model(**given)[0]) and not torch.equal(kept, model(**moved)[0])


def test_a_file_as_q8_kernels_converts_it(tmp_path):
    """Lightricks' names, the config in the header, and each block's matrices rotated into e4m3."""
    torch, source = pytest.importorskip("torch"), RandomWeights("small")
    from diffusers.loaders.single_file_utils import convert_ltx_transformer_checkpoint_to_diffusers
    from safetensors.torch import save_file
    from scipy.linalg import hadamard

    weights, stored = video.upstream(source, "cpu").state_dict(), {}
    for name, each in weights.items():
        if "blocks" in name and name.endswith("weight") and each.ndim == 2:
            k = each.shape[1]
            each = (each.double() @ torch.tensor(hadamard(k) / k**0.5)).to(torch.float8_e4m3fn)
        for theirs, ours in list(NAMES.items())[1:]:
            name = name.replace(ours, theirs)
        stored[f"model.diffusion_model.{name}"] = each
    assert convert_ltx_transformer_checkpoint_to_diffusers(dict(stored)).keys() == weights.keys()
    file = tmp_path / "ltx.safetensors"
    save_file(stored, file, {"config": json.dumps({"transformer": source.config})})

    given, converted = (
        scene(source, (2, 3, 5), 9, False),
        Checkpoint(str(file), "transformer", rename),
    )
    wanted = step(Transformer(source, False, "float32"), **given)
    for form in ("int8", "fp8"):
        model = Transformer(converted, False, form)
        assert video.distance(step(model, **given), wanted) <= BOUNDS[form]
    kept = converted.tensor("transformer_blocks.0.ff.net.2.weight", 128, 512)
    assert np.array_equal(model.blocks[0]["down"]["weight"], ck.cast(kept, FP8))
    with pytest.raises(ModelError, match="stored in 8 bits"):
        Transformer(converted, False)
    save_file(stored, file)
    with pytest.raises(ModelError, match="carries no config"):
        Checkpoint(str(file), "transformer")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("activation_fn", "geglu"),
        ("norm_elementwise_affine", True),
        ("patch_size", 2),
        ("standardization_norm", "layer_norm"),
        ("positional_embedding_theta", 500),
        ("positional_embedding_max_pos", [20, 1024, 1024]),
        ("rope_type", "split"),
    ],
)
def test_unsupported_configs(key, value):
    source = RandomWeights("small")
    source.config[key] = value
    with pytest.raises(ModelError, match=f"config's {key} is"):
        Transformer(source, False)


def test_the_example(example):
    printed = example("video_step.py", "--size", "small", "--per-token")
    assert "The weights are random." in printed and printed.count("from bfloat16") == 3
