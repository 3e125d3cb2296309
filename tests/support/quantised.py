"""Tiny checkpoints in every weight format, each with the float weights that it stands for.

Those come from bitsandbytes and compressed-tensors themselves. For the formats whose tools need a GPU, the integers
are chosen first, the floats follow from the format's formula, and the packing is done here, one position at a time.
"""

import shutil
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.support import checkpoints

FP8 = torch.float8_e4m3fn
LLAMA_3_1_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


class Format(NamedTuple):
    config: dict
    encode: object
    """Takes a float [outputs, inputs]. Returns the module's tensors, and the float32 weight that they stand for."""


def _spread(per_block, block, shape):
    return per_block.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def _tiles(weight, block):
    """[rows of blocks, columns of blocks, the weights of a block], with zeros beyond the edges."""
    padded = functional.pad(weight, (0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0]))
    return padded.unfold(0, block[0], block[0]).unfold(1, block[1], block[1]).flatten(2)


def _fp8(weight, block, scale="weight_scale", **extras):
    height, width = block[0] or len(weight), block[1] or weight.shape[1]
    scales = _tiles(weight, (height, width)).abs().amax(-1) / 448
    spread = _spread(scales, (height, width), weight.shape)
    values = (weight / spread).clamp(-448, 448).to(FP8)
    stored = {"weight": values, scale: scales if any(block) else scales.view(())}
    return stored | {name: torch.tensor(value) for name, value in extras.items()}, values.float() * spread


def _words(values, bits, order=None):
    """Pack along the last axis into int32. Position i of a word, from the low end, holds its value order[i]."""
    count = 32 // bits
    values = functional.pad(values.long(), (0, -values.shape[-1] % count))
    words = sum(values[..., (order or range(count))[i] :: count] << (bits * i) for i in range(count))
    return torch.where(words >= 2**31, words - 2**32, words).int()


def _affine(weight, groups, bits, symmetric):
    """Codes, zero points and scales, where `groups` gives each input's group; and the weight that they stand for."""
    shape, top = (len(weight), int(groups.max()) + 1), 2**bits - 1
    scales = (weight.std() * (3 + 2 * torch.rand(shape)) / top).half()
    middle = torch.full(shape, 2 ** (bits - 1))
    zeros = middle if symmetric else middle + torch.randint(-2, 3, shape)
    if not symmetric:
        zeros[0, 0], zeros[1, 0] = 0, top
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def _groups(inputs, size, shuffled):
    # Layers that share an input share an order, as they do after real calibration.
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    return (order if shuffled else torch.arange(inputs)) // (inputs if size == -1 else size)


