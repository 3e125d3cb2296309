"""What tools calibrate for an 8-bit KV cache. Ours is in floating point, and applies none of it."""

import logging
from collections.abc import Mapping

from hotshoe.checkpoint.tensors import StoredTensor

CACHE_SCALES = (
    "*.[qkv]_scale",
    "*.[qkv]_zero_point",
    "*.kv_scale",
    "*.prob_scale",
    "*.prob_output_scale",
    "*.[qkv]_proj.output_scale",
    "*.[kv]_proj.[kv]_bias",
)

_OF_KEYS_AND_VALUES = (".k_scale", ".v_scale", ".kv_scale", ".k_proj.output_scale", ".v_proj.output_scale")


def warn_of_saturation(tensors: Mapping[str, StoredTensor], origin: str) -> None:
    """A scale is the largest value that calibration saw, over fp8's largest. Only one above 1 is missed much."""
    scales = [
        (float(tensor.read().max()), name)
        for name, tensor in tensors.items()
        if name.endswith(_OF_KEYS_AND_VALUES) and tensor.is_downloaded
    ]
    scale, name = max(scales, default=(1, ""))
    if scale > 1:
        logging.getLogger("hotshoe").warning(
            "%s has %s = %.3g, so its keys or values pass 448, where the fp8 cache cuts them off, since it has no "
            "scales; use kv_cache_dtype='auto'",
            origin,
            name,
            scale,
        )
