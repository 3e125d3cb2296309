"""The routes and fields that come from other servers' APIs."""

import numpy as np
import pytest
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from hotshoe import EngineArgs
from hotshoe._api.request_factory import RequestFactory
from hotshoe.server.serving.calls import Caller, PoolingCall
from hotshoe.server.serving.preparation import Preparation
from hotshoe.server.settings import ModelSettings
from tests.server.agent import ANSWER, THOUGHT
from tests.server.process import refusal
from tests.server.routes.test_pooling import run

# The client calls the completions route deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

CHAT = {"model": "llama", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 9, "temperature": 0}
START, END = "the cat sat on a mat " * 20, " and it ran" * 30
LONG = START + END


def mean_vector(folders, text):
    return run(AutoModel, folders["embedder"], text).mean(0).numpy()


def test_tei_embeds_and_cuts_either_end(server, folders):
    expected = mean_vector(folders, LONG)
    (unit,) = server.ask("/embed", inputs=LONG)
    np.testing.assert_allclose(unit, expected / np.linalg.norm(expected), atol=1e-4)
    (ending,) = server.ask("/embed", inputs=[LONG], normalize=False, truncate=True, truncation_direction="Left")
    np.testing.assert_allclose(ending, mean_vector(folders, " ".join(LONG.split()[-62:])), atol=1e-4)
    assert refusal(server.post("/embed", inputs=LONG, truncate=False))["param"] == "inputs"


def test_a_conversation_is_embedded_as_its_template_renders_it(server, folders):
    messages = [{"role": "system", "content": "the cat"}, {"role": "user", "content": "sat"}]
    (embedded,) = server.ask("/v1/embeddings", messages=messages, use_activation=False)["data"]
    np.testing.assert_allclose(embedded["embedding"], mean_vector(folders, "the cat [SEP] sat"), atol=1e-4)
    assert refusal(server.post("/v1/embeddings", messages=messages, input="a"))["param"] == "messages"


def test_special_tokens_go_round_a_conversation_that_spells_one(server, folders):
    messages = [{"role": "user", "content": "the [MASK] cat"}]
    framed = server.ask("/v1/embeddings", messages=messages, add_special_tokens=True, use_activation=False)
    expected = mean_vector(folders, "[CLS] the [ MASK ] cat [SEP]")
    np.testing.assert_allclose(framed["data"][0]["embedding"], expected, atol=1e-4)


def test_a_pooling_model_tokenizes_a_conversation(server):
    body = {"model": "embedder", "messages": [{"role": "user", "content": "the cat"}], "add_generation_prompt": False}
    assert server.ask("/tokenize", **body, return_token_strs=True)["token_strs"] == ["[CLS]", "the", "cat", "[SEP]"]


def test_tei_reranks(server, folders):
    texts = ["a dog", "the cat", "a mat"]
    logits = [run(AutoModelForSequenceClassification, folders["reranker"], "cat", text) for text in texts]
    order = sorted(range(3), key=lambda index: -logits[index])
    assert server.ask("/rerank", model="reranker", query="cat", texts=texts, return_text=True) == [
        {"index": index, "score": pytest.approx(logits[index].sigmoid().item(), abs=1e-4), "text": texts[index]}
        for index in order
    ]
    best, *_ = server.ask("/rerank", model="reranker", query="cat", texts=texts, raw_scores=True)
    assert best == {"index": order[0], "score": pytest.approx(logits[order[0]].item(), abs=1e-4)}


def test_a_document_and_a_query_are_cut_to_their_own_lengths(server, folders):
    lengths = {"max_tokens_per_doc": 3, "max_tokens_per_query": 2}
    (result,) = server.ask("/v2/rerank", model="reranker", query=END, documents=[START], **lengths)["results"]
    expected = run(AutoModelForSequenceClassification, folders["reranker"], "and it", "the cat sat").sigmoid()
    assert result["relevance_score"] == pytest.approx(expected.item(), abs=1e-4)
    assert result["document"]["text"] == START


def test_cohere_embeds(server, folders):
    kinds = ["float", "ubinary"]
    reply = server.ask(
        "/v2/embed", model="embedder", texts=["the cat"], input_type="search_query", embedding_types=kinds
    )
    (vector,) = reply["embeddings"]["float"]
    (same,) = server.ask("/v1/embeddings", input="the cat")["data"]
    assert vector == same["embedding"]
    bits = "".join(f"{byte:08b}" for byte in reply["embeddings"]["ubinary"][0])
    assert bits[:36] == "".join(str(int(value > 0)) for value in mean_vector(folders, "the cat"))
    assert reply["meta"]["billed_units"] == {"input_tokens": 4}
    assert refusal(server.post("/v2/embed", model="embedder", texts=["a"], input_type="odd"))["param"] == "input_type"


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/v1/chat/completions", CHAT, "choices"),
        ("/v1/completions", {"model": "llama", "prompt": "a", "temperature": 0}, "choices"),
        ("/v1/embeddings", {"model": "embedder", "input": "a"}, "data"),
        ("/classify", {"model": "classifier", "input": "a"}, "data"),
        ("/rerank", {"model": "reranker", "query": "a", "documents": ["b"]}, "results"),
        ("/score", {"model": "reranker", "text_1": "a", "text_2": "b"}, "data"),
    ],
)
def test_invocations_goes_by_the_body_and_the_model(server, route, body, field):
    assert server.ask("/invocations", **body)[field] == server.ask(route, **body)[field]


