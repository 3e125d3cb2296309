"""Encoders and classifiers in the wide tier, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForMaskedLM
from transformers import AutoModelForSequenceClassification as ForSequences
from transformers import AutoModelForTokenClassification as ForTokens

from hotshoe import LLM, ModelLoadError
from tests.support import checkpoints, families
from tests.support.reference import random_prompts

_PLAIN = dict(hidden_size=48, intermediate_size=72, num_attention_heads=4)
_GEMMA = dict(_PLAIN, num_key_value_heads=2, head_dim=16, sliding_window=9)
FAMILIES = {
    "modernbert": dict(_PLAIN, local_attention=10, cls_token_id=1, sep_token_id=2),
    "nomic_bert": dict(_PLAIN, head_dim=12),
    "gte": _PLAIN,
    "distilbert": dict(dim=48, hidden_dim=72, n_heads=4),
    "camembert": dict(_PLAIN, pad_token_id=1),  # whose positions start at 2
    "gemma2": _GEMMA,
}
slow = pytest.mark.slow


def assert_same_bits_in_any_batch(llm):
    prompts = random_prompts(3, 14, 1, 7)  # which share one step
    assert [each.outputs for each in llm.embed(prompts)] == [llm.embed(prompt)[0].outputs for prompt in prompts]


def save(folder, name, head, **fields):
    return families.save_as(folder, name, head, **FAMILIES[name], **fields)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("modernbert", AutoModel),
        pytest.param("modernbert", AutoModelForMaskedLM, marks=slow),
        *(pytest.param(name, AutoModel, marks=slow) for name in ("nomic_bert", "gte", "distilbert", "camembert")),
    ],
)
def test_embeddings_on_the_released_plugin_too(tmp_path, released_device, name, head):
    save(tmp_path, name, head)
    for device in (released_device, "cpu"):
        llm = families.load(tmp_path, device=device, pooler_config=families.RAW_MEAN)
        families.assert_embeds_like_transformers(llm, tmp_path)
    assert_same_bits_in_any_batch(llm)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("modernbert", {"classifier_pooling": "mean"}),
        *(pytest.param(name, {}, marks=slow) for name in FAMILIES),
    ],
)
def test_classes(tmp_path, name, fields):
    save(tmp_path, name, ForSequences, num_labels=3, **fields)
    families.assert_classifies_like_transformers(families.load(tmp_path), tmp_path)


@pytest.mark.parametrize("name", ["distilbert", *(pytest.param(name, marks=slow) for name in ("modernbert", "gemma2"))])
def test_the_classes_of_tokens_on_the_released_plugin(tmp_path, name, released_device):
    save(tmp_path, name, ForTokens, num_labels=3)
    families.assert_labels_tokens_like_transformers(families.load(tmp_path, device=released_device), tmp_path)


@slow
@torch.no_grad()
def test_a_reranker_reads_token_types(tmp_path):
    checkpoints.save_bert(tmp_path)  # for its tokenizer
    config = transformers.AutoConfig.for_model("nomic_bert", **FAMILIES["nomic_bert"], vocab_size=200, num_labels=1)
    config.num_hidden_layers = 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    checkpoints._save(tmp_path, ForSequences.from_config, config, tokenizer)
    expected = ForSequences.from_pretrained(tmp_path)(**tokenizer("the cat", "a dog ran", return_tensors="pt")).logits
    (result,) = families.load(tmp_path).score("the cat", "a dog ran")
    assert result.outputs.score == pytest.approx(expected.sigmoid().item(), abs=1e-5)


@slow
def test_embedding_gemma_with_its_modules(tmp_path, released_device):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules as models

    layers = {"layer_types": ["sliding_attention", "full_attention"], "use_bidirectional_attention": True}
    body = families.save_as(tmp_path / "body", "gemma3_text", AutoModel, **_GEMMA, **layers)
    dense = [
        models.Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in ((48, 96), (96, 48))
    ]
    modules = [models.Transformer(str(body)), models.Pooling(48), *dense, models.Normalize()]
    SentenceTransformer(modules=modules, prompts={"query": "task: search | query: "}).save(str(tmp_path / "whole"))
    texts = ["the cat sat on a mat, and it ran to the dog", "a"]
    expected = SentenceTransformer(str(tmp_path / "whole")).encode(texts)
    for device in (released_device, "cpu"):
        llm = families.load(tmp_path / "whole", device=device)
        np.testing.assert_allclose([result.outputs.embedding for result in llm.embed(texts)], expected, atol=1e-5)
    assert_same_bits_in_any_batch(llm)
    with pytest.raises(ModelLoadError, match="bidirectional, so it cannot generate"):
        LLM(body, runner="generate")


@slow
@torch.no_grad()
def test_gte_as_it_is_published(tmp_path):
    reference = AutoModel.from_pretrained(save(tmp_path, "gte", AutoModel))
    # The frequencies of its own code, for a base of 20000, a factor of 8 and heads of 12.
    reference.rotary_emb.inv_freq = 1 / (20000 * 8) ** (torch.arange(0, 12, 2) / 12) / 8 ** (2 / 12)
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["rope_parameters"]
    fields.update(model_type="new", architectures=["NewModel", "NewForTokenClassification"], rope_theta=20000)
    (tmp_path / "config.json").write_text(json.dumps({**fields, "rope_scaling": {"type": "ntk", "factor": 8.0}}))

    def as_published(tensors):
        tensors.update({f"new.{name.removeprefix('new.')}": tensors.pop(name) for name in list(tensors)})
        tensors["classifier.weight"] = torch.ones(1, 48)

    checkpoints.edit_tensors(tmp_path, as_published)
    for result in families.load(tmp_path, pooler_config=families.RAW_MEAN).embed(families.PROMPTS):
        expected = reference(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        assert result.outputs.embedding == pytest.approx(expected.tolist(), abs=1e-4)
    with pytest.raises(ModelLoadError, match="logn_attention_scale=True is not supported"):
        LLM(tmp_path, hf_overrides={"logn_attention_scale": True})


def test_an_encoder_whose_attention_is_its_own_is_refused_for_that(tmp_path):
    checkpoints.byte_level_tokenizer().save_pretrained(tmp_path)
    checkpoints.edit_json(tmp_path / "config.json", architectures=["DebertaV2Model"], model_type="deberta-v2")
    with pytest.raises(ModelLoadError, match="does not let its attention be replaced"):
        LLM(tmp_path, hf_overrides={"num_hidden_layers": 1})


@slow
def test_mpnet_shares_its_position_bias_among_two_ranks(tmp_path):
    families.save(tmp_path, "mpnet", ForTokens, num_labels=3)
    with families.load(tmp_path, tensor_parallel_size=2) as llm:
        families.assert_labels_tokens_like_transformers(llm, tmp_path)
