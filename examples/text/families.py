"""Model families as data, and the architecture in a config, as transformers reads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from checkpoint import Configured, ModelError

import cuda_kernels as ck

FULL, SLIDING = "full_attention", "sliding_attention"
# transformers' names, and ours alone and gated.
ACTIVATIONS: dict[str, tuple[Any, Any]] = {  # alone, and gated
    "silu": ("silu", "swiglu"),
    "gelu": ("gelu", "geglu"),
    "gelu_new": ("gelu_tanh", "geglu_tanh"),
    "gelu_pytorch_tanh": ("gelu_tanh", "geglu_tanh"),
}
# Keys that some family reads. Where a family lists no default for one, it has this value.
NEUTRAL = {
    "attention_bias": False,
    "mlp_bias": False,
    "query_pre_attn_scalar": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_sliding_window": True,
    "layer_types": None,
    "num_experts": 0,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
USUAL = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
# The tensors of a model, and after "layer" those of a layer. Those in a list are stacked.
NAMES: dict[str, Any] = {
    "table": "embed_tokens",
    "norm": "norm",
    "layer": "layers",
    "attention_norm": "input_layernorm",
    "qkv": [f"self_attn.{each}_proj" for each in "qkv"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": "post_attention_layernorm",
    "up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
HEAD_NORMS = {"head_norms": ["self_attn.q_norm", "self_attn.k_norm"]}


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]
    names: Mapping[str, Any] = field(default_factory=lambda: NAMES)
    aliases: Mapping[str, str] = field(default_factory=dict)  # its keys, with the usual ones
    refused: tuple[str, ...] = ()  # keys that must be off
    slides: Callable[[int, Configured], bool] = lambda layer, config: True  # without layer_types
    biased: tuple[str, ...] = ()  # whatever the config says
    gemma: bool = False  # norms' weights are stored less one, and embeddings are scaled
    gpt2: bool = False  # layer norms, learned positions, a plain MLP, and transposed weights


def _experts(block: str, gate: str, up: str, down: str) -> dict[str, Any]:
    each = f"{block}.experts.{{}}"
    lists = {"expert_up": [f"{each}.{gate}", f"{each}.{up}"], "expert_down": [f"{each}.{down}"]}
    return {"router": [f"{block}.gate"], **lists}


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN2 = Family(
    _QWEN | {"num_key_value_heads": 32, "max_window_layers": 28, "layer_types": None},
    slides=lambda layer, config: layer >= config.size("max_window_layers", least=0),
    biased=("qkv",),
)
_GEMMA2 = Family(
    {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "head_dim": 256,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "layer_types": None,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "attention_bias": False,
        "tie_word_embeddings": True,
    },
    NAMES
    | {"after_attention": "post_attention_layernorm", "after_mlp": "post_feedforward_layernorm"}
    | {"mlp_norm": "pre_feedforward_layernorm"},
    {"hidden_activation": "hidden_act"},
    refused=("use_bidirectional_attention",),
    slides=lambda layer, config: layer % 2 == 0,
    gemma=True,
)
_GEMMA3 = replace(
    _GEMMA2,
    defaults={
        **_GEMMA2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    names={**_GEMMA2.names, **HEAD_NORMS},
    refused=(*_GEMMA2.refused, "attn_logit_softcapping"),  # which transformers drops
    slides=lambda layer, config: (layer + 1) % config.size("sliding_window_pattern") > 0,
)
_UNWINDOWED = ("sliding_window",)
FAMILIES = {
    "llama": Family({"attention_bias": False, "mlp_bias": False}, refused=_UNWINDOWED),
    "mistral": Family(_MISTRAL | {"layer_types": None}),
    "ministral": Family(_MISTRAL | {"layer_types": None}),
    "mixtral": Family(
        _MISTRAL
        | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts": 8, "num_experts_per_tok": 2},
        NAMES | _experts("block_sparse_moe", "w1", "w3", "w2"),
        {"num_local_experts": "num_experts", "intermediate_size": "moe_intermediate_size"},
    ),
    "qwen2": _QWEN2,
    "qwen3": replace(
        _QWEN2,
        defaults={**_QWEN2.defaults, "head_dim": 128, "attention_bias": False},
        names=NAMES | HEAD_NORMS,
        biased=(),
    ),
    "qwen3_moe": Family(
        _QWEN
        | {"num_key_value_heads": 4, "attention_bias": False, "norm_topk_prob": False}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None},
        NAMES | HEAD_NORMS | _experts("mlp", "gate_proj", "up_proj", "down_proj"),
        {"num_local_experts": "num_experts"},
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, refused=(*_GEMMA3.refused, "final_logit_softcapping")),
    "gpt2": Family(
        {"n_positions": 1024, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
        | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
        | {"tie_word_embeddings": True, "n_inner": None},
        {"table": "wte", "positions": "wpe", "norm": "ln_f", "layer": "h"}
        | {"attention_norm": "ln_1", "qkv": ["attn.c_attn"], "out": ["attn.c_proj"]}
        | {"mlp_norm": "ln_2", "up": ["mlp.c_fc"], "down": ["mlp.c_proj"]},
        {"n_embd": "hidden_size", "n_head": "num_attention_heads", "n_layer": "num_hidden_layers"}
        | {"n_positions": "max_position_embeddings", "n_inner": "intermediate_size"}
        | {"activation_function": "hidden_act", "layer_norm_epsilon": "rms_norm_eps"},
        refused=("add_cross_attention", *_UNWINDOWED),
        biased=("qkv", "out", "up", "down"),
        gpt2=True,
    ),
}


@dataclass(frozen=True)
class Kind:
    """What may differ between a model's layers."""

    type: str
    window: int | None
    scale: float
    sparse: bool


