"""A model of SmolLM2-135M's shape with random weights, to check and to race without the hub."""

import sys
from pathlib import Path
from typing import Any

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
    "tie_word_embeddings": True,
}


def save_random(folder: str | Path) -> Any:
    """Store it in bfloat16, as SmolLM2 is, and return transformers' model of the same weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SMOLLM2)
    model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder)
    return model.float().eval()


if __name__ == "__main__":
    save_random(sys.argv[1])
