"""Makes embedding, classification and scoring requests out of what users pass, or refuses them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, InvalidRequestError
from hotshoe._types.params import PoolingParams
from hotshoe._util.arithmetic import sigmoid
from hotshoe.checkpoint.pooling_rules import PoolingRules
from hotshoe.engine.pooling.task import PoolingRequest, PoolingTask, Vector, normalised
from hotshoe.engine.prompts import LengthLimits, Tokenization, in_vocabulary, split_prompt, truncated
from hotshoe.text.chat import read_template, render_conversation
from hotshoe.text.chat_template import ChatTemplates
from hotshoe.text.tokenizer import Encoded, Tokenizer


class PoolingInputProcessor:
    """Turns an input and its pooling parameters into a checked `PoolingRequest`."""

    def __init__(
        self,
        args: EngineArgs,
        rules: PoolingRules,
        tokenizer: Tokenizer,
        limits: LengthLimits,
        *,
        vocab_size: int,
        output_size: int,
        classifies: bool,
        config: Mapping[str, Any],
    ) -> None:
        self.output_size = output_size
        self.labels: list[str] = []
        self.task: PoolingTask = "embed"
        if classifies:
            self.task = "token_classify" if rules.per_token else "classify"
            names = {str(index): str(name) for index, name in (config.get("id2label") or {}).items()}
            self.labels = [names.get(str(index), f"LABEL_{index}") for index in range(output_size)]
        self.prompt_names = rules.prompts.keys()
        self._rules = rules
        self._templates = ChatTemplates(tokenizer, read_template(args.chat_template))
        self._checkpoints_template = ChatTemplates(tokenizer, None).get(with_tools=False)
        self._allows_control_tokens = args.allow_control_tokens
        self._tokenizer = tokenizer
        tokenizer.append_declared_eos()
        self._limits = limits
        self._vocab_size = vocab_size
        self._classifies = classifies
        self._matryoshka_sizes = config.get("matryoshka_dimensions") or ()
        if not self._matryoshka_sizes and config.get("is_matryoshka"):
            self._matryoshka_sizes = range(1, output_size + 1)
        try:
            self._finaliser(PoolingParams(), scores=False)
        except InvalidRequestError as error:
            raise ConfigurationError(f"pooler_config: {error}") from None

    def request(
        self, request_id: str, prompt: object, params: object, tokenization: Tokenization, *, pair: str | None = None
    ) -> PoolingRequest:
        """Make a request for one input, or with `pair` for a cross-encoder's score of the two."""
        if not isinstance(params, PoolingParams | None):
            reason = f"pooling_params must be a PoolingParams, not {type(params).__name__}"
            raise InvalidRequestError(reason, "pooling_params")
        params = replace(params or PoolingParams())
        finalise = self._finaliser(params, scores=pair is not None)
        encoded, skipped = self._encode(prompt, pair, params.prompt_name, tokenization)
        length = len(encoded.token_ids)
        if length <= skipped:
            raise InvalidRequestError("the input has no tokens to pool", "prompt")
        if length > self._limits.max_model_len:
            raise self._limits.refuse(f"the input has {length} tokens")
        shape = (length, self.output_size) if self._rules.per_token else (self.output_size,)
        return PoolingRequest(
            request_id=request_id,
            token_ids=in_vocabulary(encoded.token_ids, self._vocab_size, "prompt"),
            token_types=encoded.token_types or [0] * length,
            skipped=skipped,
            finalise=finalise,
            vector=finalise(np.full(shape, np.nan, np.float32)),
        )

    def chat_token_ids(
        self, conversation: object, template: object, options: Mapping[str, Any], tokenization: Tokenization
    ) -> list[int]:
        text, _ = render_conversation(
            self._templates, conversation, template, options, allows_control_tokens=self._allows_control_tokens
        )
        return self._tokenizer.encode(text, add_special_tokens=bool(tokenization.add_special_tokens)).token_ids

    def _encode(
        self, prompt: object, pair: str | None, prompt_name: str | None, tokenization: Tokenization
    ) -> tuple[Encoded, int]:
        """Return the tokens, and how many at their start the pooler leaves out."""
        text, token_ids = split_prompt(prompt)
        if token_ids is not None:
            if prompt_name is not None:
                raise InvalidRequestError("prompt_name cannot be applied to token ids", "prompt_name")
            # Cutting would drop the closing special token, so it happens only on request.
            cut = tokenization.cut_at(self._limits.requested_max_model_len, by_default=False)
            return Encoded(truncated(token_ids, cut, tokenization.truncation_side or "right"), None), 0

        rules = self._rules
        name = prompt_name or self._rules.default_prompt_name
        if name is not None and name not in rules.prompts:
            known = ", ".join(rules.prompts) or "none"
            raise InvalidRequestError(f"this model has no prompt named {name!r}; it has: {known}", "prompt_name")
        instruction = rules.prompts[name] if name else ""
        cut = tokenization.cut_at(self._limits.requested_max_model_len, by_default=True)
        if rules.message_format:
            texts = [text or ""]
            if pair is not None:
                texts.append(pair)
            return self._encode_as_chat(instruction, texts, cut, tokenization.truncation_side), 0
        special = tokenization.add_special_tokens is not False
        side = tokenization.truncation_side
        encode = partial(self._tokenizer.encode, add_special_tokens=special, max_length=cut, truncation_side=side)
        skipped = 0
        if instruction and not rules.include_prompt:
            alone = encode(instruction).token_ids
            skipped = len(alone)
            if alone and alone[-1] in self._tokenizer.special_ids:
                skipped -= 1
        return encode(instruction + (text or ""), pair), skipped

    def _encode_as_chat(self, instruction: str, texts: list[str], cut: int | None, side: str | None) -> Encoded:
        def encode(texts: list[str]) -> list[int]:
            roles = ["user"] if len(texts) == 1 else ["query", "document"]
            turns = list(zip(roles, texts, strict=True))
            if instruction:
                turns.insert(0, ("system", instruction))
            flat = self._rules.message_format == "flat"
            messages = [
                {"role": role, "content": text if flat else [{"type": "text", "text": text}]} for role, text in turns
            ]
            rendered = self._tokenizer.render_chat(messages, None, {})
            return self._tokenizer.encode(rendered, add_special_tokens=False).token_ids

        if not self._allows_control_tokens:
            texts = self._checkpoints_template.control_tokens.as_text(texts)
        token_ids = encode(texts)
        if cut and side == "left":
            token_ids = token_ids[-cut:]
        elif cut and len(token_ids) > cut:
            # The template's closing tokens survive the cut. They are what two unlike texts end with in common.
            one, other = (encode([filler] * len(texts))[::-1] for filler in ("x", "7 7"))
            closing = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
            token_ids = token_ids[: max(0, cut - closing)] + token_ids[len(token_ids) - min(cut, closing) :]
        return Encoded(token_ids, None)

    def _finaliser(self, params: PoolingParams, *, scores: bool) -> Callable[[Vector], Vector]:
        """Return the function that turns the pooler's output into this request's result."""
        rules = self._rules
        activates = rules.use_activation if params.use_activation is None else params.use_activation
        dimensions = params.dimensions or rules.dimensions
        cuts = dimensions and dimensions != self.output_size
        if cuts and (self._classifies or dimensions not in self._matryoshka_sizes):
            reason = (
                f"this model's {self.output_size} outputs cannot be cut to dimensions={dimensions}; that needs a "
                "Matryoshka model, with is_matryoshka or matryoshka_dimensions in its config or in hf_overrides"
            )
            raise InvalidRequestError(reason, "dimensions")
        if self._classifies:
            activation = rules.score_activation if scores else rules.class_activation
            return _ACTIVATIONS[activation if activates else "identity"]
        finish = normalised if activates else np.copy
        return lambda vector: finish(vector[:dimensions])[: rules.truncate_dim]


def _softmax(logits: Vector) -> Vector:
    weights: Vector = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "identity": np.copy,
    "sigmoid": sigmoid,
    "softmax": _softmax,
    "tanh": np.tanh,
}
