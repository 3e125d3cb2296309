import asyncio
import time
from contextlib import aclosing

import pytest
import transformers

from hotshoe import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineError,
    InvalidRequestError,
    RequestOutputKind,
    SamplingParams,
)
from tests.support import checkpoints
from tests.support.reference import assert_all_blocks_returned, greedy, random_prompts, scheduler_of

DELTA = RequestOutputKind.DELTA


@pytest.fixture
def engine(tiny_llama):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_llama, dtype="float32", max_num_seqs=4))
    yield engine
    engine.shutdown()


async def collect(stream):
    return [output async for output in stream]


def endless(**fields):
    """Far more work than any test waits for."""
    return greedy(500, n=400, **fields)


def wait_until_idle(engine):
    deadline = time.monotonic() + 20
    while engine._engine.background._listeners and time.monotonic() < deadline:
        time.sleep(0.01)
    assert_all_blocks_returned(engine)


def test_every_kind_of_stream_adds_up_to_the_blocking_answer(engine, llm):
    fields = {"n": 4, "seed": 1, "max_tokens": 60, "logprobs": 1, "prompt_logprobs": 0, "stop": ["ab", "e"]}
    (expected,) = llm.generate("the cat", SamplingParams(**fields))
    assert len({len(sample.token_ids) for sample in expected.outputs}) > 1

    async def main():
        params = [SamplingParams(**fields, output_kind=kind) for kind in RequestOutputKind]
        return await asyncio.gather(*(collect(engine.generate("the cat", own, expected.request_id)) for own in params))

    cumulative, deltas, final_only = asyncio.run(main())
    assert final_only == [expected] == cumulative[-1:]
    assert [output.finished for output in cumulative] == [False] * (len(cumulative) - 1) + [True]
    assert all(expected.outputs[s.index].text.startswith(s.text) for output in cumulative for s in output.outputs)
    assert [output.prompt_logprobs for output in deltas if output.prompt_logprobs] == [expected.prompt_logprobs]
    for whole in expected.outputs:
        pieces = [sample for output in deltas for sample in output.outputs if sample.index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
        assert [row for piece in pieces for row in piece.logprobs] == whole.logprobs
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]


def test_a_slow_reader_holds_up_no_one_and_gets_its_backlog_at_once(engine):
    async def main():
        slow = engine.generate("the", greedy(300, output_kind=DELTA))
        first = await anext(slow)
        await collect(engine.generate("cat", greedy(400)))
        return [first, *await collect(slow)]

    outputs = asyncio.run(main())
    assert len(outputs) <= 2
    assert sum(len(output.outputs[0].token_ids) for output in outputs) == 300


def test_abort_ends_every_stream_with_that_id_and_no_other(engine):
    async def main():
        streams = [engine.generate("the", endless(), "same") for _ in range(2)]
        await anext(streams[0])
        others = [asyncio.create_task(collect(each)) for each in (streams[1], engine.generate("a", greedy(), "other"))]
        await asyncio.sleep(0)  # they have begun, and are being tokenised
        await engine.abort("same")
        await engine.abort(["unknown"])
        return [await collect(streams[0]), *await asyncio.gather(*others)]

    reasons = [outputs[-1].outputs[-1].finish_reason for outputs in asyncio.run(main())]
    assert reasons == ["abort", "abort", "length"]
    wait_until_idle(engine)


@pytest.mark.parametrize("how", ["close", "cancel", "end the loop"])
def test_a_caller_that_leaves_frees_its_work(engine, how):
    async def main():
        stream = engine.generate("the", endless())
        await anext(stream)
        ((request,),) = [each.job.requests for each in engine._streams]
        if how == "close":
            await stream.aclose()
        elif how == "cancel":
            task = asyncio.create_task(collect(stream))
            await asyncio.sleep(0)
            task.cancel()
        return request

    request = asyncio.run(main())
    wait_until_idle(engine)
    assert request.samples[-1].finish_reason == "abort"


def test_a_bad_request_fails_beside_a_healthy_stream(engine, llm):
    async def main():
        async with aclosing(engine.generate("the", greedy(200))) as healthy:
            first = await anext(healthy)
            with pytest.raises(InvalidRequestError, match=r"^logit_bias holds 999999"):
                await collect(engine.generate("the", SamplingParams(logit_bias={"999999": 5})))
            return [first, *await collect(healthy)]

    assert asyncio.run(main())[-1].outputs == llm.generate("the", greedy(200))[0].outputs


def test_a_request_that_fails_while_running_raises(tmp_path):
    checkpoints.poison(checkpoints.save_gpt2(tmp_path), 4)
    with pytest.raises(EngineError, match="NaN or infinite"):
        asyncio.run(collect(AsyncLLM(tmp_path).generate({"prompt_token_ids": [4]})))


def test_closing_ends_the_streams_with_an_error(engine):
    async def main():
        async with engine:
            stream = engine.generate("the", endless())
            await anext(stream)
        await collect(stream)

    with pytest.raises(EngineError, match="closed"):
        asyncio.run(main())


def test_a_crash_of_the_loop_is_an_error_and_not_a_hang(engine, monkeypatch):
    monkeypatch.setattr(scheduler_of(engine), "confirm", lambda chunk: 1 / 0)
    for _ in range(2):
        with pytest.raises(EngineError, match="has stopped: ZeroDivisionError"):
            asyncio.run(collect(engine.generate("the")))


def test_chat(engine, llm):
    messages = [{"role": "user", "content": "the cat"}]
    assert asyncio.run(collect(engine.chat(messages, greedy())))[-1].outputs == llm.chat(messages, greedy())[0].outputs


def test_pooling_calls_give_the_blocking_answers(tiny_bert, tmp_path):
    prompts = random_prompts(3, 50, 9, vocabulary=range(5, 100))
    ranker = checkpoints.save_bert(tmp_path, transformers.BertForSequenceClassification, num_labels=1)
    for model, call, arguments in [
        (tiny_bert, "embed", [prompts]),
        (tiny_bert, "score", ["the cat", ["a dog", "the cat"]]),
        (ranker, "classify", [prompts]),
        (ranker, "score", ["the cat", ["a dog", "the cat"]]),
    ]:
        assert asyncio.run(getattr(AsyncLLM(model), call)(*arguments)) == getattr(LLM(model), call)(*arguments)
