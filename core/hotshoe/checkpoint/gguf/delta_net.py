"""The Gated DeltaNet layers of Qwen3.5 and Qwen3-Next. Both are presented as Qwen3.5's: they differ only in order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hotshoe.checkpoint.gguf.blocks import Array
from hotshoe.checkpoint.gguf.header import Metadata, TensorInfo


class Rearranged(NamedTuple):
    """A tensor of the model that is made from one in the file."""

    name: str
    shape: tuple[int, ...]
    rows: Array | None = None
    """For each index of the first axis, the file's."""
    input_heads: Array | None = None
    """For each head among the inputs, the file's."""
    convert: Callable[[Tensor], Tensor] | None = None
    """Applied to a vector's values."""


def delta_net_sizes(metadata: Metadata) -> dict[str, int]:
    """Return the fields of the config."""
    key_heads = metadata.count("{}.ssm.group_count")
    heads = metadata.count("{}.ssm.time_step_rank")
    inner_size = metadata.count("{}.ssm.inner_size")
    if heads % key_heads or inner_size % heads:
        raise ValueError(f"its {inner_size} recurrent features do not make {heads} heads that share {key_heads} keys")
    return {
        "linear_conv_kernel_dim": metadata.count("{}.ssm.conv_kernel"),
        "linear_key_head_dim": metadata.count("{}.ssm.state_size"),
        "linear_value_head_dim": inner_size // heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
    }


def check_delta_net(metadata: Metadata, name: str, shape: tuple[int, ...]) -> bool:
    """Say whether a file's tensor is a DeltaNet's. If so, require the shape that the metadata implies."""
    own = name.split(".", 2)[-1]
    if not own.startswith(("ssm_", "attn_qkv", "attn_gate")):
        return False
    sizes = delta_net_sizes(metadata)
    heads = sizes["linear_num_value_heads"]
    values = heads * sizes["linear_value_head_dim"]
    convolved = 2 * sizes["linear_num_key_heads"] * sizes["linear_key_head_dim"] + values
    hidden = metadata.count("{}.embedding_length")
    implied = {
        "attn_qkv.weight": (convolved, hidden),
        "attn_gate.weight": (values, hidden),
        "ssm_in.weight": (convolved + values, hidden),
        "ssm_ba.weight": (2 * heads, hidden),
        "ssm_alpha.weight": (heads, hidden),
        "ssm_beta.weight": (heads, hidden),
        "ssm_conv1d.weight": (convolved, sizes["linear_conv_kernel_dim"]),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (sizes["linear_value_head_dim"],),
        "ssm_out.weight": (hidden, values),
    }.get(own)
    if implied and shape != implied:
        raise ValueError(f"the tensor {name} has shape {list(shape)}, but its metadata implies {list(implied)}")
    return implied is not None


def rearrange_delta_net(metadata: Metadata, name: str, tensor: TensorInfo) -> list[Rearranged]:
    """Return what the tensor with this name after `blk.N.` stands for, or nothing if it is no DeltaNet's."""
    shape = tensor.shape
    if not check_delta_net(metadata, tensor.name, shape):
        return []
    sizes = delta_net_sizes(metadata)
    key_heads = sizes["linear_num_key_heads"]
    heads = sizes["linear_num_value_heads"]
    value_size = sizes["linear_value_head_dim"]
    values = heads * value_size
    keys = key_heads * sizes["linear_key_head_dim"]

    def head_order() -> Array:
        """The model has the value heads of one key together. Qwen3.5's files deal them out, a key at a time."""
        order = np.arange(heads)
        return order if metadata.architecture == "qwen3next" else order.reshape(-1, key_heads).T.reshape(-1)

    def value_rows(first: int = 0) -> Array:
        features = head_order()[:, None] * value_size + np.arange(value_size)
        return np.concatenate([np.arange(first), first + features.reshape(-1)])

    def by_key_head(*totals: int) -> list[Array]:
        """Return the rows of each part, where the file has the first key head's share of all parts, then the next's."""
        rows = np.arange(sum(totals)).reshape(key_heads, -1)
        return [part.reshape(-1) for part in np.split(rows, np.cumsum(totals[:-1]) // key_heads, axis=1)]

    def projection(module: str, rows: Array) -> Rearranged:
        return Rearranged(f"linear_attn.{module}.weight", (len(rows), shape[1]), rows)

    match name:
        case "attn_qkv.weight":
            return [projection("in_proj_qkv", value_rows(2 * keys))]
        case "attn_gate.weight":
            return [projection("in_proj_z", value_rows())]
        case "ssm_in.weight":  # the first files of Qwen3-Next
            *qkv, gate = by_key_head(keys, keys, values, values)
            return [projection("in_proj_qkv", np.concatenate(qkv)), projection("in_proj_z", gate)]
        case "ssm_ba.weight":
            beta, alpha = by_key_head(heads, heads)
            return [projection("in_proj_b", beta), projection("in_proj_a", alpha)]
        case "ssm_alpha.weight":
            return [projection("in_proj_a", head_order())]
        case "ssm_beta.weight":
            return [projection("in_proj_b", head_order())]
        case "ssm_conv1d.weight":
            return [Rearranged("linear_attn.conv1d.weight", (shape[0], 1, shape[1]), value_rows(2 * keys))]
        case "ssm_a":
            return [Rearranged("linear_attn.A_log", shape, head_order(), convert=lambda rates: (-rates.float()).log())]
        case "ssm_dt.bias":
            return [Rearranged("linear_attn.dt_bias", shape, head_order())]
        case "ssm_norm.weight":  # the one norm to which the model adds no 1
            return [Rearranged("linear_attn.norm.weight", shape)]
        case _:
            order = head_order()
            is_in_order = np.array_equal(order, np.arange(heads))
            return [Rearranged("linear_attn.out_proj.weight", shape, input_heads=None if is_in_order else order)]
