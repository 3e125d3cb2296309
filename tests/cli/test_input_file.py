import codecs
import json

import pytest

from hotshoe import HotshoeError
from hotshoe.cli.input_file import read_items

PROMPTS = ["the cat", "  한국어 😀", "a\u2028b\x0cc", '{not json} "quoted"']
FORMS = {
    "prompts.txt": PROMPTS,
    "prompts": PROMPTS,
    "prompts.jsonl": [json.dumps(prompt, ensure_ascii=False) for prompt in PROMPTS],
    "mixed": [json.dumps(PROMPTS[0]), *(json.dumps({"input": prompt}) for prompt in PROMPTS[1:])],
    "prompts.data": [json.dumps({"text": prompt}, ensure_ascii=False) for prompt in PROMPTS],
}
SAVES = {
    "plain": lambda lines: "\n".join(lines).encode(),
    "mark": lambda lines: "\n".join(lines).encode("utf-8-sig"),
    "crlf": lambda lines: "".join(f"{line}\r\n" for line in lines).encode(),
    "cr": lambda lines: "\r".join(lines).encode(),
    "blank lines": lambda lines: "".join(f"\n \t\n{line}\n" for line in lines).encode(),
    "joined files": lambda lines: b"".join(f"{line}\n".encode("utf-8-sig") for line in lines),
    "utf-16": lambda lines: "\r\n".join(lines).encode("utf-16"),
    "utf-16-be": lambda lines: codecs.BOM_UTF16_BE + "\n".join(lines).encode("utf-16-be"),
    "unmarked utf-16-le": lambda lines: "\n".join(lines).encode("utf-16-le"),
    "unmarked utf-16-be": lambda lines: "\n".join(lines).encode("utf-16-be"),
    "utf-32": lambda lines: "\n".join(lines).encode("utf-32"),
}


def read(path, data):
    path.write_bytes(data)
    return read_items(str(path), ["max_tokens"], takes_messages=False)


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("name", FORMS)
def test_how_a_file_was_saved_changes_nothing(tmp_path, name, save):
    assert [item.prompt for item in read(tmp_path / name, save(FORMS[name]))] == PROMPTS


def test_a_txt_file_is_text_even_if_it_looks_like_json(tmp_path):
    assert read(tmp_path / "a.txt", b'{"prompt": "a"}')[0].prompt == '{"prompt": "a"}'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"plain text", "not valid JSON"),
        (b"[1, 2]", "exactly one of"),
        (b'{"question": "a"}', "exactly one of: prompt, text, input, prompt_token_ids"),
        (b'{"prompt": "a", "text": "b"}', "exactly one of"),
        (b'{"prompt": 5}', "'prompt' must be a string"),
        (b'{"prompt": "a", "id": NaN}', "NaN"),
        (b'"caf\xe9"', "0xe9 is not valid UTF-8"),
        (b'"a\0b"', "NUL"),
        pytest.param(b"[" * 100_000, "too deeply nested", id="nesting"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line, message):
    with pytest.raises(HotshoeError, match=f"in.jsonl, line 3: .*{message}"):
        read(tmp_path / "in.jsonl", b'"fine"\r\n\r\n' + line + b'\r\n"fine"')


def test_an_empty_file_is_an_error(tmp_path):
    with pytest.raises(HotshoeError, match="holds no prompts"):
        read(tmp_path / "in.txt", codecs.BOM_UTF8 + b"\n\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt_token_ids": [999999]}', "not a token id"),
        ('{"prompt": "a", "guided_choice": ["yes"]}', "guided_choice=['yes'] is not supported"),
        ('{"prompt": "a", "top_p": 0}', "top_p must be"),
    ],
)
def test_a_line_that_the_engine_refuses_is_reported_before_any_output(hotshoe, tiny_llama, line, message):
    outcome = hotshoe("generate", tiny_llama, "--input", "-", stdin=f'{{"prompt": "a"}}\n\n{line}\n'.encode())
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("error: stdin, line 3: ")
    assert message in outcome.err
