"""A real model, quantised and saved by the libraries themselves, against those libraries' dequantised weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, CompressedTensorsConfig

from hotshoe import LLM
from tests.support.reference import greedy

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROJECTIONS, EMBEDDING = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 49152 * 576


def with_bitsandbytes(folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(
        SMOL, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    model.save_pretrained(folder)
    return model.dequantize(torch.float32)


def with_compressed_tensors(folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    scheme.weights.group_size = 64  # the preset's 128 does not divide this model's width
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        groups = module.weight.data.view(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        module.weight_scale.data.copy_(scale)
        module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    config = CompressedTensorsConfig(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)


@pytest.mark.parametrize("save", [with_bitsandbytes, with_compressed_tensors])
def test_it_matches_the_library_and_stays_small(tmp_path, save, caplog):
    with torch.no_grad():
        reference = save(tmp_path)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    with LLM(tmp_path, dtype="float32", max_model_len=64, kv_cache_memory_bytes=1 << 24) as llm:
        (result,) = llm.generate("The capital of France is", greedy(6))
        weights = llm._factory.runtime.plan.weights
    prompt, sample = result.prompt_token_ids, result.outputs[0]
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)

    assert sample.token_ids == expected.argmax(-1).tolist()
    for row, entries in zip(expected, sample.logprobs, strict=True):
        assert [each.logprob for each in entries.values()] == pytest.approx(row[list(entries)].tolist(), abs=1e-3)
    assert 0.5 < (weights - 4 * EMBEDDING) / PROJECTIONS < 0.6  # bytes for each quantised weight
    assert "the tensors" not in caplog.text
