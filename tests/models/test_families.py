"""Every architecture, for every task, against transformers."""

import pytest
import torch
import transformers

from hotshoe import LLM, ModelLoadError
from hotshoe_models import hotshoe_models
from tests.support import checkpoints, families
from tests.support.reference import random_prompts

ALL = {**families.DECODERS, **families.ENCODERS}
CLASSIFIERS = {name: each for name, each in ALL.items() if name != "glm-4.7-flash"}  # transformers has none for it


def assert_replays_in_one_call(llm):
    assert llm._factory.runtime.engine._executor._runner.model.segments == 1


def test_every_registered_family_is_tested():
    tested = {transformers.CONFIG_MAPPING[kind].__name__.removesuffix("Config") for kind, _ in CLASSIFIERS.values()}
    classifiers = {spec.architecture for spec in hotshoe_models() if "classify" in spec.tasks}
    assert {name.partition("For")[0] for name in classifiers} - {
        "Transformers",
        "New",
    } == tested  # those: test_encoders.py


@pytest.mark.parametrize("name", families.DECODERS)
def test_a_decoder_generates_like_transformers(tmp_path, name):
    llm = families.load(families.save(tmp_path, name))
    families.assert_generates_like_transformers(llm, tmp_path)
    assert_replays_in_one_call(llm)


@pytest.mark.parametrize("name", ALL)
def test_a_bare_model_embeds_like_transformers(tmp_path, name):
    llm = families.load(families.save(tmp_path, name, transformers.AutoModel), pooler_config=families.RAW_MEAN)
    families.assert_embeds_like_transformers(llm, tmp_path)
    assert_replays_in_one_call(llm)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_scores_like_transformers(tmp_path, name):
    families.save(tmp_path, name, transformers.AutoModelForSequenceClassification, num_labels=3)
    families.assert_classifies_like_transformers(families.load(tmp_path), tmp_path)


@pytest.mark.parametrize("name", families.ENCODERS)
def test_a_token_classifier_labels_like_transformers(tmp_path, name):
    families.save(tmp_path, name, transformers.AutoModelForTokenClassification, num_labels=3)
    families.assert_labels_tokens_like_transformers(families.load(tmp_path), tmp_path)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_decoder_is_bidirectional_where_its_config_says_so(tmp_path, name):
    families.save(tmp_path, name, is_causal=False)
    llm = families.load(tmp_path, runner="pooling", pooler_config=families.RAW_MEAN)
    families.assert_embeds_like_transformers(llm, tmp_path)
    with pytest.raises(ModelLoadError, match="bidirectional, so it cannot generate"):
        LLM(tmp_path)


@pytest.mark.parametrize("fields", [{"enable_bias": False}, {"_remove_final_layer_norm": True}])
def test_opt_with_parts_left_out(tmp_path, fields):
    families.assert_generates_like_transformers(families.load(families.save(tmp_path, "opt", **fields)), tmp_path)


def test_mpnet_has_a_bias_for_every_distance_on_a_released_plugin_too(tmp_path, released_device):
    families.save(tmp_path, "mpnet", transformers.AutoModel)
    (prompt,) = random_prompts(200)
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([prompt["prompt_token_ids"]]))[0][0]
    for device in ("cpu", released_device):
        (result,) = LLM(tmp_path, device=device, dtype="float32", pooler_config=families.RAW_MEAN).embed(prompt)
        assert result.outputs.embedding == pytest.approx(hidden.mean(0).tolist(), abs=2e-5)


def test_roberta_has_two_positions_fewer_than_its_table_has_rows(tmp_path):
    families.save(tmp_path, "roberta", transformers.AutoModelForMaskedLM, max_position_embeddings=47)
    llm = families.load(tmp_path, pooler_config=families.RAW_MEAN)
    families.assert_embeds_like_transformers(llm, tmp_path)
    assert len(llm.embed("x" * 100)[0].prompt_token_ids) == 45


@torch.no_grad()
def test_to_roberta_a_padding_token_in_the_text_has_a_position_like_any_other(tmp_path):
    ids = [5, 1, 9, 7]
    llm = families.load(families.save(tmp_path, "roberta", transformers.AutoModel), pooler_config=families.RAW_MEAN)
    reference = transformers.AutoModel.from_pretrained(tmp_path)
    expected = reference(torch.tensor([ids]), position_ids=torch.arange(2, 6)[None]).last_hidden_state[0].mean(0)
    assert llm.embed({"prompt_token_ids": ids})[0].outputs.embedding == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("name", "switch"),
    [("llama", "attention_bias"), ("llama", "mlp_bias"), ("qwen3", "attention_bias"), ("opt", "enable_bias")],
)
def test_the_tensors_win_over_what_the_config_says_of_biases(tmp_path, caplog, name, switch, stored):
    families.save(tmp_path, name, **{switch: stored})
    llm = families.load(tmp_path, hf_overrides={switch: not stored})
    families.assert_generates_like_transformers(llm, tmp_path)
    assert f"says {switch}={str(not stored).lower()}, but the checkpoint" in caplog.text


def test_one_missing_bias_is_still_an_error(tmp_path):
    families.save(tmp_path, "llama", attention_bias=True)
    checkpoints.edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.self_attn.v_proj.bias"))
    with pytest.raises(ModelLoadError, match=r"lacks the tensor model.layers.1.self_attn.v_proj.bias$"):
        LLM(tmp_path)
