"""A transformers model with no weights, whose modules can hand their work to our layers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PretrainedConfig,
    PreTrainedModel,
)

from hotshoe.plugin import ModelLoadError

OURS = "hotshoe"
"""The name of our attention function, and of the child that does a transformers module's work for it."""
PROBE = f"{OURS}_probe"
"""The name of the attention function in the trial run."""


def model_class(config: Any) -> Any:
    """Return the class that generates text from a config: a decoder with its head, or a wrapper around one."""
    mappings: list[Any] = [MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    if config.get_text_config() is not config:
        mappings.reverse()
    for mapping in mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    if type(config) is not PretrainedConfig:
        raise ModelLoadError("it is not a model that generates text from text")
    own_code = ", and a checkpoint's own model code is never run" if hasattr(config, "auto_map") else ""
    raise ModelLoadError(f"transformers {transformers.__version__} does not know its model_type{own_code}")


class Skeleton:
    """A transformers model on the meta device. Paths are those in `whole`, which are its tensors' names in memory."""

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype, attention: str = OURS) -> None:
        self.device = device
        self.dtype = dtype
        self.whole, self.lacks_towers = self.build(config)
        """The model, and whether it is only the decoder of a wrapper, so that its files hold more than it does."""
        self.words: nn.Module = self.whole.get_input_embeddings()
        self.output_projection: Any = self.whole.get_output_embeddings()
        self.ties_words: bool = getattr(self.output_projection, "weight", None) is self.words.weight
        self.renames: dict[str, str | tuple[str, ...]] = {OURS: ""}
        """How the names of our layers' attributes are spelt in paths, as in `CheckpointNames`."""

        models = [(path, each) for path, each in self.whole.named_modules() if isinstance(each, PreTrainedModel)]
        with_head = [(path, each) for path, each in models if _holds(each, self.output_projection)]
        self.head_path, self.head = with_head[-1] if with_head else models[0]
        """The innermost model that gives logits."""
        self.body_path, self.body = next(
            (path, each)
            for path, each in models
            if _holds(each, self.words) and not _holds(each, self.head) and not _is_wrapper(each)
        )
        """The text decoder, which gives hidden states."""
        self.config: Any = self.body.config
        self.config._attn_implementation = attention
        self._base_name = next(name for name, each in self.head.named_children() if _holds(each, self.body))
        self.base: nn.Module = getattr(self.head, self._base_name)
        """What the head calls: the body, or a wrapper that holds the towers too."""

        self.compute_constants(self.body)
        for _, module in self.text_modules():
            # A rotary module would otherwise change its frequencies with the longest sequence of each step.
            kinds = getattr(module, "rope_type", None)
            if kinds:
                module.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"

    def build(self, config: Any) -> tuple[Any, bool]:
        return _build(config)

    def text_modules(self) -> Iterator[tuple[str, Any]]:
        """Yield the modules that text passes through, with their paths, parents first."""
        yield from self.body.named_modules(prefix=self.body_path)
        for path, part in self.head_parts().items():
            yield from part.named_modules(prefix=path)

    def head_parts(self) -> dict[str, nn.Module]:
        """Return the modules between hidden states and logits, by path."""
        prefix = f"{self.head_path}." if self.head_path else ""
        children = {prefix + name: each for name, each in self.head.named_children() if name != self._base_name}
        if _is_wrapper(self.head):
            return {path: each for path, each in children.items() if _holds(each, self.output_projection)}
        return children

    def replace(self, path: str, module: nn.Module) -> None:
        """Put one of our modules in the place of transformers'. Its weights are named from that path on."""
        self.whole.set_submodule(path, module)

    def placeholder(self) -> Tensor:
        """Return what takes the place of a weight. Models ask it for its type; one that asks for values fails."""
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def detach_head(self, output_type: type) -> Any:
        """Return the model without its base, so that it maps hidden states, as `inputs_embeds`, to logits."""
        kept = self.head_parts().values()
        for name in [name for name, each in self.head.named_children() if each not in kept]:
            delattr(self.head, name)
        setattr(self.head, self._base_name, _NoBase(self.base, output_type))
        return self.head

    @staticmethod
    def run(model: nn.Module, token_ids: Tensor, positions: Tensor) -> Any:
        """Pass all the tokens as one row. Only attention knows where one sequence ends and the next begins."""
        return model(input_ids=token_ids[None], position_ids=positions.long()[None], use_cache=False, return_dict=True)

    def compute_constants(self, model: Any) -> None:
        """Fill the buffers that no checkpoint holds, such as rotary frequencies."""
        stored = model.state_dict().keys()
        constants = [name.rpartition(".") for name, _ in model.named_buffers() if name not in stored]
        places = [(model.get_submodule(path), name) for path, _, name in constants]
        for owner, name in places:
            buffer = owner.get_buffer(name)
            unset = torch.nan if buffer.is_floating_point() else 0
            setattr(owner, name, torch.full_like(buffer, unset, device="cpu"))
        model.initialize_weights()
        for owner, name in places:
            if owner.get_buffer(name).isnan().any():
                raise ModelLoadError(f"transformers does not say what {type(owner).__name__}.{name} holds")
            setattr(owner, name, owner.get_buffer(name).to(self.device))


def _build(config: Any) -> tuple[Any, bool]:
    def on_meta(config: Any) -> Any:
        with torch.device("meta"):
            options = {"dtype": torch.float32, "attn_implementation": "eager"}
            return model_class(config)._from_config(copy.deepcopy(config), **options).eval()

    text = config.get_text_config()
    if text is config or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return on_meta(config), False
    if model_class(text).__name__ not in config.architectures:
        with contextlib.suppress(ImportError):  # a tower may need another package, as Gemma 3n's needs timm
            return on_meta(config), False
    return on_meta(text), True


def _holds(parent: nn.Module, module: nn.Module) -> bool:
    return any(each is module for each in parent.modules())


def _is_wrapper(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


class _NoBase(nn.Module):
    """Stands in for a model's base, and passes hidden states straight on to its head."""

    def __init__(self, base: nn.Module, output_type: type) -> None:
        super().__init__()
        # A head may read a multiplier from its base.
        vars(self).update({name: each for name, each in vars(base).items() if isinstance(each, int | float)})
        self._output_type = output_type

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)
