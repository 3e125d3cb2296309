"""`quantization="int8"` or `"int4"`: rounds a checkpoint's matrices as they load, with no calibration data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.layers import Embedding, Linear, OutputHead, RoutedExperts, Router, WeightedLayer
from hotshoe.plugin import Capabilities, EightBitWeight, FourBitWeight, ModelTraits, Ops, WeightKind
from hotshoe.plugin._rounding import round_groups

_KINDS: dict[str, WeightKind] = {"int8": "int8", "int4": "4bit"}
# vLLM's other names for a stored format. Each picks a kernel there, which here is the platform's business.
_OTHER_NAMES = {
    "auto-round": ("auto_round", "inc"),
    "awq": ("awq_marlin", "auto_awq", "moe_wna16"),
    "compressed-tensors": ("compressed_tensors",),
    "fbgemm_fp8": ("fp8",),
    "gptq": ("gptq_marlin", "gptq_bitblas", "auto_gptq", "moe_wna16"),
    "modelopt": ("modelopt_fp4", "modelopt_mixed", "fp8"),
}
_GROUP = 32
_ROUNDED_LAYERS = (Linear, RoutedExperts, Embedding, OutputHead)

# Fitted by Lloyd's algorithm to bell-shaped groups whose largest weight is near the first, which leaves two thirds of
# the squared error of evenly spaced levels. They are rounded to span 6 bits, so that products can be added up in 16.
_LEVELS = torch.tensor([-35, -29, -22, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 28], dtype=torch.float32)
# The values that a group's largest weight is tried at.
_FOUR_BIT_PEAKS = torch.tensor([-35, -33, -37, -31, -29, -39.5, 28, -26.5])
_EIGHT_BIT_PEAKS = torch.arange(-128.0, -124)


class Quantizer:
    """Rounds dense matrices to 8 or 4 bits.

    Groups of 32 weights share a scale. Scales are rounded to bfloat16, so a device may keep them in 16 bits.
    """

    def __init__(
        self,
        kind: WeightKind,
        device_kinds: Sequence[WeightKind],
        ops: Ops | None = None,
        *,
        integer_products: bool = True,
    ) -> None:
        self._round_groups = round_groups if ops is None else ops.round_groups
        self._integer_products = integer_products
        self._kind = kind
        self._vocabulary_kind: WeightKind = "int8" if "int8" in device_kinds else kind

    def size(self, layer: WeightedLayer, shape: tuple[int, ...]) -> int | None:
        """Return the bytes that the matrix will take, or None if it is to stay as it is."""
        outputs, inputs = shape
        if not isinstance(layer, _ROUNDED_LAYERS) or isinstance(layer, Router) or inputs % _GROUP:
            return None
        weights = outputs * inputs
        weights_per_byte = 1 if self._kind_for(layer) == "int8" else 2
        return weights // weights_per_byte + 4 * (weights // _GROUP)

    def __call__(self, layer: WeightedLayer, weight: Tensor) -> EightBitWeight | FourBitWeight:
        eight_bits = self._kind_for(layer) == "int8"
        grid = (None, _EIGHT_BIT_PEAKS) if eight_bits else (_LEVELS, _FOUR_BIT_PEAKS)
        stored, scales = self._round_groups(weight.reshape(-1, _GROUP), *grid)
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


def quantizer_for(args: EngineArgs, config: ModelConfig, capabilities: Capabilities, ops: Ops) -> Quantizer | None:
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
        return _like_the_stored(config, capabilities, ops) if args.load_format == "dummy" else None
    if asked is None:
        return None
    if asked not in _KINDS:
        raise ConfigurationError(
            f"quantization must be 'int8' or 'int4' for a checkpoint that is not quantised, not {asked!r}"
        )
    if _KINDS[asked] not in capabilities.weights:
        kinds = ", ".join(capabilities.weights)
        raise ConfigurationError(f"this device has no quantization={asked!r}; its weights are {kinds}")
    return Quantizer(_KINDS[asked], capabilities.weights, ops, integer_products=args.dtype != "float32")


def traits_of(args: EngineArgs, config: ModelConfig) -> ModelTraits:
    dtype = config.fields.get("dtype") or config.fields.get("torch_dtype")
    is_quantised = bool(config.quant_method or args.quantization)
    return ModelTraits(
        task=config.task,
        stored_dtype=None if is_quantised or not dtype else str(dtype).removeprefix("torch."),
        integer_products=not config.quant_method and args.quantization in _KINDS and args.dtype != "float32",
    )


def _like_the_stored(config: ModelConfig, capabilities: Capabilities, ops: Ops) -> Quantizer | None:
    """Return a quantizer that makes random weights as narrow as the real ones, for benchmarks."""
    kind: WeightKind = "4bit" if config.stated_bits <= 4 else "int8"
    if kind not in capabilities.weights:
        return None
    return Quantizer(kind, capabilities.weights, ops, integer_products=False)
