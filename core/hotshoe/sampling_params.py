"""Where vLLM keeps these, so that its scripts need only their package name changed."""

from hotshoe._types.params import RequestOutputKind, SamplingParams, StructuredOutputsParams

GuidedDecodingParams = StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
