import json

import pytest

from tests.support.reference import greedy

FIELDS = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


def completion(custom_id, prompt="the cat", **fields):
    body = {"prompt": prompt, **FIELDS, **fields}
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(request, ensure_ascii=False)


@pytest.fixture
def run_batch(hotshoe, tiny_llama, tmp_path):
    def run(data, *flags):
        (tmp_path / "in").write_bytes(data)
        files = ("-i", tmp_path / "in", "-o", tmp_path / "out")
        outcome = hotshoe("run-batch", *files, "--model", tiny_llama, "--dtype", "float32", *flags)
        return outcome, [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]

    return run


def test_a_bad_line_fails_alone_and_a_rerun_does_only_what_is_left(run_batch, llm):
    bad = {
        b"{not json": "not valid JSON",
        b"[]": "must be an object",
        completion("a", "again").encode(): "same custom_id",
        completion("b", top_p=2).encode(): "top_p",
        completion("c", stream=True).encode(): "cannot stream",
        completion("d", "caf\xe9").encode("latin-1"): "not valid JSON",
        completion("e").replace("/v1/completions", "/health").encode(): "url must be",
        completion("f").replace("completions", "embeddings").encode(): "input",
    }
    good = [completion("a").encode(), completion("z", "a dog").encode()]
    outcome, results = run_batch(b"\n".join([good[0], *bad, good[1]]))
    assert outcome.status == 1
    assert "8 of 10 lines failed; the first is line 2" in outcome.err
    for result, words in zip(results[1:-1], bad.values(), strict=True):
        assert words in result["error"]["message"]
    expected = [each.outputs[0].text for each in llm.generate(["the cat", "a dog"], greedy())]
    done = [results[0], results[-1]]
    assert [each["response"]["body"]["choices"][0]["text"] for each in done] == expected
    assert [(each["custom_id"], each["error"]) for each in done] == [("a", None), ("z", None)]

    outcome, again = run_batch(b"\n".join([good[0], completion("b").encode(), good[1]]))
    assert outcome.status == 0
    assert [again[0], again[2]] == done  # a reply's id is new each time that it is run
    assert again[1]["response"]["status_code"] == 200


def test_a_file_saved_on_windows_runs_though_the_queue_is_short(run_batch):
    text = "".join(f"{completion(str(index), 'é')}\r\n\r\n" for index in range(3))
    outcome, results = run_batch(text.encode("utf-16"), "--max-num-queued-reqs", 2)
    assert outcome.status == 0
    assert [(each["custom_id"], each["response"]["body"]["usage"]["prompt_tokens"]) for each in results] == [
        (str(index), 2) for index in range(3)
    ]
