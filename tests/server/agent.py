"""A model that thinks, calls the tool `weather` if it is offered one, and answers once it has the result."""

from itertools import pairwise

import torch

from tests.support import checkpoints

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


def make_parrot(folder, successors):
    """Change a Llama so that its next token depends only on its last."""

    def change(tensors):
        for name in tensors:
            tensors[name] = torch.full_like(tensors[name], float("norm" in name))
        for axis, (token_id, successor) in enumerate(successors.items()):
            tensors["model.embed_tokens.weight"][token_id, axis] = 1
            tensors["lm_head.weight"][successor, axis] = 20

    checkpoints.edit_tensors(folder, change)
