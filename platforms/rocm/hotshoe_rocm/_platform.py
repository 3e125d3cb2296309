from typing import Any

import torch

from hotshoe.plugin import DeviceError
from hotshoe_triton.chip import Chip
from hotshoe_triton.platform import TritonPlatform

# Those with matrix units. Triton 3.9 does not compile for gfx1030 at all.
_SUPPORTED = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class RocmPlatform(TritonPlatform):
    """An AMD card."""

    name = "rocm"

    @staticmethod
    def describe(properties: Any) -> Chip:
        architecture: str = properties.gcnArchName  # such as "gfx942:sramecc+:xnack-"
        if not architecture.startswith(_SUPPORTED):
            raise DeviceError(
                f"{properties.name} is a {architecture.partition(':')[0]}, and the kernels need an MI100 or later, "
                "or RDNA 3 or later; use the device 'cpu'"
            )
        fp8 = None
        if architecture.startswith("gfx94"):
            fp8 = torch.float8_e4m3fnuz
        elif architecture.startswith(("gfx95", "gfx12")):
            fp8 = torch.float8_e4m3fn
        return Chip(
            processors=properties.multi_processor_count,
            lanes=64 if architecture.startswith("gfx9") else 32,
            shared_bytes=64 << 10,  # gfx950 has 160 KiB, but Triton buffers the same tiles more deeply there
            matrix_units=True,
            bfloat16=True,
            fp8=fp8,
        )
