"""Llamas that use a side buffer or attention sinks, written as a stranger would, and their references."""

import torch
from safetensors.torch import load_file
from transformers import AttentionInterface, AttentionMaskInterface, LlamaForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from tests.support import checkpoints
from tests.support.mechanism_models import NAMES

PLUGIN = f"""
    from hotshoe.plugin import ModelSpec, hookimpl

    @hookimpl
    def hotshoe_models():
        return [
            ModelSpec(architecture=name, model=f"tests.support.mechanism_models:{{name}}", tasks=("generate", "embed"))
            for name in {NAMES}
        ]
"""
SIDE_BUFFERED = {"hf_overrides": {"architectures": ["SideBufferedLlama"]}}


def save_with_sinks(folder):
    def add_sinks(tensors):
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.sinks"] = 3 * torch.randn(6)

    checkpoints.save_llama(folder)
    checkpoints.edit_tensors(folder, add_sinks)
    checkpoints.edit_json(folder / "config.json", architectures=["SinkLlama"])
    return folder


def reference_with_sinks(folder):
    """transformers' Llama, with the attention function of its gpt-oss."""
    AttentionInterface.register("gpt_oss_eager", eager_attention_forward)
    AttentionMaskInterface.register("gpt_oss_eager", eager_mask)
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="gpt_oss_eager")
    tensors = load_file(folder / "model.safetensors")
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.sinks = tensors[f"model.layers.{index}.self_attn.sinks"]
    return model.eval().requires_grad_(False)


def assert_matches_with_sinks(folder, results):
    model = reference_with_sinks(folder)
    for result in results:
        prompt, sample = result.prompt_token_ids, result.outputs[0]
        expected = model(torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert sample.token_ids == expected.argmax(-1).tolist()
        for row, expected_row in zip(sample.logprobs, expected, strict=True):
            assert all(abs(entry.logprob - expected_row[token]) < 1e-3 for token, entry in row.items())
