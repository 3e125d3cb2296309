"""What `frozen/objects.pickle` and `frozen/names.pickle` hold. They were written by running this file on 0.1.0."""

import importlib
import inspect
import pickle
from pathlib import Path

import hotshoe

PUBLIC_MODULES = ("hotshoe", "hotshoe.plugin", "hotshoe.portable", "hotshoe.layers", "hotshoe.conformance")


def values():
    row = {7: hotshoe.Logprob(-0.5, 1, "é")}
    sample = hotshoe.CompletionOutput(index=0, text="é", token_ids=[7], logprobs=[row], finish_reason="length")
    request = dict(request_id="1", prompt_token_ids=[3, 7])
    return [
        hotshoe.EngineArgs("org/model", dtype="half", max_model_len=64, speculative_config={"prompt_lookup_min": 1}),
        hotshoe.SamplingParams(
            stop="\n",
            logit_bias={7: 2},
            output_kind=hotshoe.RequestOutputKind.DELTA,
            structured_outputs=hotshoe.StructuredOutputsParams(choice=["yes", "no"]),
        ),
        hotshoe.PoolingParams(dimensions=8),
        hotshoe.RequestOutput(**request, prompt="a", prompt_logprobs=[None, row], outputs=[sample], finished=True),
        hotshoe.EmbeddingRequestOutput(**request, outputs=hotshoe.EmbeddingOutput([0.6, 0.8])),
        hotshoe.ClassificationRequestOutput(**request, outputs=hotshoe.ClassificationOutput([0.25, 0.75])),
        hotshoe.ScoringRequestOutput(**request, outputs=hotshoe.ScoringOutput(0.5)),
    ]


def errors():
    (engine_dead,) = (kind for kind in hotshoe.EngineError.__subclasses__() if kind.__name__ == "EngineDeadError")
    return [hotshoe.InvalidRequestError("too long", "prompt", 2), hotshoe.ModelLoadError("cut"), engine_dead("closed")]


def classes_and_functions():
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                found[f"{module.__name__}:{name}"] = value
    return found


if __name__ == "__main__":
    frozen = Path(__file__).with_name("frozen")
    (frozen / "objects.pickle").write_bytes(pickle.dumps({"values": values(), "errors": errors()}))
    (frozen / "names.pickle").write_bytes(pickle.dumps(classes_and_functions()))
