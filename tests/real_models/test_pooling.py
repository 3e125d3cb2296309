"""Real encoders against sentence-transformers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from hotshoe import LLM, ModelLoadError
from hotshoe.checkpoint.source import ModelSource
from tests.support.checkpoints import edit_json

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STORY = (Path(__file__).parent / "story.txt").read_text()
# "the" is one token, and two more enclose the text: 200, 256 and 400 in all.
TEXTS = [
    "Hello, this is a test",
    "",
    " naïve Café 한국어 😀\n",
    STORY,
    STORY * 3,
    *("the " * n for n in (198, 254, 398)),
]


def embeddings(llm, texts):
    return np.array([result.outputs.embedding for result in llm.embed(texts)])


@pytest.mark.parametrize(("name", "longest"), [(MINILM, 256), ("intfloat/e5-small-v2", 512)])
def test_embeddings(name, longest):
    llm = LLM(name)
    together = embeddings(llm, TEXTS)
    np.testing.assert_allclose(together, SentenceTransformer(name).encode(TEXTS), atol=1e-3, rtol=0)
    assert np.array_equal(together, np.concatenate([embeddings(llm, text) for text in TEXTS]))
    cut = llm.embed(STORY * 3)[0].prompt_token_ids
    assert (len(cut), cut[-1]) == (longest, llm.get_tokenizer().sep_token_id)


def test_mpnet():
    name = "sentence-transformers/all-mpnet-base-v2"
    texts = [*TEXTS[:3], STORY]
    np.testing.assert_allclose(embeddings(LLM(name), texts), SentenceTransformer(name).encode(texts), atol=1e-3, rtol=0)


def test_roberta():
    name = "FacebookAI/roberta-base"
    llm = LLM(name, pooler_config={"pooling_type": "MEAN", "use_activation": False})
    texts = [*TEXTS[:3], STORY * 3]
    np.testing.assert_allclose(embeddings(llm, texts), SentenceTransformer(name).encode(texts), atol=1e-3, rtol=0)
    assert len(llm.embed(STORY * 3)[0].prompt_token_ids) == 512


def test_the_one_string_pooling_config(tmp_path):
    source = ModelSource(MINILM)
    source.fetch("model.safetensors")
    folder = shutil.copytree(source.folder, tmp_path / "copy")
    for mode in ("cls", "mean"):
        edit_json(folder / "1_Pooling/config.json", pooling_mode=mode)
        expected = SentenceTransformer(str(folder)).encode(TEXTS[:1])
        np.testing.assert_allclose(embeddings(LLM(folder), TEXTS[:1]), expected, atol=1e-3, rtol=0)
    edit_json(folder / "1_Pooling/config.json", pooling_mode="made_up")
    with pytest.raises(ModelLoadError, match="made_up"):
        LLM(folder)


def test_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    llm, reference = LLM(name), CrossEncoder(name)
    documents = ["The old lamp reached twenty miles.", "", STORY, STORY * 3]
    for query in ("How far could the lighthouse be seen?", STORY * 2):
        results = llm.score(query, documents)
        expected = reference.predict([(query, document) for document in documents])
        assert [result.outputs.score for result in results] == pytest.approx(expected, abs=1e-3)
        assert (len(results[-1].prompt_token_ids), results[-1].prompt_token_ids[-1]) == (512, 102)


def test_named_entities():
    name = "dslim/bert-base-NER"
    texts = ["Ada Lovelace wrote to Charles Babbage in London.", "", STORY[:300]]
    results = LLM(name).encode(texts, pooling_task="token_classify")
    reference = AutoModelForTokenClassification.from_pretrained(name).requires_grad_(False)
    for result in results:
        expected = reference(torch.tensor([result.prompt_token_ids])).logits[0].softmax(-1)
        np.testing.assert_allclose(result.outputs.data, expected, atol=1e-3, rtol=0)
    labels = [reference.config.id2label[int(index)] for index in results[0].outputs.data.argmax(-1)]
    assert (labels[1], labels[-3]) == ("B-PER", "B-LOC")


def test_distilbert_sentiment():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    results = LLM(name).classify(["A warm and funny film.", "It was neither here nor there.", STORY[:300]])
    reference = AutoModelForSequenceClassification.from_pretrained(name).requires_grad_(False)
    for result in results:
        expected = reference(torch.tensor([result.prompt_token_ids])).logits[0].log_softmax(-1)
        np.testing.assert_allclose(np.log(result.outputs.probs), expected, atol=1e-3, rtol=0)
    assert results[0].outputs.probs[reference.config.label2id["POSITIVE"]] > 0.99
