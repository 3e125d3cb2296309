import asyncio
import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotshoe import LLM, AsyncLLM, EngineError, SamplingParams
from tests.support import minicpmv
from tests.support.reference import answers, greedy, random_prompts


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
@pytest.mark.parametrize("closes", [True, False])
def test_closing_or_dropping_frees_the_memory_at_once(tiny_llama, no_cycle_collector, kind, closes):
    threads = set(threading.enumerate())
    llm = kind(tiny_llama)

    async def drain(stream):
        return [each async for each in stream]

    results = llm.generate("the", greedy())
    results = asyncio.run(drain(results)) if kind is AsyncLLM else results
    worker = llm._factory.runtime.engine._executor
    held = [weakref.ref(each) for each in (worker.model, worker.model.embed_tokens.weight, worker._cache.layers[0])]
    del worker
    if closes:
        llm.close()
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            llm.generate("the")
    else:
        del llm
    assert [reference() for reference in held] == [None] * 3
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("hotshoe")]
    assert results[-1].finished


def test_it_is_a_context_manager_and_installs_no_signal_handlers(tiny_llama):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with LLM(tiny_llama) as llm:
        llm.generate("the")
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
    with pytest.raises(EngineError, match="closed"):
        llm.generate("the")


def test_it_runs_inside_a_notebooks_event_loop(llm):
    async def cell():
        return llm.generate("the", greedy())

    assert answers(asyncio.run(cell())) == answers(llm.generate("the", greedy()))


def test_threads_can_share_engines(llm, tiny_gpt2):
    calls = [(engine, prompt) for prompt in random_prompts(9, 30, 50, 17) for engine in (llm, LLM(tiny_gpt2))] * 3

    def run(call):
        return answers(call[0].generate(call[1], greedy(30)))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, calls)) == list(map(run, calls))


def test_a_finished_request_lets_go_of_its_pixels(tmp_path):
    llm = LLM(minicpmv.save_minicpmv(tmp_path), device="cpu", enforce_eager=True)
    (request,) = llm._factory.generate([minicpmv.about(minicpmv.picture(30, 20))], SamplingParams(n=2), None)
    pixels = weakref.ref(request.samples[0].images[0].pixels)
    llm._complete([request], priority=None, use_tqdm=False)
    assert pixels() is None
