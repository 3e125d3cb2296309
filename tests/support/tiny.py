"""A tiny random checkpoint of any family that transformers has, made by shrinking its default config.

    reference = tiny.save(folder, "gpt_oss")
    assert tiny.largest_error(tiny.load(folder), reference) < 1e-3

Every kind of layer that the default has is kept, and windows and chunks are shorter than the prompts.
"""

import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto

from hotshoe import LLM
from tests.support import checkpoints
from tests.support.reference import greedy, random_prompts

PROMPTS = random_prompts(45, 1, 14)
VOCABULARY = 272
_LAYERS = 4
_SIZES = {
    1: "n_shared_experts first_k_dense_replace topk_group moe_layer_start_index attn_layer_offset",
    2: """num_key_value_heads num_kv_heads num_query_groups swa_num_key_value_heads linear_num_key_heads n_group
        num_expert_group n_groups num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts
        max_window_layers num_kv_shared_layers attn_layer_period num_global_key_value_heads zero_expert_num""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads num_sliding_attention_heads linear_num_value_heads linear_num_heads index_n_heads
        indexer_n_heads n_mamba_heads num_decoder_attention_heads num_encoder_attention_heads""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim floor_scale
        mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size mamba_dt_rank
        time_step_rank hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank""",
    9: "sliding_window sliding_window_size attention_window_size window_size",
    12: "attention_chunk_size",
    16: """head_dim swa_head_dim d_head dim_head kv_channels qk_nope_head_dim v_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim index_head_dim indexer_head_dim
        query_pre_attn_scalar""",
    24: "qk_head_dim",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size share_expert_dim kv_lora_rank q_lora_rank
        o_lora_rank global_head_dim moe_hidden_size router_hidden_size""",
    64: """hidden_size n_embd d_model embed_dim emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        out_hidden_size output_embedding_size input_embedding_size ple_embed_dim projection_dim vision_output_dim
        text_hidden_size adapter_in_dim codebook_dim projector_input_dim projector_output_dim""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size ffn_dim d_ff
        ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff dim_ff d_inner mlp_only_intermediate_size""",
    128: "mamba_d_ssm",
    256: "max_position_embeddings n_positions max_seq_len",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    1000: "ngram_vocab_size_base encoder_hash_byte_group_vocab",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
_NEEDED_THOUGH_UNSET = {"num_experts_per_tok", "n_routed_experts", "n_shared_experts", "n_group", "topk_group"}
_NEEDED_THOUGH_UNSET |= {"head_dim", "num_key_value_heads"}
_TOKEN_IDS = {"bos_token_id": checkpoints.BOS, "eos_token_id": checkpoints.EOS, "pad_token_id": 0}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_SPECIAL = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "global_head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe_text": {"rope_parameters": _THREE_AXES, "moe_intermediate_size": [32, 32]},
    "longcat_flash": {"head_dim": 8},
    "step3p5": {"sliding_window": 9},
    "xmod": {"default_language": "en_XX"},
}

_GEMMA4_MIXTURE = dict(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=32)
_VARIANTS = {
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 1.0}),
    "gemma4-mixture": ("gemma4", dict(_GEMMA4_MIXTURE, attention_k_eq_v=True)),
    "granitemoehybrid": ("granitemoehybrid", {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}),
}
NAMED = (
    *("gpt_oss", "deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "llama4", "gemma4-mixture", "qwen2_moe"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h", "mamba2"),
    *("gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl_moe", "mistral3", "llava", "smolvlm"),
)
"""The most used mixtures, hybrids and models with images, for `save_named`."""


def config(model_type, **fields):
    """Returns a family's small config. In a wrapper, `fields` go to the text decoder's."""
    default = transformers.AutoConfig.for_model(model_type)
    text_type = default.get_text_config().model_type
    return _shrunk(default, default.get_text_config(), {**_SPECIAL.get(text_type, {}), **fields})


def model_class(model_config):
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    if model_config.get_text_config() is not model_config:
        mappings.reverse()
    return next(mapping[type(model_config)] for mapping in mappings if type(model_config) in mapping)


def class_name(model_type):
    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return names[model_type]


def save(folder, model_type, *, as_in_memory=False, **fields):
    """Returns transformers' model, as the reference. `as_in_memory` keeps experts stacked and names unconverted."""
    model_config = config(model_type, **fields)
    torch.manual_seed(0)
    model = model_class(model_config)._from_config(
        model_config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                is_scale = tensor.ndim <= 1 and "bias" not in name and "sinks" not in name
                tensor.normal_(mean=float(is_scale), std=0.15)
    model.save_pretrained(folder, save_original_format=not as_in_memory)
    checkpoints.byte_level_tokenizer().save_pretrained(folder)
    return model.eval()


def save_named(folder, name):
    model_type, fields = _VARIANTS.get(name, (name, {}))
    return save(folder, model_type, **fields)


def load(folder, **options):
    """Steps are small, so that the longest prompt is cut into chunks."""
    small = {"max_num_batched_tokens": 32, "max_model_len": 128, "max_num_seqs": 4, "num_gpu_blocks_override": 48}
    return LLM(folder, **{"dtype": "float32", "max_logprobs": VOCABULARY, **small, **options})


@torch.no_grad()
def largest_error(llm, reference):
    """Runs the prompts together, and compares each token's log-probability at each position with transformers'."""
    errors = []
    for result in llm.generate(PROMPTS, greedy(4, logprobs=VOCABULARY, prompt_logprobs=VOCABULARY), use_tqdm=False):
        sample = result.outputs[0]
        token_ids = torch.tensor([result.prompt_token_ids + sample.token_ids])
        expected = reference(input_ids=token_ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        rows = [*result.prompt_logprobs[1:], *sample.logprobs]
        found = torch.tensor([[row[token].logprob for token in range(VOCABULARY)] for row in rows])
        errors.append((found - expected).abs().max())
    return float(torch.stack(errors).max())


def has_the_same_bits_in_any_batch(llm):
    def logprobs(prompts):
        results = llm.generate(prompts, greedy(4, prompt_logprobs=0), use_tqdm=False)
        return [(result.prompt_logprobs, result.outputs[0].logprobs) for result in results]

    prompts = PROMPTS[::-1]  # so that the longest is cut at other places than when it is alone
    return logprobs(prompts) == [each for prompt in prompts for each in logprobs([prompt])]


def _shrunk(default, text, text_fields):
    stated = {field.name for field in dataclasses.fields(default)}
    values = {name: value for name, value in vars(default).items() if name in stated}
    depth = next((values[name] for name in _DEPTHS if values.get(name)), None) or getattr(default, _DEPTHS[0], 0)
    by_layer = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth > 3}
    kept = _layers_of_each_kind(list(by_layer.values()))
    tower_depth = depth if hasattr(default, "layer_types") else 1
    fields = {}
    for name, value in values.items():
        if isinstance(value, transformers.PretrainedConfig):
            fields[name] = _shrunk(value, text, text_fields)
        elif name in by_layer:
            fields[name] = [_SMALL.get(name.removesuffix("_per_layer"), value[index]) for index in kept]
        elif name in _DEPTHS and isinstance(value, int):
            fields[name] = len(kept) if default is text or by_layer else min(value, tower_depth)
        elif name in _SMALL and (
            (type(value) is int and value > 0) or (value is None and name in _NEEDED_THOUGH_UNSET)
        ):
            fields[name] = _SMALL[name]
        elif name in _TOKEN_IDS:
            fields[name] = _TOKEN_IDS[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int:
            fields[name] = VOCABULARY - 1 - sum(each.endswith(("token_id", "token_index")) for each in fields)
    if default is text:
        if "kv_lora_rank" in fields and values["kv_lora_rank"]:  # latent attention, whose sizes depend on each other
            fields["num_key_value_heads"] = fields["num_attention_heads"]
            fields.pop("head_dim", None)
        fields |= _small_rope(default) | text_fields
    return type(default)(**fields)


def _layers_of_each_kind(lists):
    """Returns the numbers of a few layers, in order, among which every entry of these per-layer lists occurs."""
    if not lists:
        return list(range(_LAYERS))
    kept = {0, len(lists[0]) - 1}
    for entries in lists:
        kinds = list(dict.fromkeys(map(str, entries)))
        for kind in kinds if len(kinds) <= _LAYERS else ():
            places = [index for index, entry in enumerate(entries) if str(entry) == kind]
            kept |= {places[0], places[-1]}
    return sorted(kept)


def _small_rope(default):
    """Multi-axis positions divide a head's frequencies among the axes."""
    parameters = dict(getattr(default, "rope_parameters", None) or {})
    has_axes = any(part in default.model_type for part in ("_vl", "qwen3_5", "omni", "glm4v", "glm_ocr", "glm_image"))
    if "mrope_section" not in parameters and not has_axes:
        return {}
    pairs = int(_SMALL["head_dim"] * parameters.get("partial_rotary_factor", 1)) // 2
    return {"rope_parameters": {**parameters, "mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}}
