"""Today's families in the wide tier: wrappers' decoders, mixtures, sinks, chunks and shared keys."""

import pytest

from tests.support import tiny

SLOW = pytest.mark.slow
GEMMA4_MIXTURE = dict(
    enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=32, attention_k_eq_v=True
)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gemma3", {}),
        ("gemma4", GEMMA4_MIXTURE),
        ("gpt_oss", {"swiglu_limit": 1.0}),
        ("llama4", {}),
        ("deepseek_v3", {}),
        ("qwen2_moe", {}),
        *(
            pytest.param(name, {}, marks=SLOW)
            for name in ("qwen2_5_vl", "qwen3_vl_moe", "mistral3", "llava", "smolvlm", "gemma3n_text", "deepseek_v2")
        ),
        *(pytest.param(name, {}, marks=SLOW) for name in ("glm4_moe", "glm4_moe_lite", "granitemoe", "minimax_m2")),
    ],
)
def test_every_logprob_is_transformers(tmp_path, model_type, fields):
    reference = tiny.save(tmp_path, model_type, **fields)
    assert tiny.largest_error(tiny.load(tmp_path), reference) < 1e-3