def rename(key: str) -> str:
    """A tensor's name without the wrappers around the model."""
    for wrapper in ("model.", "language_model.", "model.", "transformer."):
        key = key.removeprefix(wrapper)
    return key


class Architecture:
    def __init__(self, source: Configured) -> None:
        self.family = family = FAMILIES[source.require("model_type", *FAMILIES)]
        given = source.config
        if given["model_type"] == "gemma3":  # of which only the text model runs
            given = source.section("text_config") | {
                "tie_word_embeddings": given.get("tie_word_embeddings", True)
            }
        own = Configured(USUAL | {**family.defaults, **given})
        for key in family.refused:
            own.require(key, None, False)
        own.require("is_causal", None, True)
        own.require("partial_rotary_factor", None, 1)
        # A bad value is refused under the name that the file gives it.
        named = {usual: key for key, usual in family.aliases.items() if key in own.config}
        own.config |= {key: value for key, value in NEUTRAL.items() if key not in family.defaults}

        def size(key: str, default: int | None = None, least: int = 1) -> int:
            return own.size(named.get(key, key), default, least)

        def cap(key: str) -> float | None:
            return None if own.config[key] is None else own.number(key)

        self.width, self.words = size("hidden_size"), size("vocab_size")
        self.inner = size("intermediate_size", 4 * self.width if family.gpt2 else None)
        self.heads = size("num_attention_heads")
        self.kv_heads = size("num_key_value_heads", self.heads)
        self.dim = size("head_dim", self.width // self.heads)
        self.longest = size("max_position_embeddings")
        self.eps = own.number(named.get("rms_norm_eps", "rms_norm_eps"))
        activation = own.require(named.get("hidden_act", "hidden_act"), *ACTIVATIONS)
        self.alone, self.gated = ACTIVATIONS[activation]
        self.softcap, self.final_softcap = map(
            cap, ("attn_logit_softcapping", "final_logit_softcapping")
        )
        self.tied = own.flag("tie_word_embeddings")
        self.biased = {*family.biased, *("qkv", "out") * own.flag("attention_bias")}
        self.biased |= {*("up", "down") * own.flag("mlp_bias")}
        self.experts = size("num_experts", least=0)
        if self.experts:
            self.chosen, self.expert_inner = map(
                size, ("num_experts_per_tok", "moe_intermediate_size")
            )
            self.normalizes_choice = own.flag("norm_topk_prob")
        scale = (cap("query_pre_attn_scalar") or self.dim) ** -0.5
        self.kinds = self._kinds(own, size("num_hidden_layers"), scale)
        self.ropes = (
            {} if family.gpt2 else {each.type: self._rope(own, each.type) for each in self.kinds}
        )

    def _kinds(self, own: Configured, count: int, scale: float) -> list[Kind]:
        slides = own.flag("use_sliding_window") and own.config.get("sliding_window") is not None
        types = own.config["layer_types"]
        if types is None:
            types = [
                SLIDING if slides and self.family.slides(i, own) else FULL for i in range(count)
            ]
        known = [FULL, *[SLIDING] * slides]
        if not isinstance(types, list) or len(types) != count or any(e not in known for e in types):
            raise ModelError(f"the config's layer_types must list {count} of {known}")
        dense, step = own.config["mlp_only_layers"] or [], own.size("decoder_sparse_step")
        if not isinstance(dense, list):
            raise ModelError(f"the config's mlp_only_layers is {dense!r}; it must be a list")
        scale = scale if own.flag("scale_attn_weights") else 1.0
        return [
            Kind(
                each,
                own.size("sliding_window") if each == SLIDING else None,
                scale / (index + 1 if own.flag("scale_attn_by_inverse_layer_idx") else 1),
                self.experts > 0 and index not in dense and (index + 1) % step == 0,
            )
            for index, each in enumerate(types)
        ]

    def _rope(self, own: Configured, layer_type: str) -> dict[str, Any]:
        scaling, rope = own.section("rope_scaling"), own.section("rope_parameters")
        base = "rope_theta"
        if "rope_local_base_freq" not in self.family.defaults:
            rope = scaling or rope
        elif layer_type == FULL:
            rope = Configured(rope).section(FULL) | scaling
        else:
            rope, base = Configured(rope).section(SLIDING), "rope_local_base_freq"
        usual = {"rope_theta": own.config[base], "rope_type": rope.get("type", "default")}
        rope = usual | {"original_max_position_embeddings": self.longest} | rope
        rope["max_position_embeddings"] = self.longest
        if trained := own.config.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = trained
        # LongRoPE and dynamic scaling would change the keys that are already in the cache.
        Configured(rope).require("rope_type", "default", "linear", "llama3", "yarn")
        try:
            ck.rope_tables(0, self.dim, scaling=rope)
        except ValueError as error:
            raise ModelError(f"the config's RoPE is not supported: {error}") from None
        return rope

    def rope_tables(self, positions: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {
            key: ck.rope_tables(positions, self.dim, scaling=e) for key, e in self.ropes.items()
        }
