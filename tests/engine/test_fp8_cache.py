"""`kv_cache_dtype="fp8"`, on the portable parts."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from hotshoe import LLM, ConfigurationError
from tests.support import checkpoints
from tests.support.platforms import HostPlatform
from tests.support.quantised import save_quantised_llama
from tests.support.reference import greedy, random_prompts, reference_logits

SMALL = {"dtype": "float32", "max_model_len": 64, "kv_cache_memory_bytes": 1 << 20}


class RoundingCache(DynamicCache):
    def update(self, key, value, *args, **kwargs):
        return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (key, value)), *args, **kwargs)


def test_it_computes_as_transformers_does_with_rounded_keys_and_values(tiny_llama, caplog):
    llm = LLM(tiny_llama, kv_cache_dtype="fp8", **SMALL)
    assert "fp8_cache" in caplog.text  # the CPU's own attention lacks it
    (result,) = llm.generate(random_prompts(20), greedy(4))
    token_ids = result.prompt_token_ids + result.outputs[0].token_ids
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    with torch.no_grad():
        rounded = model(torch.tensor([token_ids]), past_key_values=RoundingCache()).logits[0]

    def error(logits):
        rows = zip(logits.log_softmax(-1)[19:], result.outputs[0].logprobs, strict=False)
        return max(abs(entry.logprob - row[token]) for row, ours in rows for token, entry in ours.items())

    assert error(rounded) < 1e-4 < error(reference_logits(tiny_llama, token_ids)) / 10


def test_the_same_bytes_hold_twice_the_blocks(on_platform, tiny_llama):
    options = {**SMALL, "dtype": "float16"}
    plain, narrow = (on_platform(HostPlatform, tiny_llama, kv_cache_dtype=each, **options) for each in ("auto", "fp8"))
    assert narrow._factory.runtime.plan.blocks == 2 * plain._factory.runtime.plan.blocks


@pytest.mark.parametrize(("scale", "cache", "warns"), [(1.0, "fp8", False), (2.5, "fp8", True), (2.5, "auto", False)])
def test_a_calibration_that_shows_values_past_its_range_is_warned_of(
    on_platform, tmp_path, caplog, scale, cache, warns
):
    folder, _ = save_quantised_llama(tmp_path, "gptq")
    scales = {f"model.layers.1.self_attn.{part}_scale": torch.tensor(each) for part, each in (("k", scale), ("v", 0.1))}
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update(scales))
    on_platform(HostPlatform, folder, kv_cache_dtype=cache, **SMALL)
    assert ("model.layers.1.self_attn.k_scale = " in caplog.text) == warns


def test_it_is_refused_where_it_would_do_nothing(tiny_bert):
    with pytest.raises(ConfigurationError, match="no KV cache"):
        LLM(tiny_bert, kv_cache_dtype="fp8")
