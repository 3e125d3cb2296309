"""A model that thinks, calls the tool `weather` if it is offered one, and answers once it has the result."""

from itertools import pairwise

from tests.support import checkpoints
from tests.support.replies import make_parrot

THOUGHT = "I should <b>look</b>."
ANSWER = "It is <i>sunny</i> in Zürich."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

# The prompt's last token chooses the reply. Each piece is one token.
_REPLIES = {
    "<|calling|>": ['<tool_call>\n{"name": "weather", ', '"arguments": {"city": "Zürich"}}\n</tool_call>'],
    "<|thinking|>": [f"<think>\n{THOUGHT[:8]}", f"{THOUGHT[8:]}\n</think>\n\n", "It is <i>", "sunny</i> in Zürich."],
    "<|answering|>": ["It is <i>sun", "ny</i> in Zürich."],
}
_TEMPLATE = """\
{%- if tools %}tools: {{ tools | tojson }}
{% endif %}
{%- for m in messages %}{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}

{% endfor %}
{%- if not add_generation_prompt %}
{%- elif tools and messages[-1].role != "tool" %}<|calling|>
{%- elif enable_thinking is defined and not enable_thinking %}<|answering|>
{%- else %}<|thinking|>{% endif %}"""


def save_agent(folder):
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens([token for last, pieces in _REPLIES.items() for token in (last, *pieces)])
    tokenizer.chat_template = _TEMPLATE
    checkpoints.save_llama(folder, tokenizer=tokenizer, max_position_embeddings=4096)
    successors = {}
    for last, pieces in _REPLIES.items():
        chain = [*tokenizer.convert_tokens_to_ids([last, *pieces]), checkpoints.EOS]
        successors.update(pairwise(chain))
    make_parrot(folder, successors)
    return folder
