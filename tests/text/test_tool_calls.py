import json
import re
from functools import partial

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotshoe.text.call_formats import FORCED_LIST, FORMATS, format_of_template
from hotshoe.text.reasoning import HarmonyReader, Phase, ReasoningCounter, ReasoningReader, reasoning_format
from hotshoe.text.reply import Reasoning, Text, ToolCall
from hotshoe.text.schemas import calls_schema
from hotshoe.text.tool_calls import CallReader
from tests.support.replies import CALLS, SCHEMAS, WRITTEN

HermesReader = partial(CallReader, FORMATS["hermes"], {})
Llama3Reader = partial(CallReader, FORMATS["llama3_json"], {})
ListReader = partial(CallReader, FORCED_LIST, {})
CALL = '{"name": "f", "arguments": {"a": "</tool_call> \\" }"}}'
MADE = ("f", {"a": '</tool_call> " }'})


def read(kind, pieces):
    reader = kind()
    events = [each for index, piece in enumerate(pieces) for each in reader.read(piece, last=index == len(pieces) - 1)]
    calls = [event for event in events if isinstance(event, ToolCall)]
    content = "".join(event.text for event in events if isinstance(event, Text))
    assert [call.index for call in calls] == list(range(reader.chosen_calls))
    return content, [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize(
    ("kind", "text", "content", "calls"),
    [
        (HermesReader, f"<tool_call>\n{CALL}\n</tool_call>", "", [MADE]),
        (HermesReader, f"So.\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>\n", "So.", [MADE] * 2),
        (HermesReader, f"<tool_call>{CALL}</tool_call> Done.", " Done.", [MADE]),
        (HermesReader, f"<tool_call>\n{CALL}\n", "", [MADE]),
        (HermesReader, '<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        (HermesReader, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", {"a": 1})]),
        (Llama3Reader, '<|python_tag|>{"name": "f", "parameters": {"é": 1}}', "", [("f", {"é": 1})]),
        (Llama3Reader, f" {CALL}; {CALL}\n", "", [MADE] * 2),
        (Llama3Reader, '{"type": "function", "name": "f", "parameters": {}}', "", [("f", {})]),
        (ListReader, f"[ {CALL},\n{CALL} ]", "", [MADE] * 2),
        (ListReader, f'[{CALL}, {{"name": "g', ', {"name": "g', [MADE]),
    ],
)
def test_calls_are_found_whole_or_a_character_at_a_time(kind, text, content, calls):
    assert read(kind, [text]) == read(kind, list(text)) == (content, calls)


@pytest.mark.parametrize("kind", [HermesReader, Llama3Reader])
@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2 <tool \n",
        "Use <tool_call> tags.",
        f"For example {CALL}",
        '{"name": "Ann", "age": 3}',
        '<tool_call>{"name": f}</tool_call>',
        '<tool_call>{"name": 5, "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "argu',
        "<tool_call>" + '{"a":' * 3000 + "1" + "}" * 3000,
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_is_kept_as_it_is(kind, text):
    assert read(kind, [text]) == read(kind, list(text)) == (text, [])


FRAGMENTS = ["<tool_call>", "</tool_call>", "<|python_tag|>", CALL, "<tool", "</", *'<{}[]"\\;, \na']


@given(
    st.sampled_from([HermesReader, Llama3Reader, ListReader]), st.lists(st.sampled_from(FRAGMENTS)), st.integers(1, 20)
)
def test_how_the_text_is_cut_makes_no_difference(kind, fragments, size):
    text = "".join(fragments)
    assert read(kind, [*(text[i : i + size] for i in range(0, len(text), size)), ""]) == read(kind, [text])


def test_prose_is_not_held_back():
    assert HermesReader().read("Hello <to", last=False) == [Text("Hello")]
    assert Llama3Reader().read("Hello {", last=False) == [Text("Hello"), Text(" {")]


def test_each_tool_keeps_its_own_definitions():
    def tool(kind):
        return {"properties": {"x": {"$ref": "#/$defs/x"}, "more": {"$ref": "#"}}, "$defs": {"x": {"type": kind}}}

    tools = {"f": tool("string"), "g": tool("integer"), "h": None}
    several, one = (jsonschema.Draft202012Validator(calls_schema(tools, several=flag)) for flag in (True, False))
    good = [{"name": "f", "arguments": {"x": "a", "more": {"x": "b"}}}, {"name": "g", "arguments": {"x": 1}}]
    assert several.is_valid(good)
    assert not one.is_valid(good)
    assert not several.is_valid([])
    for name, arguments in [("f", {"x": 1}), ("g", {"more": {"x": "a"}}), ("h", {"x": 1}), ("i", {})]:
        assert not several.is_valid([{"name": name, "arguments": arguments}])


def reply(pieces, calls="hermes", thinks="qwen3", prompt="", splits=True):
    """Return the reasoning, the content and the calls."""
    markers = reasoning_format("openai_gptoss" if calls == "openai" else thinks, "", None)
    answer = CallReader(FORMATS[calls], SCHEMAS)
    if calls == "openai":
        reader = HarmonyReader(markers.phase_after(prompt), answer, splits=splits)
    else:
        reader = ReasoningReader(markers, markers.phase_after(prompt), answer, splits=splits)
    events = [each for index, piece in enumerate(pieces) for each in reader.read(piece, last=index == len(pieces) - 1)]
    made = [(event.name, json.loads(event.arguments)) for event in events if isinstance(event, ToolCall)]
    assert len(made) == reader.chosen_calls
    return *("".join(event.text for event in events if isinstance(event, kind)) for kind in (Reasoning, Text)), made


@pytest.mark.parametrize(("family", "text"), WRITTEN, ids=[family for family, _ in WRITTEN])
def test_each_familys_calls(family, text):
    assert reply([text], family) == reply(list(text), family) == ("", "", CALLS)
    if family != "openai":
        cut_short = text[: text.index("8001")]
        assert reply([cut_short], family) == ("", cut_short, [])
        assert reply([f"<think>\nOr {text}?\n</think>\n\n{text}"], family) == (f"Or {text}?", "", CALLS)


@pytest.mark.parametrize("family", FORMATS)
def test_a_format_reads_what_it_spells(family):
    assert reply([FORMATS[family].spell(*CALLS[0])], family) == ("", "", CALLS[:1])


@given(st.sampled_from(WRITTEN), st.sampled_from(["", "<think>"]), st.booleans(), st.data())
def test_a_stream_cut_anywhere_says_what_the_whole_reply_does(written, prompt, splits, data):
    family, sample = written
    words = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", sample, re.DOTALL)
    others = ["<think>", "</think>", "\n", " ", "<", "<|channel|>analysis<|message|>", "<|end|>"]
    runs = st.builds(lambda start, length: "".join(words[start:][:length]), *[st.integers(0, len(words))] * 2)
    text = "".join(data.draw(st.lists(st.sampled_from([sample, *others]) | runs, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    options = {"calls": family, "prompt": prompt, "splits": splits}
    assert reply(pieces, **options) == reply([*text, ""], **options) == reply([text], **options)


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("options", "text", "reasoning", "content"),
    [
        ({}, "<think>\nHm.\n\nSo.\n</think>\n\n Yes.", "Hm.\n\nSo.", " Yes."),
        ({}, "<think>Hm, <", "Hm, <", ""),
        ({}, "\nUse <think> and </think>.", "", "\nUse <think> and </think>."),
        ({"prompt": "assistant\n<think>\n"}, "Hm.</think>Yes.", "Hm.", "Yes."),
        ({"prompt": "<think>\n\n</think>\n\n"}, "<think>Yes.", "", "<think>Yes."),
        ({"prompt": "user: what is <think>?\nassistant:"}, "A tag.", "", "A tag."),
        ({"splits": False}, f" <think>\n<tool_call>{CALL}\n</think>\n\nNo.", "", None),
        ({"thinks": "mistral"}, "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        ({"thinks": "gemma4"}, "<|channel>thought\nHm.\n<channel|>Yes.", "Hm.", "Yes."),
        ({"calls": "openai"}, f"{HARMONY}final<|message|>Set to=1.<|return|>", "Hm.", "Set to=1."),
        ({"calls": "openai"}, f"{HARMONY}commentary<|message|>One moment.<|end|>", "Hm.", "One moment."),
    ],
)
def test_reasoning_is_told_from_the_answer(options, text, reasoning, content):
    expected = (reasoning, text if content is None else content, [])
    assert reply([text], **options) == reply(list(text), **options) == expected


def test_reasoning_tokens_are_counted_with_their_markers():
    def counts(phase, tokens):
        counter = ReasoningCounter(reasoning_format("qwen3", "", None), phase)
        return [counter.count([token]) for token in tokens]

    assert counts(Phase.START, ["<", "think>", "a", "</", "think>", "b"]) == [0, 2, 1, 1, 1, 0]
    assert counts(Phase.START, ["<", "b>", "<think>"]) == [0, 0, 0]
    assert counts(Phase.REASONING, ["a", "</think>", "b"]) == [1, 1, 0]


def test_a_value_may_hold_the_marker_that_ends_a_call():
    text = "<function=weather><parameter=city>a</function>b</parameter><parameter=x>True</parameter></function>"
    assert reply([text], "qwen3_xml") == ("", "", [("weather", {"city": "a</function>b", "x": True})])


@pytest.mark.parametrize(
    "text", ["[1, 2]", "[f(1)]", "[f(a=g())]", "[f(**a)]", "[f(a={[]: 1})]", "[f(a=b'')]", "[f(x)](y)"]
)
def test_python_that_is_no_list_of_calls_is_content(text):
    assert reply([text], "pythonic") == ("", text, [])


def test_a_list_may_be_in_pythons_spelling():
    text = "<function=weather><parameter=more>{'a': ['b']}</parameter></function>"
    assert reply([text], "qwen3_xml")[2] == [("weather", {"more": {"a": ["b"]}})]


def test_a_call_of_a_tool_that_is_not_allowed_is_content():
    text = f"<tool_call>{CALL}</tool_call>"
    assert read(partial(HermesReader, ["g"]), [text]) == (text, [])
    assert read(partial(HermesReader, ["f"]), [text]) == ("", [MADE])


@pytest.mark.parametrize(("family", "text"), WRITTEN, ids=[family for family, _ in WRITTEN])
def test_a_template_that_writes_calls_shows_its_family(family, text):
    hints = {"llama4_json": "ipython", "pythonic": "[func_name1(a=b)]"}
    assert format_of_template(text + hints.get(family, "")) is FORMATS[family]
    assert format_of_template("{{ messages }}") is None