def test_tokenizer_info(server, folders):
    tokenizer = AutoTokenizer.from_pretrained(folders["llama"])
    info = server.http.get("/tokenizer_info?model=llama").json()
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)


@pytest.mark.parametrize(("side", "kept"), [(None, [7, 8]), ("left", [7, 8]), ("right", [5, 6])])
def test_a_prompt_is_cut_on_either_side(server, side, kept):
    cutting = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    (choice,) = server.ask("/v1/completions", model="llama", prompt=[5, 6, 7, 8], **cutting)["choices"]
    assert choice["prompt_token_ids"] == kept


def test_a_field_that_would_change_the_answer_is_obeyed_or_refused(server):
    def content(**fields):
        return server.ask("/v1/chat/completions", **CHAT, **fields)["choices"][0]["message"]["content"]

    assert content(grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert content(json_schema={"const": 7}) == "7"
    assert content(store=True, service_tier="flex", repeat_penalty=1, grammar="") == content()
    others = {"repeat_penalty": 1.1, "mirostat": 2, "n_predict": 5, "regex": "a", "format": "json"}
    for name, value in {**others, "max_output_tokens": 1, "stop_sequences": ["a"]}.items():
        assert refusal(server.post("/v1/chat/completions", **CHAT, **{name: value}))["param"] == name


@pytest.mark.parametrize(
    ("path", "nearest"),
    [
        ("/chat/completions", "POST /v1/chat/completions"),
        ("/v1/v1/messages", "POST /v1/messages"),
        ("/v1/embedding", "POST /v1/embeddings"),
        ("/healthz", "GET /health"),
    ],
)
def test_an_unknown_route_names_the_nearest(server, path, nearest):
    assert refusal(server.post(path), 404)["message"].endswith(f"the nearest is {nearest}")


def test_another_tokenizers_ids_get_one_warning(tiny_bert, caplog):
    args = EngineArgs(tiny_bert, device="cpu")
    preparation = Preparation(RequestFactory.load(args), ModelSettings(engine=args))

    def warnings_after(token_ids):
        preparation.pooling(PoolingCall(prompts=[token_ids], field_names={"prompt": "input"}), Caller(0))
        return caplog.text.count("check_embedding_ctx_length=False")

    own = AutoTokenizer.from_pretrained(tiny_bert).encode("the cat")
    assert [warnings_after(each) for each in (own, own[1:-1], own[1:-1])] == [0, 1, 1]


def test_fields_that_were_not_asked_for_are_null(server):
    reply = server.client.chat.completions.create(**CHAT, logprobs=True)
    (choice,) = reply.choices
    assert {"refusal", "reasoning"} <= choice.message.to_dict().keys()
    assert "refusal" in choice.logprobs.model_fields_set
    assert [reply.prompt_logprobs, reply.prompt_token_ids, choice.token_ids, choice.message.reasoning] == [None] * 4
    (choice,) = server.client.completions.create(model="llama", prompt="a").choices
    assert [choice.prompt_logprobs, choice.prompt_token_ids, choice.token_ids] == [None] * 3


def test_running_usage_starts_at_zero_and_counts_what_has_been_sent(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    sent = 0
    chunks = list(
        server.events(
            "/v1/chat/completions", **{**CHAT, "temperature": 1}, n=2, stream_options=options, return_token_ids=True
        )
    )
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks[:2]] == [0, 0]
    for chunk in chunks:
        sent += sum(len(choice.get("token_ids") or ()) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == sent


def test_each_streamed_choice_gets_the_prompts_logprobs(server):
    # With 7 tokens to a step, the two samples start in different steps.
    body = {"model": "spaced", "prompt": "the cat sat on the mat " * 4, "n": 2, "temperature": 1, "prompt_logprobs": 1}
    whole = {choice["index"]: choice["prompt_logprobs"] for choice in server.ask("/v1/completions", **body)["choices"]}
    choices = [choice for chunk in server.events("/v1/completions", **body) for choice in chunk["choices"]]
    streamed = [(choice["index"], choice["prompt_logprobs"]) for choice in choices if choice["prompt_logprobs"]]
    assert sorted(streamed, key=lambda each: each[0]) == sorted(whole.items())


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("enable_thinking", True, False),
        ("think", "high", False),
        ("thinking", {"type": "enabled"}, {"type": "disabled"}),
        ("reasoning", {"effort": "low"}, {"enabled": False}),
    ],
)
def test_other_servers_switches_for_reasoning_are_obeyed(server, name, on, off):
    def content(value):
        reply = server.ask("/v1/chat/completions", **{**CHAT, "model": "agent", name: value})
        return reply["choices"][0]["message"]["content"]

    assert THOUGHT in content(on)
    assert content(off) == ANSWER
