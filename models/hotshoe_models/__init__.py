"""The built-in architectures. They register through the same hook as anyone else's."""

from hotshoe.plugin import ModelSpec, Task, hookimpl

_GENERATES: tuple[Task, ...] = ("generate", "embed")
_EMBEDS: tuple[Task, ...] = ("embed",)
_CLASSIFIES: tuple[Task, ...] = ("classify", "embed")


def _decoder(family: str, generator: str = "ForCausalLM") -> dict[str, tuple[Task, ...]]:
    return {
        f"{family}{generator}": _GENERATES,
        f"{family}Model": _EMBEDS,
        f"{family}ForSequenceClassification": _CLASSIFIES,
    }


def _encoder(family: str) -> dict[str, tuple[Task, ...]]:
    return {
        f"{family}Model": _EMBEDS,
        f"{family}ForMaskedLM": _EMBEDS,
        f"{family}ForTokenClassification": _CLASSIFIES,
        f"{family}ForSequenceClassification": _CLASSIFIES,
    }


_ARCHITECTURES = {
    "bert:Bert": {**_encoder("Bert"), "BertForPreTraining": _EMBEDS},
    "deepseek:DeepseekV2": _decoder("DeepseekV2"),
    "deepseek:DeepseekV3": {
        **_decoder("DeepseekV3"),
        "Glm4MoeLiteForCausalLM": _GENERATES,
        "Glm4MoeLiteModel": _EMBEDS,
    },
    "gpt2:GPT2": _decoder("GPT2", "LMHeadModel"),
    "gte:GTE": {"NewModel": _EMBEDS, "NewForSequenceClassification": _CLASSIFIES},
    "llama:Llama": {**_decoder("Llama"), "LLaMAForCausalLM": _GENERATES},  # as the first conversions spelt it
    "mistral:Mistral": _decoder("Mistral"),
    "mixtral:Mixtral": _decoder("Mixtral"),
    "mpnet:MPNet": _encoder("MPNet"),
    "olmo2:Olmo2": _decoder("Olmo2"),
    "opt:OPT": _decoder("OPT"),
    "qwen2:Qwen2": _decoder("Qwen2"),
    "qwen3:Qwen3": _decoder("Qwen3"),
    "qwen3:Qwen3Moe": _decoder("Qwen3Moe"),
    "roberta:Roberta": {**_encoder("Roberta"), **_encoder("XLMRoberta")},
}


@hookimpl
def hotshoe_models() -> list[ModelSpec]:
    implemented = [
        ModelSpec(architecture=architecture, model=f"{__name__}.{model}", tasks=tasks)
        for model, architectures in _ARCHITECTURES.items()
        for architecture, tasks in architectures.items()
    ]
    minicpmv = ModelSpec(
        architecture="MiniCPMV", model=f"{__name__}.minicpmv:MiniCPMV", tasks=("generate",), config_type="qwen2"
    )
    fallback = ModelSpec(
        architecture="TransformersForCausalLM", model=f"{__name__}.fallback:Fallback", tasks=_GENERATES, fallback=True
    )
    pooling = f"{__name__}.fallback.pooling:PoolingFallback"
    classifiers = ModelSpec(
        architecture="TransformersForSequenceClassification", model=pooling, tasks=_CLASSIFIES, fallback=True
    )
    encoders = ModelSpec(architecture="TransformersModel", model=pooling, tasks=_EMBEDS, fallback=True)
    return [*implemented, minicpmv, fallback, classifiers, encoders]
