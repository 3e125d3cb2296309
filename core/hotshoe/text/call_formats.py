"""How each family of models writes a tool call, as data. `tool_calls.py` reads them all."""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from string import Template
from typing import Any

from hotshoe.text.call_arguments import Call, Tools, element_calls, json_calls, python_calls, quoted_json_calls


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is a head, which begins with `opening`, and then a body that holds its arguments."""

    opening: str
    head: str
    """A pattern for all that precedes the body. It captures the tool's `name`, unless that is in the body."""
    parse: Callable[[str | None, str, Tools], list[Call]] = json_calls
    end: str | None = None
    """The marker after the body. With none, the body is in brackets and ends with them."""
    body_end: str = ""
    """What a body that is not empty ends with. After anything else, `end` is part of a value."""
    quotes: str = '"'
    """The characters that open a string, inside which brackets do not count."""
    closings: tuple[str, ...] = ()
    """Markers that may follow a call."""
    separators: tuple[str, ...] = ()
    """Markers that may precede a call, and are content if none comes."""
    inner_markers: tuple[str, ...] = ()
    """Any other markers, which may be special tokens too."""
    only_at_start: bool = False
    """Whether a reply that has begun as prose has no calls."""
    spelling: str
    """A whole call, as a `string.Template` of $name and $arguments."""
    argument_spelling: str | None = None
    """One argument, as a template of $key, and $json or $value. With none, $arguments is a JSON object."""
    argument_separator: str = ""
    starts: tuple[str, ...]
    """Templates of $name: an answer that starts with one of these is a call."""
    signs: tuple[str, ...]
    """A chat template that holds all of these is of this family, since it writes past calls as its model does."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.end or "", *self.closings, *self.separators, *self.inner_markers)

    def starts_for(self, names: Iterable[str]) -> tuple[str, ...]:
        spelt = (Template(start).substitute(name=name) for name in names for start in self.starts)
        return tuple(dict.fromkeys(spelt))

    def spell(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Write a call as the model would."""
        written = _json(arguments)
        if self.argument_spelling is not None:
            one = Template(self.argument_spelling)
            written = self.argument_separator.join(
                one.substitute(key=key, json=_json(value), value=value if isinstance(value, str) else _json(value))
                for key, value in arguments.items()
            )
        return Template(self.spelling).substitute(name=name, arguments=written)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_NAME = r"(?P<name>[\w.:/-]+)"

