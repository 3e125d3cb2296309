"""Tiny random models as GGUF files, by the conventions of llama.cpp's converter and with its library's tensor names.

tests/checkpoint/gguf/record.py has llama.cpp run each, which shows that it reads them as transformers' models.
"""

import itertools
import math
import re
import string
import zlib

import gguf
import numpy as np
import torch
import transformers

from hotshoe import LLM
from tests.support.checkpoints import CHAT_TEMPLATE, WORDS
from tests.support.reference import greedy

PROMPT = "the cat sat on the mat and the dog ran to it in a minute"
_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
_QWEN_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_YARN = dict(rope_type="yarn", rope_theta=500.0, factor=4.0, original_max_position_embeddings=64)
_LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
_LONGROPE = dict(
    rope_type="longrope",
    rope_theta=500.0,
    short_factor=[1 + i / 4 for i in range(6)],
    long_factor=[1 + i / 4 for i in range(6)],
    partial_rotary_factor=0.75,
    original_max_position_embeddings=64,
)
_GEMMA3_ROPE = dict(
    full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e6),
    sliding_attention=dict(rope_type="default", rope_theta=1e4),
)
_GEMMA = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=6)
_DELTA_NET = dict(
    head_dim=32,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
_DELTA_NET_MOE = dict(_DELTA_NET, **_QWEN_EXPERTS, shared_expert_intermediate_size=96)
_GEMMA4 = dict(head_dim=16, global_head_dim=32, sliding_window=6, final_logit_softcapping=4.0)
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_BOTH_KINDS = ["sliding_attention", "full_attention"]
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# The architecture in GGUF, the type in transformers, and what its config has beyond the usual.
FAMILIES = {
    "llama": ("llama", "llama", dict(attention_bias=True)),
    "llama3": ("llama", "llama", dict(rope_parameters=_LLAMA3, tie_word_embeddings=True)),
    "mixtral": ("llama", "mixtral", _EXPERTS),
    "ministral3": (
        "mistral3",
        "ministral3",
        dict(
            head_dim=16,
            rope_parameters={
                **_YARN,
                "original_max_position_embeddings": 8,
                "factor": 32.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        ),
    ),
    "qwen2": ("qwen2", "qwen2", dict(rope_parameters=_YARN)),
    "qwen2moe": ("qwen2moe", "qwen2_moe", dict(_QWEN_EXPERTS, shared_expert_intermediate_size=96)),
    "qwen3": ("qwen3", "qwen3", dict(head_dim=32)),
    "qwen3moe": ("qwen3moe", "qwen3_moe", dict(_QWEN_EXPERTS, head_dim=32, norm_topk_prob=True)),
    "qwen3next": ("qwen3next", "qwen3_next", _DELTA_NET_MOE),
    "qwen35": ("qwen35", "qwen3_5_text", _DELTA_NET),
    "qwen35moe": ("qwen35moe", "qwen3_5_moe_text", _DELTA_NET_MOE),
    "gemma": ("gemma", "gemma", dict(head_dim=32)),
    "gemma2": ("gemma2", "gemma2", dict(_GEMMA, attn_logit_softcapping=3.0, final_logit_softcapping=4.0)),
    "gemma3": ("gemma3", "gemma3_text", dict(_GEMMA, num_hidden_layers=6, rope_parameters=_GEMMA3_ROPE)),
    "gemma4": (
        "gemma4",
        "gemma4_text",
        dict(
            _GEMMA4,
            num_hidden_layers=4,
            layer_types=_BOTH_KINDS * 2,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=32,
        ),
    ),
    "gemma4moe": (
        "gemma4",
        "gemma4_text",
        dict(
            _GEMMA4,
            layer_types=_BOTH_KINDS,
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=32,
        ),
    ),
    "phi2": ("phi2", "phi", dict(num_key_value_heads=4, intermediate_size=256)),
    "phi3": ("phi3", "phi3", dict(rope_parameters=_LONGROPE, original_max_position_embeddings=64)),
    "phimoe": ("phimoe", "phimoe", dict(_EXPERTS, attention_bias=True, lm_head_bias=True)),
    "gpt-oss": (
        "gpt-oss",
        "gpt_oss",
        dict(
            _EXPERTS, head_dim=16, intermediate_size=64, sliding_window=6, rope_parameters={**_YARN, "truncate": False}
        ),
    ),
    "bert": ("bert", "bert", {}),
}


def load(path, **options):
    settings = dict(dtype="float32", max_logprobs=-1, enforce_eager=True, additional_config={"threads": 1})
    return LLM(path, **{**settings, **options})


def next_logprobs(llm):
    (result,) = llm.generate(PROMPT, greedy(1, logprobs=-1))
    (row,) = result.outputs[0].logprobs
    return result.prompt_token_ids, torch.tensor([row[token].logprob for token in range(len(row))])


def tiny_model(family, **fields):
    """Its weights depend on their names alone, so that they are the same with any torch."""
    _, model_type, own = FAMILIES[family]
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, max_position_embeddings=256)
    heads = dict(num_attention_heads=4, num_key_value_heads=2)
    ids = dict(vocab_size=len(_vocabulary(family)[0]), bos_token_id=1, eos_token_id=2, pad_token_id=None)
    if model_type == "gemma4_text":
        ids["vocab_size_per_layer_input"] = ids["vocab_size"]
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **heads, **ids, **own, **fields})
    kind = transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in _weights(model):
            values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(parameter.shape)
            adds_one = model_type.startswith(("gemma", "qwen3_5", "qwen3_next")) and model_type != "gemma4_text"
            is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
            is_scale = is_scale and (not adds_one or "linear_attn" in name)
            parameter.copy_(torch.from_numpy(values * 1.2 / math.sqrt(config.hidden_size) + is_scale))
    return model


