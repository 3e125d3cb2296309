import torch

from habana_frameworks.torch import require


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        require(data_in.ndim == 3, "FusedRMSNorm takes 3-D input")
        require(data_in.dtype == gamma.dtype != torch.float16, "FusedRMSNorm takes bfloat16 or float32 throughout")
        wide = data_in.float()
        return (wide / (wide.pow(2).mean(-1, keepdim=True) + eps).sqrt() * gamma.float()).to(data_in.dtype)