HERMES = CallFormat(
    opening="<tool_call>",
    head=r"<tool_call>\s*(?=\{)",
    closings=("</tool_call>",),
    spelling='<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
    starts=("<tool_call>",),
    signs=("<tool_call>",),
)
QWEN_XML = CallFormat(
    opening="<function=",
    head=rf"<function={_NAME}>",
    parse=partial(element_calls, r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    end="</function>",
    body_end="</parameter>",
    closings=("</tool_call>",),
    separators=("<tool_call>",),
    spelling="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    argument_spelling="<parameter=$key>\n$value\n</parameter>\n",
    starts=("<tool_call>",),
    signs=("<tool_call>", "<function="),
)
GLM = CallFormat(
    opening="<tool_call>",
    head=rf"<tool_call>\s*{_NAME}\s*(?=<)",
    parse=partial(element_calls, r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    end="</tool_call>",
    body_end="</arg_value>",
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    spelling="<tool_call>$name\n$arguments</tool_call>",
    argument_spelling="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    starts=("<tool_call>", "\n<tool_call>"),
    signs=("<tool_call>", "<arg_key>"),
)
# Older models write one list of calls. Newer ones write a name and its arguments for each.
MISTRAL = CallFormat(
    opening="[TOOL_CALLS]",
    head=rf"\[TOOL_CALLS\]\s*(?:(?=[\[{{])|{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(?=\{{))",
    inner_markers=("[CALL_ID]", "[ARGS]"),
    spelling="[TOOL_CALLS]$name[ARGS]$arguments",
    starts=("[TOOL_CALLS]",),
    signs=("[TOOL_CALLS]",),
)
LLAMA_JSON = CallFormat(
    opening="{",
    head=r"(?=\{)",
    closings=("<|python_end|>",),
    separators=("<|python_tag|>", "<|python_start|>", ";", ","),
    only_at_start=True,
    spelling='{"name": "$name", "parameters": $arguments}',
    starts=('{"name": "$name", "parameters', '<|python_tag|>{"name": "$name', '{"type": "function", "name": "$name'),
    signs=("ipython", '"parameters"'),
)
PYTHONIC = CallFormat(
    opening="[",
    head=r"(?=\[\s*[\w.-]+\()",
    parse=python_calls,
    quotes="\"'",
    closings=("<|python_end|>",),
    separators=("<|python_tag|>", "<|python_start|>"),
    only_at_start=True,
    spelling="[$name($arguments)]",
    argument_spelling="$key=$json",
    argument_separator=", ",
    starts=("[$name", "<|python_start|>[$name"),
    signs=("[func_name1(",),
)
# V3 and R1 put the word "function" first and fence the JSON. V3.1 does neither.
DEEPSEEK_V31 = CallFormat(
    opening="<｜tool▁call▁begin｜>",
    head=rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\s*```json)\s*(?=\{{)",
    closings=("```<｜tool▁call▁end｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),
    separators=("<｜tool▁calls▁begin｜>",),
    inner_markers=("<｜tool▁sep｜>",),
    spelling="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    starts=("<｜tool▁calls▁begin｜>",),
    signs=("<｜tool▁call▁begin｜>",),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    spelling=DEEPSEEK_V31.spelling.replace(
        "$name<｜tool▁sep｜>$arguments", "function<｜tool▁sep｜>$name\n```json\n$arguments\n```"
    ),
    signs=(*DEEPSEEK_V31.signs, "```json"),
)


def _dsml(block: str, space: str = "") -> CallFormat:
    calls, invoke, parameter = (f"｜DSML｜{space}{tag}" for tag in (block, "invoke", "parameter"))
    element = rf'<{parameter} name="(?P<key>[^"]+)" string="(?P<string>true|false)">(?P<value>.*?)</{parameter}>'
    return CallFormat(
        opening=f"<{invoke}",
        head=rf'<{invoke} name="{_NAME}">',
        parse=partial(element_calls, element),
        end=f"</{invoke}>",
        body_end=f"</{parameter}>",
        closings=(f"</{calls}>",),
        separators=(f"<{calls}>",),
        spelling=f'<{calls}>\n<{invoke} name="$name">\n$arguments</{invoke}>\n</{calls}>',
        argument_spelling=f'<{parameter} name="$key" string="false">$json</{parameter}>\n',
        starts=("<｜DSML｜", "\n\n<｜DSML｜"),
        signs=("｜DSML｜", f"{space}{block}>"),
    )


def _gemma(opening: str, end: str, quote: str, turn_end: str) -> CallFormat:
    return CallFormat(
        opening=opening,
        head=rf"{re.escape(opening)}call:{_NAME}(?=\{{)",
        parse=partial(quoted_json_calls, quote),
        end=end,
        body_end="}",
        closings=(turn_end,),
        inner_markers=(quote,),
        spelling=f"{opening}call:$name{{$arguments}}{end}",
        argument_spelling="$key:$json",
        argument_separator=",",
        starts=(opening,),
        signs=(opening,),
    )


DSML_V32 = _dsml("function_calls")
DSML_V4 = _dsml("tool_calls")
DSML_V41 = _dsml("calls", space=" ")
GEMMA4 = _gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>")
FUNCTION_GEMMA = _gemma("<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>")
# `HarmonyReader` finds the messages, and passes on those that have a recipient in this one spelling.
HARMONY = CallFormat(
    opening="<|channel|>commentary to=",
    head=rf"<\|channel\|>commentary to=(?:functions\.)?{_NAME}<\|message\|>\s*(?=\{{)",
    inner_markers=("<|start|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    spelling="<|channel|>commentary to=functions.$name<|message|>$arguments",
    starts=("<|channel|>commentary to=functions", " to=functions"),
    signs=("<|channel|>", "<|message|>"),
)
# What `calls_schema` forces on any model.
FORCED_LIST = CallFormat(
    opening="{",
    head=r"(?=\{)",
    separators=("[", ",", "]"),
    only_at_start=True,
    spelling='[{"name": "$name", "arguments": $arguments}]',
    starts=(),
    signs=(),
)

FORMATS = {
    "hermes": HERMES,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "mistral": MISTRAL,
    "llama3_json": LLAMA_JSON,
    "llama4_json": LLAMA_JSON,
    "pythonic": PYTHONIC,
    "llama4_pythonic": PYTHONIC,
    "openai": HARMONY,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DSML_V32,
    "deepseek_v4": DSML_V4,
    "deepseek_v41": DSML_V41,
    "glm45": GLM,
    "glm47": GLM,
    "gemma4": GEMMA4,
    "functiongemma": FUNCTION_GEMMA,
}
"""Under vLLM's names for its parsers."""

# Where one family's signs are among another's, the one with more comes first.
_BY_SIGNS = (
    *(QWEN_XML, GLM, HERMES, MISTRAL, HARMONY, GEMMA4, FUNCTION_GEMMA),
    *(DSML_V32, DSML_V4, DSML_V41, DEEPSEEK_V3, DEEPSEEK_V31, PYTHONIC, LLAMA_JSON),
)


def format_of_template(template: str) -> CallFormat | None:
    for candidate in _BY_SIGNS:
        if all(sign in template for sign in candidate.signs):
            return candidate
    return None
