"""Replies as each family of models writes them, and a model that says one."""

# ruff: noqa: RUF001

from itertools import pairwise

import torch

from tests.support import checkpoints

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"$ref": "#/$defs/name"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "days": {"type": "integer"},
        "more": {"type": "object"},
    },
    "$defs": {"name": {"type": "string"}},
}
SCHEMAS = {"weather": WEATHER, "get-time": None}
CALLS = [("weather", {"city": ' Zü"}]\n', "zip": "8001", "days": 2, "more": {"a": [True, None]}}), ("get-time", {})]

_JSON = '{"city": " Zü\\"}]\\n", "zip": "8001", "days": 2, "more": {"a": [true, null]}}'
_DSML = (
    '\n\n<｜DSML｜BLOCK>\n<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true"> Zü"}]\n</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="zip" string="true">8001</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="more" string="false">{"a": [true, null]}</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="get-time">\n</｜DSML｜invoke>\n</｜DSML｜BLOCK>'
)
_GEMMA = (
    'OPENcall:weather{city:QUOTE Zü"}]\nQUOTE,zip:QUOTE8001QUOTE,days:2,more:{a:[true,null]}}ENDOPENcall:get-time{}END'
)
_GLM = (
    '\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value> Zü"}]\n</arg_value>\n<arg_key>zip</arg_key>\n'
    "<arg_value>8001</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n<arg_key>more</arg_key>\n"
    '<arg_value>{"a": [true, null]}</arg_value>\n</tool_call>\n<tool_call>get-time\n</tool_call>'
)


def _gemma(opening, end, quote):
    return _GEMMA.replace("OPEN", opening).replace("END", end).replace("QUOTE", quote)


# Each makes CALLS.
WRITTEN = [
    (
        "hermes",
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>',
    ),
    (
        "qwen3_coder",
        '<tool_call>\n<function=weather>\n<parameter=city>\n Zü"}]\n\n</parameter>\n<parameter=zip>\n8001\n'
        '</parameter>\n<parameter=days>\n2\n</parameter>\n<parameter=more>\n{"a": [true, null]}\n</parameter>\n'
        "</function>\n</tool_call>\n<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
    ),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {_JSON}}}, {{"name": "get-time", "arguments": {{}}}}]',
    ),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]get-time[ARGS]{{}}"),
    ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_JSON}[TOOL_CALLS]get-time{{}}"),
    (
        "llama4_json",
        f'<|python_start|>{{"name": "weather", "parameters": {_JSON}}}; {{"name": "get-time", "parameters": {{}}}}'
        "<|python_end|>",
    ),
    ("pythonic", """[weather(city=' Zü"}]\\n', zip="8001", days=2, more={'a': [True, null]}), get-time()]"""),
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{_JSON}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>get-time\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek_v31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get-time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    ("deepseek_v32", _DSML.replace("BLOCK", "function_calls")),
    ("deepseek_v4", _DSML.replace("BLOCK", "tool_calls")),
    ("deepseek_v41", _DSML.replace("BLOCK", "calls").replace("DSML｜", "DSML｜ ")),
    ("glm45", _GLM),
    ("glm47", _GLM.replace(">\n<", "><").replace("weather\n", "weather").replace("time\n", "time")),
    ("gemma4", _gemma("<|tool_call>", "<tool_call|>", '<|"|>') + "<|tool_response>"),
    ("functiongemma", _gemma("<start_function_call>", "<end_function_call>", "<escape>")),
    (
        "openai",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}<|call|>"
        "<|start|>assistant to=functions.get-time<|channel|>commentary json<|message|>{}",
    ),
]


def save_parrot(folder, pieces, template, special=(), after=":"):
    """A model whose next token depends only on its last, so that `after` is always followed by `pieces`."""
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens([piece for piece in pieces if piece not in special])
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    checkpoints.save_llama(folder, tokenizer=tokenizer, max_position_embeddings=2048)
    chain = [*tokenizer.convert_tokens_to_ids([after, *pieces]), checkpoints.EOS]
    make_parrot(folder, dict(pairwise(chain)))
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
