"""`encode`, and models that label each token, against transformers."""

import asyncio

import pytest
import torch
import transformers

from hotshoe import LLM, AsyncLLM, ConfigurationError, InvalidRequestError, PoolingParams
from tests.support.checkpoints import save_bert

TEXTS = ["the cat sat", "", "a dog ran to the mat " * 6, "it"]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("tagger"), transformers.BertForTokenClassification, num_labels=5)


@torch.no_grad()
def expected_logits(folder, results):
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    return [model(torch.tensor([result.prompt_token_ids])).logits[0] for result in results]


def test_each_token_gets_its_labels_on_a_released_plugin_too(tagger, released_device):
    for device in ("cpu", released_device):
        llm = LLM(tagger, device=device, dtype="float32", max_num_seqs=3)
        results = llm.encode(TEXTS, pooling_task="token_classify")
        raw = llm.encode(TEXTS, PoolingParams(use_activation=False))
        for result, logits, expected in zip(results, raw, expected_logits(tagger, results), strict=True):
            torch.testing.assert_close(result.outputs.data, expected.softmax(-1), atol=1e-4, rtol=0)
            torch.testing.assert_close(logits.outputs.data, expected, atol=1e-4, rtol=0)


def test_the_async_api_gives_the_same(tagger):
    async def encode():
        async with AsyncLLM(tagger, dtype="float32") as llm:
            return await llm.encode(TEXTS, pooling_task="token_classify")

    results = asyncio.run(encode())
    for result, expected in zip(results, expected_logits(tagger, results), strict=True):
        torch.testing.assert_close(result.outputs.data, expected.softmax(-1), atol=1e-4, rtol=0)


def test_another_task_is_refused_by_name(tagger, tiny_bert):
    llm = LLM(tagger)
    with pytest.raises(InvalidRequestError, match=r"cannot classify; it labels each token, through LLM\.encode"):
        llm.classify("a")
    with pytest.raises(InvalidRequestError, match="cannot classify"):
        llm.score("a", "the")
    with pytest.raises(InvalidRequestError, match="pooling_task must be one of embed, classify, token_classify"):
        llm.encode("a", pooling_task="token_embed")
    with pytest.raises(ConfigurationError, match="its pooling_type is ALL"):
        LLM(tagger, pooler_config={"pooling_type": "MEAN"})

    embedder = LLM(tiny_bert)
    assert (
        embedder.encode("a", pooling_task="embed")[0].outputs.data.tolist() == embedder.embed("a")[0].outputs.embedding
    )
    with pytest.raises(InvalidRequestError, match="loaded to embed, so it cannot token_classify"):
        embedder.encode("a", pooling_task="token_classify")
