"""`quantization="int8"` or `"int4"`: rounds a checkpoint's matrices as they load, with no calibration data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.layers import Embedding, Linear, OutputHead, QKVLinear, RoutedExperts, WeightedLayer
from hotshoe.plugin import Capabilities, EightBitWeight, FourBitWeight, WeightKind

_KINDS: dict[str, WeightKind] = {"int8": "int8", "int4": "4bit"}
# vLLM's other names for a stored format. Each picks a kernel there, which here is the platform's business.
_OTHER_NAMES = {
    "awq": ("awq_marlin", "auto_awq", "moe_wna16"),
    "compressed-tensors": ("compressed_tensors",),
    "fbgemm_fp8": ("fp8",),
    "gptq": ("gptq_marlin", "gptq_bitblas", "auto_gptq", "moe_wna16"),
}
_GROUP = 32
_GROUPS_AT_ONCE = 4096  # their float32 temporaries stay in a core's cache

# Fitted by Lloyd's algorithm to bell-shaped groups whose largest weight is scaled to near -127. That has two thirds
# of the squared error of evenly spaced levels.
_LEVELS = torch.tensor([-127, -104, -78, -59, -45, -32, -21, -10, 0, 10, 20, 31, 44, 58, 76, 100], dtype=torch.float32)
# The nearest level to each half-integer step from -128 up. Every midpoint between levels lies on such a step.
_CODE_OF_STEP = torch.bucketize(torch.arange(512) / 2 - 127.75, (_LEVELS[1:] + _LEVELS[:-1]) / 2)
_LEVEL_OF_STEP = _LEVELS[_CODE_OF_STEP]


class _Grid(NamedTuple):
    """The levels that weights are rounded to."""

    nearest: Callable[[Tensor], Tensor]
    peaks: Sequence[float]
    """The values that a group's largest weight is tried at."""


def _steps(values: Tensor) -> Tensor:
    return values.mul(2).add_(256).clamp_(0, 511).int().flatten()


_EIGHT_BITS = _Grid(lambda values: values.round().clamp_(-128, 127), (-128, -127, -126, -125))
_FOUR_BITS = _Grid(
    lambda values: _LEVEL_OF_STEP.index_select(0, _steps(values)).view_as(values), (-127, -118, -136, -108)
)


class Quantizer:
    """Rounds dense matrices to 8 or 4 bits.

    Groups of 32 weights share a scale. Scales are rounded to bfloat16, so a device may keep them in 16 bits.
    """

    def __init__(self, kind: WeightKind, device_kinds: Sequence[WeightKind], *, integer_products: bool = True) -> None:
        self._integer_products = integer_products
        self._kind = kind
        self._vocabulary_kind: WeightKind = "int8" if "int8" in device_kinds else kind

    def size(self, layer: WeightedLayer, shape: tuple[int, ...]) -> int | None:
        """Return the bytes that the matrix will take, or None if it is to stay as it is."""
        outputs, inputs = shape
        if type(layer) not in (Linear, QKVLinear, RoutedExperts, Embedding, OutputHead) or inputs % _GROUP:
            return None
        weights = outputs * inputs
        weights_per_byte = 1 if self._kind_for(layer) == "int8" else 2
        return weights // weights_per_byte + 4 * (weights // _GROUP)

    def __call__(self, layer: WeightedLayer, weight: Tensor) -> EightBitWeight | FourBitWeight:
        eight_bits = self._kind_for(layer) == "int8"
        groups = weight.reshape(-1, _GROUP)
        scales = torch.empty(len(groups), 1)
        stored = torch.empty(len(groups), _GROUP if eight_bits else _GROUP // 2, dtype=torch.uint8)
        grid = _EIGHT_BITS if eight_bits else _FOUR_BITS
        pieces = [each.split(_GROUPS_AT_ONCE) for each in (groups, scales, stored)]
        for part, its_scales, its_bytes in zip(*pieces, strict=True):
            values = part.float()
            its_scales[:] = _best_scales(values, grid)
            values = values / its_scales
            if eight_bits:
                its_bytes.view(torch.int8)[:] = _EIGHT_BITS.nearest(values)
            else:
                codes = _CODE_OF_STEP.to(torch.uint8).index_select(0, _steps(values)).view_as(values)
                its_bytes[:] = codes[:, ::2] | codes[:, 1::2] << 4
        scales = scales.view(len(weight), -1)
        stored = stored.view(len(weight), -1)
        if eight_bits:
            return EightBitWeight(
                values=stored.view(torch.int8),
                scales=scales,
                block=(1, _GROUP),
                integer_products=self._integer_products,
            )
        return FourBitWeight(
            codes=stored, scales=scales, group_size=_GROUP, table=_LEVELS, integer_products=self._integer_products
        )

    def _kind_for(self, layer: WeightedLayer) -> WeightKind:
        # An error in the output head goes straight into the logits.
        return self._kind if isinstance(layer, Linear | RoutedExperts) else self._vocabulary_kind


def quantizer_for(args: EngineArgs, config: ModelConfig, capabilities: Capabilities) -> Quantizer | None:
    """Return the quantizer that the options ask for, if any.

    As in vLLM, `quantization` may also name the format that the checkpoint is in, which changes nothing.
    """
    stored = config.quant_method
    asked = args.quantization
    if args.load_format == "bitsandbytes" and stored != "bitsandbytes":
        reason = f"{args.model} was not saved by bitsandbytes, so leave out load_format='bitsandbytes'"
        if not stored:
            reason += "; quantization='int4' rounds it to 4 bits as it loads"
        raise ConfigurationError(reason)
    if stored:
        if asked and asked.lower() not in (stored, *_OTHER_NAMES.get(stored, ())):
            raise ConfigurationError(
                f"{args.model} is quantised already ({stored}), so leave out quantization={asked!r}"
            )
        return _like_the_stored(config, capabilities) if args.load_format == "dummy" else None
    if asked is None:
        return None
    if asked not in _KINDS:
        raise ConfigurationError(
            f"quantization must be 'int8' or 'int4' for a checkpoint that is not quantised, not {asked!r}"
        )
    if _KINDS[asked] not in capabilities.weights:
        kinds = ", ".join(capabilities.weights)
        raise ConfigurationError(f"this device has no quantization={asked!r}; its weights are {kinds}")
    return Quantizer(_KINDS[asked], capabilities.weights, integer_products=args.dtype != "float32")


def _like_the_stored(config: ModelConfig, capabilities: Capabilities) -> Quantizer | None:
    """Return a quantizer that makes random weights as narrow as the real ones, for benchmarks."""
    kind: WeightKind = "4bit" if config.stated_bits <= 4 else "int8"
    if kind not in capabilities.weights:
        return None
    return Quantizer(kind, capabilities.weights, integer_products=False)


def _best_scales(groups: Tensor, grid: _Grid) -> Tensor:
    """Try each of the grid's peaks, fit the scale to the levels that it gives, and keep what leaves the least error."""
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    peak.masked_fill_(peak.abs() < 1e-30, 1)
    unit = groups / peak
    errors = []
    scales = []
    for target in grid.peaks:
        levels = grid.nearest(unit * target)
        fitted = (levels * unit).sum(-1, keepdim=True) / (levels * levels).sum(-1, keepdim=True)
        scales.append((fitted.nan_to_num_(1) * peak).bfloat16().float())
        errors.append(levels.mul_(scales[-1] / peak).sub_(unit).square_().sum(-1, keepdim=True))
    return torch.cat(scales, -1).gather(-1, torch.cat(errors, -1).argmin(-1, keepdim=True))