def _gptq(**settings):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False, **settings}
    bits = config["bits"]

    def encode(weight):
        groups = _groups(weight.shape[1], config["group_size"], config["desc_act"])
        codes, zeros, scales, dense = _affine(weight, groups, bits, config["sym"])
        if config.get("checkpoint_format") == "gptq_v2":
            qzeros = _words(zeros.T, bits)
        elif "meta" in config:  # as GPTQModel's convert_gptq_v2_to_v1_format did it
            qzeros = _words(zeros.T, bits) - 0x11111111
        else:
            qzeros = _words((zeros.T - 1) % 2**bits, bits)
        stored = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
        return stored | {"g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, dense

    return Format(config, encode)


def _awq(weight):
    codes, zeros, scales, dense = _affine(weight, _groups(weight.shape[1], 32, False), 4, False)
    interleaved = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": interleaved(codes.T), "qzeros": interleaved(zeros.T), "scales": scales.T}, dense


def _bitsandbytes_4bit(kind, nested, storage=torch.uint8, block=64):
    def encode(weight):
        from bitsandbytes import functional as library

        options = dict(blocksize=block, quant_type=kind, compress_statistics=nested, quant_storage=storage)
        packed, state = library.quantize_4bit(weight, **options)
        stored = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        # The library's AVX-512 kernel misreads blocks that straddle rows, so it is shown one long row.
        state.shape = (1, weight.numel())
        dense = library.dequantize_4bit(packed, state).view_as(weight)
        assert (dense - weight).norm() < 0.2 * weight.norm()
        return {"weight": packed, **stored}, dense

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    return Format({"quant_method": "bitsandbytes", **settings}, encode)


def _bitsandbytes_int8(weight):
    from bitsandbytes import functional as library

    values, absmax, _ = library.int8_vectorwise_quant(weight.half())
    stored = {"weight": values, "SCB": absmax, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    return stored, library.int8_vectorwise_dequant(values, absmax)


def _compressed(layout, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, **weights}, "input_activations": activations}

    def encode(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        # Today's library has no act-order, so it gets the columns sorted by group.
        plain = {name: value for name, value in group["weights"].items() if name != "actorder"}
        scheme = QuantizationScheme(**{**group, "weights": plain})
        groups = _groups(weight.shape[1], weights.get("group_size", -1), "actorder" in weights)
        order = groups.argsort(stable=True)
        by_row = (1, weights.get("group_size", weight.shape[1]))
        block = weight.shape if weights["strategy"] == "tensor" else weights.get("block_structure", by_row)
        tiles = _tiles(weight[:, order], block)
        tiles = tiles[0] if weights["strategy"] == "tensor" else tiles
        scale, zero = calculate_qparams(tiles.amin(-1), tiles.amax(-1), scheme.weights)
        compressor = BaseCompressor.get_value_from_registry(layout)
        stored = {"weight": weight[:, order], "weight_scale": scale, "weight_zero_point": zero}
        stored = compressor.compress(stored, scheme)
        dense = compressor.decompress(stored, scheme)["weight"].float()[:, order.argsort()]
        if "actorder" in weights:
            codes = torch.stack([stored["weight_packed"] >> 4 * i & 15 for i in range(8)], -1).flatten(1)
            stored |= {"weight_packed": _words(codes[:, order.argsort()], 4), "weight_g_idx": groups.int()}
        return stored | ({"input_scale": torch.tensor([0.02])} if activations else {}), dense

    config = {"format": layout, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return Format({"quant_method": "compressed-tensors", **config}, encode)


def _compressed_fp4(preset):
    kind = preset[:5].lower()
    size = {"nvfp4": 16, "mxfp4": 32}[kind]
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group" if size == 16 else "group",
        "group_size": size,
    }

    def encode(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization import dequantize, preset_name_to_scheme
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = preset_name_to_scheme(preset, ["Linear"])
        tiles = _tiles(weight, (1, size))
        overall = generate_gparam(weight.min(), weight.max()) if kind == "nvfp4" else None
        scale, _ = calculate_qparams(tiles.amin(-1), tiles.amax(-1), scheme.weights, overall)
        stored = {"weight": weight, "weight_scale": scale}
        if kind == "nvfp4":
            stored |= {"weight_global_scale": overall, "input_global_scale": torch.tensor([50.0])}
        compressor = BaseCompressor.get_value_from_registry(f"{kind}-pack-quantized")
        stored = compressor.compress(stored, scheme)
        # These are the steps of `decompress`, which would round its result to bfloat16.
        levels = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        scale = compressor.decompress(stored, scheme)["weight_scale"].detach().float()
        dense = dequantize(levels, scale, args=scheme.weights, global_scale=overall, dtype=torch.float32)
        assert (dense - weight).norm() < 0.2 * weight.norm()
        return stored, dense

    config = {
        "format": f"{kind}-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    return Format({"quant_method": "compressed-tensors", **config}, encode)


def _modelopt_nvfp4(weight):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    overall = weight.abs().max() / 6 / 448
    scales = (_tiles(weight, (1, 16)).abs().amax(-1) / 6 / overall).to(FP8)
    spread = _spread(scales.float() * overall, (1, 16), weight.shape)
    codes = ((weight / spread)[..., None] - levels).abs().argmin(-1)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}, levels[codes] * spread


_packed = partial(_compressed, "pack-quantized", num_bits=4, strategy="group", group_size=32)

FORMATS = {
    "fbgemm_fp8": Format(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": None},
        partial(_fp8, block=(1, 0)),
    ),
    "fp8-tensor": Format(
        {"quant_method": "fp8", "activation_scheme": "static"}, partial(_fp8, block=(0, 0), input_scale=0.02)
    ),
    "fp8-block": Format(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 64]},
        partial(_fp8, block=(32, 64), scale="weight_scale_inv"),
    ),
    "ct-fp8-tensor": _compressed(
        "float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}, type="float", strategy="tensor"
    ),
    "ct-fp8-channel": _compressed("float-quantized", type="float", strategy="channel"),
    "ct-fp8-block": _compressed("float-quantized", type="float", strategy="block", block_structure=[32, 32]),
    "ct-int8": _compressed("int-quantized", strategy="channel"),
    "ct-w8a16": _packed(num_bits=8),
    "ct-w4a16": _packed(),
    "ct-w4a16-asymmetric": _packed(symmetric=False),
    "ct-w4a16-act-order": _packed(symmetric=False, actorder="group"),
    "ct-nvfp4": _compressed_fp4("NVFP4"),
    "ct-mxfp4": _compressed_fp4("MXFP4"),
    "modelopt-nvfp4": Format({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _modelopt_nvfp4),
    "bnb-nf4": _bitsandbytes_4bit("nf4", nested=True),
    "bnb-fp4": _bitsandbytes_4bit("fp4", nested=False),
    "bnb-nf4-wide-storage": _bitsandbytes_4bit("nf4", nested=False, storage=torch.bfloat16, block=128),
    "bnb-int8": Format({"quant_method": "bitsandbytes", "load_in_8bit": True}, _bitsandbytes_int8),
    "gptq": _gptq(),
    "gptq-asymmetric": _gptq(sym=False, group_size=-1),
    "gptq-borrowing": _gptq(sym=False, meta={"quantizer": ["gptqmodel:2.2.0"]}),
    "gptq-v2": _gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq-act-order": _gptq(sym=False, desc_act=True),
    "gptq-8bit": _gptq(bits=8),
    "gptq-8bit-act-order": _gptq(bits=8, desc_act=True),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}, _awq),
}


