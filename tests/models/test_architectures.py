"""Each variation that a config can ask for, against transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hotshoe import LLM, ConfigurationError, ModelLoadError
from tests.support import checkpoints
from tests.support.reference import answers, assert_matches_reference, greedy, random_prompts

PROMPTS = random_prompts(150)
ORIGINAL = {"original_max_position_embeddings": 64}
ROPE_SCALINGS = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [3.0] * 6}


def assert_generates_like_transformers(folder):
    for kernels in ({}, {"kernels": "portable"}):
        llm = LLM(folder, dtype="float32", additional_config=kernels)
        assert_matches_reference(folder, llm.generate(PROMPTS, greedy(prompt_logprobs=1))[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6, "hidden_act": "gelu"},
        *({"rope_parameters": {"rope_theta": 500.0, **scaling}} for scaling in ROPE_SCALINGS),
    ],
)
def test_llama(tmp_path, fields):
    assert_generates_like_transformers(checkpoints.save_llama(tmp_path, **fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"n_inner": 36, "activation_function": "relu", "tie_word_embeddings": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
    ],
)
def test_gpt2(tmp_path, fields):
    assert_generates_like_transformers(checkpoints.save_gpt2(tmp_path, **fields))


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"rope_type": "linear", "factor": 2.0}, 200),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 100}, 200),
        ({"rope_type": "dynamic", "factor": 2.0}, 100),
        ({**LONGROPE, **ORIGINAL}, 64),
        ({**LONGROPE, **ORIGINAL, "short_factor": LONGROPE["long_factor"]}, 100),
    ],
)
def test_a_rope_scaling_is_right_up_to_the_end_of_the_context_it_gives(tmp_path, caplog, scaling, context):
    checkpoints.save_llama(tmp_path, max_position_embeddings=100, rope_parameters={"rope_theta": 500.0, **scaling})
    llm = LLM(tmp_path, dtype="float32", max_num_batched_tokens=32)
    assert ("longrope would switch" in caplog.text) == (context == 64)
    assert_matches_reference(tmp_path, llm.generate(random_prompts(context - 12), greedy(prompt_logprobs=1))[0])
    with pytest.raises(ConfigurationError, match=f"the model's {context} positions"):
        LLM(tmp_path, max_model_len=context + 1)


def test_the_older_spelling_of_rope(llama_copy):
    fields = {"rope_parameters": None, "rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
    checkpoints.edit_json(llama_copy / "config.json", **fields)
    assert_generates_like_transformers(llama_copy)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_float_type(llama_copy, dtype):
    def change(tensors):
        tensors.update({name: tensor.to(dtype) for name, tensor in tensors.items() if "0.self_attn.k_proj" not in name})

    checkpoints.edit_tensors(llama_copy, change)
    assert_generates_like_transformers(llama_copy)


def test_shards_and_pickles(tiny_llama, llama_copy, llm):
    expected = answers(llm.generate(PROMPTS, greedy()))
    (llama_copy / "model.safetensors").unlink()
    torch.save(load_file(tiny_llama / "model.safetensors"), llama_copy / "pytorch_model.bin")
    assert answers(LLM(llama_copy, dtype="float32").generate(PROMPTS, greedy())) == expected

    (llama_copy / "pytorch_model.bin").unlink()
    transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).save_pretrained(llama_copy, max_shard_size="20KB")
    shards = sorted(llama_copy.glob("model-*.safetensors"))
    assert len(shards) > 5
    assert answers(LLM(llama_copy, dtype="float32").generate(PROMPTS, greedy())) == expected
    shards[1].unlink()
    with pytest.raises(ModelLoadError, match=f"lacks the shard {shards[1].name}"):
        LLM(llama_copy)


def test_bert_with_a_pretraining_head_and_the_oldest_names(tmp_path):
    checkpoints.save_bert(tmp_path, transformers.BertForPreTraining)
    token_ids = torch.tensor([[2, 9, 10, 3]])
    expected = transformers.BertModel.from_pretrained(tmp_path)(token_ids).last_hidden_state[0, 0]

    def change(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(name)

    checkpoints.edit_tensors(tmp_path, change)
    (result,) = LLM(tmp_path, pooler_config={"use_activation": False}).embed(
        {"prompt_token_ids": token_ids[0].tolist()}
    )
    assert result.outputs.embedding == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_plugin_can_bring_an_architecture(install_plugin, llama_copy, llm):
    install_plugin(
        "acme-models",
        """
        from hotshoe.plugin import ModelSpec, hookimpl

        @hookimpl
        def hotshoe_models():
            return [ModelSpec(architecture="AcmeForCausalLM", model="hotshoe_models.llama:Llama", tasks=("generate",))]
        """,
    )
    acme = LLM(llama_copy, dtype="float32", hf_overrides={"architectures": ["AcmeForCausalLM"]})
    assert answers(acme.generate(PROMPTS, greedy())) == answers(llm.generate(PROMPTS, greedy()))


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"factor": 4.0}),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, {"factor": 4.0}),
        ({"rope_scaling": None}, {"factor": 1.0}),
        ({"rope_theta": 50.0}, {"rope_theta": 50.0}),
    ],
)
def test_overriding_one_part_of_rope_keeps_the_other(tmp_path, old_spelling, overrides, expected):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}
    stored = checkpoints.save_llama(tmp_path / "stored", rope_parameters=rope)
    if old_spelling:
        scaling = {"type": "linear", "factor": 2.0}
        checkpoints.edit_json(stored / "config.json", rope_parameters=None, rope_theta=300.0, rope_scaling=scaling)
    (result,) = LLM(stored, dtype="float32", hf_overrides=overrides).generate(PROMPTS, greedy())
    assert_matches_reference(checkpoints.save_llama(tmp_path / "expected", rope_parameters=rope | expected), result)


def test_a_single_file_beats_a_leftover_index(llama_copy, llm):
    checkpoints.edit_json(llama_copy / "model.safetensors.index.json", weight_map={"lm_head.weight": "old.safetensors"})
    assert answers(LLM(llama_copy, dtype="float32").generate(PROMPTS, greedy())) == answers(
        llm.generate(PROMPTS, greedy())
    )


def test_dummy_weights_need_no_file_and_are_the_same_each_time(llama_copy):
    (llama_copy / "model.safetensors").unlink()
    first, second = (answers(LLM(llama_copy, load_format="dummy").generate(PROMPTS, greedy())) for _ in range(2))
    assert first == second
