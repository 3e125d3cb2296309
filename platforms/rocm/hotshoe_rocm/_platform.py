from typing import Any

import torch

from hotshoe_triton.chip import Chip
from hotshoe_triton.platform import TritonPlatform

_WITH_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class RocmPlatform(TritonPlatform):
    name = "rocm"

    @staticmethod
    def describe(properties: Any) -> Chip:
        architecture: str = properties.gcnArchName  # such as "gfx942:sramecc+:xnack-"
        fp8 = None
        if architecture.startswith("gfx94"):
            fp8 = torch.float8_e4m3fnuz
        elif architecture.startswith(("gfx95", "gfx12")):
            fp8 = torch.float8_e4m3fn
        matrix_units = architecture.startswith(_WITH_MATRIX_UNITS)
        return Chip(
            processors=properties.multi_processor_count,
            lanes=64 if architecture.startswith("gfx9") else 32,
            shared_bytes=64 << 10,  # the least LDS of any such card
            matrix_units=matrix_units,
            bfloat16=matrix_units,
            fp8=fp8,
        )
