"""A run that is cut short keeps what has finished, and `--output` resumes it."""

import json
import signal

import pytest

from hotshoe import HotshoeError
from hotshoe.cli import batch
from hotshoe.cli.output_file import ResumableOutput
from hotshoe.engine.loop import Engine

LINES = [{"prompt": f"the {index}", "max_tokens": 40 if index == 1 else 2} for index in range(6)]
STDIN = "\n".join(map(json.dumps, LINES)).encode()


def records(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(autouse=True)
def hearing_ctrl_c():
    """A test run started in the background ignores SIGINT."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def generate(hotshoe, tiny_llama):
    flags = ("--input", "-", "--temperature", 0, "--ignore-eos", "--n", 2, "--enforce-eager")
    return lambda *more: hotshoe("generate", tiny_llama, *flags, *more, stdin=STDIN)


def signal_at_call(patch, owner, name, call, number):
    original = getattr(owner, name)
    calls = iter(range(1, 10_000))

    def wrapper(*arguments):
        if next(calls) == call:
            signal.raise_signal(number)
        return original(*arguments)

    patch.setattr(owner, name, wrapper)


@pytest.mark.parametrize(
    ("owner", "name", "call", "number"), [(Engine, "step", 10, signal.SIGTERM), (batch, "json_line", 2, signal.SIGINT)]
)
def test_an_interrupted_run_writes_all_that_finished(generate, monkeypatch, owner, name, call, number):
    signal_at_call(monkeypatch, owner, name, call, number)
    outcome = generate()
    assert outcome.status == 128 + number
    assert [each["index"] for each in records(outcome.out)] == [0, 0, 2, 2, 3, 3, 4, 4, 5, 5]
    assert all(len(each["token_ids"]) == 2 for each in records(outcome.out))
    assert "5 of 6 results" in outcome.err


def test_a_rerun_resumes_and_ends_as_one_run_would(generate, monkeypatch, tmp_path):
    path = tmp_path / "out.jsonl"
    with monkeypatch.context() as patch:
        signal_at_call(patch, Engine, "step", 10, signal.SIGINT)
        assert generate("--output", path).status == 130
    path.write_bytes(path.read_bytes()[:-20])  # as after `kill -9`: one sample of the last prompt, and half a line

    outcome = generate("--output", path)
    assert (outcome.status, outcome.out) == (0, "")
    assert "already holds 4 of the 6 results" in outcome.err
    written = records(path.read_text())
    assert all(each.pop("input_hash") for each in written)
    assert written == records(generate().out)

    before = path.read_bytes()
    assert "line 1: this is no result of these inputs" in generate("--output", path, "--top-k", 3).err
    assert generate("--output", path).status == 0
    assert path.read_bytes() == before


def test_a_failed_input_is_run_again_and_replaced(tmp_path):
    path = tmp_path / "out.jsonl"
    with ResumableOutput(path, "key", {"a": 1, "b": 1}) as output:
        output.append("b", [{"value": "\ud800é"}])
        output.append("a", [{"error": "lost"}])
        with pytest.raises(HotshoeError, match="another run is writing"):
            ResumableOutput(path, "key", {})
    with ResumableOutput(path, "key", {"a": 1, "b": 1}) as output:
        assert output.done == {"b"}
        output.append("a", [{"value": 1}])
    assert records(path.read_text()) == [{"value": 1, "key": "a"}, {"value": "\ud800é", "key": "b"}]
    assert [each.name for each in tmp_path.iterdir()] == ["out.jsonl"]


@pytest.mark.parametrize("content", [b"my notes", b'{"prompt": "a"}', b'{"key": "other"}\n', b"{\n}\n", b"\xff\xfe"])
def test_someone_elses_file_is_left_as_it_is(tmp_path, content):
    path = tmp_path / "out.jsonl"
    path.write_bytes(content)
    with pytest.raises(HotshoeError, match="line 1: this is no result"):
        ResumableOutput(path, "key", {"a": 1})
    assert path.read_bytes() == content
