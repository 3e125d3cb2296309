"""Every built-in format against its reference: whole, cut for any rank, and in a running model."""

import re
from dataclasses import fields

import pytest
import torch

from hotshoe import LLM, ModelLoadError
from hotshoe._discovery import Plugins
from hotshoe.layers import CheckpointNames
from hotshoe.layers._ranks import Ranks
from hotshoe.portable import _matrices, dequantize
from tests.support import checkpoints, quantised
from tests.support.layers import as_dense, as_files, assert_same_weights, load_linear, load_quantised, reader_for
from tests.support.quantised import FORMATS
from tests.support.reference import assert_matches_reference, greedy, random_prompts


def encoded(name, outputs, inputs, module="layer"):
    torch.manual_seed(outputs)
    tensors, dense = FORMATS[name].encode(torch.randn(outputs, inputs))
    return {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}, dense


def bytes_held(matrix):
    if not hasattr(matrix, "weight"):  # 8-bit with act-order
        return bytes_held(matrix._matrix) + matrix._inputs.nbytes
    values = [getattr(matrix.weight, field.name) for field in fields(matrix.weight)]
    return sum(each.nbytes for each in values if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantised_model_matches_its_float_twin(tmp_path, name, caplog):
    folder, twin = quantised.save_quantised_llama(tmp_path / "model", name)
    assert_matches_reference(twin, LLM(folder, dtype="float32").generate(random_prompts(20), greedy(4))[0])
    assert "the tensors" not in caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_decoded_weights_equal_the_references_on_the_cpu(name):
    _, platform = Plugins().open("cpu", {})
    tensors, dense = encoded(name, 72, 160)
    matrix = load_quantised(name, tensors, 160, 72, platform=platform)[0].weight
    assert_same_weights(as_dense(matrix, 160), dense)
    assert_same_weights(matrix.rows(torch.tensor([71, 0, 33], dtype=torch.int32)), dense[[71, 0, 33]])

    plain = {suffix.removeprefix("layer."): tensor for suffix, tensor in tensors.items()}
    assert_same_weights(dequantize(reader_for(FORMATS[name].config).decode(plain, (72, 160))), dense)


@pytest.mark.parametrize("name", ["bnb-nf4", "gptq", "gptq-act-order", "awq", "fp8-block"])
def test_rows_that_are_no_whole_number_of_groups(name, monkeypatch):
    monkeypatch.setattr(_matrices, "_WIDENED_AT_ONCE", 100 * 4304)
    tensors, dense = encoded(name, 520, 4304)  # as in MiniCPM-V's vision tower, and several bands high
    layer, size = load_quantised(name, tensors, 4304, 520)
    x = torch.randn(3, 4304)
    torch.testing.assert_close(layer(x), x @ dense.T, atol=1e-3, rtol=0)
    assert size == bytes_held(layer.weight)


@pytest.mark.parametrize("fused_in_file", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 6])
@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_along_the_outputs_is_a_slice_of_the_whole(name, ranks, fused_in_file):
    if fused_in_file:
        (tensors, dense), names = encoded(name, 120, 96), None
    else:
        (first, top), (second, bottom) = encoded(name, 72, 96, "a"), encoded(name, 48, 96, "b")
        tensors, dense, names = first | second, torch.cat((top, bottom)), CheckpointNames(renames={"layer": ("a", "b")})
    for rank in range(ranks):
        layer, size = load_quantised(name, tensors, 96, (72, 48), names=names, split="outputs", rank=(rank, ranks))
        own = torch.cat([part.chunk(ranks)[rank] for part in dense.split((72, 48))])
        assert_same_weights(as_dense(layer.weight, 96), own)
        assert size == bytes_held(layer.weight)


