from typing import Any

import torch

from hotshoe.plugin import DeviceError
from hotshoe_triton.chip import Chip
from hotshoe_triton.platform import TritonPlatform

# The shared memory that one program may have. Every later card has at least 99 KiB.
_SHARED_KIB = {(7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}


class CudaPlatform(TritonPlatform):
    """An NVIDIA card."""

    name = "cuda"

    @staticmethod
    def describe(properties: Any) -> Chip:
        capability = (properties.major, properties.minor)
        if capability < (7, 5):
            raise DeviceError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}, and the kernels "
                "need 7.5 or later; use the device 'cpu'"
            )
        ampere = capability >= (8, 0)
        return Chip(
            processors=properties.multi_processor_count,
            lanes=32,
            shared_bytes=_SHARED_KIB.get(capability, 99) << 10,
            matrix_units=ampere,
            bfloat16=ampere,  # torch's own query also says yes where bfloat16 is emulated
            fp8=torch.float8_e4m3fn if capability >= (8, 9) else None,
            stages=4 if ampere else 2,
            shared_operands=properties.major in (9, 10),
        )
