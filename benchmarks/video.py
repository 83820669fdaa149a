"""diffusers' LTX-Video transformer with the example's weights and scenes, to check and to race."""

from collections.abc import Mapping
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


def distance(got: Any, wanted: Any) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
