"""Encoders and classifiers that have no file here, by transformers' own code."""

import copy
import inspect
from dataclasses import replace
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from hotshoe.layers import ModelContext
from hotshoe.plugin import Batch, ModelLoadError
from hotshoe_models.fallback import Fallback
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._probe import Findings, check_layers, explaining_failure, try_body
from hotshoe_models.fallback._skeleton import PROBE, Skeleton

_CLASSIFIERS = {
    "ForSequenceClassification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "ForTokenClassification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
}
_UNUSED = ("*pooler.*", "*embeddings.position_ids", "*embeddings.token_type_ids")


class _PoolingSkeleton(Skeleton):
    """A classifier, or an encoder whose head for masked words is never used."""

    def build(self, config: Any) -> tuple[Any, bool]:
        ending = next((each for each in _CLASSIFIERS if config.architectures[0].endswith(each)), "")
        self.classifies = bool(ending)
        mapping: Any = _CLASSIFIERS.get(ending, transformers.MODEL_FOR_MASKED_LM_MAPPING)
        if type(config) not in mapping:
            raise ModelLoadError("transformers has no such model, and a checkpoint's own model code is never run")
        with torch.device("meta"):
            options = {"dtype": torch.float32, "attn_implementation": "eager"}
            whole = mapping[type(config)]._from_config(copy.deepcopy(config), **options).eval()
        if not self.classifies and hasattr(whole.base_model, "pooler"):
            whole.base_model.pooler = None
        return whole, False

    def head_parts(self) -> dict[str, nn.Module]:
        children = self.head.named_children() if self.classifies else ()
        return {name: each for name, each in children if each is not self.base}

    def detach_head(self, output_type: type) -> Any:
        pooler = getattr(self.body, "pooler", None)
        head = super().detach_head(output_type)
        if pooler is not None:

            def add_pooled(_: nn.Module, __: Any, output: Any) -> Any:
                return output_type(**output, pooler_output=pooler(output.last_hidden_state))

            head.base_model.register_forward_hook(add_pooled)
        # A decoder's head looks for the last token that is not padding, and refuses to without that id.
        head.config.get_text_config().pad_token_id = 1
        return head


class PoolingFallback(Fallback):
    """An encoder, or any model with a head for classes, that runs on transformers' own code."""

    example_config: ClassVar = {
        "model_type": "modernbert",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "local_attention": 12,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
    }
    skeleton_class = _PoolingSkeleton

    def __init__(self, config: Any, context: ModelContext) -> None:
        super().__init__(config, context)
        self.max_positions -= self._first_position
        self.names = replace(self.names, ignored=(*self.names.ignored, *_UNUSED))  # type: ignore[misc]

    @torch.no_grad()
    def probe(self, config: Any) -> Findings:
        """Also find where positions start, and how a head sums up a sequence."""
        check_layers(config)
        with explaining_failure():
            skeleton = _PoolingSkeleton(config, torch.device("cpu"), torch.float32, PROBE)
            adapters, tokens, _ = try_body(skeleton)
            body = skeleton.body
            self._takes_types = "token_type_ids" in inspect.signature(body.forward).parameters
            output = body(input_ids=tokens[None], use_cache=False, return_dict=True)
            hidden = output.last_hidden_state
            self._first_position = _first_position(skeleton, tokens, hidden)
            is_causal = any(getattr(module, "is_causal", False) for module in body.modules())
            mode = "lasttoken" if is_causal else "cls"
            if skeleton.classifies:
                expected = skeleton.whole(input_ids=tokens[None], use_cache=False, return_dict=True).logits
                mode = _head_pooling(skeleton.detach_head(type(output)), hidden, expected) or mode
        self.pooling_mode = mode  # type: ignore[misc]  # it differs from one architecture to the next
        return Findings(adapters, type(output), hidden.shape[-1])

    def run_body(self, batch: Batch) -> Any:
        arguments = {"input_ids": batch.token_ids, "position_ids": batch.positions.long() + self._first_position}
        if self._takes_types and batch.token_types is not None:
            arguments["token_type_ids"] = batch.token_types
        return self._body(**{name: each[None] for name, each in arguments.items()}, use_cache=False, return_dict=True)

    def logits(self, hidden: Tensor) -> Tensor:
        return _logits(self._head, hidden[:, None]).flatten(1)


def _logits(head: nn.Module, hidden: Tensor) -> Tensor:
    """Apply a head to [sequences, tokens, hidden size]."""
    token_ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
    logits: Tensor = head(input_ids=token_ids, inputs_embeds=hidden, return_dict=True).logits
    return logits


def _close(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, atol=1e-4, rtol=1e-3)


def _first_position(skeleton: Skeleton, tokens: Tensor, hidden: Tensor) -> int:
    """Return the position of a text's first token. Relatives of RoBERTa count from after the padding token's id."""
    order = torch.tensor([3, 1, 4])
    for first in (0, (getattr(skeleton.config, "pad_token_id", None) or 0) + 1):
        # With attention cut out, a token's result must not depend on its neighbours or on its row.
        if _close(Skeleton.run(skeleton.body, tokens[order], order + first).last_hidden_state, hidden[:, order]):
            return first
    raise ModelLoadError("it numbers its positions in a way of its own, or its tokens meet outside attention")


def _head_pooling(head: nn.Module, hidden: Tensor, expected: Tensor) -> str | None:
    """Return the pooling mode after which the head needs only one vector, or None if it takes each token alone."""
    if not _close(_logits(head, hidden), expected):
        raise ModelLoadError("its head cannot be run apart from the rest")
    noise = trials.noise(*hidden.shape)
    logits = _logits(head, noise)
    if logits.ndim == 3 and _close(_logits(head, noise.transpose(0, 1)).transpose(0, 1), logits):
        return None
    pooled = {"cls": noise[:, :1], "mean": noise.mean(1, keepdim=True), "lasttoken": noise[:, -1:]}
    modes = [mode for mode, vector in pooled.items() if logits.ndim == 2 and _close(_logits(head, vector), logits)]
    if len(modes) != 1:
        raise ModelLoadError("its head sums up a text in a way of its own")
    return modes[0]
