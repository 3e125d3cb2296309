"""Whatever is wrong with a quantised checkpoint, it loads the right weights or raises an error that says where."""

import copy
import functools
import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from hotshoe import LLM, ModelLoadError
from hotshoe._discovery import Plugins
from hotshoe.checkpoint.config import _find_format
from hotshoe.checkpoint.source import ModelSource
from hotshoe.checkpoint.tensors import list_tensors
from tests.support import exports
from tests.support.layers import as_dense, as_files, load_linear, reader_for
from tests.support.quantised import FORMATS

OUTPUTS, INPUTS = 64, 32
MODULE = "model.layers.0.self_attn.q_proj"
MADE_HERE = ["ct-nvfp4", "ct-mxfp4", "gptq-8bit-act-order", "ct-w4a16-asymmetric", "bnb-nf4"]
NAMES = st.sampled_from([*MADE_HERE, *exports.NAMES])
TYPES = [torch.float32, torch.float8_e4m3fn, torch.uint8, torch.int32, "F8_E5M2"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.sampled_from([2**70, 0.5, "", "re:(", "float", "NVFP4"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "bits"]), inner, max_size=2),
    max_leaves=3,
)


@functools.cache
def sample(name):
    """Return a format's config, and one layer's tensors."""
    if name in MADE_HERE:
        torch.manual_seed(0)
        config = FORMATS[name].config
        tensors, _ = FORMATS[name].encode(torch.randn(OUTPUTS, INPUTS))
        tensors.pop("bias", None)
    else:
        config = json.loads((exports.FOLDER / name / "config.json").read_text())["quantization_config"]
        stored = load_file(exports.FOLDER / name / "model.safetensors")
        tensors = {key.removeprefix(f"{MODULE}."): each for key, each in stored.items() if key.startswith(MODULE)}
    return config, as_files({f"layer.{suffix}": each.contiguous() for suffix, each in tensors.items()})


@functools.cache
def registry():
    return Plugins().formats


def weights(tensors, reader):
    return as_dense(load_linear(tensors, INPUTS, OUTPUTS, reader=reader)[0].weight, INPUTS)


def places_in(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@settings(max_examples=100)
@given(NAMES, st.data(), st.lists(st.sampled_from([0, 3, 7, 2**40]), min_size=1, max_size=3), st.sampled_from(TYPES))
def test_a_wrong_header_is_named_before_any_tensor_is_read(name, data, shape, dtype):
    config, tensors = sample(name)
    # The length of bitsandbytes' JSON is its own business.
    key = data.draw(st.sampled_from([key for key in tensors if "quant_state" not in key]))
    damaged = {other: replace(each, read=lambda: pytest.fail("it was read")) for other, each in tensors.items()}
    damaged[key] = replace(damaged[key], shape=tuple(shape), dtype=dtype)
    with pytest.raises(ModelLoadError, match=r"tensor layer\.\S+ of the file|the file lacks the tensor layer\."):
        weights(damaged, reader_for(config))


@pytest.mark.slow
@settings(max_examples=300)
@given(NAMES, st.data(), JSON)
def test_a_wrong_setting_is_refused_or_changes_no_weight(name, data, value):
    config, tensors = sample(name)
    damaged = copy.deepcopy(config)
    places = list(places_in(damaged))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    if key == "packing_format":  # only this tells how asymmetric zero points are stored
        value = [value]
    holder[key] = value
    try:
        found = weights(tensors, _find_format("the file", config["quant_method"], damaged, registry()))
    except ModelLoadError as error:
        assert "the file" in str(error)  # noqa: PT017 (either outcome is right)
    else:
        assert torch.equal(found, weights(tensors, reader_for(config)))


@settings(max_examples=100)
@given(NAMES, st.data(), st.sampled_from([0, 0x7F, 0x80, 0xFF]), st.integers(0, 1 << 12), st.integers(1, 8))
def test_overwritten_bytes_never_reach_a_kernel_as_nan(name, data, byte, start, length):
    config, tensors = sample(name)
    key = data.draw(st.sampled_from(list(tensors)))
    values = tensors[key].read().clone()
    raw = values.view(-1).view(torch.uint8)
    raw[start % len(raw) :][:length] = byte
    try:
        layer, _ = load_linear(tensors | as_files({key: values}), INPUTS, OUTPUTS, reader=reader_for(config))
    except ModelLoadError as error:
        assert "layer" in str(error)  # noqa: PT017
    else:
        assert getattr(layer.weight, "_matrix", layer.weight).weight.scales.isfinite().all()


@settings(max_examples=30)
@given(st.sampled_from(exports.NAMES), st.floats(0, 0.999))
def test_a_truncated_file_is_named(tmp_path_factory, name, share):
    folder = tmp_path_factory.mktemp("truncated")
    content = (exports.FOLDER / name / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(content[: int(share * len(content))])
    with pytest.raises(ModelLoadError, match=r"model\.safetensors is truncated or damaged"):
        list_tensors(ModelSource(str(folder)))


def test_a_truncated_hf_quant_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}')
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_al')
    with pytest.raises(ModelLoadError, match=r"hf_quant_config\.json of .* cannot be read"):
        LLM(tmp_path)
