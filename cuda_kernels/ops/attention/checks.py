"""What the ops of attention accept, beyond what their contracts say."""

from ...contract import Binding

LARGEST_DIM = 256
LONGEST = (
    1 << 30
) - 1024  # queries times grouped heads, keys, and sequences: kernels count in 32 bits


def check_attention(binding: Binding) -> None:
    binding.take_inputs()
    sizes, keys = binding.sizes, binding.contract.inputs[1].name
    if not 1 <= sizes["dim"] <= LARGEST_DIM:
        raise binding.wrong_shape("q", f"a head must have from 1 to {LARGEST_DIM} channels")
    if sizes["heads"] % sizes["kv_heads"] if sizes["kv_heads"] else sizes["heads"]:
        raise binding.wrong_shape(keys, f"its heads must divide the {sizes['heads']} of q")
    group = sizes["heads"] // max(sizes["kv_heads"], 1)
    if max(sizes["queries"] * group, sizes.get("batch", 0), sizes.get("offsets", 0)) > LONGEST:
        raise binding.wrong_shape(
            "q", "it must have under 2^30 sequences, or queries for a key head"
        )
    if sizes.get("keys", 0) > LONGEST:
        raise binding.wrong_shape(keys, "it must have under 2^30 keys")
    dtype = binding.dtype_of("q")
    binding.options["out_dtype"] = binding.options["out_dtype"] or (
        "bfloat16" if "8" in dtype else dtype
    )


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
            "query_start", f"it must be ({batch + 1},), as there are {batch} sequences"
        )
    if not sizes["page_size"]:
        raise binding.wrong_shape("k_cache", "a page must hold at least one token")
    if sizes["width"] * sizes["page_size"] > LONGEST:
        raise binding.wrong_shape("block_table", "a row must name under 2^30 keys")
