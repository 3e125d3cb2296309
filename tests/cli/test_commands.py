import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from hotshoe import LLM, SamplingParams
from hotshoe.cli.flags import parse_size
from tests.support import checkpoints
from tests.support.reference import greedy

GREEDY = ("--temperature", 0, "--max-tokens", 12, "--ignore-eos", "--dtype", "float32")
COMMAND = (sys.executable, "-m", "hotshoe")


def hear_ctrl_c():
    """A test run started in the background ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def records(outcome):
    return [json.loads(line) for line in outcome.out.split("\n") if line]


def test_generate_prints_the_text_and_nothing_else(hotshoe, tiny_llama, llm):
    expected = llm.generate("the cat", greedy())[0].outputs[0].text
    assert hotshoe("generate", tiny_llama, "the cat", *GREEDY) == (0, f"{expected}\n", "")


def test_flags_reach_the_engine_in_either_spelling(hotshoe, tiny_llama, llm):
    params = SamplingParams(n=2, seed=5, top_k=9, max_tokens=200, stop=["e", "an"], logprobs=0)
    flags = ("--n", 2, "--seed", 5, "--top_k", 9, "--max-tokens=200", "--stop", "e", "--stop", "an", "--logprobs", 0)
    engine = ("--dtype", "float32", "--kv-cache-memory-bytes", "1MiB", "--no-enable-prefix-caching")
    outcome = hotshoe("generate", tiny_llama, "the", *flags, *engine, "--additional-config", '{"threads": 1}')
    assert [(each["sample"], each["token_ids"], each.get("stop_reason")) for each in records(outcome)] == [
        (sample.index, sample.token_ids, sample.stop_reason) for sample in llm.generate("the", params)[0].outputs
    ]


def test_generate_from_json_lines(hotshoe, tiny_llama, llm, tmp_path):
    messages = [{"role": "user", "content": "a"}]
    lines = [
        {"id": "x", "prompt": "the"},
        "cat",
        {"prompt_token_ids": [9], "max_tokens": 2},
        {"messages": messages, "note": 1},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    outcome = hotshoe("generate", tiny_llama, "--input", tmp_path / "in.jsonl", *GREEDY)
    expected = llm.generate(["the", "cat", {"prompt_token_ids": [9]}], [greedy(), greedy(), greedy(2)])
    expected += llm.chat(messages, greedy())
    assert [(each["index"], each.get("id"), each["text"]) for each in records(outcome)] == [
        (index, label, result.outputs[0].text)
        for index, (label, result) in enumerate(zip(["x", None, None, None], expected, strict=True))
    ]
    assert outcome.err == f"warning: {tmp_path / 'in.jsonl'} has fields that are not used: note\n"


def test_embed(hotshoe, tiny_bert):
    expected = [pytest.approx(result.outputs.embedding, abs=1e-7) for result in LLM(tiny_bert).embed(["the cat", "a"])]
    assert records(hotshoe("embed", tiny_bert, "the cat", "a")) == expected
    from_stdin = records(hotshoe("embed", tiny_bert, "--input", "-", stdin=b"the cat\na\n"))
    assert from_stdin == records(hotshoe("embed", tiny_bert, "the cat", "a", "--json"))
    assert [each["embedding"] for each in from_stdin] == expected


def test_chat_remembers_the_conversation(hotshoe, tiny_llama, llm):
    messages, replies = [{"role": "system", "content": "it"}], ""
    for said in ("the cat", "sat"):
        messages.append({"role": "user", "content": said})
        messages.append({"role": "assistant", "content": llm.chat(messages, greedy())[0].outputs[0].text})
        replies += messages[-1]["content"] + "\n"
    assert hotshoe("chat", tiny_llama, "--system", "it", *GREEDY, stdin=b"the cat\n\nsat\n") == (0, replies, "")
    assert hotshoe("chat", tiny_llama, "the cat", "--system", "it", *GREEDY).out == messages[2]["content"] + "\n"


def test_chat_says_when_the_context_cuts_a_reply_short(hotshoe, tiny_llama):
    outcome = hotshoe("chat", tiny_llama, "a" * 485, "--temperature", 0, "--ignore-eos")
    assert (outcome.status, "the reply was cut short" in outcome.err) == (0, True)


def test_chat_drops_the_oldest_turns_when_the_context_is_full(hotshoe, tiny_llama, llm):
    def reply(*turns):
        roles = ["system", *["user", "assistant"] * len(turns)]
        messages = [{"role": role, "content": text} for role, text in zip(roles, ("it", *turns), strict=False)]
        return llm.chat(messages, greedy())[0].outputs[0].text

    first, second, third = "a" * 150, "b" * 150, "c" * 150
    replies = [reply(first)]
    replies.append(reply(first, replies[0], second))
    replies.append(reply(second, replies[1], third))
    said = "\n".join([first, second, third, "/clear", first, "/help"]).encode()
    status, out, err = hotshoe("chat", tiny_llama, "--system", "it", *GREEDY, stdin=said)
    assert (status, err) == (0, "warning: the context was full, so the oldest 1 of the turns were dropped\n")
    assert out.startswith("\n".join([*replies, replies[0], "/clear "]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "LLAMA"), "give either a PROMPT or --input"),
        (("generate", "LLAMA", ""), "the prompt is empty"),
        (("generate", "LLAMA", "x" * 600), "600 tokens, but the context is 512"),
        (("generate", "LLAMA", "\udcff"), "not valid Unicode"),
        (("generate", "LLAMA", "a", "--top-p", 2), "top_p must be"),
        (("generate", "LLAMA", "a", "--device", "hpu"), "pip install hotshoe-hpu"),
        (("generate", "LLAMA", "a", "--kv-cache-memory-bytes", 5), "gives 0 blocks"),
        (("generate", "LLAMA", "--input", "absent.txt"), "cannot read absent.txt: No such file"),
        (("generate", "./absent", "a"), "there is no folder ./absent"),
        (("generate", "BERT", "a"), "can embed"),
        (("chat", "LLAMA", "a", "--chat-template", "absent"), "neither a Jinja template"),
        (("embed", "BERT"), "give either a TEXT or --input"),
        (("embed", "BERT", "a", "--dimensions", 3), "Matryoshka"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(hotshoe, tiny_llama, tiny_bert, arguments, message):
    outcome = hotshoe(*({"LLAMA": tiny_llama, "BERT": tiny_bert}.get(each, each) for each in arguments))
    assert (outcome.status, outcome.out) == (1, "")
    (line,) = outcome.err.splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize(
    "flag", [("--max-model-len", "lots"), ("--hf-overrides", "{"), ("--top-k", "0.1"), ("--novel",)]
)
def test_a_bad_flag_is_a_usage_error(hotshoe, flag):
    outcome = hotshoe("generate", "model", "a", *flag)
    assert (outcome.status, outcome.out) == (2, "")
    assert flag[0] in outcome.err


def test_a_line_that_fails_while_running_does_not_cost_the_others(hotshoe, bert_copy):
    checkpoints.poison(bert_copy, 6)
    outcome = hotshoe("embed", bert_copy, "--input", "-", stdin=b"the\n\ncat\ndog\n")
    assert ["embedding" in each for each in records(outcome)] == [True, False, True]
    assert outcome.status == 1
    assert outcome.err.startswith("error: stdin, line 3: the model's output is NaN")


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("4k", 4000), ("4K", 4096), ("1.5M", 3 << 19), ("256MiB", 1 << 28), ("2 GB", 2 * 10**9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.slow
def test_output_streams_and_ctrl_c_or_a_closed_pipe_ends_quietly(tiny_llama, tmp_path):
    (tmp_path / "many.txt").write_text("the cat\n" * 5000)
    command = (*COMMAND, "generate", tiny_llama, "--input", tmp_path / "many.txt", "--ignore-eos")
    for interrupts in (True, False):
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=hear_ctrl_c
        ) as process:
            assert json.loads(process.stdout.readline())["index"] == 0
            if interrupts:
                process.send_signal(signal.SIGINT)
                process.stdout.read()
            process.stdout.close()
            count = rb"warning: stopped with \d+ of 5000 results written" if interrupts else b""
            assert re.fullmatch(count, process.stderr.read().strip())
        assert process.returncode == (130 if interrupts else 1)


@pytest.mark.slow
def test_a_terminal_gets_progress_bars_on_stderr_only(tiny_bert):
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(
        (*COMMAND, "embed", tiny_bert, "a", "b"), stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while data := os.read(screen, 4096):
                shown += data
        os.close(screen)
        assert [len(json.loads(line)) for line in process.stdout] == [36, 36]
    assert b"Loading weights" in shown
    assert b"Running" in shown


def test_the_default_length_gives_way_to_a_small_cache(hotshoe, tiny_llama):
    (record,) = records(hotshoe("generate", tiny_llama, "a", "--num-gpu-blocks-override", 2, "--ignore-eos", "--json"))
    assert len(record["token_ids"]) == 31
