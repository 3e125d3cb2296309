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


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"first line\nsecond\0\nthe third\n", 2),
        (b"first line\nseconds\0\nthe third!\n", 2),
        (b"hello world!\0\n", 1),
        (b"hello\0\nworld\n\n", 1),
        (b"hi\0\n", 1),
        (b"12\0\n", 1),
        (b"What\0\n", 1),
        (b"abc\0\n\n", 1),
        (b"one\r\ntwo\0\r\n\n", 2),
        (b"hi\0\nok\0\n", 1),
        ("привет\0\n".encode(), 1),
        (b"a C string\n\0", 2),
        (b"SELECT 1\0\nEND;\n", 1),
        ("Zürich\n한국어 😀\0\n".encode(), 2),
        ("a small café by the river\0\nand more\n".encode("cp1252"), 1),
        (b"one\ntwo\n" + bytes(40), 3),
    ],
)
def test_a_stray_nul_is_an_error_whatever_the_length(tmp_path, data, line):
    for padding in (b"", b" "):
        with pytest.raises(HotshoeError, match=f"in.txt, line {line}: .*save the file as UTF-8"):
            read(tmp_path / "in.txt", padding + data)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text", ["a", "すごい", "привет", "नमस्ते", "今天天气很好", "안녕하세요", "مرحبا", "你好", "猫", "東京", "世界和平"]
)
def test_unmarked_utf16_is_read_in_any_script(tmp_path, text, encoding):
    assert read(tmp_path / "in.txt", f"{text}\n".encode(encoding))[0].prompt == text


@pytest.mark.parametrize("text", ["髙橋\n", "漢字汉字\r\n", "来\n"])
def test_unmarked_little_endian_utf16_may_have_any_ideographs(tmp_path, text):
    assert read(tmp_path / "in.txt", text.encode("utf-16-le"))[0].prompt == text.strip()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,Prompt,max_tokens\n007,"a, ""b""\nc",5\n,,\n8,d,\n'),
        ("a.csv", 'My prompts\n\nid;text;max_tokens\n007;"a, ""b""\r\nc";5\n8;d\n'),
        ("a.csv", 'id, prompt, Max tokens\n007, "a, ""b""\nc", 5\n8, d'),
        ("a.tsv", 'max_tokens\tinput\tid\n5\t"a, ""b""\nc"\t007\n\td\t8'),
        ("stdin", 'id,prompt,max_tokens\n007,"a, ""b""\nc",5\nid,prompt,max_tokens\n8,d,\n'),
        ("stdin", '[{"id": "007", "prompt": "a, \\"b\\"\\nc", "max_tokens": 5}, {"id": "8", "text": "d"}]'),
        ("a.json", '[\n {"id": "007", "prompt": "a, \\"b\\"\\nc",\n "max_tokens": 5},\n {"id": "8", "text": "d"}\n]'),
    ],
)
def test_tables_and_arrays_are_read_as_what_they_are(tmp_path, name, text):
    items = read(tmp_path / name, text.encode())
    assert [(item.prompt, item.params, item.labels) for item in items] == [
        ('a, "b"\nc', {"max_tokens": 5}, {"id": "007"}),
        ("d", {}, {"id": "8"}),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Hello, world\nWell, well"),
        ("a.csv", 'Count to 1,000\n"Hi" she said\nplain'),
        ("a.csv", "Count to 1,000\nCount to 2,000"),
        ("a.csv", "Text, put into plain French, is all that I want\nThanks"),
        ("a.csv", "Tell me a story\nName the parts of a request,input"),
        ("a.csv", "Hello,world\nHow are you,friend?"),
        ("a.csv", "red,green,blue\ncat,dog,bird\none,two,three"),
        ("a.csv", "Yes, please\nNo, thanks\nWell, maybe"),
        ("a.csv", "Translate this;the cat sat\nSum up;it was a long day"),
        ("a.tsv", "Q: why?\tA:\nQ: how?\tA:"),
        ("a.txt", 'id,prompt\n["a", "b"]'),
        ("stdin", "text, please\nmore, please"),
        ("stdin", "[1, 2, 3]"),
        ("stdin", '["a"] is a list\n[INST] hi [/INST]'),
    ],
)
def test_prompts_that_only_resemble_them_stay_as_they_stand(tmp_path, name, text):
    assert [item.prompt for item in read(tmp_path / name, text.encode())] == text.split("\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,question\n1,why", "no column of prompts; name the prompts' column prompt"),
        ("a.csv", "Survey\nNo.;Frage\n1;Warum\n2;Wie", "no column of prompts"),
        ("a.csv", "topic,wording\ncats,Tell me about cats", "no column of prompts"),
        ("a.csv", "id, question\n1, why\n2, how", "no column of prompts"),
        ("a.csv", "id,prompt\n1,a\n2,b, c", "line 3: it has 3 cells and the header has 2"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2: a cell's double quotes"),
        ("a.csv", "id,prompt\n1,", "line 2: the prompt's cell is empty"),
        ("a.csv", "id,prompt\n", "holds no prompts"),
        ("stdin", '[\n"a",\n"b",\n]', "not valid JSON: .*line [34]"),
        ("stdin", '["a", 5]', "item 2: expected a string"),
    ],
)
def test_a_bad_table_or_array_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(HotshoeError, match=message):
        read(tmp_path / name, text.encode())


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
