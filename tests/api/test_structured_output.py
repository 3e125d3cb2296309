"""Structured output, judged by Python's own `re` and `json`, and by jsonschema."""

import json
import re
import string

import jsonschema
import pytest

from hotshoe import LLM, EngineError, InvalidRequestError, SamplingParams, StructuredOutputsParams
from hotshoe.plugin import SchedulingLimits
from hotshoe.portable import PortableGenerationRunner
from hotshoe.sampling_params import GuidedDecodingParams
from tests.support import checkpoints
from tests.support.platforms import HostPlatform
from tests.support.reference import assert_all_blocks_returned, random_prompts, reference_logits, scheduler_of, tokens

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


def structured(form, **fields):
    return SamplingParams(
        **{"max_tokens": 400, "seed": 0, **fields}, structured_outputs=StructuredOutputsParams(**form)
    )


def samples(llm, form, **fields):
    return llm.generate("the cat", structured(form, **fields))[0].outputs


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)])
def test_every_sample_fits_the_schema(llm, schema):
    outputs = samples(llm, {"json": schema}, n=4)
    for sample in outputs:
        assert sample.finish_reason == "stop"
        jsonschema.validate(json.loads(sample.text), SCHEMA)
    assert len({sample.text for sample in outputs}) == 4


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[0-9]{3}-(cat|é🙂)"}, r"[0-9]{3}-(cat|é🙂)"),
        ({"choice": ["yes", 'say "no"\n', "a|b", "🙂"]}, r'yes|say "no"\n|a\|b|🙂'),
        ({"choice": [f"label {i}" for i in range(5000)]}, r"label [0-4]?[0-9]{1,3}"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: "a" DIGIT\nDIGIT: /[0-9]/'}, r"a[0-9]"),
        ({"json": {"const": {"a": [1, 2]}}, "disable_any_whitespace": True}, r'\{"a":\[1,2\]\}'),
    ],
)
def test_every_sample_fits_the_form(llm, form, pattern):
    for sample in samples(llm, form, n=6):
        assert re.fullmatch(pattern, sample.text)
        assert (sample.finish_reason, sample.stop_reason) == ("stop", None)


def test_json_object_gives_an_object_and_whitespace_cannot_go_on_for_ever(llm):
    space, brace = llm.get_tokenizer().encode(" }")
    (sample,) = samples(llm, {"json_object": True}, logit_bias={space: 100, brace: 50})
    assert json.loads(sample.text) == {}


def test_greedy_takes_the_likeliest_token_that_fits(llm, tiny_llama):
    (result,) = llm.generate("the cat", structured({"regex": "[0-9]{8}"}, temperature=0))
    digits, generated = llm.get_tokenizer().encode(string.digits), result.outputs[0].token_ids
    logits = reference_logits(tiny_llama, result.prompt_token_ids + generated)[-9:-1]
    assert generated == [digits[index] for index in logits[:, digits].argmax(-1)]


def test_the_old_names_and_plain_dicts_work(llm):
    for given in ({"guided_decoding": GuidedDecodingParams(choice=["yes"])}, {"structured_outputs": {"regex": "yes"}}):
        assert llm.generate("a", SamplingParams(**given))[0].outputs[0].text == "yes"


@pytest.mark.parametrize(
    ("fields", "length", "reason"),
    [
        ({}, 2, "stop"),
        ({"min_tokens": 4}, 4, "stop"),
        ({"min_tokens": 9}, 6, "stop"),
        ({"ignore_eos": True}, 6, "stop"),
        ({"ignore_eos": True, "max_tokens": 6}, 6, "stop"),
        ({"ignore_eos": True, "max_tokens": 5}, 5, "length"),
    ],
)
def test_a_text_ends_only_where_its_grammar_lets_it(llm, fields, length, reason):
    (sample,) = samples(llm, {"regex": "[0-9]{2,6}"}, logit_bias={checkpoints.EOS: 100}, **fields)
    assert (len(sample.text), sample.finish_reason) == (length, reason)


