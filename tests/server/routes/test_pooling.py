"""Embeddings, scores and classes, against transformers."""

import base64

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

from tests.server.process import refusal

pytestmark = pytest.mark.slow

TEXTS = ["the cat sat", "", "a dog ran to the mat " * 30]


@torch.no_grad()
def run(kind, folder, *texts):
    inputs = AutoTokenizer.from_pretrained(folder)(
        *([text] for text in texts), truncation=True, max_length=64, return_tensors="pt"
    )
    return kind.from_pretrained(folder).eval()(**inputs)[0][0]


@pytest.fixture(scope="module")
def vectors(folders):
    return np.array([run(AutoModel, folders["embedder"], text).mean(0).numpy() for text in TEXTS])


def test_embeddings_as_floats_and_as_base64(server, vectors):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for encoding in ({}, {"encoding_format": "float"}):  # the client's own default is base64
        reply = server.client.embeddings.create(
            model="embedder", input=TEXTS, extra_body={"use_activation": True}, **encoding
        )
        assert [each.index for each in reply.data] == [0, 1, 2]
        np.testing.assert_allclose([each.embedding for each in reply.data], unit, atol=1e-4)
        assert reply.usage.prompt_tokens == 5 + 2 + 64

    ids = server.ask("/tokenize", model="embedder", prompt=TEXTS[0])["tokens"]
    packing = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big", "use_activation": False}
    (packed,) = server.ask("/v1/embeddings", input=ids, **packing)["data"]  # the only model that embeds
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed["embedding"]), ">f2"), vectors[0], atol=5e-3)


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank(server, folders, route):
    expected = [
        run(AutoModelForSequenceClassification, folders["reranker"], "cat", text).sigmoid().item() for text in TEXTS
    ]
    best = sorted(range(3), key=lambda index: -expected[index])
    documents = [*TEXTS[:2], {"text": TEXTS[2]}]
    results = server.ask(route, model="reranker", query="cat", documents=documents, top_n=2)["results"]
    assert results == [
        {"index": i, "document": {"text": TEXTS[i]}, "relevance_score": pytest.approx(expected[i], abs=1e-4)}
        for i in best[:2]
    ]


@pytest.mark.parametrize(
    ("route", "one", "other"),
    [
        ("/score", "text_1", "text_2"),
        ("/v1/score", "queries", "documents"),
        ("/score", "queries", "items"),
        ("/score", "data_1", "data_2"),
    ],
)
def test_an_embedding_model_scores_by_cosine(server, vectors, route, one, other):
    data = server.ask(route, model="embedder", **{one: TEXTS[0], other: TEXTS})["data"]
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert [each["score"] for each in data] == pytest.approx((unit @ unit[0]).tolist(), abs=1e-4)


def test_classify(server, folders):
    for text, each in zip(TEXTS, server.ask("/classify", model="classifier", input=TEXTS)["data"], strict=True):
        expected = run(AutoModelForSequenceClassification, folders["classifier"], text).softmax(-1)
        assert each["probs"] == pytest.approx(expected.tolist(), abs=1e-4)
        assert (each["label"], each["num_classes"]) == (["bad", "fair", "good"][expected.argmax()], 3)


@pytest.mark.parametrize(
    ("route", "body", "does"),
    [
        ("/v1/embeddings", {"model": "llama", "input": "a"}, "generates text"),
        ("/rerank", {"model": "llama", "query": "a", "documents": ["b"]}, "generates text"),
        ("/v1/completions", {"model": "embedder", "prompt": "a"}, "makes embeddings"),
        ("/classify", {"model": "embedder", "input": "a"}, "makes embeddings"),
        ("/v1/chat/completions", {"model": "reranker", "messages": [{"role": "user", "content": "a"}]}, "classifies"),
        ("/score", {"model": "classifier", "text_1": "a", "text_2": "b"}, "this has 3"),
    ],
)
def test_the_wrong_task_says_what_the_model_does(server, route, body, does):
    assert does in refusal(server.post(route, **body))["message"]


def test_pooling_labels_each_token(server, folders, vectors):
    reply = server.ask("/pooling", model="tagger", input=TEXTS, task="token_classify")
    assert [(each["index"], each["object"]) for each in reply["data"]] == [(index, "pooling") for index in range(3)]
    for each, text in zip(reply["data"], TEXTS, strict=True):
        expected = run(AutoModelForTokenClassification, folders["tagger"], text).softmax(-1)
        np.testing.assert_allclose(each["data"], expected, atol=1e-4)
    (embedded,) = server.ask("/pooling", model="embedder", input=TEXTS[0], use_activation=False)["data"]
    np.testing.assert_allclose(embedded["data"], vectors[0], atol=1e-4)
    assert "POST /pooling" in refusal(server.post("/classify", model="tagger", input="a"))["message"]
