"""Mixtral: Mistral with a mixture of experts for each MLP."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import nn

from hotshoe.layers import Experts, ModelContext
from hotshoe_models.mistral import Mistral


class Mixtral(Mistral):
    """The Mixtral decoder."""

    names = replace(
        Mistral.names,
        renames={**Mistral.names.renames, "mlp": "block_sparse_moe", "gate_up_proj": ("w1", "w3"), "down_proj": "w2"},
        # transformers saves it under its name in memory when it leaves the experts stacked.
        convert=lambda name, shape: {name.replace(".mlp.", ".block_sparse_moe."): None},
    )
    example_config: ClassVar = {**Mistral.example_config, "model_type": "mixtral", "num_local_experts": 3}

    def mlp(self, config: Any, context: ModelContext, index: int) -> nn.Module:
        return Experts(
            context,
            config.hidden_size,
            config.intermediate_size,
            config.hidden_act,
            count=config.num_local_experts,
            chosen=config.num_experts_per_tok,
            renormalize=True,
        )
