"""A tiny random checkpoint of each architecture, and of each variation that takes another path through its code."""

import pytest
import torch
import transformers

from hotshoe import LLM
from tests.support import checkpoints
from tests.support.reference import assert_matches_reference, greedy, random_prompts

PROMPTS = random_prompts(45, 1, 14)
RAW_MEAN = {"pooling_type": "MEAN", "use_activation": False}

_ROTARY = dict(hidden_size=48, intermediate_size=72, num_attention_heads=4, num_key_value_heads=2)
_OPT = dict(hidden_size=48, ffn_dim=72, num_attention_heads=4)
_WINDOWED = dict(use_sliding_window=True, sliding_window=9, max_window_layers=1)
_EXPERTS = dict(num_experts=5, num_experts_per_tok=3, moe_intermediate_size=24, head_dim=16)
_LATENT = dict(
    _ROTARY,
    num_key_value_heads=4,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=8,
    v_head_dim=12,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=32,
    routed_scaling_factor=1.5,
)
_GROUPS = dict(n_group=4, topk_group=2, first_k_dense_replace=1)
_YARN = dict(
    rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=0.7
)

DECODERS = {
    "deepseek-v2": ("deepseek_v2", dict(_LATENT, **_GROUPS, q_lora_rank=None, topk_method="group_limited_greedy")),
    "deepseek-v3": ("deepseek_v3", dict(_LATENT, **_GROUPS, q_lora_rank=32, rope_parameters=_YARN)),
    "glm-4.7-flash": ("glm4_moe_lite", dict(_LATENT, q_lora_rank=24, rope_interleave=False, attention_bias=True)),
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
_PLAIN = dict(hidden_size=48, intermediate_size=72, num_attention_heads=4)
_GEMMA = dict(_ROTARY, head_dim=16, sliding_window=9, query_pre_attn_scalar=10)
FALLBACKS = {
    "gemma2": ("gemma2", dict(_GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0)),
    "gpt-neox": ("gpt_neox", _PLAIN),
    "phi": ("phi", dict(_PLAIN, qk_layernorm=True)),
}
ENCODERS = {
    "bert": ("bert", _PLAIN),
    "mpnet": ("mpnet", dict(_PLAIN, pad_token_id=1)),
    "roberta": ("roberta", dict(_PLAIN, type_vocab_size=1, pad_token_id=1)),
    "xlm-roberta": ("xlm-roberta", dict(_PLAIN, type_vocab_size=1, pad_token_id=1)),
}


def save(folder, name, head=transformers.AutoModelForCausalLM, **fields):
    model_type, sizes = {**DECODERS, **FALLBACKS, **ENCODERS}[name]
    return save_as(folder, model_type, head, **{**sizes, **fields})


def save_as(folder, model_type, head=transformers.AutoModelForCausalLM, **fields):
    tokenizer = checkpoints.byte_level_tokenizer()
    ids = dict(vocab_size=len(tokenizer), bos_token_id=checkpoints.BOS, eos_token_id=checkpoints.EOS, pad_token_id=0)
    fields = {"num_hidden_layers": 2, "max_position_embeddings": 256, **ids, **fields}
    return checkpoints._save(
        folder, head.from_config, transformers.AutoConfig.for_model(model_type, **fields), tokenizer
    )


def load(folder, **options):
    """Steps are small, so that the longest prompt is cut into chunks."""
    return LLM(folder, **{"dtype": "float32", "max_num_batched_tokens": 32, "num_gpu_blocks_override": 16, **options})


def assert_generates_like_transformers(llm, folder):
    for result in llm.generate(PROMPTS, greedy(6, prompt_logprobs=1)):
        assert_matches_reference(folder, result)


@torch.no_grad()
def assert_embeds_like_transformers(llm, folder):
    reference = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")
    for result in llm.embed(PROMPTS):
        expected = reference(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        assert result.outputs.embedding == pytest.approx(expected.tolist(), abs=1e-4)


@torch.no_grad()
def assert_classifies_like_transformers(llm, folder):
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for result in llm.classify(PROMPTS):
        expected = reference(torch.tensor([result.prompt_token_ids])).logits[0].log_softmax(-1)
        assert torch.tensor(result.outputs.probs).log().tolist() == pytest.approx(expected.tolist(), abs=1e-3)


@torch.no_grad()
def assert_labels_tokens_like_transformers(llm, folder):
    reference = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    for result in llm.encode(PROMPTS, pooling_task="token_classify"):
        expected = reference(torch.tensor([result.prompt_token_ids])).logits[0].log_softmax(-1)
        torch.testing.assert_close(result.outputs.data.log(), expected, atol=1e-3, rtol=0)
