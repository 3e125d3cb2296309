"""A transformers model with no weights, whose matrices and attention are left to others."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

OURS = "hotshoe"
"""The name of our attention function, and of the child that does a transformers module's work for it."""


class Skeleton:
    """A transformers model built on the meta device, whose modules can hand their work to our layers."""

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype, attention: str = OURS) -> None:
        self._device = device
        self._dtype = dtype
        with torch.device("meta"):
            self.whole: Any = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32, trust_remote_code=False
            ).eval()
        self.body: nn.Module = self.whole.base_model
        self.words: nn.Embedding = self.whole.get_input_embeddings()
        self.output_projection: nn.Module = self.whole.get_output_embeddings()
        modules = list(self.whole.modules())
        self.embeddings = [module for module in modules if isinstance(module, nn.Embedding)]
        self.linears = [module for module in modules if isinstance(module, nn.Linear)]
        self._compute_constants()
        for module in modules:
            # A rotary module would otherwise change its frequencies with the longest sequence of each step.
            kinds = getattr(module, "rope_type", None)
            if kinds:
                module.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"

    def _compute_constants(self) -> None:
        """Fill the buffers that no checkpoint holds, such as rotary frequencies."""
        stored = self.whole.state_dict().keys()
        constants = [name.rpartition(".") for name, _ in self.whole.named_buffers() if name not in stored]
        places = [(self.whole.get_submodule(path), name) for path, _, name in constants]
        for owner, name in places:
            buffer = owner.get_buffer(name)
            unset = torch.nan if buffer.is_floating_point() else 0
            setattr(owner, name, torch.full_like(buffer, unset, device="cpu"))
        self.whole.initialize_weights()
        for owner, name in places:
            setattr(owner, name, owner.get_buffer(name).to(self._device))

    def delegate(self, module: nn.Module, layer: nn.Module, *, keep_bias: bool = False) -> None:
        """Have `layer` do a linear or embedding module's product. What a subclass does around it stays."""
        delegator = _DelegatingLinear if isinstance(module, nn.Linear) else _DelegatingEmbedding
        kind: type = type(module)
        module.__class__ = _beneath(kind, delegator)
        module.add_module(OURS, layer)
        del module.weight
        # Models ask a weight for its type and device. One that asks for its values fails the probe.
        module.weight = torch.empty(0, dtype=self._dtype, device=self._device)
        if isinstance(module, nn.Linear) and not keep_bias:
            module.register_parameter("bias", None)

    def other_weights(self) -> dict[nn.Module, dict[str, tuple[int, ...]]]:
        """Return the shapes of the checkpoint's tensors that nothing has been delegated for, by module and name."""
        found: dict[nn.Module, dict[str, tuple[int, ...]]] = {}
        for key, tensor in self.whole.state_dict().items():
            path, _, name = key.rpartition(".")
            found.setdefault(self.whole.get_submodule(path), {})[name] = tuple(tensor.shape)
        return found

    def detach_head(self, output_type: type) -> Any:
        """Return the model without its body, so that it maps hidden states, as `inputs_embeds`, to logits."""
        setattr(self.whole, self.whole.base_model_prefix, _NoBody(output_type))
        return self.whole

    @staticmethod
    def run(model: nn.Module, token_ids: Tensor, positions: Tensor) -> Any:
        """Pass all the tokens as one row. Only attention knows where one sequence ends and the next begins."""
        return model(input_ids=token_ids[None], position_ids=positions.long()[None], use_cache=False, return_dict=True)


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
    return getattr(module, OURS)(query, key, value).view(1, *query.shape), None


AttentionInterface.register(OURS, _attention)


class _DelegatingLinear(nn.Linear):
    """A linear module whose product is done by one of our layers."""

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = getattr(self, OURS)(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        return result if self.bias is None else result + self.bias


class _DelegatingEmbedding(nn.Embedding):
    """An embedding whose lookup is done by one of our layers."""

    def forward(self, ids: Tensor) -> Tensor:
        result: Tensor = getattr(self, OURS)(ids.flatten().int()).view(*ids.shape, -1)
        return result


@cache
def _beneath(kind: type, delegator: type) -> type:
    """Return `kind`, with its `super().forward` leading to the delegator's."""
    return delegator if issubclass(delegator, kind) else type(kind.__name__, (kind, delegator), {})


class _NoBody(nn.Module):
    """Stands in for a model's body, and passes hidden states straight on to its head."""

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self._output_type = output_type

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)
