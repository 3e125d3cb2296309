"""A made-up format: `codes` in int8, and each row's largest magnitude in `absmax`."""

from collections.abc import Collection, Mapping

from torch import Tensor

from hotshoe.plugin import EightBitWeight, WeightFormat


class AcmeInt8(WeightFormat):
    def needs(self, present: Collection[str]) -> Collection[str] | None:
        return ("codes", "absmax") if "codes" in present else None

    def decode(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> EightBitWeight:
        return EightBitWeight(
            values=tensors["codes"], scales=tensors["absmax"].float()[:, None] / 127, block=(1, shape[1])
        )
