"""ModelOpt, AutoRound and Quark, on files that those libraries wrote; and FP4 in mixtures of the wide tier."""

import json

import pytest

from hotshoe import LLM, ModelLoadError
from tests.support import checkpoints, exports, families, quantised, tiny
from tests.support.reference import reference_model


def settings_of(name):
    return json.loads((exports.FOLDER / name / "config.json").read_text())["quantization_config"]


def test_each_library_wrote_some():
    assert {settings_of(name)["quant_method"] for name in exports.NAMES} == {"modelopt", "auto-round", "quark"}


@pytest.mark.parametrize("name", exports.NAMES)
def test_an_export_answers_as_its_library_decodes_it(tmp_path, name, caplog):
    llm = families.load(exports.copy(name, tmp_path), quantization=settings_of(name)["quant_method"])
    exports.assert_answers_as_its_library(llm, name)
    assert "the tensors" not in caplog.text


@pytest.mark.parametrize("form", ["only hf_quant_config.json", "no quant_method"])
def test_modelopts_older_configs(tmp_path, form, caplog):
    folder = exports.copy("modelopt-nvfp4", tmp_path)
    settings = None
    if form == "no quant_method":
        (folder / "hf_quant_config.json").unlink()
        settings = settings_of("modelopt-nvfp4") | {"quant_method": None}
    checkpoints.edit_json(folder / "config.json", quantization_config=settings)
    exports.assert_answers_as_its_library(families.load(folder), "modelopt-nvfp4")
    assert "the tensors" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ct-nvfp4", "ct-mxfp4", "gptq-8bit-act-order"])
def test_a_mixture_of_the_wide_tier(tmp_path, name):
    tiny.save(tmp_path / "model", "olmoe")
    twin = quantised.quantise(tmp_path / "model", name)
    assert tiny.largest_error(tiny.load(tmp_path / "model"), reference_model(str(twin))) < 1e-3


def quark_weights(**weight):
    usual = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}
    return {"layer_quant_config": {"*o_proj": {"weight": usual | weight}}}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ' is not supported"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size=32 is not supported"),
        (
            "modelopt-fp8",
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "MXFP8",
        ),
        ("auto-round", {"packing_format": "auto_round:llm_compressor"}, "'auto_round:llm_compressor' is not supported"),
        ("auto-round", {"extra_config": {"a": {"bits": 2}}}, "bits=2 is not supported"),
        ("auto-round", {"extra_config": {"a": {"data_type": "mx_fp"}}}, "data_type='mx_fp' is not supported"),
        ("auto-round", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("auto-round-awq", {"extra_config": {"a": {"bits": 8}}}, "bits=8 is not supported"),
        ("quark-fp8", quark_weights(dtype="fp4"), "dtype='fp4' is not supported"),
        ("quark-fp8", quark_weights(ch_axis=1), "ch_axis=1 is not supported"),
        ("quark-fp8", {"export": {"weight_format": "fake_quantized"}}, "'fake_quantized' is not supported"),
        ("quark-fp8", {"algo_config": [{"name": "rotation", "r4": True}]}, "rotates activations"),
    ],
)
def test_an_unsupported_variant_is_refused_from_its_config_alone(tmp_path, name, settings, words):
    folder = exports.copy(name, tmp_path)
    (folder / "model.safetensors").unlink()
    checkpoints.edit_json(folder / "config.json", quantization_config=settings_of(name) | settings)
    with pytest.raises(ModelLoadError, match=words):
        LLM(folder)
