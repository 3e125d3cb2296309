"""Finds out what a transformers model's modules do, and whether those that we replace are its only link between tokens.

It runs a few tokens on the host with cheap stand-ins for the weights, so it takes no memory and reads no file.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from hotshoe.plugin import ModelLoadError
from hotshoe_models.fallback._adapters import ADAPTERS, trials
from hotshoe_models.fallback._adapters.base import Adapter
from hotshoe_models.fallback._skeleton import PROBE, Skeleton, model_class

_TOKENS = 5
_FEED_FORWARD_LAYERS = ("mlp", "moe")


class Findings(NamedTuple):
    """What the probe has learnt about a model."""

    adapters: list[Adapter]
    """In the order in which to install them."""
    output_type: type
    """What the head expects of the model's base."""
    hidden_size: int


@torch.no_grad()
def probe(config: Any) -> Findings:
    """Raise ModelLoadError, with the reason as a clause, unless the model gives the same answers on our cache."""
    _check_declarations(config)
    with explaining_failure():
        return _try_out(config)


@contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:
        raise ModelLoadError(f"its code fails on a packed batch ({type(error).__name__}: {error})") from error


def _check_declarations(config: Any) -> None:
    check_layers(config)
    generator = model_class(config).__name__
    # A family may borrow another's classes, as EXAONE does Llama's, and its checkpoints still bear its own name.
    families = (re.sub(r"(For[A-Z]\w+|LMHeadModel)$", "", generator), type(config).__name__.removesuffix("Config"))
    endings = ("Model", "TextModel", "ForCausalLM", "ForConditionalGeneration")
    names = {generator, "TransformersForCausalLM", *(family + ending for family in families for ending in endings)}
    if not names & set(config.architectures):
        raise ModelLoadError("its head is not one that generates text")


def check_layers(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ModelLoadError("it is an encoder-decoder")
    served = {layer_type for adapter in ADAPTERS for layer_type in adapter.layer_types}
    served.update(_FEED_FORWARD_LAYERS)
    unsupported = set(getattr(config.get_text_config(), "layer_types", None) or ()) - served
    if unsupported:
        raise ModelLoadError(f"it has {min(unsupported)} layers")


def try_body(skeleton: Skeleton) -> tuple[list[Adapter], torch.Tensor, torch.Tensor]:
    """Put in the stand-ins and run a few tokens. Returns the adapters, those tokens and their hidden states."""
    attends = any("Attention" in type(module).__name__ for module in skeleton.body.modules())
    if attends and not hasattr(inspect.getmodule(skeleton.body), "ALL_ATTENTION_FUNCTIONS"):
        raise ModelLoadError("transformers does not let its attention be replaced")
    weights = [id(weight) for module in skeleton.body.modules() for weight in module.parameters(recurse=False)]
    if len(set(weights)) < len(weights):
        raise ModelLoadError("its layers share weights")
    adapters = _put_in_stand_ins(skeleton)
    tokens = torch.arange(3, 3 + _TOKENS)
    hidden = Skeleton.run(skeleton.body, tokens, torch.arange(_TOKENS)).last_hidden_state
    mixers = sum(adapter.mixes_tokens for adapter in adapters)
    layer_types = getattr(skeleton.config, "layer_types", None) or ()
    layers = skeleton.config.num_hidden_layers - sum(each in _FEED_FORWARD_LAYERS for each in layer_types)
    if mixers < layers:
        raise ModelLoadError(f"only {mixers} of its {layers} layers use replaceable attention")
    return adapters, tokens, hidden


def _try_out(config: Any) -> Findings:
    skeleton = Skeleton(config, torch.device("cpu"), torch.float32, PROBE)
    adapters, tokens, hidden = try_body(skeleton)
    positions = torch.arange(_TOKENS)

    # With the mixers cut out, a token's result must not depend on its neighbours or on its row.
    output_types = []
    skeleton.base.register_forward_hook(lambda _, __, output: output_types.append(type(output)))
    for model in (skeleton.whole, skeleton.base):  # a wrapper takes its first weight's device for its own
        model.register_parameter("placeholder", torch.nn.Parameter(torch.empty(0)))
    order = torch.tensor([3, 1, 4])
    whole = Skeleton.run(skeleton.whole, tokens[order], positions[order]).logits
    left_to_itself = trials.attempt(skeleton.whole, input_ids=tokens[None], use_cache=False, return_dict=True)
    if not output_types:
        raise ModelLoadError("its head cannot be run apart from its decoder")
    in_parts = skeleton.detach_head(output_types[0])(inputs_embeds=hidden, return_dict=True).logits
    if not torch.allclose(whole, in_parts[:, order], atol=1e-4, rtol=1e-3):
        raise ModelLoadError("its tokens affect each other outside attention, as in a recurrent or convolutional layer")
    if left_to_itself is not None and not torch.allclose(left_to_itself.logits, in_parts, atol=1e-4, rtol=1e-3):
        raise ModelLoadError("it numbers its positions in a way of its own")
    if whole.shape[-1] != skeleton.config.vocab_size:
        raise ModelLoadError(f"it has {whole.shape[-1]} logits for a vocabulary of {skeleton.config.vocab_size}")
    return Findings(adapters, output_types[0], hidden.shape[-1])


def _put_in_stand_ins(skeleton: Skeleton) -> list[Adapter]:
    adapters = []
    for kind in ADAPTERS:
        for path, module in list(skeleton.text_modules()):
            if kind.recognises(module, skeleton):
                adapters.append(kind(path))
                adapters[-1].stand_in(module, skeleton)
    return adapters
