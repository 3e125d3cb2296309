"""The architectures that GGUF files may have: for each, its config.json and its tensors' names in transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hotshoe.checkpoint.gguf.delta_net import check_delta_net, delta_net_sizes
from hotshoe.checkpoint.gguf.header import Metadata

Config = dict[str, Any]
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""Tensors that belong in the config."""
NEEDLESS_KEYS = {
    "attention.key_length",
    "attention.value_length",
    "attention.value_length_swa",
    "attention.head_count_kv",
    "attention.recurrent_layers",
    "classifier.output_labels",
    "embedding_length_per_layer_input",
    "expert_count",
    "expert_used_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "full_attention_interval",
    "rope.dimension_count_swa",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.section_order",
    "tensor_data_layout",
    "vocab_size",
}
"""Keys that a config can do without: the tensors' shapes say the same, or they do not bear on text."""
_DECODER_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


class Described(NamedTuple):
    """What a config is made from."""

    metadata: Metadata
    shapes: Mapping[str, tuple[int, ...]]
    read_values: Callable[[str], list[float]]

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise ValueError(f"it lacks the tensor {name}")
        return self.shapes[name]

    def rows(self, name: str) -> int:
        shape = self.shape(name)
        return shape[0] if len(shape) > 1 else 1


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp stores one family. Names are of modules, without `.weight` or `.bias`."""

    config: Callable[[Described], Config]
    in_layers: Mapping[str, str]
    """Names after `blk.N.`. `attn_qkv` is split into its three parts, unless it is listed."""
    outside: Mapping[str, str] = field(default_factory=lambda: _DECODER_ENDS)
    layers: str = "model.layers"
    interleaves_rotary: bool = False
    """Whether the features of a query or key head that rotate together are adjacent, and not half a head apart."""
    norms_include_one: bool = False
    """Whether the 1 that the model adds to its norms' weights has been added already."""
    has_delta_net: bool = False


def count_layers(metadata: Metadata) -> int:
    """Return the model's layers. Any after them predict further tokens, and are not used."""
    layers: int = metadata.count("{}.block_count") - metadata.get("{}.nextn_predict_layers", int, 0)
    if layers < 1:
        raise ValueError("its nextn_predict_layers leaves no other layers")
    return layers


def _sizes(model: Described, architecture: str, model_type: str) -> Config:
    metadata = model.metadata
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": model.rows("token_embd.weight"),
        "hidden_size": metadata.count("{}.embedding_length"),
        "intermediate_size": metadata.need("{}.feed_forward_length", int),
        "num_hidden_layers": count_layers(metadata),
        "num_attention_heads": metadata.count("{}.attention.head_count"),
        "max_position_embeddings": metadata.count("{}.context_length"),
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _decoder(model: Described, family: str, model_type: str, *, norm: str = "layer_norm_rms_epsilon") -> Config:
    metadata = model.metadata
    config = _sizes(model, f"{family}ForCausalLM", model_type)
    heads = config["num_attention_heads"]
    head_size = metadata.get("{}.attention.key_length", int) or config["hidden_size"] // heads
    rotated = metadata.get("{}.rope.dimension_count", int, head_size)
    config["head_dim"] = head_size
    config["num_key_value_heads"] = metadata.get("{}.attention.head_count_kv", int) or heads
    config["rms_norm_eps"] = metadata.need(f"{{}}.attention.{norm}", float)
    config["tie_word_embeddings"] = "output.weight" not in model.shapes
    config["rope_parameters"] = _rope(model, config["max_position_embeddings"])
    if rotated != head_size:
        if not model_type.startswith(("phi", "qwen3_5")):
            raise ValueError(f"it rotates {rotated} of a head's {head_size} features, which {family} does not")
        config["rope_parameters"]["partial_rotary_factor"] = rotated / head_size
    if not metadata.get("{}.attention.causal", bool, True):
        config["is_causal"] = False
    return config


