"""Recurrent mixers: Gated DeltaNet, Mamba 2 and gated short convolutions.

A module is recognised by the names of its parts. Families share those and still differ, so it is replaced only once a
trial has shown that our layer gives what its own code does.
"""

import logging
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hotshoe.layers import Linear, ModelContext, RecurrentState, WeightedLayer
from hotshoe.plugin import Matrix, ModelLoadError, Precision
from hotshoe.portable import PortableAttention, PortableOps, PortableTransfer
from hotshoe_models.fallback._adapters.base import Adapter
from hotshoe_models.fallback._recurrent_layers import (
    ConvSpec,
    GatedDeltaNet,
    GatedShortConv,
    InterleavedGatedDeltaNet,
    Mamba2,
    MixerSpec,
    ScanSpec,
)
from hotshoe_models.fallback._skeleton import OURS, Skeleton

_FUSED = {"in_proj_gates": ("in_proj_b", "in_proj_a")}
_TRIAL_TOKENS = 6


class _RecurrentAdapter(Adapter):
    layer_types = ("linear_attention", "mamba", "conv", "hybrid")
    mixes_tokens = True
    parts: ClassVar[tuple[str, ...]]
    """The attributes by which the module is known."""

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return all(hasattr(module, name) for name in cls.parts)

    def layer(self, module: Any, context: ModelContext) -> nn.Module:
        """Make our layer for the module."""
        raise NotImplementedError

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        # A model's layers differ in their number alone, and one trial does for all that are otherwise alike.
        settings = {name: each for name, each in vars(module).items() if isinstance(each, int | float | str | tuple)}
        kind = (repr(module), repr({**settings, "layer_idx": None}))
        tried = vars(skeleton).setdefault("tried_mixers", set())
        if kind not in tried:
            _require_same_results(module, partial(self.layer, module))
            tried.add(kind)
        skeleton.replace(self.path, _Mixer(nn.Tanh()))

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        skeleton.replace(self.path, _Mixer(self.layer(module, context)))
        skeleton.renames.update(_FUSED)


class GatedDeltaNetAdapter(_RecurrentAdapter):
    parts = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "num_k_heads", "num_v_heads")

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        has_projections = hasattr(module, "in_proj_qkvz") or hasattr(module, "in_proj_qkv")
        return has_projections and super().recognises(module, skeleton)

    def layer(self, module: Any, context: ModelContext) -> nn.Module:
        is_interleaved = hasattr(module, "in_proj_qkvz")
        first = module.in_proj_qkvz if is_interleaved else module.in_proj_qkv
        spec = ScanSpec(
            **vars(_mixer_spec(module, first, module.conv1d)),
            key_heads=module.num_k_heads,
            heads=module.num_v_heads,
            key_size=module.head_k_dim,
            value_size=module.head_v_dim,
            norm_eps=module.norm.variance_epsilon,
        )
        return InterleavedGatedDeltaNet(context, spec) if is_interleaved else GatedDeltaNet(context, spec)


class Mamba2Adapter(_RecurrentAdapter):
    parts = ("in_proj", "conv1d", "A_log", "dt_bias", "D", "out_proj", "n_groups", "ssm_state_size")

    def layer(self, module: Any, context: ModelContext) -> nn.Module:
        norm = getattr(module, "norm", None)
        least_step, most_step = module.time_step_limit
        spec = ScanSpec(
            **vars(_mixer_spec(module, module.in_proj, module.conv1d)),
            key_heads=module.n_groups,
            heads=module.num_heads,
            key_size=module.ssm_state_size,
            value_size=module.head_dim,
            norm_eps=getattr(norm, "variance_epsilon", None),
            gate_first=not getattr(norm, "norm_before_gate", False),
            step_limits=(least_step, most_step),
        )
        scales = (module.ssm_in_multiplier, module.mup_vector) if hasattr(module, "mup_vector") else None
        return Mamba2(context, spec, scales)