@pytest.mark.parametrize("ranks", [2, 3, 16])
@pytest.mark.parametrize("name", [name for name in FORMATS if "act-order" not in name])
def test_a_cut_along_the_inputs_is_a_slice_of_the_whole(name, ranks):
    tensors, dense = encoded(name, 40, 288)
    for rank, own in enumerate(dense.chunk(ranks, dim=1)):
        layer, size = load_quantised(name, tensors, 288, 40, split="inputs", rank=(rank, ranks))
        assert_same_weights(as_dense(layer.weight, 288 // ranks), own)
        assert size == bytes_held(layer.weight)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", [name for name in FORMATS if "act-order" in name])
def test_the_ranks_shares_of_an_act_order_weight_add_up_to_it(name, ranks, monkeypatch):
    tensors, dense = encoded(name, 40, 288)
    monkeypatch.setattr(Ranks, "gather", lambda self, x: torch.eye(288))
    loaded = [load_quantised(name, tensors, 288, 40, split="inputs", rank=(rank, ranks)) for rank in range(ranks)]
    assert_same_weights(sum(as_dense(layer.weight, 288 // ranks) for layer, _ in loaded), dense)
    assert loaded[0][1] < 1.25 * load_quantised(name, tensors, 288, 40)[1] / ranks


@pytest.mark.parametrize("name", ["fbgemm_fp8", "ct-w4a16", "modelopt-nvfp4", "bnb-fp4", "gptq", "awq"])
def test_a_rank_does_not_read_the_scales_of_another(name):
    tensors, dense = encoded(name, 64, 128)
    scales = next(each for suffix, each in tensors.items() if suffix.endswith(("scale", "scales", ".absmax")))
    scales.view(-1)[-1] = torch.nan
    assert_same_weights(
        as_dense(load_quantised(name, tensors, 128, 64, split="outputs", rank=(0, 2))[0].weight, 128), dense[:32]
    )
    with pytest.raises(ModelLoadError, match="holds NaN"):
        load_quantised(name, tensors, 128, 64, split="outputs", rank=(1, 2))


def test_a_cut_through_a_byte_is_refused():
    with pytest.raises(ModelLoadError, match=r"module layer .* cannot hold 3 inputs"):
        load_quantised("awq", encoded("awq", 8, 96)[0], 96, 8, split="inputs", rank=(0, 32))


def test_our_awq_files_are_packed_as_compressed_tensors_reads_them():
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter as Library

    tensors, dense = encoded("awq", 24, 64)
    codes, zeros = Library.reverse_awq_order(
        *Library.unpack_awq(tensors["layer.qweight"], tensors["layer.qzeros"], 4), 4
    )
    levels = (codes & 15) - (zeros & 15).repeat_interleave(32, 0)
    assert torch.equal(levels * tensors["layer.scales"].float().repeat_interleave(32, 0), dense.T)


@pytest.mark.parametrize("name", FORMATS)
def test_any_missing_misshapen_or_non_finite_tensor_is_named(name):
    tensors, _ = encoded(name, 72, 160)
    unneeded = {
        "layer.bias",
        "layer.weight_format",
        "layer.input_global_scale",
        *["layer.g_idx"] * ("act-order" not in name),
    }
    for key, tensor in tensors.items():
        changes = [(torch.cat([tensor.reshape(-1, *tensor.shape[1:])] * 3), "has shape|is damaged")]
        if key not in unneeded:
            changes.append((None, "lacks"))
        if tensor.is_floating_point() and not (name.startswith("bnb") and key == "layer.weight"):
            changes.append((torch.full(tensor.shape, torch.nan).to(tensor.dtype), "holds NaN"))
        for changed, words in changes if key != "layer.bias" else ():
            damaged = {other: each for other, each in {**tensors, key: changed}.items() if each is not None}
            with pytest.raises(ModelLoadError, match=words) as raised:
                load_quantised(name, damaged, 160, 72)
            assert re.search(rf"{re.escape(key.removeprefix('layer.'))}( |$)", str(raised.value))


def test_metas_fp8_layout_matches_its_float_twin_and_fails_by_name_without_a_scale(tmp_path, caplog):
    folder, twin = quantised.save_meta_fp8_llama(tmp_path / "model")
    assert_matches_reference(twin, LLM(folder, dtype="float32").generate(random_prompts(90), greedy(6))[0])
    assert "the tensors" not in caplog.text
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop("model.layers.2.mlp.up_proj.weight_scale"))
    with pytest.raises(ModelLoadError, match=r"lacks the tensor model\.layers\.2\.mlp\.up_proj\.weight_scale$"):
        LLM(folder)


def test_a_spare_bias_must_be_zero_and_cache_scales_are_skipped():
    tensors, dense = encoded("gptq", 8, 32)
    tensors |= {"attention.k_scale": torch.ones(1), "attention.v_scale": torch.ones(1)}
    assert_same_weights(as_dense(load_quantised("gptq", tensors, 32, 8)[0].weight, 32), dense)
    tensors["layer.bias"][3] = 0.5
    with pytest.raises(ModelLoadError, match=r"no place in the model for the tensor layer\.bias"):
        load_quantised("gptq", tensors, 32, 8)
    assert load_quantised("gptq", tensors, 32, 8, bias=True)[0].bias[3] == 0.5


@pytest.mark.parametrize(
    ("name", "claims", "words"),
    [
        ("gptq", {"checkpoint_format": "gptq_v2"}, "zero points"),
        ("gptq", {"group_size": 128}, "other groups"),
        ("gptq", {"bits": 8}, "says bits=8"),
        ("gptq-act-order", {"desc_act": False}, "does not say desc_act"),
        ("awq", {"modules_to_not_convert": ["layer"]}, "as not quantised"),
        ("ct-int8", {"ignore": ["re:lay.*"]}, "as not quantised"),
        ("fp8-tensor", {"weight_block_size": [32, 32]}, "other groups"),
        *(
            (name, None, "no quantization_config")
            for name in ("bnb-nf4", "bnb-int8", "ct-w4a16", "ct-nvfp4", "fbgemm_fp8", "modelopt-nvfp4")
        ),
    ],
)
def test_where_the_config_is_wrong_the_tensors_are_believed(name, claims, words, caplog):
    tensors, dense = encoded(name, 72, 160)
    layer, _ = load_linear(as_files(tensors), 160, 72, reader=claims and reader_for(FORMATS[name].config | claims))
    assert_same_weights(as_dense(layer.weight, 160), dense)
    assert words in caplog.text


def test_a_scheme_is_chosen_by_the_modules_name():
    symmetric, asymmetric = (
        FORMATS[name].config["config_groups"]["group_0"] for name in ("ct-w4a16", "ct-w4a16-asymmetric")
    )
    groups = {"group_0": symmetric, "group_1": asymmetric | {"targets": ["re:b$"]}}
    reader = reader_for(FORMATS["ct-w4a16"].config | {"config_groups": groups})
    tensors = as_files(encoded("ct-w4a16", 8, 32, "a")[0] | encoded("ct-w4a16", 8, 32, "b")[0])
    with pytest.raises(ModelLoadError, match=r"lacks the tensor b\.weight_zero_point"):
        load_linear(tensors, 32, (8, 8), names=CheckpointNames(renames={"layer": ("a", "b")}), reader=reader)


def scheme(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("gptq", {"bits": 3}, "bits=3 is not supported"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin' is not supported"),
        ("gptq", {"bits": 8, "sym": False}, "only with sym=True"),
        ("awq", {"version": "GEMV"}, "version='gemv' is not supported"),
        ("awq", {"zero_point": False}, "zero_point=False is not supported"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt='e5m2' is not supported"),
        ("fp8-block", {"weight_block_size": 128}, "block size is 128"),
        ("ct-int8", {"format": "mxfp8-quantized"}, "format='mxfp8-quantized' is not supported"),
        ("ct-int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask' is not supported"),
        ("ct-int8", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-int8", scheme(num_bits=2), "num_bits=2 is not supported"),
        ("ct-int8", scheme(num_bits=8, symmetric=False), "only with symmetric=True"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(llama_copy, name, settings, words):
    checkpoints.edit_json(llama_copy / "config.json", quantization_config=FORMATS[name].config | settings)
    with pytest.raises(ModelLoadError, match=words):
        LLM(llama_copy)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gptq-act-order", lambda t: t["layer.g_idx"][:40].fill_(0), "g_idx does not put 32 inputs in each group"),
        ("gptq-8bit", lambda t: t["layer.qzeros"][0].fill_(3), "only if they are symmetric"),
        ("bnb-int8", lambda t: t["layer.weight_format"].fill_(2), "weight_format"),
        ("bnb-nf4", lambda t: t.update(encoded("bnb-nf4", 160, 72)[0]), r"gives the shape \[160, 72\]"),
        ("fbgemm_fp8", lambda t: t.update({"layer.weight_scale": torch.ones(1, 1)}), r"implies \[72, 1\]"),
        ("fp8-block", lambda t: t.update({"layer.weight": t["layer.weight"].float()}), "layer.weight .* torch.float32"),
    ],
)
def test_values_that_make_no_sense_are_refused(name, change, words):
    tensors, _ = encoded(name, 72, 160)
    change(tensors)
    with pytest.raises(ModelLoadError, match=words):
        load_quantised(name, tensors, 160, 72)


def test_gptq_tensors_with_no_config_are_not_guessed_at():
    with pytest.raises(ModelLoadError, match=r"layer\.qweight, but no quantization_config"):
        load_linear(as_files(encoded("gptq", 8, 32)[0]), 32, 8)