def _rope(model: Described, positions: int) -> Config:
    metadata = model.metadata
    rope = {"rope_type": "default", "rope_theta": metadata.get("{}.rope.freq_base", float, 10000.0)}
    factor = metadata.get("{}.rope.scaling.factor", float) or metadata.get("{}.rope.scale_linear", float) or 1.0
    original = metadata.get("{}.rope.scaling.original_context_length", int) or positions
    kind = metadata.get("{}.rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"its RoPE scaling {kind!r} is not supported")
    divisors = [model.read_values(name) for name in ROPE_TENSORS if name in model.shapes]
    if divisors:  # one list serves every length, as in Llama 3
        return {
            **rope,
            "rope_type": "longrope",
            "long_factor": divisors[0],
            "short_factor": divisors[-1],
            "factor": positions / original,
            "attention_factor": metadata.get("{}.rope.scaling.attn_factor", float, 1.0),
            "original_max_position_embeddings": original,
        }
    if metadata.get("{}.rope.scaling.attn_factor", float, 1.0) != 1:
        raise ValueError(f"its RoPE scaling {kind!r} has an attn_factor, which is not supported")
    if kind == "yarn":
        return {
            **rope,
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": metadata.get("{}.rope.scaling.yarn_beta_fast", float, 32.0),
            "beta_slow": metadata.get("{}.rope.scaling.yarn_beta_slow", float, 1.0),
            "truncate": metadata.get("{}.rope.scaling.yarn_truncate", bool, metadata.architecture != "gpt-oss"),
        }
    if kind == "linear" and factor != 1:
        return {**rope, "rope_type": "linear", "factor": factor}
    return rope


def _experts(metadata: Metadata, count: str = "num_local_experts") -> Config:
    return {count: metadata.count("{}.expert_count"), "num_experts_per_tok": metadata.count("{}.expert_used_count")}


def _expert_width(model: Described) -> int:
    return model.shape("blk.0.ffn_down_exps.weight")[-1]  # early files do not state it


def _window(metadata: Metadata) -> Config:
    return {"sliding_window": metadata.get("{}.attention.sliding_window", int) or None}


def _llama(model: Described) -> Config:
    biases = {"attention_bias": "blk.0.attn_q.bias" in model.shapes, "mlp_bias": "blk.0.ffn_up.bias" in model.shapes}
    return {**_decoder(model, "Llama", "llama"), **biases}


def _mixtral(model: Described) -> Config:
    return {**_decoder(model, "Mixtral", "mixtral"), **_experts(model.metadata), "sliding_window": None}


def _mistral3(model: Described) -> Config:
    metadata = model.metadata
    beta = metadata.get("{}.attention.temperature_scale", float)
    config = _decoder(model, "Ministral3", "ministral3") if beta else _llama(model)
    rope = config["rope_parameters"]
    if beta:
        original = metadata.count("{}.rope.scaling.original_context_length")
        rope.update(llama_4_scaling_beta=beta, original_max_position_embeddings=original)
    if multiplier := metadata.get("{}.rope.scaling.yarn_log_multiplier", float):
        rope.update(mscale=1.0, mscale_all_dim=multiplier)
    return config


def _qwen_moe(model: Described, family: str, model_type: str) -> Config:
    return {
        **_decoder(model, family, model_type),
        **_experts(model.metadata, "num_experts"),
        "moe_intermediate_size": _expert_width(model),
    }


def _qwen2_moe(model: Described) -> Config:
    shared = {"shared_expert_intermediate_size": model.rows("blk.0.ffn_up_shexp.weight")}
    return {**_qwen_moe(model, "Qwen2Moe", "qwen2_moe"), **shared, "norm_topk_prob": False}


def _qwen3_5(model: Described) -> Config:
    return _with_delta_net(model, _decoder(model, "Qwen3_5", "qwen3_5_text"))


def _qwen3_5_moe(model: Described) -> Config:
    shared = model.rows("blk.0.ffn_up_shexp.weight")
    model = model._replace(metadata=model.metadata.replacing({"{}.feed_forward_length": shared}))
    config = _qwen_moe(model, "Qwen3_5Moe", "qwen3_5_moe_text")
    config["shared_expert_intermediate_size"] = config.pop("intermediate_size")
    return _with_delta_net(model, config)


def _with_delta_net(model: Described, config: Config) -> Config:
    is_recurrent = [f"blk.{layer}.ssm_a" in model.shapes for layer in range(config["num_hidden_layers"])]
    config["layer_types"] = ["linear_attention" if each else "full_attention" for each in is_recurrent]
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    for name, shape in model.shapes.items():  # the model is tried at these sizes before its tensors are matched
        check_delta_net(model.metadata, name, shape)
    if not any(name.endswith("ssm_conv1d.weight") for name in model.shapes):
        raise ValueError("it lacks the tensor ssm_conv1d.weight")
    return {**config, **delta_net_sizes(model.metadata)}


def _later_gemma(model: Described, family: str, model_type: str, layers_of_27b: int) -> Config:
    config = {**_decoder(model, family, model_type), **_window(model.metadata)}
    # The file does not say by what queries are scaled. It is the head size in all but the 27B models.
    config["query_pre_attn_scalar"] = config["head_dim"]
    if config["num_hidden_layers"] == layers_of_27b:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    config["attn_logit_softcapping"] = model.metadata.get("{}.attn_logit_softcapping", float) or None
    config["final_logit_softcapping"] = model.metadata.get("{}.final_logit_softcapping", float) or None
    return config


def _gemma2(model: Described) -> Config:
    config = _later_gemma(model, "Gemma2", "gemma2", 46)
    return {**config, "sliding_window": config["sliding_window"] or 4096}


def _gemma3(model: Described) -> Config:
    config = _later_gemma(model, "Gemma3", "gemma3_text", 62)
    period = model.metadata.get("{}.attention.sliding_window_pattern", int) or 6
    if not config["sliding_window"]:
        period = 1
    layers = range(1, config["num_hidden_layers"] + 1)
    config["layer_types"] = ["sliding_attention" if layer % period else "full_attention" for layer in layers]
    local = {"rope_type": "default", "rope_theta": model.metadata.get("{}.rope.freq_base_swa", float, 10000.0)}
    config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return config


def _gemma4(model: Described) -> Config:
    metadata = model.metadata
    slides = metadata.per_layer("{}.attention.sliding_window_pattern", bool)
    if all(slides) or not any(slides):
        raise ValueError("its sliding_window_pattern should have layers of both kinds")
    first_full = slides.index(False)
    widths = metadata.per_layer("{}.feed_forward_length", int)
    key_heads = metadata.per_layer("{}.attention.head_count_kv", int)
    usual = {"{}.feed_forward_length": widths[0], "{}.attention.head_count_kv": key_heads[slides.index(True)]}
    config = _decoder(model._replace(metadata=metadata.replacing(usual)), "Gemma4", "gemma4_text")
    # The features that full layers do not rotate have their frequencies divided by 1e30.
    divisors = config["rope_parameters"].get("long_factor", ())
    rotated = divisors.count(1)
    if 2 * len(divisors) != config["head_dim"] or not rotated or any(divisor < 1e20 for divisor in divisors[rotated:]):
        raise ValueError("its rope_freqs.weight should say which features of a head are rotated")
    full = {"rope_type": "proportional", "partial_rotary_factor": rotated / len(divisors)}
    config["rope_parameters"] = {
        "full_attention": {**full, "rope_theta": config["rope_parameters"]["rope_theta"]},
        "sliding_attention": {"rope_type": "default", "rope_theta": metadata.get("{}.rope.freq_base_swa", float, 1e4)},
    }
    if metadata.get("{}.expert_count", int):
        config["enable_moe_block"] = True
        config["num_experts"] = metadata.count("{}.expert_count")
        config["top_k_experts"] = metadata.count("{}.expert_used_count")
        config["moe_intermediate_size"] = _expert_width(model)
    return {
        **config,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": metadata.count("{}.attention.sliding_window"),
        "head_dim": metadata.count("{}.attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": key_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in model.shapes,
        "num_kv_shared_layers": metadata.get("{}.attention.shared_kv_layers", int, 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": model.shapes.get("per_layer_proj_norm.weight", (0,))[0],
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": metadata.get("{}.final_logit_softcapping", float) or None,
    }


def _phi2(model: Described) -> Config:
    config = _decoder(model, "Phi", "phi", norm="layer_norm_epsilon")
    config["layer_norm_eps"] = config.pop("rms_norm_eps")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config


def _phi3(model: Described, family: str = "Phi3", model_type: str = "phi3") -> Config:
    config = {**_decoder(model, family, model_type), **_window(model.metadata)}
    original = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    return {**config, "original_max_position_embeddings": original}


def _phi_moe(model: Described) -> Config:
    config = {**_phi3(model, "Phimoe", "phimoe"), **_experts(model.metadata)}
    rope = config["rope_parameters"]
    if "attention_factor" in rope:
        rope.update(short_mscale=rope["attention_factor"], long_mscale=rope["attention_factor"])
    biases = {"attention_bias": "blk.0.attn_q.bias" in model.shapes, "lm_head_bias": "output.bias" in model.shapes}
    return {**config, **biases}


def _gpt_oss(model: Described) -> Config:
    config = {**_decoder(model, "GptOss", "gpt_oss"), **_experts(model.metadata), **_window(model.metadata)}
    return {**config, "intermediate_size": _expert_width(model)}


def _bert(model: Described) -> Config:
    if model.metadata.get("{}.attention.causal", bool):
        raise ValueError("it is a BERT with causal attention, which is not supported")
    return {
        **_sizes(model, "BertModel", "bert"),
        "layer_norm_eps": model.metadata.need("{}.attention.layer_norm_epsilon", float),
        "type_vocab_size": model.rows("token_types.weight"),
        "max_position_embeddings": model.rows("position_embd.weight"),
    }


_LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GEMMA = {
    **_LLAMA,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
    **_GEMMA,
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("gate_up", "gate", "up", "down")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_GEMMA4_ENDS = {
    **_DECODER_ENDS,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PHI2 = {**_LLAMA, "attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_PHI3 = {**_LLAMA, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_BERT = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_BERT_ENDS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}


def _mixture(path: str, router: str = "gate") -> dict[str, str]:
    stacks = {f"ffn_{part}_exps": f"{path}.experts.{part}_proj" for part in ("gate_up", "gate", "up", "down")}
    return {**_LLAMA, **stacks, "ffn_gate_inp": f"{path}.{router}"}


_QWEN2_MOE = {
    **_mixture("mlp"),
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN3_5 = {**_QWEN2_MOE, "post_attention_norm": "post_attention_layernorm"}
_GPT_OSS = {
    **_mixture("mlp", "router"),
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
}
_MIXTRAL = Architecture(_mixtral, _mixture("block_sparse_moe"), interleaves_rotary=True)
_QWEN3_5_MOE = Architecture(_qwen3_5_moe, _QWEN3_5, norms_include_one=True, has_delta_net=True)
ARCHITECTURES = {
    "llama": Architecture(_llama, _LLAMA, interleaves_rotary=True),
    "mistral3": Architecture(_mistral3, _LLAMA, interleaves_rotary=True),
    "qwen2": Architecture(lambda model: _decoder(model, "Qwen2", "qwen2"), _LLAMA),
    "qwen2moe": Architecture(_qwen2_moe, _QWEN2_MOE),
    "qwen3": Architecture(lambda model: _decoder(model, "Qwen3", "qwen3"), _LLAMA),
    "qwen3moe": Architecture(
        lambda model: {**_qwen_moe(model, "Qwen3Moe", "qwen3_moe"), "norm_topk_prob": True}, _mixture("mlp")
    ),
    "qwen3next": _QWEN3_5_MOE,
    "qwen35": Architecture(_qwen3_5, _QWEN3_5, norms_include_one=True, has_delta_net=True),
    "qwen35moe": _QWEN3_5_MOE,
    "gemma": Architecture(lambda model: _decoder(model, "Gemma", "gemma"), _LLAMA, norms_include_one=True),
    "gemma2": Architecture(_gemma2, _GEMMA, norms_include_one=True),
    "gemma3": Architecture(_gemma3, _GEMMA, norms_include_one=True),
    "gemma4": Architecture(_gemma4, _GEMMA4, _GEMMA4_ENDS),
    "phi2": Architecture(_phi2, _PHI2, {**_DECODER_ENDS, "output_norm": "model.final_layernorm"}),
    "phi3": Architecture(_phi3, _PHI3),
    "phimoe": Architecture(_phi_moe, _mixture("block_sparse_moe")),
    "gpt-oss": Architecture(_gpt_oss, _GPT_OSS),
    "bert": Architecture(_bert, _BERT, _BERT_ENDS, "encoder.layer"),
}


def find_architecture(metadata: Metadata) -> Architecture:
    name = metadata.architecture
    if name not in ARCHITECTURES:
        raise ValueError(
            f"GGUF files of the architecture {name!r:.60} are not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    if name == "llama" and metadata.get("{}.expert_count", int):
        return _MIXTRAL
    return ARCHITECTURES[name]
