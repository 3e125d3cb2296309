"""The sentence-transformers modules that follow pooling, built from our own layers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hotshoe._types.errors import ModelLoadError
from hotshoe.checkpoint.loader import WeightLoader
from hotshoe.checkpoint.pooling_rules import Stage
from hotshoe.checkpoint.source import ModelSource
from hotshoe.checkpoint.tensors import list_tensors
from hotshoe.layers import Activation, CheckpointNames, LayerNorm, Linear, ModelContext

_TORCH_LAYER_NORM_EPS = 1e-5


class _Dense(nn.Module):
    """sentence-transformers' Dense module."""

    def __init__(self, context: ModelContext, inputs: int, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.outputs: int = settings.get("out_features", inputs)
        self.linear = Linear(context, inputs, self.outputs, bias=settings.get("bias", True))
        function = str(settings.get("activation_function", "Tanh")).rpartition(".")[2].lower()
        self.activation = nn.Identity() if function == "identity" else Activation(context, function)
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            same_width = inputs == self.outputs
            self.residual = nn.Identity() if same_width else Linear(context, inputs, self.outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class _Norm(nn.Module):
    """sentence-transformers' LayerNorm module."""

    def __init__(self, context: ModelContext, size: int) -> None:
        super().__init__()
        self.norm = LayerNorm(context, size, _TORCH_LAYER_NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm.forward(x)


class _Normalize(nn.Module):
    """sentence-transformers' Normalize module."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class PoolingHead(nn.Module):
    """Maps pooled vectors of `inputs` features to embeddings of `outputs`, once `loaders` have run."""

    def __init__(self, context: ModelContext, source: ModelSource, stages: tuple[Stage, ...], inputs: int) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        self.loaders: list[WeightLoader] = []
        self.outputs = inputs
        for stage in stages:
            if stage.kind == "Normalize":
                self.stages.append(_Normalize())
                continue
            origin = f"{source.name}/{stage.folder}"
            try:
                dense = _Dense(context, self.outputs, stage.settings) if stage.kind == "Dense" else None
            except ModelLoadError as error:
                raise ModelLoadError(f"{origin}: {error}") from error
            module = dense or _Norm(context, self.outputs)
            if dense:
                self.outputs = dense.outputs
            self.stages.append(module)
            self.loaders.append(WeightLoader(module, CheckpointNames(), list_tensors(source, stage.folder), origin))

    def forward(self, pooled: Tensor) -> Tensor:
        embeddings: Tensor = self.stages(pooled)
        return embeddings
