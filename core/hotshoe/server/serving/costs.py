"""Estimates of the bytes that each stage of a call will take, made before it takes them."""

from collections.abc import Sequence

import numpy as np

from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.server import limits
from hotshoe.server.serving.calls import Prompt
from hotshoe.text.images import MOST_PIXELS

# Roughly what CPython, Pillow and the tokenizers library take for each.
_BODY_BYTE = 4
_FETCHED_BYTE = 3
_JSON_VALUE = 96
_JSON_CONTAINER = 256
_CHARACTER_BEING_TOKENISED = 160
_PIXEL_BEING_DECODED = 16
_TOKEN = 48
_COPIED_TOKEN = 8
_GENERATED_TOKEN = 100
_SEQUENCE = 2048
_LOGPROB = 400
_BIAS_IN_A_STEP = 40

_PIECE_BYTES = 1 << 20
_MOST_SAMPLES_IN_A_STEP = 256
_USUAL_REPLY_TOKENS = 512


def of_body(raw: bytes | bytearray) -> int:
    """The body parsed, checked and translated. A small one is counted as plain text."""
    size = _BODY_BYTE * len(raw)
    if len(raw) > limits.SMALL_BODY_BYTES:
        size += _JSON_VALUE * count_bytes(raw, b",") + _JSON_CONTAINER * count_bytes(raw, b"[{")
    return size


def count_bytes(raw: bytes | bytearray, wanted: bytes) -> int:
    """Count the bytes that are any of `wanted`. Unlike `bytes.count`, numpy releases the GIL."""
    codes = np.frombuffer(raw, np.uint8)
    pieces = [codes[start : start + _PIECE_BYTES] for start in range(0, len(codes), _PIECE_BYTES)]
    return sum(int(np.count_nonzero(piece == code)) for piece in pieces for code in wanted)


def of_fetching(size: int) -> int:
    """A file, and the data URL that it becomes."""
    return _FETCHED_BYTE * size


def of_reading(characters: int, pixels: int = 0) -> int:
    """Tokenising the longest text and decoding the largest image. There are few threads, so short texts are free."""
    size = _PIXEL_BEING_DECODED * min(pixels, MOST_PIXELS)
    if characters > limits.SMALL_BODY_BYTES:
        size += _CHARACTER_BEING_TOKENISED * characters
    return size


def longest_text(prompts: Sequence[Prompt]) -> int:
    return max((len(prompt) for prompt in prompts if isinstance(prompt, str)), default=0)


def of_prompts(lengths: Sequence[int], samples: int = 1) -> int:
    """The requests for prompts of at most these lengths."""
    tokens = min(sum(lengths), limits.CALL_TOKENS // samples)
    return tokens * (_TOKEN + _COPIED_TOKEN * samples) + _SEQUENCE * min(len(lengths) * samples, limits.SEQUENCES)


def of_vectors(count: int, width: int) -> int:
    return 4 * count * width


def of_generating(requests: Sequence[GenerationRequest], buffered_tokens: int | None) -> int:
    """Requests that run, and their output. `buffered_tokens` is what a stream may hold, or None for no stream."""
    params = requests[0].params
    lengths = [len(request.prompt_token_ids) for request in requests]
    sequences = len(requests) * params.n
    size = of_prompts(lengths, params.n)
    for request in requests:
        for image in request.samples[0].images:
            size += sum(array.nbytes for array in (image.pixels, *image.inputs.values()))
    size += _BIAS_IN_A_STEP * len(requests[0].checked.early_biases.token_ids) * min(sequences, _MOST_SAMPLES_IN_A_STEP)
    if params.prompt_logprobs is not None:
        size += _LOGPROB * sum(lengths) * (1 + params.prompt_logprobs)

    generated = sum(request.samples[0].max_length * params.n for request in requests) - sum(lengths) * params.n
    # Most replies end long before the context does, and the KV cache bounds how many long ones run at once.
    if params.logprobs is None and (params.max_tokens is None or sequences == 1):
        generated = min(generated, _USUAL_REPLY_TOKENS * sequences)
    per_token = 0 if params.logprobs is None else 1 + params.logprobs
    if buffered_tokens is None:
        generated = min(generated, limits.UNSTREAMED_NUMBERS // (1 + per_token))
        return size + generated * (_GENERATED_TOKEN + _LOGPROB * per_token)
    return size + generated * _TOKEN + min(generated, buffered_tokens) * _LOGPROB * per_token