class ShortConvAdapter(_RecurrentAdapter):
    parts = ("in_proj", "conv", "out_proj")

    def layer(self, module: Any, context: ModelContext) -> nn.Module:
        return GatedShortConv(context, _mixer_spec(module, module.in_proj, module.conv))


def _mixer_spec(module: Any, first: nn.Linear, conv: nn.Conv1d) -> MixerSpec:
    activation = getattr(module, "activation", None)
    return MixerSpec(
        hidden_size=first.in_features,
        conv=ConvSpec(width=conv.kernel_size[0], bias=conv.bias is not None, activation=activation),
        input_bias=first.bias is not None,
        output_bias=module.out_proj.bias is not None,
    )


class _Mixer(nn.Module):
    """Takes the place of transformers' module. Its cache and its mask are of no use to our layer."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.add_module(OURS, layer)

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        mixed: Tensor = getattr(self, OURS)(hidden_states[0])
        return mixed[None]


def _require_same_results(module: Any, make_layer: Callable[[ModelContext], nn.Module]) -> None:
    """Run the module and our layer on one short sequence, with the same made-up weights."""
    generator = torch.Generator().manual_seed(0)
    for path, part in module.named_modules():
        if isinstance(part, nn.Linear):
            part.forward = partial(_pick_features, part.out_features, zlib.crc32(path.encode()))  # type: ignore[method-assign]
            continue
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(torch.randn(weight.shape, generator=generator)))
    if hasattr(module, "chunk_size"):
        module.chunk_size = _TRIAL_TOKENS  # it pads to a whole chunk, and takes the square of that in memory

    host = torch.device("cpu")
    precision = Precision(weights=None, activations=torch.float32, cache=torch.float32)
    attention = PortableAttention(PortableTransfer(host))
    ops = PortableOps(host, precision)
    layer = make_layer(ModelContext(task="generate", ops=ops, attention=attention, device=host, precision=precision))
    for path, part in list(layer.named_modules()):
        if isinstance(part, Linear):
            part.load({"weight": _TrialMatrix([module.get_submodule(name) for name in _FUSED.get(path, [path])])})
        elif isinstance(part, WeightedLayer):
            part.load({spec.name: getattr(module.get_submodule(path), spec.name).data for spec in part.weight_specs()})
            part.after_loading()
        elif isinstance(part, RecurrentState):
            part.forward = partial(_one_fresh_run, part.shape)  # type: ignore[method-assign]

    hidden = torch.randn(_TRIAL_TOKENS, module.out_proj.out_features, generator=generator)
    if not torch.allclose(layer(hidden), _run_quietly(module, hidden), atol=1e-3, rtol=1e-3):
        raise ModelLoadError(f"it has a recurrent layer of a kind that Hotshoe lacks ({type(module).__name__})")


def _run_quietly(module: nn.Module, hidden: Tensor) -> Tensor:
    """Run transformers' code without its warning that it is slow, which would mislead: it runs only here."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        result: Tensor = module(hidden[None])[0]
    finally:
        logger.setLevel(level)
    return result


def _pick_features(count: int, seed: int, x: Tensor) -> Tensor:
    """Stand in for a matrix, without the memory of one."""
    return x[..., torch.randint(x.shape[-1], (count,), generator=torch.Generator().manual_seed(seed))]


def _one_fresh_run(shape: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
    routes = torch.zeros(len(like), 3, dtype=torch.int32)
    routes[:, 1] = torch.arange(len(like))
    return torch.empty(1, *shape), routes


class _TrialMatrix(Matrix):
    """Joins the results of transformers' linear modules."""

    def __init__(self, linears: Sequence[nn.Module]) -> None:
        self._linears = linears

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return torch.cat([each(x) for each in self._linears], dim=-1)

    def rows(self, ids: Tensor) -> Tensor:
        raise NotImplementedError
