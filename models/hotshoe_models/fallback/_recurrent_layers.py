"""Our layers for the recurrent mixers of hybrid models. Attributes have the names of the checkpoints' tensors.

Each maps [tokens, hidden size] to the same. Sizes are the whole model's, and each rank computes its own heads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from hotshoe.layers import Cut, Linear, ModelContext, RecurrentState, WeightedLayer, WeightSpec
from hotshoe.plugin import ActivationKind, Matrix, ModelLoadError


@dataclass(frozen=True, kw_only=True)
class ConvSpec:
    """A short causal convolution."""

    width: int
    bias: bool
    activation: str | None = None


@dataclass(frozen=True, kw_only=True)
class MixerSpec:
    """What every recurrent mixer has: a projection on either side of a convolution."""

    hidden_size: int
    conv: ConvSpec
    input_bias: bool
    output_bias: bool


@dataclass(frozen=True, kw_only=True)
class ScanSpec(MixerSpec):
    """A mixer whose state is a matrix for each head. Mamba 2 calls key heads groups, and their size its state size."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    norm_eps: float | None
    """None if the result is gated without a norm."""
    gate_first: bool = False
    step_limits: tuple[float, float] = (0, torch.inf)


@dataclass(frozen=True)
class _Share:
    """One rank's units, such as heads, out of `count` that have `size` features each."""

    own: range
    count: int
    size: int = 1

    @property
    def features(self) -> range:
        return range(self.own.start * self.size, self.own.stop * self.size)


def _weight_spec(name: str, parts: Sequence[_Share], *other_sizes: int) -> WeightSpec:
    is_cut = any(len(part.own) < part.count for part in parts)
    cut = Cut(0, tuple(part.features for part in parts)) if is_cut else None
    return WeightSpec(name, tuple((part.count * part.size, *other_sizes) for part in parts), cut=cut)


def _widths(parts: Sequence[_Share]) -> list[int]:
    return [len(part.features) for part in parts]


class _Projection(Linear):
    """A fused projection, of which a rank computes the given share of each part."""

    def __init__(self, context: ModelContext, spec: MixerSpec, parts: Sequence[_Share]) -> None:
        super().__init__(context, spec.hidden_size, [part.count * part.size for part in parts], bias=spec.input_bias)
        self._parts = parts

    def weight_specs(self) -> Sequence[WeightSpec]:
        cut = _weight_spec("", self._parts).cut
        return [replace(spec, cut=cut) for spec in super().weight_specs()]


class _CausalConv(WeightedLayer):
    weight: Tensor

    def __init__(self, context: ModelContext, spec: ConvSpec, parts: Sequence[_Share]) -> None:
        super().__init__(context)
        activation = "silu" if spec.activation == "swish" else spec.activation
        if activation not in (None, *get_args(ActivationKind)):
            raise ModelLoadError(f"its convolution has the activation {activation!r}")
        self._activation = cast(ActivationKind | None, activation)
        self._spec = spec
        self._parts = parts
        self.bias: Tensor | None
        self.register_buffer("bias", None)
        self.state = RecurrentState(context, (spec.width - 1, sum(_widths(parts))), context.precision.activations)

    def weight_specs(self) -> Sequence[WeightSpec]:
        weight = _weight_spec("weight", self._parts, 1, self._spec.width)
        return (weight, _weight_spec("bias", self._parts)) if self._spec.bias else (weight,)

    def after_loading(self) -> None:
        self.weight = self.weight[:, 0].T.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return self.context.ops.causal_conv(x, self.weight, self.bias, self._activation, *self.state(x))


