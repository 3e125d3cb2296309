"""The random models that the report times, as checkpoints in published formats, so that every engine reads them."""

import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

_GROUP = 128
_RANDOM_VALUES = 1_000_003  # a prime, so that no two rows of a matrix repeat it alike
_QUANTIZATION = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True, "desc_act": False},
}
_BYTES_PER_WEIGHT = {"dense": 2, "fp8": 1, "int4": 0.5 + 2.5 / _GROUP}


@dataclass(frozen=True, kw_only=True)
class RandomModel:
    """A Llama, or with experts a Qwen3-MoE. Its embedding and head are one dense matrix."""

    description: str
    layers: int
    size: int
    inner_size: int
    heads: int
    kv_heads: int
    head_size: int = 128
    vocab_size: int
    experts: int = 0
    chosen: int = 0
    weights: Literal["dense", "fp8", "int4"] = "dense"

    def decode_bytes(self, batch: int, context: int) -> float:
        """Count what a decode step must read: 16-bit keys and values, and weights. Routing is taken to be even."""
        mlps = self.experts * (1 - (1 - self.chosen / self.experts) ** batch) if self.experts else 1
        cache = 2 * batch * context * 2 * self.kv_heads * self.head_size
        layer = self._layer_weights(mlps) * _BYTES_PER_WEIGHT[self.weights] + cache
        return self.layers * layer + 2 * self.vocab_size * self.size

    def prompt_flops(self, tokens: int) -> float:
        """Count the arithmetic of a prompt's products and of its causal attention."""
        attention = 2 * tokens * self.heads * self.head_size
        return self.layers * tokens * (2 * self._layer_weights(self.chosen or 1) + attention)

    def _layer_weights(self, mlps: float) -> float:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.size * (attention + self.experts + 3 * self.inner_size * mlps)

    def config(self) -> dict[str, Any]:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.size,
            "intermediate_size": self.inner_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
            "dtype": "bfloat16",
        }
        if self.experts:
            config |= {
                "architectures": ["Qwen3MoeForCausalLM"],
                "model_type": "qwen3_moe",
                "num_experts": self.experts,
                "num_experts_per_tok": self.chosen,
                "moe_intermediate_size": self.inner_size,
                "norm_topk_prob": True,
            }
        if self.weights != "dense":
            config["quantization_config"] = _QUANTIZATION[self.weights]
        return config


def models(*, small: bool) -> dict[str, RandomModel]:
    dense = RandomModel(
        description="8 layers of Llama-3-8B's shape",
        layers=8,
        size=4096,
        inner_size=14336,
        heads=32,
        kv_heads=8,
        vocab_size=128256,
    )
    mixture = replace(
        dense,
        description="3 layers of Qwen3-30B-A3B's shape",
        layers=3,
        size=2048,
        inner_size=768,
        kv_heads=4,
        vocab_size=151936,
        experts=128,
        chosen=8,
    )
    if small:
        dense = RandomModel(
            description="a toy", layers=1, size=128, inner_size=128, heads=1, kv_heads=1, vocab_size=256
        )
        mixture = replace(dense, experts=4, chosen=2)
    fp8 = replace(dense, weights="fp8")
    return {"dense": dense, "fp8": fp8, "int4": replace(dense, weights="int4"), "mixture": mixture}


def save(model: RandomModel, folder: Path) -> None:
    """Write a checkpoint. The folder appears only once it is whole, since the process may be ended at any time."""
    unfinished = folder.with_name("unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    _write(model, unfinished)
    unfinished.rename(folder)


def _write(model: RandomModel, folder: Path) -> None:
    """There is a file for each layer. The layers hold the same values, which saves drawing them."""
    import torch
    from safetensors.torch import save_file

    from hotshoe.conformance._subject import save_any_tokenizer

    torch.manual_seed(0)
    folder.mkdir()
    layer = dict(_layer_tensors(model))
    files = [{f"model.layers.{index}.{name}": each for name, each in layer.items()} for index in range(model.layers)]
    files.append(
        {
            "model.embed_tokens.weight": _dense(model.vocab_size, model.size),
            "model.norm.weight": torch.ones(model.size, dtype=torch.bfloat16),
        }
    )
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(model.config()))
    save_any_tokenizer(folder / "tokenizer")


def _layer_tensors(model: RandomModel) -> Iterator[tuple[str, "Tensor"]]:
    import torch

    norms = {"input_layernorm": model.size, "post_attention_layernorm": model.size}
    shapes = {
        "self_attn.q_proj": (model.heads * model.head_size, model.size),
        "self_attn.k_proj": (model.kv_heads * model.head_size, model.size),
        "self_attn.v_proj": (model.kv_heads * model.head_size, model.size),
        "self_attn.o_proj": (model.size, model.heads * model.head_size),
    }
    if model.experts:
        norms |= {"self_attn.q_norm": model.head_size, "self_attn.k_norm": model.head_size}
        shapes["mlp.gate"] = (model.experts, model.size)
    for mlp in [f"mlp.experts.{index}" for index in range(model.experts)] or ["mlp"]:
        shapes[f"{mlp}.gate_proj"] = shapes[f"{mlp}.up_proj"] = (model.inner_size, model.size)
        shapes[f"{mlp}.down_proj"] = (model.size, model.inner_size)
    for name, size in norms.items():
        yield f"{name}.weight", torch.ones(size, dtype=torch.bfloat16)
    for name, (outputs, inputs) in shapes.items():
        for suffix, tensor in _matrix(model.weights, outputs, inputs).items():
            yield f"{name}.{suffix}", tensor


def _matrix(kind: str, outputs: int, inputs: int) -> dict[str, "Tensor"]:
    import torch

    if kind == "dense":
        return {"weight": _dense(outputs, inputs)}
    if kind == "fp8":
        values = torch.randn(min(_RANDOM_VALUES, outputs * inputs)).to(torch.float8_e4m3fn)
        return {"weight": _repeated(values, outputs, inputs), "weight_scale": torch.tensor(inputs**-0.5)}
    levels = torch.randint(1, 16, (2, min(_RANDOM_VALUES, outputs * inputs)), dtype=torch.uint8)  # centred on 8
    groups = inputs // _GROUP
    return {
        "qweight": _repeated(levels[0] | levels[1] << 4, inputs // 8, outputs * 4).view(torch.int32),
        "qzeros": torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.full((groups, outputs), inputs**-0.5 / 4, dtype=torch.float16),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // _GROUP,
    }


def _dense(outputs: int, inputs: int) -> "Tensor":
    import torch

    values = torch.randn(min(_RANDOM_VALUES, outputs * inputs)) * inputs**-0.5
    return _repeated(values.bfloat16(), outputs, inputs)


def _repeated(values: "Tensor", rows: int, columns: int) -> "Tensor":
    return values.repeat(math.ceil(rows * columns / len(values)))[: rows * columns].view(rows, columns)
