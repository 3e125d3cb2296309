import pytest
from transformers import AutoTokenizer

from hotshoe import LLM, InvalidRequestError
from tests.support import checkpoints
from tests.support.reference import greedy

CONVERSATION = [{"role": "system", "content": "the cat"}, {"role": "user", "content": "sat on it"}]


def prompt_of(llm, messages, **options):
    return llm.chat(messages, greedy(1), **options)[0].prompt


def test_a_tokenizer_and_a_template_that_both_add_bos_give_one(tmp_path):
    llm = LLM(checkpoints.save_llama(tmp_path, tokenizer=checkpoints.sentencepiece_style_tokenizer()))
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CONVERSATION, add_generation_prompt=True)
    token_ids = llm.chat(CONVERSATION, greedy())[0].prompt_token_ids
    assert token_ids == expected["input_ids"]
    assert token_ids.count(checkpoints.BOS) == 1
    assert llm.generate("the cat", greedy())[0].prompt_token_ids[0] == checkpoints.BOS


def test_one_conversation_or_several(llm):
    results = llm.chat([CONVERSATION, CONVERSATION[1:]], greedy())
    assert [result.prompt for result in results] == [
        "<s>system: the cat\nuser: sat on it\nassistant:",
        "<s>user: sat on it\nassistant:",
    ]


def test_text_parts_are_joined(llm):
    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "cat"}]
    assert prompt_of(llm, [{"role": "user", "content": parts}]) == "<s>user: the\ncat\nassistant:"


def test_the_last_message_can_be_continued(llm):
    messages = [*CONVERSATION, {"role": "assistant", "content": "and the"}]
    assert prompt_of(llm, messages, add_generation_prompt=False, continue_final_message=True).endswith(": and the")
    with pytest.raises(InvalidRequestError, match="needs add_generation_prompt=False"):
        llm.chat(messages, continue_final_message=True)


def test_a_template_of_ones_own_sees_tools_calls_and_variables(llm, tiny_llama, tmp_path):
    template = "{{ mood }} {{ tools[0].name }} {{ messages[0].tool_calls[0].function.arguments.city }}"
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    options = {"tools": [{"name": "weather"}], "chat_template_kwargs": {"mood": "calm"}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    assert prompt_of(llm, messages, chat_template=template, **options) == "calm weather Oslo"
    (tmp_path / "own.jinja").write_text(template)
    assert prompt_of(LLM(tiny_llama, chat_template=tmp_path / "own.jinja"), messages, **options) == "calm weather Oslo"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "non-empty list"),
        ("hello", {}, "non-empty list"),
        ([{"content": "a"}], {}, r"messages\[0\] must be a dict with a string 'role'"),
        ([CONVERSATION, [{"role": "user"}]], {}, r"prompt 1: messages\[0\] must have a 'content'"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "'image_url', and this model takes only text"),
        (CONVERSATION, {"chat_template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        (CONVERSATION, {"chat_template": "missing.jinja"}, "neither a Jinja template nor a readable file"),
    ],
)
def test_a_bad_conversation_is_explained(llm, messages, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.chat(messages, **options)


def test_a_model_with_no_template_says_so(llama_copy):
    (llama_copy / "chat_template.jinja").unlink()
    with pytest.raises(InvalidRequestError, match="no chat template"):
        LLM(llama_copy).chat(CONVERSATION)
