"""Mixtures of experts: how a token chooses its experts, what they compute, and their weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from hotshoe.plugin._ops import ActivationKind, Ops
    from hotshoe.plugin._weights import EightBitWeight, FourBitWeight, PackedWeight

Mixture = Callable[["Tensor", "Tensor", "Tensor"], "Tensor"]


@dataclass(frozen=True, kw_only=True)
class RoutingSpec:
    """How a router's logits choose a token's experts, and give each a share of the result."""

    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """What turns logits into scores. The highest are chosen, and are the shares."""
    renormalize: bool = False
    """Whether the shares are scaled to add up to 1."""
    scale: float = 1.0
    """Multiplies the shares last."""
    groups: int = 1
    """The experts form this many equal groups of neighbours, and only the best `chosen_groups` can be chosen from."""
    chosen_groups: int = 1
    group_rank_by: int = 1
    """A group is as good as the sum of this many of its highest scores."""


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """One layer's experts. Each computes `down(activate(up(x)))`."""

    count: int
    chosen: int
    """How many a token goes to."""
    size: int
    inner_size: int
    activation: ActivationKind | Literal["relu2"] = "silu"
    """ "relu2" is the square of "relu"."""
    gated: bool = True
    """Whether `up` has twice `inner_size` outputs: the gate, which is activated, and then what it multiplies."""
    limit: float | None = None
    """Before anything else, the gate is clamped from above to this, and what it multiplies from both sides."""
    alpha: float = 1.0
    """The activation `f(x)` becomes `f(alpha * x) / alpha`, so "silu" becomes `x * sigmoid(alpha * x)`."""
    offset: float = 0.0
    """Added to what the gate multiplies."""
    scales_input: bool = False
    """Whether an expert's share multiplies its input, as in Llama 4, and not its output."""

    @property
    def up_size(self) -> int:
        """The outputs of one expert's `up`."""
        return 2 * self.inner_size if self.gated else self.inner_size

    def activate(self, x: Tensor, ops: Ops) -> Tensor:
        """Map [tokens, up_size] to [tokens, inner_size]. This is the reference for the fields above."""
        gate = x[:, : self.inner_size]
        linear = x[:, self.inner_size :]
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            linear = linear.clamp(-self.limit, self.limit)
        if self.alpha != 1:
            gate = gate * self.alpha
        if self.activation == "relu2":
            gate = ops.activation(gate, "relu").square()
        else:
            gate = ops.activation(gate, self.activation)
        if self.alpha != 1:
            gate = gate / self.alpha
        if self.offset:
            linear = linear + self.offset
        return gate * linear if self.gated else gate


@dataclass(frozen=True, kw_only=True)
class StackedExperts:
    """The weights of all of a layer's experts, on the host: the first expert's rows, then the second's, and so on.

    A dense stack is contiguous, so `.view(count, -1, inputs)` is what a grouped product takes. In a quantised one no
    block of scales spans two experts, and the inputs are in order.
    """

    up: Tensor | EightBitWeight | FourBitWeight | PackedWeight
    """[count * up_size, size]."""
    down: Tensor | EightBitWeight | FourBitWeight | PackedWeight
    """[count * size, inner_size]."""
    up_bias: Tensor | None = None
    """[count, up_size], typed as activations."""
    down_bias: Tensor | None = None
    """[count, size], likewise."""


def route(logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The default of `Ops.route`. It uses only the methods of tensors, since this package does not import torch."""
    scores = logits.float().softmax(-1) if spec.scoring == "softmax" else logits.float().sigmoid()
    merits = scores if bias is None else scores + bias
    if spec.chosen_groups < spec.groups:
        grouped = merits.view(merits.shape[0], spec.groups, -1)
        of_groups = grouped.topk(spec.group_rank_by).values.sum(-1)
        losers = of_groups.topk(spec.groups - spec.chosen_groups, largest=False).indices
        penalties = of_groups.new_zeros(of_groups.shape).scatter(-1, losers, float("-inf"))
        merits = (grouped + penalties[..., None]).flatten(1)
    experts = merits.topk(spec.chosen).indices
    shares = scores.gather(-1, experts)
    if spec.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)  # sigmoids may all be 0
    return experts.int(), shares * spec.scale
