"""Has each vendor's library quantise and export a tiny mixture of experts, into the folders beside this file.

    pip install nvidia-modelopt==0.49.0 auto-round==0.16.1 amd-quark==0.13
    python tests/checkpoint/exports/write.py [NAME...]

A folder has the library's own config and tensors, and in logits.safetensors what transformers answers with the weights
as that library decodes them. No GPU is needed, and nothing is downloaded.
"""

import copy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")
IDS = torch.tensor([[3, 9, 4, 15, 1, 7, 12, 5]])


def tiny_model(*, stacked):
    """Return a Qwen3 mixture, whose files have a module for each expert, or a Llama 4, whose files have stacks."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_experts_per_tok=2)
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16, max_position_embeddings=32)
    if stacked:
        config = transformers.Llama4TextConfig(**sizes, num_local_experts=2, initializer_range=0.2)
    else:
        config = transformers.Qwen3MoeConfig(**sizes, num_experts=2, moe_intermediate_size=64, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def modelopt(recipe, source, folder):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    settings = copy.deepcopy(getattr(quantization, recipe))
    if "NVFP4" not in recipe:
        settings["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    export_hf_checkpoint(quantization.quantize(model, settings, lambda model: model(IDS)), export_dir=folder)
    stored = load_file(folder / "model.safetensors")

    def decode(values, scale, tensor_scale):
        if tensor_scale is None:
            return FP8QTensor(values.shape, torch.float32, values).dequantize(scale=scale.view(-1, 1))
        weight = NVFP4QTensor(torch.Size((len(values), 2 * values.shape[1])), torch.float32, values)
        return weight.dequantize(scale=scale, double_scale=tensor_scale, block_sizes={-1: 16})

    decoded = {}
    for name, values in stored.items():
        if f"{name}_scale" in stored:
            decoded[name] = decode(values, stored[f"{name}_scale"], stored.get(f"{name}_scale_2"))
        elif f"{name}_weight_scale" in stored:  # a stack has its inputs before its outputs
            scale = stored[f"{name}_weight_scale"]
            rows = decode(
                values.mT.flatten(0, 1),
                scale.mT.flatten(0, 1) if scale.ndim == 3 else scale,
                stored.get(f"{name}_weight_scale_2"),
            )
            decoded[name] = rows.unflatten(0, (len(values), -1)).mT.contiguous()
    return decoded


def auto_round(packing, source, folder, **settings):
    from auto_round import AutoRound

    def tool():
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        options = dict(group_size=32, iters=0, disable_opt_rtn=True, amp=False, device_map="cpu", **settings)
        return AutoRound(model, transformers.AutoTokenizer.from_pretrained(source), scheme="W4A16", **options)

    tool().quantize_and_save(str(folder), format=packing)
    rounded, _ = tool().quantize()  # the same weights, left in floating point
    return {name: weight.float().clone() for name, weight in rounded.state_dict().items() if "_proj.weight" in name}


def quark(weights, source, folder):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config as specs
    from quark.torch.utils.llm import preprocess_for_quantization

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    preprocess_for_quantization(model)
    static = specs.FP8E4M3PerTensorSpec(is_dynamic=False).to_quantization_spec()
    by_row = specs.FP8E4M3PerChannelSpec(is_dynamic=False, ch_axis=0).to_quantization_spec()
    layer = specs.QLayerConfig(weight=by_row if weights == "row" else static, input_tensors=static)
    cache = {name: specs.QLayerConfig(static, static, layer.weight) for name in ("*k_proj", "*v_proj")}
    options = dict(layer_quant_config=cache, kv_cache_quant_config=cache, exclude=["lm_head", "*mlp.gate"])
    quantizer = ModelQuantizer(specs.QConfig(global_quant_config=layer, **options))
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(IDS)))
    decoded = {name: weight.clone() for name, weight in model.state_dict().items() if name.endswith("_proj.weight")}
    export_safetensors(model, folder)
    return decoded


EXPORTS = {
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-fp8-row": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-fp8-stacked": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4-stacked": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "auto-round": partial(auto_round, "auto_round", layer_config={"o_proj": {"bits": 8}, "k_proj": {"bits": 16}}),
    "auto-round-asymmetric": partial(auto_round, "auto_round:gptqmodel", sym=False),
    "auto-round-awq": partial(auto_round, "auto_round", sym=False),
    "quark-fp8": partial(quark, "tensor"),
    "quark-fp8-row": partial(quark, "row"),
}


def write(name, scratch):
    from tokenizers import Tokenizer, models

    source, exported, folder = scratch / "source", scratch / "exported", HERE / name
    tiny_model(stacked=name.endswith("stacked")).save_pretrained(source)
    tokenizer = Tokenizer(models.WordLevel({str(index): index for index in range(16)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(source)
    decoded = EXPORTS[name](source, exported)

    weights = load_file(source / "model.safetensors")
    assert decoded.keys() == {key for key in weights if key.endswith(("_proj.weight", "_proj"))}
    assert all((decoded[key] - weights[key]).norm() < 0.2 * weights[key].norm() for key in decoded)
    save_file(weights | decoded, source / "model.safetensors")
    logits = transformers.AutoModelForCausalLM.from_pretrained(source)(IDS).logits
    folder.mkdir(exist_ok=True)
    save_file({"ids": IDS[0], "logits": logits[0]}, folder / "logits.safetensors")
    for path in exported.rglob("*"):
        if path.name in KEPT:
            shutil.copyfile(path, folder / path.name)


if __name__ == "__main__":
    for name in sys.argv[1:] or EXPORTS:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            write(name, Path(scratch))