def quantise(folder, name, chosen=lambda module: module.endswith("_proj")):
    """Quantise the chosen modules of a saved model in place. Returns a float twin, in a folder beside it."""
    torch.manual_seed(0)
    twin, dense = shutil.copytree(folder, folder.with_name(f"{folder.name}-twin")), {}

    def change(tensors):
        for module in sorted(each.removesuffix(".weight") for each in tensors if each.endswith(".weight")):
            if chosen(module):
                stored, dense[f"{module}.weight"] = FORMATS[name].encode(tensors.pop(f"{module}.weight").float())
                for suffix, tensor in stored.items():
                    tensors.setdefault(f"{module}.{suffix}", tensor.contiguous().clone())

    checkpoints.edit_tensors(folder, change)
    checkpoints.edit_tensors(twin, lambda tensors: tensors.update({k: v.contiguous() for k, v in dense.items()}))
    checkpoints.edit_json(folder / "config.json", quantization_config=FORMATS[name].config)
    return twin


def save_quantised_llama(folder, name):
    """Returns the model and its float twin. Two ranks can share it, and their cuts pass through groups and blocks."""
    sizes = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, head_dim=24)
    return folder, quantise(checkpoints.save_llama(folder, **sizes), name)


def save_meta_fp8_llama(folder):
    """Llama-3.1-405B-FP8 in small, for up to eight ranks: only the MLPs of the inner layers are quantised.

    Returns the model and its float twin.
    """
    heads = dict(num_attention_heads=16, num_key_value_heads=8, head_dim=8)
    checkpoints.save_llama(folder, hidden_size=64, intermediate_size=96, num_hidden_layers=4, **heads)
    checkpoints.edit_json(folder / "config.json", rope_parameters=None, rope_scaling=LLAMA_3_1_ROPE, rope_theta=5e5)
    twin = quantise(folder, "fbgemm_fp8", lambda module: ".1.mlp." in module or ".2.mlp." in module)
    skipped = [f"model.layers.{i}.self_attn.{part}_proj" for i in range(4) for part in "qkvo"]
    skipped += [f"model.layers.{i}.mlp.{part}_proj" for i in (0, 3) for part in ("gate", "up", "down")]
    config = {**FORMATS["fbgemm_fp8"].config, "modules_to_not_convert": skipped}
    checkpoints.edit_json(folder / "config.json", quantization_config=config)
    return folder, twin
