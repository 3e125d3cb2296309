"""Makes generation requests out of what users pass, or refuses them."""

from __future__ import annotations

import hashlib
import random
import reprlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, InvalidRequestError, ModelLoadError
from hotshoe._types.params import SamplingParams
from hotshoe._types.prompts import TextPrompt
from hotshoe.engine.generation.checked_params import CheckedParams
from hotshoe.engine.generation.grammar_filter import GrammarFilter, GrammarFilters
from hotshoe.engine.generation.images import FIELD, ImageInputProcessor, most_images, split_images
from hotshoe.engine.generation.reply_rules import ReplyParams, ReplyRules
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.engine.prompts import LengthLimits, Tokenization, in_vocabulary, split_prompt, truncated
from hotshoe.engine.scheduling.sequence import PlacedImage
from hotshoe.text.chat import read_template, render_conversation
from hotshoe.text.chat_template import ChatTemplates
from hotshoe.text.control_tokens import BREAK
from hotshoe.text.reasoning import reasoning_format
from hotshoe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hotshoe.layers import ImageProcessor


class GenerationInputProcessor:
    """Turns a prompt and its sampling parameters into a checked `GenerationRequest`."""

    def __init__(
        self,
        args: EngineArgs,
        tokenizer: Tokenizer,
        limits: LengthLimits,
        vocab_size: int,
        eos_token_ids: Collection[int],
        sampling_defaults: Mapping[str, Any],
        images: ImageProcessor | None,
        step_tokens: int,
    ) -> None:
        self.recommended = sampling_defaults
        self._tokenizer = tokenizer
        self._limits = limits
        self._vocab_size = vocab_size
        self._eos_token_ids = frozenset(each for each in eos_token_ids if 0 <= each < vocab_size)
        self._most_logprobs = vocab_size if args.max_logprobs == -1 else args.max_logprobs
        try:
            self.templates = ChatTemplates(tokenizer, read_template(args.chat_template))
        except InvalidRequestError as error:
            raise ConfigurationError(error.reason) from None
        self._allows_control_tokens = args.allow_control_tokens
        self._reply_rules = self._rules_for(args.reasoning_parser)
        self._filters = GrammarFilters(tokenizer, vocab_size, self._eos_token_ids)
        most = most_images(args.limit_mm_per_prompt)
        self._images = ImageInputProcessor(images, tokenizer, limits, most, step_tokens) if images else None
        self._images_are_off = most == 0
        self._seeds = random.Random(args.seed)

    @property
    def takes_images(self) -> bool:
        return self._images is not None

    @property
    def image_marker(self) -> str | None:
        return self._images.marker if self._images else None

    def default_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self.recommended)
        except InvalidRequestError as error:
            advice = "pass generation_config='vllm' to ignore the file"
            raise ModelLoadError(f"the model's generation_config.json is not valid: {error}; {advice}") from error

    def chat_prompt(self, conversation: object, template: object, options: Mapping[str, Any]) -> TextPrompt:
        """Render a conversation. The template adds all special tokens, so the tokenizer must not."""
        text, images = render_conversation(
            self.templates,
            conversation,
            template,
            options,
            allows_control_tokens=self._allows_control_tokens,
            image_marker=self.image_marker,
        )
        return {"prompt": text, "multi_modal_data": {"image": images}}

    def tokenize(self, prompt: object, tokenization: Tokenization) -> tuple[str | None, list[Any], list[PlacedImage]]:
        """Return a prompt's text if it has one, all its token ids, and the images among them."""
        prompt, images = split_images(prompt)
        text, token_ids = split_prompt(prompt)
        special = tokenization.add_special_tokens is not False
        if not images:
            if token_ids is None:
                token_ids = self._tokenizer.encode(text or "", add_special_tokens=special).token_ids
            return text, token_ids, []
        if self._images is None:
            why = "limit_mm_per_prompt allows 0" if self._images_are_off else "this model takes only text"
            raise InvalidRequestError(f"the prompt has an image, and {why}", FIELD)
        if token_ids is not None:
            raise InvalidRequestError("images go with a prompt of text, not with prompt_token_ids", FIELD)
        token_ids, placed = self._images.encode(text or "", images, add_special_tokens=special)
        return text, token_ids, placed

    def checked(self, params: object) -> CheckedParams:
        """Check a call's parameters, once for all its prompts. None stands for the model's defaults."""
        if isinstance(params, CheckedParams):
            return params
        given = self.default_params() if params is None else params
        return CheckedParams(given, self._vocab_size, self._most_logprobs, self._eos_token_ids)

    def request(
        self, request_id: str, prompt: object, checked: CheckedParams, tokenization: Tokenization
    ) -> GenerationRequest:
        params = checked.params
        prompt, cache_salt = _split_cache_salt(prompt)
        text, token_ids, images = self.tokenize(prompt, tokenization)
        longest_prompt = self._limits.requested_max_model_len
        if params.max_tokens != 0:
            longest_prompt -= 1  # room for one new token
        cut = tokenization.cut_at(longest_prompt, by_default=False)
        if cut and cut < len(token_ids):
            if images:
                reason = f"the prompt has {len(token_ids)} tokens, and cannot be cut to {cut} because it has images"
                raise InvalidRequestError(reason, "truncate_prompt_tokens")
            # The end of a prompt is what the model continues, so that is the part to keep.
            token_ids = truncated(token_ids, cut, tokenization.truncation_side or "left")
        max_length = self._max_length(len(token_ids), params)
        token_ids = in_vocabulary(token_ids, self._vocab_size, "prompt")
        reply_rules = params.reply_rules if isinstance(params, ReplyParams) else self._reply_rules
        return GenerationRequest(
            request_id,
            text and text.replace(BREAK, ""),
            token_ids,
            checked,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            max_length=max_length,
            tokenizer=self._tokenizer,
            grammar_filter=self._grammar_filter(checked, reply_rules, token_ids),
            images=images,
            kept_token_ids=reply_rules.kept_token_ids,
            cache_salt=cache_salt,
        )

    def _grammar_filter(self, checked: CheckedParams, rules: ReplyRules, prompt: list[int]) -> GrammarFilter | None:
        params = checked.params
        if not self._filters.are_needed(params, rules):
            return None
        phase = rules.phase_after(prompt, self._tokenizer)
        if phase not in checked.grammar_filters:
            checked.grammar_filters[phase] = self._filters.start(params, rules, phase)
        return checked.grammar_filters[phase]

    def _rules_for(self, reasoning_parser: str | None) -> ReplyRules:
        if reasoning_parser is None:
            return ReplyRules()
        template = self.templates.get(with_tools=False).text
        markers = reasoning_format(reasoning_parser, template, self._tokenizer)
        if markers is None:
            raise ConfigurationError("the checkpoint shows no known style of reasoning; name one as reasoning_parser")
        return ReplyRules(markers, kept_token_ids=self._tokenizer.special_ids_in(markers.markers))

    def _max_length(self, length: int, params: SamplingParams) -> int:
        """Say how long the sequence may get. A lack of memory never cuts a given max_tokens short."""
        limits = self._limits
        if length == 0:
            raise InvalidRequestError("the prompt is empty", "prompt")
        if length > limits.max_model_len:
            raise limits.refuse(f"the prompt has {length} tokens")
        if params.max_tokens != 0 and length + max(1, params.min_tokens) > limits.max_model_len:
            raise limits.refuse(f"the prompt has {length} tokens and needs room for {max(1, params.min_tokens)} more")
        if params.max_tokens is None:
            return limits.max_model_len
        max_length = min(length + params.max_tokens, limits.requested_max_model_len)
        if max_length > limits.max_model_len:
            raise limits.refuse(f"the prompt has {length} tokens and max_tokens is {params.max_tokens}", "max_tokens")
        return max_length


def _split_cache_salt(prompt: object) -> tuple[object, bytes]:
    """Return a prompt without its `cache_salt`, and a digest of that, which is empty if it has none."""
    if not isinstance(prompt, Mapping) or prompt.get("cache_salt") is None:
        return prompt, b""
    salt = prompt["cache_salt"]
    if not isinstance(salt, str) or not salt:
        raise InvalidRequestError(f"cache_salt must be a non-empty string, not {reprlib.repr(salt)}", "cache_salt")
    # Blocks are hashed with SHA-256, so no salt can be chosen to stand for some blocks of a prompt.
    digest = hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=32).digest()
    return {**prompt, "cache_salt": None}, digest
