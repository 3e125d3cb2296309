import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotshoe.text.reply import Text, ToolCall
from hotshoe.text.tool_calls import HermesReader, ListReader, Llama3Reader, calls_schema, style_of_template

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
    assert Llama3Reader().read("Hello {", last=False) == [Text("Hello {")]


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


def test_xml_between_the_same_tags_is_not_taken_for_hermes():
    assert style_of_template("'<tool_call>\\n<function=' + name") is None
