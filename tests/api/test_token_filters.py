"""Grammars beside reasoning, the schemas that libraries write, the limits on a grammar's time, and `bad_words`."""

import itertools
import json
import threading
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from hotshoe import LLM, InvalidRequestError, SamplingParams
from hotshoe.text import grammar
from hotshoe.text.schemas import arguments_schema
from tests.support import checkpoints, replies
from tests.support.reference import assert_all_blocks_returned, reference_logits

HELLO = [{"role": "user", "content": "hello"}]
YES = SamplingParams(temperature=0, max_tokens=40, structured_outputs={"choice": ["yes"]})


def test_a_grammar_waits_for_reasoning_that_the_model_or_the_prompt_opens(tmp_path):
    pieces = ["<think>", "Hm.", "</think>", "\n\n", "no"]
    llm = LLM(replies.save_parrot(tmp_path, pieces, checkpoints.CHAT_TEMPLATE), reasoning_parser="auto")
    assert llm.chat(HELLO, YES)[0].outputs[0].text == "<think>Hm.</think>\n\nyes"
    opened, closed = llm.generate(["<think>", "<think></think>"], YES)
    assert (opened.outputs[0].text, closed.outputs[0].text) == ("Hm.</think>\n\nyes", "yes")


def test_a_grammar_binds_harmonys_final_channel(tmp_path):
    special = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    folder = replies.save_parrot(tmp_path, ["<|message|>", "Hm.", "<|end|>"], checkpoints.CHAT_TEMPLATE, special)
    llm = LLM(folder, reasoning_parser="openai_gptoss")
    text = llm.generate("<|channel|>analysis<|message|>", YES)[0].outputs[0].text
    assert text == "Hm.<|end|><|start|>assistant<|channel|>final<|message|>yes"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    "kind", [Path, pydantic.UUID4, Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]], ids=str
)
def test_schemas_that_pydantic_writes(llm, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in texts_that_fit(llm, adapter.json_schema()):
        adapter.validate_json(text)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        {"type": "array", "items": {"type": "null"}, "uniqueItems": False},
        {"type": "string", "format": "cuid", "pattern": "^c[a-z]{3}$"},
        {"const": {"format": "path", "uniqueItems": False}},
    ],
)
def test_schemas_that_zod_writes(llm, schema):
    for text in texts_that_fit(llm, schema):
        jsonschema.validate(json.loads(text), schema)


def texts_that_fit(llm, schema):
    closers = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(list('"]}')), 20)
    form = {"json": schema, "disable_any_whitespace": True}
    params = SamplingParams(n=3, seed=0, max_tokens=200, logit_bias=closers, structured_outputs=form)
    return [output.text for output in llm.generate("the", params)[0].outputs]


def keys(*names, **more):
    return {"properties": {name: {} for name in names}, **more}


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (keys("city"), {"city": 1}, {"town": 1}),
        (keys(), {}, {"a": 1}),
        (keys("a", required=["b"]), {"b": 1}, {"b": 1, "c": 1}),
        (keys("a", additionalProperties={"type": "null"}), {"b": None}, {"b": 1}),
        ({"type": "object"}, {"b": 1}, []),
        ({"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": keys("a")}}, {"x": {"a": 1}}, {"x": {"b": 1}}),
        ({"anyOf": [keys("a"), keys("b")]}, {"b": 1}, {"c": 1}),
        ({"allOf": [{"$ref": "#/$defs/x"}, keys("b")], "$defs": {"x": keys("a")}}, {"a": 1, "b": 1}, []),
        (keys("a", anyOf=[keys("b")]), {"a": 1, "b": 1}, []),
    ],
)
def test_a_forced_tool_gets_only_the_keys_that_it_declares(parameters, good, bad):
    validator = jsonschema.Draft202012Validator(arguments_schema(parameters))
    assert validator.is_valid(good)
    assert not validator.is_valid(bad)


@pytest.mark.parametrize(
    "options", [{}, {"num_gpu_blocks_override": 4}, {"speculative_config": {"prompt_lookup_min": 1}}], ids=str
)
def test_masks_that_are_computed_beside_the_steps_give_the_same_replies(tiny_llama, monkeypatch, options):
    def form(pattern, **fields):
        return SamplingParams(seed=0, structured_outputs={"regex": pattern}, **fields)

    params = [
        form("(a{3}[bc]){9}a", n=3, max_tokens=45),
        form("[a-z ]{200}", max_tokens=9),
        form("7", max_tokens=1),
        form("77[a-z]", allowed_token_ids=AutoTokenizer.from_pretrained(tiny_llama).convert_tokens_to_ids(["7"])),
        SamplingParams(seed=0, max_tokens=20),
    ]
    llm = LLM(tiny_llama, device="cpu", enforce_eager=True, **options)

    def replies_if(is_overdrawn):
        monkeypatch.setattr(grammar.Allowance, "is_overdrawn", property(lambda _: is_overdrawn()))
        results = llm.generate(["the"] * len(params), params)
        assert_all_blocks_returned(llm)
        return [(each.error, [(one.token_ids, one.finish_reason) for one in each.outputs]) for each in results]

    expected = replies_if(lambda: False)
    assert [samples[0][1] for _, samples in expected[:4]] == ["stop", "length", "stop", "error"]
    assert replies_if(lambda: True) == expected
    assert replies_if(itertools.cycle([True, False, False]).__next__) == expected


def test_a_grammar_that_compiles_for_too_long_is_refused(llm, monkeypatch):
    release = threading.Event()
    start = grammar._on_a_deep_stack
    monkeypatch.setattr(grammar, "MOST_COMPILING_SECONDS", 0.01)
    monkeypatch.setattr(grammar, "_on_a_deep_stack", lambda work: start(release.wait))
    try:
        for reason in [*4 * ["compiling it takes more than 0.01 s"], "kept the compiler busy"]:
            with pytest.raises(InvalidRequestError, match=reason):
                llm.generate("a", SamplingParams(structured_outputs={"regex": "slow"}))
    finally:
        release.set()


@pytest.mark.parametrize("options", [{}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}])
def test_bad_words_ban_the_token_that_would_complete_one(tiny_llama, options):
    llm = LLM(tiny_llama, **options)
    tokenizer = llm.get_tokenizer()
    letters = tokenizer.convert_tokens_to_ids(list("bdef"))
    fields = {"temperature": 0, "max_tokens": 30, "allowed_token_ids": letters}
    free = llm.generate("the cat", SamplingParams(**fields))[0].outputs[0].text
    words = [free[:2], free[10:13]]
    (result,) = llm.generate("the cat", SamplingParams(**fields, bad_words=words))
    text = result.outputs[0].text

    prompt = result.prompt_token_ids
    logits = reference_logits(tiny_llama, prompt + result.outputs[0].token_ids)[len(prompt) - 1 : -1, letters]
    for place, ranked in enumerate(torch.argsort(logits, descending=True).tolist()):
        left = ["bdef"[each] for each in ranked if not (text[:place] + "bdef"[each]).endswith(tuple(words))]
        assert text[place] == left[0]
    assert len(text) == 30
    assert text != free


def test_bad_words_count_after_a_space_and_inside_a_grammar(llm):
    def texts(**fields):
        return {output.text for output in llm.generate("a", SamplingParams(n=16, seed=0, **fields))[0].outputs}

    allowed = llm.get_tokenizer().convert_tokens_to_ids(["cat", "Ġcat", "b"])
    assert texts(max_tokens=1, allowed_token_ids=allowed, bad_words=["cat"]) == {"b"}
    assert texts(structured_outputs={"regex": "b[def]"}, bad_words=["bd", "f"]) == {"be"}
