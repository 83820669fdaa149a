"""What the ops of attention accept, beyond what their contracts say."""

from ...core.contract import Binding
from ...fusion.errors import NoGradient

LARGEST_DIM, LARGEST_TRAINED_DIM = 576, 256
LONGEST = (
    1 << 30
) - 1024  # queries times grouped heads, keys, and sequences: kernels count in 32 bits
_AXES = "Heads come after tokens: from [batch, heads, seq, dim], pass .transpose(0, 2, 1, 3)"
_OFFSETS = "It holds offsets, not lengths: pass cumsum([0, *lengths])"


def _take_inputs(binding: Binding) -> None:
    """Add to each refusal its usual cause."""
    for operand in binding.contract.inputs:
        try:
            binding.take(operand)
        except (TypeError, ValueError) as error:
            advice = {
                ("mask", TypeError): "A float mask is added to the scores, so make 0 and 1 a bool",
                ("mask", ValueError): _AXES,
                ("key_start", ValueError): _OFFSETS,
            }.get((operand.name, type(error)))
            if advice:
                error.args = (f"{error}. {advice}",)
            raise


def check_attention(binding: Binding) -> None:
    q, v, op = *map(binding.given.get, "qv"), binding.contract.name.removesuffix("_backward")
    widths = [each.shape[-1] for each in (q, v) if "dy" in binding.given and each and each.shape]
    if widths and (widths[0] != widths[-1] or widths[0] > LARGEST_TRAINED_DIM):
        raise NoGradient(
            f"{op} has no gradient for heads above 256, or values narrower than the keys"
        )
    _take_inputs(binding)
    sizes, keys = binding.sizes, binding.contract.inputs[1].name
    if not 1 <= sizes["dim"] <= LARGEST_DIM:
        raise binding.wrong_shape("q", f"a head must have from 1 to {LARGEST_DIM} channels")
    if not 1 <= sizes.get("v_dim", 1) <= sizes["dim"]:
        accepted = f"a head must have from 1 to the keys' {sizes['dim']} channels"
        raise binding.wrong_shape(binding.contract.inputs[2].name, accepted)
    if sizes["heads"] % sizes["kv_heads"] if sizes["kv_heads"] else sizes["heads"]:
        raise binding.wrong_shape(keys, f"its heads must divide the {sizes['heads']} of q. {_AXES}")
    group = sizes["heads"] // max(sizes["kv_heads"], 1)
    if max(sizes["queries"] * group, sizes.get("batch", 0), sizes.get("offsets", 0)) > LONGEST:
        raise binding.wrong_shape(
            "q", "it must have under 2^30 sequences, or queries for a key head"
        )
    if sizes.get("keys", 0) > LONGEST:
        raise binding.wrong_shape(keys, "it must have under 2^30 keys")
    if binding.options.get("radius") and (binding.options["causal"] or binding.options["window"]):
        raise ValueError(
            f"{binding.contract.name}: radius looks both ways, and causal and window only back; "
            "pass one kind"
        )
    if binding.options.get("out_dtype", "") is None:
        dtype = binding.dtype_of("q")
        binding.options["out_dtype"] = "bfloat16" if "8" in dtype else dtype


def check_varlen_attention(binding: Binding) -> None:
    check_attention(binding)
    if not binding.sizes["offsets"]:
        raise binding.wrong_shape(
            "query_start", "it must have one more entry than there are sequences"
        )


def check_paged_attention(binding: Binding) -> None:
    check_attention(binding)
    sizes, batch = binding.sizes, binding.sizes["batch"]
    if binding.given["query_start"] is None and sizes["queries"] != batch:
        accepted = f"it must have one token for each of {batch} sequences, or come with query_start"
        raise binding.wrong_shape("q", accepted)
    if sizes.get("offsets", batch + 1) != batch + 1:
        raise binding.wrong_shape(
            "query_start", f"it must be ({batch + 1},), as there are {batch} sequences. {_OFFSETS}"
        )
    if not sizes["page_size"]:
        raise binding.wrong_shape("k_cache", "a page must hold at least one token")
    if sizes["width"] * sizes["page_size"] > LONGEST:
        raise binding.wrong_shape("block_table", "a row must name under 2^30 keys")
