"""The op table: all the arithmetic that layers and the sampler ask of a device, attention apart."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from hotshoe.plugin._experts import route
from hotshoe.plugin._recurrent_ops import RecurrentOps

if TYPE_CHECKING:
    from torch import Tensor

    from hotshoe.plugin._experts import ExpertsSpec, Mixture, RoutingSpec, StackedExperts
    from hotshoe.plugin._weights import EightBitWeight, FourBitWeight, PackedWeight

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"]


class Matrix(ABC):
    """A weight of shape [outputs, inputs], in whatever layout its device likes."""

    @abstractmethod
    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Map [tokens, inputs] to [tokens, outputs]: `x @ weight.T + bias`."""

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """Look up `weight[ids]` as activations. A tied embedding and output head thus share one copy."""


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """A mixture of gated MLPs. The matrices came from the op table that is handed this."""

    gate_up: tuple[Matrix, ...]
    down: tuple[Matrix, ...]
    activation: ActivationKind
    chosen: int
    """How many experts a token goes to."""
    renormalize: bool
    """Whether their shares are scaled to add up to 1."""


class Ops(RecurrentOps, ABC):
    """Subclass `hotshoe.portable.PortableOps` and override any subset.

    Activations are [tokens, features] unless said otherwise, and may be column slices of a wider tensor.
    Integers are int32. No op changes its arguments, and no row of a result depends on another row, except in
    `RecurrentOps` and for the `y` of `add_lora`.
    """

    @abstractmethod
    def dense(self, weight: Tensor) -> Matrix:
        """Take over a floating-point host tensor, already in the type that `Precision.weights` names."""

    @abstractmethod
    def eight_bit(self, weight: EightBitWeight) -> Matrix:
        """Take over an int8 or fp8 weight from the host, keeping it compressed."""

    @abstractmethod
    def four_bit(self, weight: FourBitWeight) -> Matrix:
        """Take over a 4-bit weight from the host, keeping it compressed."""

    def packed(self, weight: PackedWeight) -> Matrix | None:
        """Take over a packed weight from the host, keeping it compressed. With None the core uses `PortableMatrix`."""
        return None

    def round_groups(self, groups: Tensor, levels: Tensor | None, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """Quantise [groups, 32] weights on the host. Return their bytes and their float32 scales, [groups, 1].

        They are rounded to int8, or to 16 rising, whole `levels`, two codes to a byte. A group's largest weight is
        tried at each of `peaks`. Override this only for speed: every platform must get the same weights.
        """
        from hotshoe.plugin._rounding import round_groups

        return round_groups(groups, levels, peaks)

    @abstractmethod
    def experts(self, weights: ExpertWeights) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the mixture, as a function of activations and the router's logits, [tokens, experts].

        It sums the outputs of the experts with the highest logits, each times its share: the softmax of all the logits.
        `routed_experts` serves more models. This one is used where a class overrides it and not that, and for experts
        that cannot be stacked.
        """

    def route(self, logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their float32 shares, both [tokens, chosen], in any order.

        `bias`, [experts], is added to the scores to choose by, but not to the shares. A row that holds NaN gets NaN
        shares or is routed by its other logits, and its experts are in range.
        """
        return route(logits, spec, bias)

    def routed_experts(self, spec: ExpertsSpec, weights: StackedExperts) -> Mixture | None:
        """Take over a layer's experts from the host, keeping them compressed, and return `mix(x, experts, shares)`.

        It sums the outputs of each token's experts, times their shares. Its arguments are as `route` returns them.
        With None, which `PortableOps` never returns, each expert gets matrices of its own and runs on every token.
        """
        return None

    def experts_workspace_bytes(self, spec: ExpertsSpec, tokens: int) -> int:
        """Bound the temporary memory of one call of a mixture, for the memory plan."""
        return 4 * tokens * (4 * spec.size + 3 * spec.up_size)

    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        """Join two [tokens, heads, size] tensors, of any strides, along their last axis."""
        import torch

        return torch.cat((x, y), dim=-1)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Take over a matrix for each attention head, [heads, outputs, inputs], which is on the device already.

        Return the function that maps [tokens, heads, inputs] to [tokens, heads, outputs].
        """
        return lambda x: (x.transpose(0, 1) @ weight.to(x.dtype).mT).transpose(0, 1)

    def add_lora(
        self, y: Tensor, x: Tensor, slots: Tensor, a: Tensor, b: Tensor, ranks: Tensor, outputs: tuple[int, ...]
    ) -> Tensor:
        """Add each token's LoRA product to `y`, which a layer made of `x`. It may overwrite `y` and return that.

        `slots`, [tokens], names each token's adapter, or is -1 for none. A fused layer has several parts, whose widths
        are `outputs`. For slot s, the columns c of part p gain `x @ a[s, p].T @ b[s, :, c]`.

        `a` is [slots, parts, rank, inputs] and `b` is [slots, rank, sum(outputs)], both contiguous, finite and typed as
        activations. Past the first `ranks[s, p]` along their rank axis they are zero, so a kernel may stop there. The
        core overwrites all three in place between steps.
        """
        import torch

        count, parts, rank, _ = a.shape
        # Every token meets every slot, so that no shape depends on the batch.
        narrow = (x @ a.flatten(0, 2).T).view(-1, count, parts, rank)
        foreign = slots[:, None] != torch.arange(count, dtype=slots.dtype, device=slots.device)
        narrow = narrow.masked_fill(foreign[:, :, None, None], 0)
        widening = b.flatten(0, 1).split(list(outputs), dim=1)
        return y + torch.cat([narrow[:, :, part].flatten(1) @ widening[part] for part in range(parts)], dim=1)

    @property
    def _prefers_separate_experts(self) -> bool:
        """Whether `experts` was overridden after `routed_experts`, and so is the one that the device has tuned."""
        for each in type(self).__mro__:
            if "routed_experts" in vars(each):
                return False
            if "experts" in vars(each):
                return True
        return False

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Add two tensors of one shape."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Divide each row by its root mean square, and scale it."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Standardise each row, then scale and shift it."""

    @abstractmethod
    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum."""

    @abstractmethod
    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """Return float32 [tokens, 2 * frequencies]: the cosines, then the sines, each times `scale`."""

    @abstractmethod
    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        """Rotate [tokens, heads, size], pairing feature i with i + frequencies. Features past those are kept."""

    def rotary_pair(self, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Apply `rotary` to both. They differ only in their heads, of which the key has no more than the query."""
        return self.rotary(query, angles), self.rotary(key, angles)

    @abstractmethod
    def activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        """Apply an activation function."""

    @abstractmethod
    def gated_activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        """Multiply the activation of each row's first half by its second half."""

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """Turn float32 logits into log-probabilities."""

    @abstractmethod
    def argmax(self, logits: Tensor) -> Tensor:
        """Return the first index of each row's maximum. The index is in range even if the row holds NaN."""

    @abstractmethod
    def sample(
        self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor
    ) -> Tensor:
        """Draw one index from each row of float32 logits; every other argument has one value per row.

        A temperature of 0 means `argmax`. Otherwise min-p, top-k (1 to the vocabulary size) and top-p are
        applied in that order, and each keeps all tokens that tie at its cut. The result is the first index
        at which the cumulative probability exceeds `uniform`. It is in range even if the row holds NaN.
        """
