"""The options that a draft model is loaded with, and the checks that come before its weights are downloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, DeviceError, ModelLoadError
from hotshoe._types.speculative_config import SpeculativeConfig
from hotshoe.text.tokenizer import Tokenizer


def names_the_target(args: EngineArgs, speculation: SpeculativeConfig) -> bool:
    return speculation.model in (None, args.model) and speculation.revision in (None, args.revision)


def draft_args(args: EngineArgs, speculation: SpeculativeConfig) -> EngineArgs:
    """Return the target's options, less those that describe its own files or that a draft can do without."""
    draft = replace(
        args,
        speculative_config=None,
        quantization=speculation.quantization,
        tensor_parallel_size=speculation.draft_tensor_parallel_size or args.tensor_parallel_size,
        swap_space=0,
    )
    if draft.tensor_parallel_size not in (1, args.tensor_parallel_size):
        raise ConfigurationError(
            "speculative_config: draft_tensor_parallel_size must be 1 or equal tensor_parallel_size, "
            f"not {draft.tensor_parallel_size}"
        )
    if names_the_target(args, speculation):
        return draft  # with its image encoder, which some models need in order to place the text after an image
    return replace(
        draft,
        model=speculation.model or args.model,
        revision=speculation.revision,
        tokenizer=None,
        tokenizer_revision=None,
        hf_config_path=None,
        hf_overrides=None,
        limit_mm_per_prompt={"image": 0},
        mm_processor_kwargs=None,
        load_format=args.load_format if args.load_format in ("dummy", "safetensors") else "auto",
    )


def require_same_vocabulary(target: Tokenizer, draft: Tokenizer) -> None:
    """Refuse a draft whose ids mean other tokens. Added tokens may differ, as between a base and a chat model."""
    ours, theirs = _tokens_by_id(target), _tokens_by_id(draft)
    added = target.added_ids | draft.added_ids
    differing = [
        each for each in ours.keys() | theirs.keys() if each not in added and ours.get(each) != theirs.get(each)
    ]
    if differing:
        first = min(differing)
        raise ConfigurationError(
            f"it has another vocabulary than the target: token {first} is {theirs.get(first)!r} in it "
            f"and {ours.get(first)!r} in the target. Take a smaller model of the same family, "
            "or leave out model and give quantization='int4'"
        )


@contextmanager
def naming_the_draft(model: str) -> Iterator[None]:
    """Say in an error which of the two models it is about."""
    try:
        yield
    except (ConfigurationError, DeviceError, ModelLoadError) as error:
        raise type(error)(f"speculative_config: {model} cannot be the draft model: {error}") from error


def _tokens_by_id(tokenizer: Tokenizer) -> dict[int, str]:
    return {token_id: token for token, token_id in tokenizer.transformers.get_vocab().items()}
