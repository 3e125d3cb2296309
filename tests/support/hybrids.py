"""A tiny random checkpoint of each family with recurrent layers."""

import json

import torch
import transformers

from tests.support import checkpoints, families

_SIZES = dict(hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
_DELTA_NET = dict(
    _SIZES,
    head_dim=16,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=12,
    linear_value_head_dim=16,
)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
_MAMBA = dict(_SIZES, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=10, mamba_chunk_size=16)
_GRANITE = dict(_MAMBA, layer_types=["mamba", "attention"], shared_intermediate_size=64, num_local_experts=4)
_FALCON = dict(_MAMBA, mamba_d_ssm=64, ssm_in_multiplier=0.7, ssm_multipliers=[0.5, 0.8, 1.2, 1.4, 0.6])
_NEMOTRON = dict(_SIZES, head_dim=8, mamba_num_heads=4, mamba_head_dim=16, ssm_state_size=10, n_groups=2, chunk_size=16)
_NEMOTRON.update(n_routed_experts=4, moe_intermediate_size=16, moe_shared_expert_intermediate_size=16)

HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", dict(_DELTA_NET, **_EXPERTS)),
    "qwen3-next": ("qwen3_next", dict(_DELTA_NET, **_EXPERTS)),
    "lfm2": ("lfm2", dict(_SIZES, layer_types=["conv", "full_attention"], conv_bias=True)),
    "granite-4-h": ("granitemoehybrid", dict(_GRANITE, mamba_proj_bias=True, time_step_limit=(0.5, 0.9))),
    "nemotron-h": ("nemotron_h", dict(_NEMOTRON, hybrid_override_pattern="M-*E", num_hidden_layers=4)),
    "falcon-h1": ("falcon_h1", dict(_FALCON, mamba_rms_norm=True, mamba_n_groups=2, mamba_norm_before_gate=True)),
    "falcon-h1-without-norm": ("falcon_h1", dict(_FALCON, mamba_rms_norm=False)),
    "bamba": ("bamba", dict(_MAMBA, attn_layer_indices=[1])),
    "mamba2": ("mamba2", dict(hidden_size=32, num_heads=4, head_dim=16, state_size=10, n_groups=2, chunk_size=16)),
}


def save(folder, name, **fields):
    model_type, sizes = HYBRIDS[name]
    families.save_as(folder, model_type, **{**sizes, **fields})
    if model_type == "mamba2":  # which has no such field
        config = json.loads((folder / "config.json").read_text())
        del config["max_position_embeddings"]
        (folder / "config.json").write_text(json.dumps(config))
    checkpoints.edit_tensors(folder, _lengthen_memories)
    return folder


def save_qwen_with_tower(folder):
    tokenizer = checkpoints.byte_level_tokenizer()
    text = dict(_DELTA_NET, num_hidden_layers=2, vocab_size=len(tokenizer), max_position_embeddings=256)
    tower = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=2)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=dict(tower, num_position_embeddings=16))
    return checkpoints._save(folder, transformers.Qwen3_5ForConditionalGeneration, config, tokenizer)


def _lengthen_memories(tensors):
    """Random decays would forget within a few tokens, and hide a state that came from the wrong prefix."""
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor += torch.linspace(-5, 0, len(tensor))