class _GatedNorm(WeightedLayer):
    """Normalises `groups` apart. With `shared_weight` they all have the same weight."""

    weight: Tensor

    def __init__(
        self, context: ModelContext, spec: ScanSpec, values: _Share, groups: int, *, shared_weight: bool = False
    ) -> None:
        super().__init__(context)
        assert spec.norm_eps is not None
        self._eps = spec.norm_eps
        self._gate_first = spec.gate_first
        self._values = values
        self._groups = groups
        self._group_size = values.count * values.size // groups
        self._shared_weight = shared_weight

    def weight_specs(self) -> Sequence[WeightSpec]:
        if self._shared_weight:
            return (WeightSpec("weight", ((self._group_size,),)),)
        return (_weight_spec("weight", [self._values]),)

    def after_loading(self) -> None:
        if self._shared_weight:
            self.weight = self.weight.repeat(len(self._values.features) // self._group_size)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        ranks = self.context.ranks
        if self._groups >= ranks.count:
            return self.context.ops.gated_rms_norm(x, gate, self.weight, self._eps, self._group_size, self._gate_first)
        # A group lies on several ranks.
        gated = x * functional.silu(gate.float())
        normalised = gated if self._gate_first else x.float()
        by_rank = ranks.gather(normalised.square().mean(-1, keepdim=True))
        mean_square = by_rank.unflatten(1, (self._groups, -1))[:, ranks.heads(self._groups)[0]].mean(-1, keepdim=True)
        scaled: Tensor = gated * (mean_square + self._eps).rsqrt() * self.weight
        return scaled.to(x.dtype)


class _ScanMixer(WeightedLayer):
    """What Gated DeltaNet and Mamba 2 have in common."""

    head_weights: tuple[str, ...] = ("dt_bias", "A_log")
    dt_bias: Tensor
    decay_rates: Tensor

    def __init__(self, context: ModelContext, spec: ScanSpec, own_key_heads: range) -> None:
        super().__init__(context)
        own_heads = context.ranks.share(spec.heads, "recurrent heads")
        self._spec = spec
        self._heads = _Share(own_heads, spec.heads)
        self._keys = _Share(own_key_heads, spec.key_heads, spec.key_size)
        self._values = _Share(own_heads, spec.heads, spec.value_size)
        self.state = RecurrentState(context, (len(own_heads), spec.key_size, spec.value_size), torch.float32)
        inner_size = spec.heads * spec.value_size
        self.out_proj = Linear(context, inner_size, spec.hidden_size, bias=spec.output_bias, split="inputs")

    def weight_specs(self) -> Sequence[WeightSpec]:
        return [_weight_spec(name, [self._heads]) for name in self.head_weights]

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        wide = {name: weight.float() for name, weight in weights.items() if isinstance(weight, Tensor)}
        wide["decay_rates"] = wide.pop("A_log").exp()
        super().load(wide)

    @staticmethod
    def _as_heads(x: Tensor, parts: Sequence[_Share]) -> list[Tensor]:
        pieces = x.split_with_sizes(_widths(parts), dim=1)
        return [piece.unflatten(1, (-1, part.size)) for piece, part in zip(pieces, parts, strict=True)]


class _DeltaNet(_ScanMixer):
    def __init__(self, context: ModelContext, spec: ScanSpec) -> None:
        super().__init__(context, spec, context.ranks.share(spec.key_heads, "recurrent key heads"))
        self._convolved = (self._keys, self._keys, self._values)
        self.conv1d = _CausalConv(context, spec.conv, self._convolved)
        self.norm = _GatedNorm(context, spec, self._values, spec.heads, shared_weight=True)

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Return the queries, keys and values as one, the output's gate, the strengths and the time steps."""
        raise NotImplementedError

    def forward(self, hidden: Tensor) -> Tensor:
        qkv, gate, strengths, time_steps = self.project(hidden)
        query, key, value = self._as_heads(self.conv1d(qkv), self._convolved)
        mixed = self.context.ops.gated_delta_rule(
            query, key, value, time_steps, strengths, self.dt_bias, self.decay_rates, *self.state(hidden)
        )
        return self.out_proj.forward(self.norm(mixed.flatten(1), gate))


class GatedDeltaNet(_DeltaNet):
    """Gated DeltaNet with a projection for each input, as in Qwen3.5. `in_proj_gates` is the file's b, then its a."""

    def __init__(self, context: ModelContext, spec: ScanSpec) -> None:
        super().__init__(context, spec)
        self.in_proj_qkv = _Projection(context, spec, self._convolved)
        self.in_proj_z = _Projection(context, spec, [self._values])
        self.in_proj_gates = _Projection(context, spec, [self._heads, self._heads])

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        return self.in_proj_qkv(hidden), self.in_proj_z(hidden), *self.in_proj_gates(hidden).chunk(2, dim=1)


class InterleavedGatedDeltaNet(_DeltaNet):
    """Gated DeltaNet whose two projections hold all that belongs to one key head together, as in Qwen3-Next."""

    def __init__(self, context: ModelContext, spec: ScanSpec) -> None:
        super().__init__(context, spec)
        sharing = spec.heads // spec.key_heads
        self._sizes = [spec.key_size, spec.key_size, sharing * spec.value_size, sharing * spec.value_size]
        self.in_proj_qkvz = _Projection(context, spec, [replace(self._keys, size=sum(self._sizes))])
        self.in_proj_ba = _Projection(context, spec, [replace(self._keys, size=2 * sharing)])

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        by_key_head = (len(self._keys.own), -1)
        *qkv, gate = self.in_proj_qkvz(hidden).unflatten(1, by_key_head).split_with_sizes(self._sizes, dim=2)
        strengths, time_steps = self.in_proj_ba(hidden).unflatten(1, by_key_head).chunk(2, dim=2)
        joined = torch.cat([each.flatten(1) for each in qkv], dim=1)
        return joined, gate.flatten(1), strengths.flatten(1), time_steps.flatten(1)


class Mamba2(_ScanMixer):
    """A Mamba 2 mixer. `scales` multiply its input, and each feature of its first projection."""

    head_weights = (*_ScanMixer.head_weights, "D")
    D: Tensor

    def __init__(self, context: ModelContext, spec: ScanSpec, scales: tuple[float, Tensor] | None) -> None:
        super().__init__(context, spec, context.ranks.heads(spec.key_heads))
        self._convolved = (self._values, self._keys, self._keys)
        parts = (self._values, *self._convolved, self._heads)
        self.in_proj = _Projection(context, spec, parts)
        self.conv1d = _CausalConv(context, spec.conv, self._convolved)
        self.norm = None if spec.norm_eps is None else _GatedNorm(context, spec, self._values, spec.key_heads)
        self._input_scale = 1.0
        self._feature_scales: Tensor | None
        self.register_buffer("_feature_scales", None)
        if scales:
            self._input_scale = scales[0]
            pieces = scales[1].flatten().split_with_sizes(self.in_proj.outputs)
            own = [piece[part.features.start : part.features.stop] for piece, part in zip(pieces, parts, strict=True)]
            self._feature_scales = torch.cat(own).to(context.precision.activations)

    def forward(self, hidden: Tensor) -> Tensor:
        ops = self.context.ops
        if self._feature_scales is None:
            projected = self.in_proj(hidden)
        else:
            projected = self.in_proj(hidden * self._input_scale) * self._feature_scales
        widths = [len(self._values.features), sum(_widths(self._convolved)), len(self._heads.own)]
        gate, inputs, time_steps = projected.split_with_sizes(widths, dim=1)
        value, key, query = self._as_heads(self.conv1d(inputs), self._convolved)
        weights = (self._spec.step_limits, self.dt_bias, self.decay_rates, self.D)
        mixed = ops.selective_scan(query, key, value, time_steps, *weights, *self.state(hidden)).flatten(1)
        gated = self.norm(mixed, gate) if self.norm else mixed * ops.activation(gate, "silu")
        return self.out_proj.forward(gated)


class GatedShortConv(nn.Module):
    """A convolution with a gate before it and another after, as in LFM2."""

    def __init__(self, context: ModelContext, spec: MixerSpec) -> None:
        super().__init__()
        size = spec.hidden_size
        channels = _Share(context.ranks.share(size, "features"), size)
        self.in_proj = _Projection(context, spec, [channels] * 3)
        self.conv = _CausalConv(context, spec.conv, [channels])
        self.out_proj = Linear(context, size, size, bias=spec.output_bias, split="inputs")

    def forward(self, hidden: Tensor) -> Tensor:
        input_gate, output_gate, x = self.in_proj(hidden).chunk(3, dim=1)
        return self.out_proj.forward(output_gate * self.conv(input_gate * x))
