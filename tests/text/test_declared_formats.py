import pytest
import transformers

from hotshoe.text import declared_formats
from hotshoe.text.reasoning import Phase, ReasoningReader, reasoning_format
from hotshoe.text.reply import Reasoning, Text, ToolCall
from hotshoe.text.tokenizer import Tokenizer
from hotshoe.text.tool_calls import CallReader
from tests.support import checkpoints
from tests.support.replies import SCHEMAS

DECLARED = {
    "start_anchor": "assistant:",
    "fields": {
        "thinking": {"open": "<mull>\n", "close": "</mull>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|do\|>(?P<name>\w+)\n",
            "close": "<|done|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.mark.skipif(not hasattr(transformers.PreTrainedTokenizerFast, "get_response_parser"), reason="old transformers")
def test_a_checkpoint_can_declare_its_own_formats(tmp_path):
    saved = checkpoints.byte_level_tokenizer()
    saved.add_tokens(["<|do|>", "<|done|>", "<|other|>"], special_tokens=True)
    saved.response_template = DECLARED
    saved.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, "model", transformers.LlamaConfig(), trust_remote_code=False)
    calls = declared_formats.call_format(tokenizer)
    assert tokenizer.special_ids_in(calls.markers) == set(saved.convert_tokens_to_ids(["<|do|>", "<|done|>"]))

    reader = ReasoningReader(
        reasoning_format(None, "", tokenizer), Phase.START, CallReader(calls, SCHEMAS), splits=True
    )
    text = "<mull>\nHm.</mull>So. <|do|>weather\nzip: 8001\ndays: 2<|done|><|do|>?<|done|>"
    assert reader.read(text, last=True) == [
        Reasoning("Hm."),
        Text("So."),
        ToolCall(0, "weather", '{"zip": "8001", "days": 2}'),
        Text("<|do|>?<|done|>"),
    ]
