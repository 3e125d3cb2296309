"""DeepSeek V2 and V3, and GLM-4.7-Flash: Llama's blocks, with latent attention and with shared and routed experts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hotshoe.layers import (
    GatedMLP,
    LatentAttention,
    Linear,
    ModelContext,
    RMSNorm,
    RoutedExperts,
    Router,
    WeightSpec,
    activation_kind,
)
from hotshoe.plugin import AttentionInputs, AttentionSpec, ExpertsSpec, ModelLoadError, RoutingSpec
from hotshoe_models.llama import Llama, Rotate

_LATENT_NORM_EPS = 1e-6  # whatever the config says of the other norms


def _attention_scale(config: Any) -> float:
    """Return the scale of scores, which these models raise when they stretch their context."""
    scale: float = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return scale


class DeepseekAttention(nn.Module):
    """Latent attention. Queries too go through a narrow vector, if the config has a `q_lora_rank`."""

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        heads = config.num_attention_heads
        bias = config.attention_bias
        self.ops = context.ops
        self.query_sizes = [config.qk_nope_head_dim, config.qk_rope_head_dim]
        self.key_sizes = [config.kv_lora_rank, config.qk_rope_head_dim]
        self.interleaved = getattr(config, "rope_interleave", True)
        self.compresses_queries = config.q_lora_rank is not None
        spec = AttentionSpec(heads=heads, kv_heads=1, head_size=sum(self.query_sizes), scale=_attention_scale(config))
        if self.compresses_queries:
            self.q_a_proj = Linear(context, hidden_size, config.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(context, config.q_lora_rank, _LATENT_NORM_EPS)
            self.q_b_proj = Linear(context, config.q_lora_rank, heads * spec.head_size, bias=False, split="outputs")
        else:
            self.q_proj = Linear(context, hidden_size, heads * spec.head_size, bias=False, split="outputs")
        self.kv_a_proj_with_mqa = Linear(context, hidden_size, sum(self.key_sizes), bias=bias)
        self.kv_a_layernorm = RMSNorm(context, config.kv_lora_rank, _LATENT_NORM_EPS)
        self.kv_b_proj = LatentAttention(
            context,
            spec,
            latent_size=config.kv_lora_rank,
            rotary_size=config.qk_rope_head_dim,
            value_size=config.v_head_dim,
        )
        self.o_proj = Linear(context, heads * config.v_head_dim, hidden_size, bias=bias, split="inputs")

    def forward(self, hidden: Tensor, rotate: Rotate, inputs: AttentionInputs) -> Tensor:
        if self.compresses_queries:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))
        else:
            queries = self.q_proj(hidden)
        query, query_to_rotate = queries.unflatten(1, (-1, sum(self.query_sizes))).split(self.query_sizes, dim=-1)
        latent, key_to_rotate = self.kv_a_proj_with_mqa(hidden).split(self.key_sizes, dim=-1)
        rotated_query, rotated_key = rotate(self._in_halves(query_to_rotate), self._in_halves(key_to_rotate[:, None]))
        mixed = self.kv_b_proj(query, rotated_query, self.kv_a_layernorm(latent), rotated_key, inputs)
        result: Tensor = self.o_proj(mixed)
        return result

    def _in_halves(self, x: Tensor) -> Tensor:
        """Put the first feature of each rotating pair in the first half, where `rotate` expects it."""
        firsts, seconds = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, dim=-1)
        return self.ops.concat(firsts, seconds)


class BiasedRouter(Router):
    """A router with a bias that evens out how often experts are chosen, and leaves their shares alone."""

    def weight_specs(self) -> Sequence[WeightSpec]:
        # Its values differ by less than 16 bits can tell.
        return (*super().weight_specs(), WeightSpec("e_score_correction_bias", (self.outputs,), dtype=torch.float32))


class DeepseekMoe(nn.Module):
    """Routed experts, beside shared ones that every token goes to."""

    def __init__(self, config: Any, context: ModelContext, routing: RoutingSpec) -> None:
        super().__init__()
        size = config.hidden_size
        inner_size = config.moe_intermediate_size
        count = config.n_routed_experts
        group = count // routing.groups
        if count % routing.groups or routing.group_rank_by > group or routing.chosen > group * routing.chosen_groups:
            raise ModelLoadError(
                f"n_group={routing.groups} and topk_group={routing.chosen_groups} do not suit {count} experts"
            )
        self.ops = context.ops
        self.routing = routing
        router = BiasedRouter if routing.scoring == "sigmoid" else Router
        self.gate = router(context, size, count, bias=False)
        kind = activation_kind(config.hidden_act)
        spec = ExpertsSpec(count=count, chosen=routing.chosen, size=size, inner_size=inner_size, activation=kind)
        self.experts = RoutedExperts(context, spec)
        self.shared_experts = GatedMLP(
            context, size, inner_size * config.n_shared_experts, config.hidden_act, bias=False
        )

    def forward(self, x: Tensor) -> Tensor:
        routed = self.ops.route(self.gate(x), self.routing, getattr(self.gate, "e_score_correction_bias", None))
        return self.ops.add(self.experts(x, *routed), self.shared_experts(x))


class DeepseekV3(Llama):
    """The DeepSeek V3 decoder, which R1 and GLM-4.7-Flash share."""

    example_config: ClassVar = {
        **Llama.example_config,
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        # Checkpoints carry layers for drafting tokens after the last, whose number not every config states.
        depth = config.num_hidden_layers
        drafts = range(depth, depth + (getattr(config, "num_nextn_predict_layers", None) or 1))
        ignored = (*self.names.ignored, *(f"layers.{index}.*" for index in drafts))
        self.names = replace(self.names, ignored=ignored)  # type: ignore[misc]

    def attention(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        return DeepseekAttention(config, context)

    def mlp(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        kinds = getattr(config, "mlp_layer_types", None)
        is_dense = kinds[index] != "sparse" if kinds else index < config.first_k_dense_replace
        if is_dense:
            return super().mlp(config, context, index)
        routing = RoutingSpec(
            chosen=config.num_experts_per_tok,
            renormalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
        )
        return DeepseekMoe(config, context, self.with_method(routing, config))

    def with_method(self, routing: RoutingSpec, config: Any) -> RoutingSpec:
        """Add how this family scores and groups its experts."""
        return replace(
            routing, scoring="sigmoid", groups=config.n_group, chosen_groups=config.topk_group, group_rank_by=2
        )


class DeepseekV2(DeepseekV3):
    """The DeepSeek V2 decoder, which routes by softmax."""

    example_config: ClassVar = {**DeepseekV3.example_config, "model_type": "deepseek_v2", "q_lora_rank": None}

    def with_method(self, routing: RoutingSpec, config: Any) -> RoutingSpec:
        if config.topk_method == "greedy":
            return routing
        if config.topk_method == "group_limited_greedy":
            return replace(routing, groups=config.n_group, chosen_groups=config.topk_group)
        raise ModelLoadError(f"the topk_method {config.topk_method!r} is not supported")
