"""Runs a model that has no file here by transformers' own code, on our weights, attention and cache."""

from typing import Any, ClassVar

from torch import Tensor

from hotshoe.layers import CheckpointNames, Model, ModelContext, Rotary
from hotshoe.plugin import Batch
from hotshoe_models.fallback._adapters.base import BoundLayer
from hotshoe_models.fallback._images import image_inputs
from hotshoe_models.fallback._names import TensorNames
from hotshoe_models.fallback._probe import Findings, probe
from hotshoe_models.fallback._skeleton import Skeleton

_OLD_BUFFERS = ("*.inv_freq", "*.masked_bias", "*.attention.bias", "*attn.bias")
_CONTEXT_WITHOUT_POSITIONS = 1 << 17  # for a purely recurrent model, which states no limit


class Fallback(Model):
    """A decoder that runs on transformers' own code."""

    example_config: ClassVar = {
        "model_type": "gemma2",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "sliding_window": 12,
    }

    skeleton_class: ClassVar[type[Skeleton]] = Skeleton

    def __init__(self, config: Any, context: ModelContext) -> None:
        findings = self.probe(config)
        skeleton = self.skeleton_class(config, context.device, context.precision.activations)
        if not hasattr(skeleton.config, "max_position_embeddings"):
            skeleton.config.max_position_embeddings = _CONTEXT_WITHOUT_POSITIONS
        super().__init__(skeleton.config, context)
        self.hidden_size = findings.hidden_size
        self.max_positions = min([self.max_positions, *_rotary_reaches(skeleton.config)])
        tensor_names = TensorNames(skeleton)
        for adapter in findings.adapters:
            adapter.install(skeleton.whole.get_submodule(adapter.path), skeleton, context)

        self._body = skeleton.body
        paths_in_use = [skeleton.body_path]
        self._images = image_inputs(config, skeleton, context)
        if self._images:
            paths_in_use += self._images.paths
        if context.task != "embed":
            paths_in_use += skeleton.head_parts()
            self._head = skeleton.detach_head(findings.output_type)
        tensor_names.skip_all_but(paths_in_use)
        self.names = CheckpointNames(  # type: ignore[misc]  # they differ from one architecture to the next
            renames={**skeleton.renames, "_body": skeleton.body_path, "_head": skeleton.head_path},
            ignored=_OLD_BUFFERS,
            convert=tensor_names.convert,
            name_in_file=tensor_names.name_in_file,
        )
        self._bound_layers = [each for each in self._body.modules() if isinstance(each, BoundLayer)]

    def probe(self, config: Any) -> Findings:
        return probe(config)

    def forward(self, batch: Batch) -> Tensor:
        for index, layer in enumerate(self._bound_layers):
            layer.inputs = batch.layer(index)
        hidden: Tensor = self.run_body(batch).last_hidden_state[0]
        return hidden

    def run_body(self, batch: Batch) -> Any:
        if self._images:
            return self._body(**self._images(batch), use_cache=False, return_dict=True)
        return Skeleton.run(self._body, batch.token_ids, batch.positions)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None], return_dict=True).logits[0]
        return logits


def _rotary_reaches(config: Any) -> list[int]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    return [Rotary.reach(each, config.max_position_embeddings) for each in by_layer_type or [parameters]]
