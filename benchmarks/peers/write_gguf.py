"""Writes a bfloat16 Llama or Qwen3-MoE checkpoint as an F16 GGUF file with no vocabulary."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import safetensors


def main(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    layers, head_size = config["num_hidden_layers"], config["hidden_size"] // config["num_attention_heads"]
    is_mixture = config["model_type"] == "qwen3_moe"
    architecture = gguf.MODEL_ARCH.QWEN3MOE if is_mixture else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
    config.setdefault("rope_theta", config.get("rope_parameters", {}).get("rope_theta"))
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(config[key])
    if is_mixture:
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
        writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])

    names = gguf.get_tensor_name_map(architecture, layers)
    stacks: dict[str, dict[int, np.ndarray]] = {}
    for name, stored in read_weights(folder):
        weight = stored
        if not is_mixture and name.endswith(("q_proj.weight", "k_proj.weight")):
            # GGUF puts the two features that rotate together next to each other.
            within_head = np.arange(head_size).reshape(2, -1).T.ravel()
            weight = weight[(np.arange(0, len(weight), head_size)[:, None] + within_head).ravel()]
        expert = re.search(r"(?<=experts)\.(\d+)", name)
        gguf_name = names.get_name(name[: expert.start()] + name[expert.end() :] if expert else name, (".weight",))
        if gguf_name is None:
            raise SystemExit(f"GGUF has no name for {name}")
        if weight.ndim == 2 and "ffn_gate_inp" not in gguf_name:  # routers stay in float32
            weight = weight.astype(np.float16)
        if expert:
            stacks.setdefault(gguf_name, {})[int(expert[1])] = weight
        else:
            writer.add_tensor(gguf_name, weight)
    while stacks:
        gguf_name, experts = stacks.popitem()
        writer.add_tensor(gguf_name, np.stack([experts[index] for index in sorted(experts)]))
    finish(writer, target)


def read_weights(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    for name, stored in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        if stored["dtype"] != "BF16":
            raise SystemExit(f"{name} is {stored['dtype']}, not BF16")
        bits = np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(stored["shape"])


def finish(writer: gguf.GGUFWriter, target: Path) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    partial = target.with_suffix(".partial")
    writer.write_header_to_file(partial)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
