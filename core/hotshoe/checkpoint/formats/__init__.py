"""The built-in weight formats. They register through the same hook as anyone else's."""

from hotshoe.plugin import WeightFormatSpec, hookimpl

_METHODS = {
    "auto-round": "auto_round:AutoRound",
    "awq": "gptq:Awq",
    "bitsandbytes": "bitsandbytes:BitsAndBytes",
    "compressed-tensors": "compressed_tensors:CompressedTensors",
    "fbgemm_fp8": "fp8:FbgemmFp8",
    "fp8": "fp8:Fp8",
    "gptq": "gptq:Gptq",
    "modelopt": "modelopt:ModelOpt",
    "mxfp4": "mxfp4:Mxfp4",
    "quark": "quark:Quark",
}


@hookimpl
def hotshoe_weight_formats() -> list[WeightFormatSpec]:
    return [WeightFormatSpec(method=method, format=f"{__name__}.{reader}") for method, reader in _METHODS.items()]
