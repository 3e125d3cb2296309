"""Projections that a file may have as one tensor, one below the other."""

from collections.abc import Collection, Iterator, Mapping

from hotshoe.checkpoint.gguf.delta_net import delta_net_sizes
from hotshoe.checkpoint.gguf.header import Metadata, TensorInfo


def take_apart(tensors: Mapping[str, TensorInfo], metadata: Metadata, kept: Collection[str]) -> Iterator[TensorInfo]:
    """Yield the tensors as they would be in a file that fused none, but for the modules that are `kept`."""
    for tensor in tensors.values():
        match tensor.name.split("."):
            case ["blk", layer, module, suffix] if module not in kept and len(tensor.shape) <= 2:
                heights = _heights(tensors, metadata, layer, module, tensor.shape[0])
            case _:
                heights = {}
        if not heights:
            yield tensor
        elif min(heights.values()) < 1:
            raise ValueError(f"the tensor {tensor.name} has too few outputs to make {', '.join(heights)}")
        start = tensor.start
        for name, height in heights.items():
            part = tensor._replace(name=f"blk.{layer}.{name}.{suffix}", shape=(height, *tensor.shape[1:]), start=start)
            start += part.rows * part.row_bytes
            yield part


def _heights(
    tensors: Mapping[str, TensorInfo], metadata: Metadata, layer: str, module: str, outputs: int
) -> dict[str, int]:
    """Return the outputs of each part, or nothing if the module is not fused."""
    if module == "ssm_beta_alpha":
        return {"ssm_beta": outputs // 2, "ssm_alpha": outputs - outputs // 2}
    if module == "attn_qkv_gate":
        sizes = delta_net_sizes(metadata)
        gate = sizes["linear_num_value_heads"] * sizes["linear_value_head_dim"]
        return {"attn_qkv": outputs - gate, "attn_gate": gate}
    after = tensors.get(f"blk.{layer}.attn_output.weight")  # a DeltaNet has none, and its attn_qkv stays whole
    if module != "attn_qkv" or after is None:
        return {}
    # Heads may differ from layer to layer, and the queries may include a gate.
    heads = metadata.count("{}.attention.head_count")
    key_heads = metadata.per_layer("{}.attention.head_count_kv", int, heads)[int(layer)]
    keys = after.shape[-1] // heads * key_heads
    return {"attn_q": outputs - 2 * keys, "attn_k": keys, "attn_v": keys}
