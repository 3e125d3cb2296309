"""Writes a bfloat16 checkpoint of Qwen3.5's dense decoder as an F16 GGUF file with no vocabulary."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.write_gguf import finish, read_weights


def main(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    if config["linear_num_key_heads"] != config["linear_num_value_heads"]:
        raise SystemExit("GGUF orders heads that share a key in another way, which this does not write")
    writer = gguf.GGUFWriter(None, "qwen35")
    _describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, config["num_hidden_layers"])
    for stored_name, weight in read_weights(folder):
        name = stored_name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        gguf_name = names.get_name(name, (".weight", ".bias"))
        if gguf_name is None:
            raise SystemExit(f"GGUF has no name for {stored_name}")
        writer.add_tensor(gguf_name, _converted(name, weight))
    finish(writer, target)


def _describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope = config["rope_parameters"]
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_key_length, "head_dim"),
        (writer.add_value_length, "head_dim"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_ssm_conv_kernel, "linear_conv_kernel_dim"),
        (writer.add_ssm_state_size, "linear_key_head_dim"),
        (writer.add_ssm_group_count, "linear_num_key_heads"),
        (writer.add_ssm_time_step_rank, "linear_num_value_heads"),
    ):
        add(config[key])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])


def _converted(name: str, weight: NDArray[np.float32]) -> NDArray[Any]:
    if name.endswith("A_log"):
        return -np.exp(weight)
    if "conv1d" in name:
        return weight[:, 0]
    if name.endswith("norm.weight") and "linear_attn" not in name:  # these store their scale less one
        return weight + 1
    return weight.astype(np.float16) if weight.ndim == 2 else weight


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