def _weights(model):
    yield from model.named_parameters()
    yield from ((name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar"))


def write_gguf(path, family, model=None, *, quantise=None, metadata=None, fused=False):
    """`quantise` is a type for the matrices. `metadata` replaces keys, or with None drops them.

    `fused` joins the projections that the converter may.
    """
    model = model or tiny_model(family)
    architecture = FAMILIES[family][0]
    values = {**_settings(architecture, model.config), **tokenizer_metadata(family), **(metadata or {})}
    tensors = dict(_tensors(architecture, model))
    for whole, parts in _FUSED.items() if fused else ():
        for layer, suffix in itertools.product(range(model.config.num_hidden_layers), ("weight", "bias")):
            names = [f"blk.{layer}.{part}.{suffix}" for part in parts]
            if all(name in tensors for name in names):
                tensors[f"blk.{layer}.{whole}.{suffix}"] = np.concatenate([tensors.pop(name) for name in names])
    return write_raw(path, values.pop("general.architecture", architecture), values, tensors, quantise)


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        key = key.format(writer.arch)
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write_raw(path, architecture, metadata, tensors, quantise=None):
    writer = gguf.GGUFWriter(path, architecture)
    add_metadata(writer, metadata)
    for name, tensor in tensors.items():
        values = np.ascontiguousarray(tensor)
        if quantise and values.ndim > 1 and name.endswith("weight") and not re.search("gate_inp|types|conv1d", name):
            writer.add_tensor(name, gguf.quants.quantize(values, quantise), raw_dtype=quantise)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def decoded_twin(paths, target):
    """Write the same model in float32, as the `gguf` library decodes it."""
    readers = [gguf.GGUFReader(path) for path in paths]
    fields = {
        key: field.contents() for key, field in readers[0].fields.items() if not key.startswith(("GGUF.", "split."))
    }
    tensors = {
        each.name: gguf.quants.dequantize(each.data, each.tensor_type) for reader in readers for each in reader.tensors
    }
    return write_raw(target, fields.pop("general.architecture"), fields, tensors)


def _settings(architecture, config):
    if architecture == "gemma4":
        return _gemma4_settings(config)

    def field(*names):
        return next((getattr(config, name) for name in names if hasattr(config, name)), None)

    values = {
        "{}.context_length": config.max_position_embeddings,
        "{}.embedding_length": config.hidden_size,
        "{}.feed_forward_length": field("intermediate_size"),
        "{}.block_count": config.num_hidden_layers,
        "{}.attention.head_count": config.num_attention_heads,
        "{}.attention.layer_norm_epsilon": field("layer_norm_eps"),
    }
    if architecture == "bert":
        return {**values, "{}.attention.causal": False, "{}.pooling_type": 1}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_size = field("head_dim") or config.hidden_size // config.num_attention_heads
    values |= {
        "{}.attention.head_count_kv": config.num_key_value_heads,
        "{}.attention.layer_norm_rms_epsilon": field("rms_norm_eps"),
        "{}.attention.key_length": head_size,
        "{}.attention.value_length": head_size,
        "{}.attention.sliding_window": field("sliding_window") or None,
        "{}.attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "{}.attn_logit_softcapping": field("attn_logit_softcapping"),
        "{}.final_logit_softcapping": field("final_logit_softcapping"),
        "{}.expert_count": field("num_local_experts", "num_experts"),
        "{}.expert_used_count": field("num_experts_per_tok"),
        "{}.expert_feed_forward_length": 64 if architecture == "gpt-oss" else field("moe_intermediate_size"),
        "{}.expert_shared_feed_forward_length": field("shared_expert_intermediate_size"),
        "{}.rope.freq_base": float(rope["rope_theta"]),
        "{}.rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
    }
    if hasattr(config, "linear_key_head_dim"):
        values |= {
            "{}.ssm.conv_kernel": config.linear_conv_kernel_dim,
            "{}.ssm.state_size": config.linear_key_head_dim,
            "{}.ssm.group_count": config.linear_num_key_heads,
            "{}.ssm.time_step_rank": config.linear_num_value_heads,
            "{}.ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "{}.full_attention_interval": 2,
            "{}.rope.dimension_sections": None if architecture == "qwen3next" else [2, 1, 1, 0],
        }
    if rope["rope_type"] in ("linear", "yarn"):
        values["{}.rope.scaling.type"] = rope["rope_type"]
        values["{}.rope.scaling.factor"] = rope["factor"]
        values["{}.rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
    if rope["rope_type"] in ("yarn", "longrope"):
        values["{}.rope.scaling.original_context_length"] = original = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        stretch = math.log(config.max_position_embeddings / original)
        values["{}.rope.scaling.attn_factor"] = math.sqrt(1 + stretch / math.log(original))
    return values


def _gemma4_settings(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    sliding, full = layers[:2]
    first_shared = len(layers) - config.num_kv_shared_layers
    return {
        "{}.context_length": config.max_position_embeddings,
        "{}.embedding_length": config.hidden_size,
        "{}.embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "{}.feed_forward_length": [config.intermediate_size * (1 + (i >= first_shared)) for i in range(len(layers))],
        "{}.block_count": len(layers),
        "{}.attention.head_count": config.num_attention_heads,
        "{}.attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "{}.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "{}.attention.sliding_window": config.sliding_window,
        "{}.attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "{}.attention.shared_kv_layers": config.num_kv_shared_layers,
        **{f"{{}}.{key}": full.head_dim for key in _HEAD_SIZES},
        **{f"{{}}.{key}_swa": sliding.head_dim for key in _HEAD_SIZES},
        "{}.rope.freq_base": config.rope_parameters["full_attention"]["rope_theta"],
        "{}.rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        "{}.final_logit_softcapping": config.final_logit_softcapping,
        "{}.expert_count": config.num_experts,
        "{}.expert_used_count": config.top_k_experts,
        "{}.expert_feed_forward_length": config.moe_intermediate_size,
    }


def _tensors(architecture, model):
    config = model.config
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in _weights(model):
        tensor = tensor.detach()
        if name.startswith("pooler."):
            continue
        if architecture in ("llama", "mistral3") and ("q_proj" in name or "k_proj" in name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        if (
            architecture in ("gemma", "gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")
            and "linear_attn" not in name
            and name.endswith("norm.weight")
        ):
            tensor = tensor + 1
        parts = {name: tensor}
        if "linear_attn" in name:
            parts = _delta_net_tensors(name, tensor, config)
        elif name.endswith(("router.scale", "per_expert_scale")):
            module = "ffn_gate_inp" if name.endswith("router.scale") else "ffn_down_exps"
            yield f"blk.{name.split('.')[2]}.{module}.scale", tensor.numpy()
            continue
        elif ".experts." in name and architecture == "gemma4":
            parts = {f"{name}.weight": tensor}
        elif ".experts." in name:
            parts = _expert_stacks(name, tensor, is_gpt_oss=architecture == "gpt-oss")
        for part, values in parts.items():
            part += ".weight" * part.endswith(("sinks", "layer_scalar"))
            yield names.get_name(part, (".weight", ".bias")), values.numpy()
    rope = getattr(config, "rope_parameters", None) or {}
    if architecture == "gemma4":
        pairs = config.per_layer_config[1].head_dim // 2
        yield "rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
    if rope.get("rope_type") == "llama3":
        frequencies = model.model.rotary_emb.inv_freq
        plain = rope["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
        yield "rope_freqs.weight", (plain / frequencies).numpy()
    if rope.get("rope_type") == "longrope":
        for length in ("long", "short"):
            yield f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32)


def _delta_net_tensors(name, tensor, config):
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    name = name.replace("dt_bias", "dt_proj.bias")
    if name.endswith("A_log"):
        tensor = -tensor.exp()
    if "conv1d" in name:
        tensor = tensor[:, 0]
    if "in_proj_qkvz" in name:
        parts = tensor.unflatten(0, (key_heads, -1)).split(
            [size // key_heads for size in (keys, keys, values, values)], 1
        )
        *qkv, gate = (part.flatten(0, 1) for part in parts)
        return {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): gate}
    if config.model_type == "qwen3_next" or "norm" in name:
        return {name: tensor}

    def dealt_out(rows):
        return rows.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if "out_proj" in name:
        return {name: dealt_out(tensor.T).T}
    first = 2 * keys if "in_proj_qkv" in name or "conv1d" in name else 0
    return {name: torch.cat((tensor[:first], dealt_out(tensor[first:])))}


def _expert_stacks(name, tensor, *, is_gpt_oss):
    suffix = ".bias" if name.endswith("_bias") else ".weight"
    name = name.removesuffix("_bias") + suffix
    if is_gpt_oss and tensor.ndim == 3:
        tensor = tensor.mT
    if "gate_up" not in name:
        return {name: tensor}
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if is_gpt_oss else tensor.chunk(2, dim=1)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _vocabulary(family):
    """Return the tokens and their types."""
    control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    if family == "bert":
        pieces = [*dict.fromkeys(f"▁{word}" for word in [*WORDS, *string.ascii_lowercase]), *string.ascii_lowercase]
        return ["[PAD]", "[CLS]", "[SEP]", "[UNK]", *pieces], [control] * 4 + [normal] * len(pieces)
    starts = dict.fromkeys(f"▁{word}"[:end] for word in WORDS for end in range(1, len(word) + 2))
    pieces = [*string.ascii_lowercase, *starts, "at", "in", "ing"]
    tokens = ["<unk>", "<s>", "</s>", "<|endoftext|>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return tokens, [gguf.TokenType.UNKNOWN, *[control] * 3, *[gguf.TokenType.BYTE] * 256, *[normal] * len(pieces)]


def tokenizer_metadata(family):
    tokens, types = _vocabulary(family)
    values = {"tokens": tokens, "token_type": list(map(int, types)), "bos_token_id": 1, "eos_token_id": 2}
    if family == "bert":
        values |= {"model": "bert", "unknown_token_id": 3, "seperator_token_id": 2, "padding_token_id": 0}
        values |= {"token_type_count": 2, "mask_token_id": 0}
    else:
        scores = [-float(zlib.crc32(token.encode()) % 1000) for token in tokens]
        values |= {"model": "llama", "unknown_token_id": 0, "scores": scores}
    return {"tokenizer.chat_template": CHAT_TEMPLATE, **{f"tokenizer.ggml.{key}": each for key, each in values.items()}}
