"""Finds out how a transformers model attends, and whether that is its only link between tokens.

It runs a few tokens on the host with cheap stand-ins for the weights, so it takes no memory and reads no file.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AttentionMaskInterface

from hotshoe.plugin import AttentionSpec, ModelLoadError
from hotshoe_models.fallback._skeleton import OURS, Skeleton

_PROBE = f"{OURS}_probe"
_TOKENS = 5
_FEATURES = {"s_aux": "sinks", "position_bias": "a position bias"}


class Findings(NamedTuple):
    """What the probe has learnt about a model."""

    specs: dict[str, AttentionSpec]
    """By the path of the module that attends."""
    output_type: type
    hidden_size: int


@torch.no_grad()
def probe(config: Any) -> Findings:
    """Raise ModelLoadError, with the reason as a clause, unless the model gives the same answers on our cache."""
    _check_declarations(config)
    try:
        return _try_out(config)
    except ModelLoadError:
        raise
    except Exception as error:
        raise ModelLoadError(f"its code fails on a packed batch ({type(error).__name__}: {error})") from error


def _check_declarations(config: Any) -> None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        own_code = ", and a checkpoint's own model code is never run" if hasattr(config, "auto_map") else ""
        raise ModelLoadError(f"transformers has no such decoder{own_code}")
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    bare = kind.__name__.replace("ForCausalLM", "Model")
    if not {kind.__name__, bare, "TransformersForCausalLM"} & set(config.architectures):
        raise ModelLoadError(f"of this family only {kind.__name__} could")
    if config.get_text_config() is not config or config.is_encoder_decoder:
        raise ModelLoadError("it is more than a text decoder")
    if not kind.is_backend_compatible():
        raise ModelLoadError("transformers does not let its attention be replaced")
    unsupported = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if unsupported:
        raise ModelLoadError(f"it has {min(unsupported)} layers")


def _try_out(config: Any) -> Findings:
    skeleton = _with_stand_ins(config)
    tokens = torch.arange(3, 3 + _TOKENS)
    positions = torch.arange(_TOKENS)
    output = Skeleton.run(skeleton.body, tokens, positions)
    calls = {path: vars(module).get(_PROBE) for path, module in skeleton.whole.named_modules()}
    if any(len(each or ()) > 1 for each in calls.values()):
        raise ModelLoadError("its layers attend more than once")
    specs = {path: each[0] for path, each in calls.items() if each}
    if len(specs) < config.num_hidden_layers:
        raise ModelLoadError(f"only {len(specs)} of its {config.num_hidden_layers} layers use replaceable attention")

    # With attention cut out, a token's result must not depend on its neighbours or on its row.
    hidden = output.last_hidden_state
    order = torch.tensor([3, 1, 4])
    whole = Skeleton.run(skeleton.whole, tokens[order], positions[order]).logits
    in_parts = skeleton.detach_head(type(output))(inputs_embeds=hidden[:, order], return_dict=True).logits
    if not torch.allclose(whole, in_parts, atol=1e-4, rtol=1e-3):
        raise ModelLoadError("its tokens affect each other outside attention, as in a recurrent or convolutional layer")
    if whole.shape[-1] != config.vocab_size:
        raise ModelLoadError(f"it has {whole.shape[-1]} logits for a vocabulary of {config.vocab_size}")
    return Findings(specs, type(output), hidden.shape[-1])


def _with_stand_ins(config: Any) -> Skeleton:
    skeleton = Skeleton(config, torch.device("cpu"), torch.float32, _PROBE)
    for name, tensor in skeleton.whole.state_dict().items():
        if sum(size > 1 for size in tensor.shape) > 2:
            raise ModelLoadError(f"{name} is a stack of matrices, as in a mixture of experts")
        if not tensor.is_floating_point():
            raise ModelLoadError(f"{name} does not hold floats")
    for name, buffer in skeleton.whole.named_buffers():
        if not buffer.is_meta and buffer.isnan().any():
            raise ModelLoadError(f"transformers does not say what {name} holds")
    for linear in skeleton.linears:
        skeleton.delegate(linear, _StandIn(linear.out_features))
    for embedding in skeleton.embeddings:
        skeleton.delegate(embedding, _StandIn(embedding.embedding_dim))
    for owner, shapes in skeleton.other_weights().items():
        for name, shape in shapes.items():
            delattr(owner, name)
            owner.register_buffer(name, torch.full(shape, 0.5))
    return skeleton


class _StandIn(nn.Module):
    """Some function of each row, tame enough that rounding does not grow with a model's depth."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self._columns = torch.arange(outputs)

    def forward(self, x: Tensor) -> Tensor:
        picked = x[:, self._columns % x.shape[1]] / 4 if x.ndim == 2 else x[:, None] * self._columns.cos()
        return (picked + self._columns.sin()).tanh()


def _mask(*, q_length: int, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Tensor:
    if use_vmap:
        raise ModelLoadError("it has an attention mask of its own")
    mask = torch.zeros(1, 1, q_length, q_length)
    mask.hotshoe_window = local_size  # type: ignore[attr-defined]  # lost if the model does anything to the mask
    return mask


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    _, heads, tokens, size = query.shape
    kv_heads = key.shape[1]
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
            raise ModelLoadError(f"its attention has {_FEATURES.get(name, name)}")
    if not hasattr(attention_mask, "hotshoe_window"):
        raise ModelLoadError("it has an attention mask of its own")
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise ModelLoadError("its attention is not causal")
    if key.shape != value.shape or key.shape != (1, kv_heads, tokens, size):
        raise ModelLoadError("its queries, keys and values differ in size")
    vars(module).setdefault(_PROBE, []).append(
        AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5 if scaling is None else float(scaling),
            window=attention_mask.hotshoe_window,  # type: ignore[union-attr]
            soft_cap=options.get("softcap"),
        )
    )
    return (query + (key + value).repeat_interleave(heads // kv_heads, dim=1)).transpose(1, 2).contiguous(), None


AttentionInterface.register(_PROBE, _attention)
AttentionMaskInterface.register(_PROBE, _mask)