def test_any_eos_or_special_stop_token_can_end_it_and_ids_past_the_tokenizer_never_come(tmp_path):
    known = len(checkpoints.byte_level_tokenizer())
    checkpoints.save_llama(tmp_path, vocab_size=known + 40, eos_token_id=[checkpoints.EOS, 0])
    llm = LLM(tmp_path, device="cpu")
    for ending, fields in ((0, {}), (checkpoints.EOS, {}), (checkpoints.BOS, {"stop_token_ids": [checkpoints.BOS]})):
        bias = {ending: 50, **dict.fromkeys(range(known, known + 40), 100)}
        (sample,) = samples(llm, {"regex": "[0-9]{3,}"}, logit_bias=bias, **fields)
        assert re.fullmatch("[0-9]{3}", sample.text)
        assert sample.token_ids[3:] == [ending]


def test_a_tokenizer_that_marks_spaces_and_falls_back_to_bytes(tmp_path):
    llm = LLM(checkpoints.save_llama(tmp_path, tokenizer=checkpoints.sentencepiece_style_tokenizer()), device="cpu")
    assert {sample.text for sample in samples(llm, {"choice": ["the cat é", " on"]}, n=16)} == {"the cat é", " on"}


def test_a_dead_end_fails_only_its_own_request(llm):
    a, b, c = llm.get_tokenizer().encode("abc")
    stuck, free = structured({"regex": "abc"}, allowed_token_ids=[a, b]), structured({"regex": "[a-z]{9}"})
    failed, fine = llm.generate(["x", "x"], [stuck, free])
    assert (failed.outputs[0].finish_reason, failed.outputs[0].text) == ("error", "ab")
    assert "allowed_token_ids" in failed.error
    assert tokens([fine]) == tokens(llm.generate("x", free))
    with pytest.raises(EngineError, match="structured_outputs"):
        llm.generate("x", stuck)
    with pytest.raises(InvalidRequestError, match="allowed_token_ids"):
        samples(llm, {"regex": "abc"}, allowed_token_ids=[c])
    assert set(samples(llm, {"regex": "[a-z]{20}"}, allowed_token_ids=[a, c, 5])[0].text) == {"a", "c"}
    assert_all_blocks_returned(llm)


def test_preemption_and_overlapping_steps_change_nothing(llm, tiny_llama, on_platform):
    class Overlapping(PortableGenerationRunner):
        def limits(self):
            return SchedulingLimits(overlaps_steps=True)

    class Platform(HostPlatform):
        def generation_runner(self, setup):
            return Overlapping(setup)

    cramped = on_platform(Platform, tiny_llama, num_gpu_blocks_override=5)
    prompts = random_prompts(14, 15, 9, 12)
    params = [structured({"regex": "[a-z]{30}[0-9]"}, max_tokens=40)] * 3 + [SamplingParams(seed=1, max_tokens=40)]
    assert tokens(cramped.generate(prompts, params)) == tokens(llm.generate(prompts, params))
    assert scheduler_of(cramped).preemptions


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"const": 7}}}


def test_the_longest_chain_of_references_does_not_overrun_the_stack(llm):
    assert samples(llm, {"json": chain(8180)})[0].text.strip() == "7"


@pytest.mark.parametrize(
    "form",
    [
        {"json": chain(8200)},
        {"grammar": "start: r0\n" + "".join(f"r{index}: r{index + 1}\n" for index in range(1100)) + 'r1100: "a"'},
        {"json": "{not json"},
        {"json": {"type": "nothing"}},
        {"json": {"type": "array", "uniqueItems": True}},
        {"json": {"$ref": "#/$defs/missing"}},
        {"json": {"const": {1, 2}}},
        {"json": {"description": "x" * (1 << 20)}},
        {"json": nested(5000)},
        {"json": 3},
        {"regex": "(a"},
        {"regex": ""},
        {"regex": "\ud800"},
        {"choice": []},
        {"choice": "yes"},
        {"grammar": "start: missing"},
        {"grammar": "no grammar at all"},
        {"structural_tag": "{}"},
    ],
    ids=lambda form: next(iter(form)),
)
def test_a_bad_form_is_refused_by_name(llm, form):
    (name,) = form
    with pytest.raises(InvalidRequestError, match=name) as caught:
        samples(llm, form)
    assert caught.value.param == f"structured_outputs.{name}"
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("form", [{}, {"json_object": False}, {"regex": "a", "choice": ["a"]}])
def test_there_must_be_exactly_one_form(form):
    with pytest.raises(InvalidRequestError, match="exactly one"):
        StructuredOutputsParams(**form)
