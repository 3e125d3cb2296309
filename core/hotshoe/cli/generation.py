"""What `hotshoe generate` and `hotshoe chat` share: their sampling settings, and printing a reply."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import EngineError
from hotshoe._types.params import SamplingParams
from hotshoe.engine.generation.request import GenerationRequest


def check_flags(sampling: Mapping[str, Any]) -> SamplingParams:
    """Check the sampling flags alone, so that a slip does not cost the wait for the model."""
    return replace(SamplingParams(max_tokens=None), **sampling)


def sampling_params(factory: RequestFactory, given: Mapping[str, Any], max_tokens: int | None) -> SamplingParams:
    """Flags win over the model's recommendations, and those over the command's own length."""
    return SamplingParams(**{"max_tokens": max_tokens, **factory.runtime.generation().recommended, **given})


def stream_text(factory: RequestFactory, request: GenerationRequest, pieces: list[str]) -> None:
    """Print the text as it comes. It also goes to `pieces`, so that an interrupted caller keeps what there was."""
    try:
        with closing(factory.runtime.engine.run([request])) as steps:
            for _ in steps:
                for delta in request.take_delta().outputs:
                    pieces.append(delta.text)
                    print(delta.text, end="", flush=True)
    finally:
        if any(pieces) or (pieces and not request.error):
            print(flush=True)
    if request.error:
        raise EngineError(request.error)
