"""diffusers' LTX-Video transformer with the example's weights and scenes, to check and to race."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np


def tensor(array: np.ndarray, device: str, dtype: str = "float32") -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        moved = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    else:
        moved = torch.tensor(array, device=device)
    return moved.to(getattr(torch, dtype))


def upstream(source: Any, device: str, dtype: str = "float32") -> Any:
    import torch
    from diffusers import LTXVideoTransformer3DModel

    config = source.config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    with torch.device("meta"):
        model = LTXVideoTransformer3DModel(
            **config, cross_attention_dim=width, out_channels=config["in_channels"]
        )
    weights = {
        name: tensor(source.tensor(name, *each.shape), device, dtype)
        for name, each in model.state_dict().items()
    }
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def arguments(scene: Mapping[str, Any], device: str, dtype: str = "float32") -> dict[str, Any]:
    """The keywords of that model's forward."""
    return {
        "hidden_states": tensor(scene["latents"], device, dtype),
        "encoder_hidden_states": tensor(scene["text"], device, dtype),
        "timestep": tensor(scene["timestep"], device),
        "encoder_attention_mask": tensor(scene["is_word"], device, "bool"),
        "video_coords": tensor(scene["places"], device).T.expand(2, -1, -1),
        "return_dict": False,
    }


def precomputed(model: Any, given: Mapping[str, Any]) -> Callable[[], AbstractContextManager[None]]:
    """Return a block within which the model has its RoPE tables and sinusoids, as ours does."""
    import torch

    def constant(value: Any) -> Any:
        module = torch.nn.Module()
        module.forward = lambda *_: value
        return module

    times = model.time_embed.emb
    tables = model.rope.forward(given["hidden_states"], video_coords=given["video_coords"])
    ready = constant(tables), constant(times.time_proj(given["timestep"].flatten()))

    @contextmanager
    def block() -> Iterator[None]:
        usual = model.rope, times.time_proj
        model.rope, times.time_proj = ready
        try:
            yield
        finally:
            model.rope, times.time_proj = usual

    return block


def distance(got: Any, wanted: Any) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
