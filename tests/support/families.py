"""A tiny random checkpoint of each architecture, and of each variation that takes another path through its code."""

import transformers

from tests.support import checkpoints

_ROTARY = dict(hidden_size=48, intermediate_size=72, num_attention_heads=4, num_key_value_heads=2)
_OPT = dict(hidden_size=48, ffn_dim=72, num_attention_heads=4)
_WINDOWED = dict(use_sliding_window=True, sliding_window=9, max_window_layers=1)
_EXPERTS = dict(num_experts=5, num_experts_per_tok=3, moe_intermediate_size=24, head_dim=16)

DECODERS = {
    "llama": ("llama", _ROTARY),
    "gpt2": ("gpt2", dict(n_embd=48, n_head=4)),
    "mistral": ("mistral", dict(_ROTARY, sliding_window=9, head_dim=16)),
    "mixtral": ("mixtral", dict(_ROTARY, num_local_experts=4)),
    "olmo2": ("olmo2", _ROTARY),
    "opt": ("opt", _OPT),
    "opt-350m": ("opt", dict(_OPT, word_embed_proj_dim=32, do_layer_norm_before=False)),
    "qwen2": ("qwen2", dict(_ROTARY, **_WINDOWED)),
    "qwen3": ("qwen3", dict(_ROTARY, head_dim=16, tie_word_embeddings=True)),
    "qwen3-moe": ("qwen3_moe", dict(_ROTARY, **_EXPERTS, decoder_sparse_step=2)),
    "qwen3-moe-renormalised": ("qwen3_moe", dict(_ROTARY, **_EXPERTS, norm_topk_prob=True, mlp_only_layers=[1])),
}
_ENCODER = dict(hidden_size=48, intermediate_size=72, num_attention_heads=4)
ENCODERS = {
    "bert": ("bert", _ENCODER),
    "roberta": ("roberta", dict(_ENCODER, type_vocab_size=1, pad_token_id=1)),
    "xlm-roberta": ("xlm-roberta", dict(_ENCODER, type_vocab_size=1, pad_token_id=1)),
}


def save(folder, name, head=transformers.AutoModelForCausalLM, **fields):
    model_type, sizes = {**DECODERS, **ENCODERS}[name]
    return save_as(folder, model_type, head, **{**sizes, **fields})


def save_as(folder, model_type, head=transformers.AutoModelForCausalLM, **fields):
    tokenizer = checkpoints.byte_level_tokenizer()
    ids = dict(vocab_size=len(tokenizer), bos_token_id=checkpoints.BOS, eos_token_id=checkpoints.EOS, pad_token_id=0)
    fields = {"num_hidden_layers": 2, "max_position_embeddings": 256, **ids, **fields}
    return checkpoints._save(
        folder, head.from_config, transformers.AutoConfig.for_model(model_type, **fields), tokenizer
    )
