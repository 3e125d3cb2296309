"""The models and texts that the benchmarks use."""

import random
import shutil
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from hotshoe.conformance._benchmark import SHAPE

_FILES = ["*.json", "*.txt", "model.safetensors"]
_WORDS = (
    "harbour valley signal copper evening letter teacher window journey forest language machine "
    "quiet narrow bright gather explain travel repair above through while almost always country weather"
)
MIXTURE: Mapping[str, Any] = {
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 384,
    "norm_topk_prob": True,
    "vocab_size": 49152,
    "max_position_embeddings": 2048,
}
"""Qwen3-MoE's layout with 1.04B weights, of which a token uses 0.2B."""
HYBRID: Mapping[str, Any] = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
"""A Qwen3.5 decoder of 0.75B weights, three quarters of whose layers are recurrent."""


def small_model() -> Path:
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=_FILES))


def embedding_model() -> Path:
    return Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=_FILES))


def large_model(folder: Path, shape: Mapping[str, Any] = SHAPE) -> Path:
    """Random weights, by default in Llama-3.2-1B's shape, with the small model's tokenizer."""
    if not (folder / "tokenizer.json").exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copyfile(small_model() / name, folder / name)
    return folder


def tokenizer(model: Path) -> Tokenizer:
    loaded: Tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def embedding_batches(round_number: int) -> list[list[str]]:
    """256 texts of 8 to 200 words, 32 to a request. Lengths are the same in every round."""
    sizes, words = random.Random(0), random.Random(round_number)
    return [[" ".join(words.choices(_WORDS.split(), k=sizes.randint(8, 200))) for _ in range(32)] for _ in range(8)]


def prose() -> list[str]:
    """Real text that needs no download: the topics of Python's language reference, the longest first."""
    return sorted({" ".join(text.split()) for text in topics.values()}, key=len, reverse=True)
