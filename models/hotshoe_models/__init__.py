"""The built-in architectures. They register through the same hook as anyone else's."""

from hotshoe.plugin import ModelSpec, Task, hookimpl

_GENERATES: tuple[Task, ...] = ("generate", "embed")
_EMBEDS: tuple[Task, ...] = ("embed",)
_CLASSIFIES: tuple[Task, ...] = ("classify", "embed")

_ARCHITECTURES = {
    "bert:Bert": {
        "BertModel": _EMBEDS,
        "BertForMaskedLM": _EMBEDS,
        "BertForPreTraining": _EMBEDS,
        "BertForSequenceClassification": _CLASSIFIES,
    },
    "gpt2:GPT2": {
        "GPT2LMHeadModel": _GENERATES,
        "GPT2Model": _EMBEDS,
        "GPT2ForSequenceClassification": _CLASSIFIES,
    },
    "llama:Llama": {
        "LlamaForCausalLM": _GENERATES,
        "LlamaModel": _EMBEDS,
        "LlamaForSequenceClassification": _CLASSIFIES,
    },
}


@hookimpl
def hotshoe_models() -> list[ModelSpec]:
    return [
        ModelSpec(architecture=architecture, model=f"{__name__}.{model}", tasks=tasks)
        for model, architectures in _ARCHITECTURES.items()
        for architecture, tasks in architectures.items()
    ]
