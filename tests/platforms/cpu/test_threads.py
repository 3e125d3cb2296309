import asyncio
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hotshoe import LLM, AsyncLLM, ConfigurationError, DeviceError, EngineError
from hotshoe_cpu._core_lock import with_core_lock
from tests.support.reference import answers, greedy, random_prompts


def test_engines_with_different_thread_counts_share_the_pool(make_kernels, make_ops):
    weight, x = torch.randn(300, 64), torch.randn(30, 64)
    expected = make_ops(make_kernels(1)).dense(weight).linear(x, None)

    def hammer(threads):
        matrix = make_ops(make_kernels(threads)).dense(weight)
        return all(torch.equal(matrix.linear(x, None), expected) for _ in range(200))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(hammer, (2, 3, 6)))


def test_the_pool_sleeps_when_idle(ops):
    ops.dense(torch.randn(300, 64)).linear(torch.randn(30, 64), None)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_the_engine(llm):
    prompts = random_prompts(200)
    expected = answers(llm.generate(prompts, greedy()))

    def child():
        assert answers(llm.generate(prompts, greedy())) == expected

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_load_a_model_after_torchs_threads_have_run(llm, tiny_llama):
    prompts = random_prompts(20)
    expected = answers(llm.generate(prompts, greedy()))

    def child():
        assert torch.ones(1 << 20).sum() == 1 << 20  # as large as a real model's tensors, so that threads share it
        assert answers(LLM(tiny_llama, device="cpu", dtype="float32").generate(prompts, greedy())) == expected

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    torch.set_num_threads(before)
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_async_engine_in_a_forked_child_names_spawn(tiny_llama):
    engine = AsyncLLM(tiny_llama, device="cpu", enforce_eager=True)

    async def child():
        with pytest.raises(EngineError, match="'spawn'"):
            await anext(engine.generate("the"))

    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(child()), daemon=True)
    process.start()
    process.join(60)
    engine.close()
    assert process.exitcode == 0


def test_the_users_torch_threads_are_left_as_they_were(llm):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    llm.generate("the")
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"additional_config": {"threads": 0}}, "threads must be"),
        ({"additional_config": {"kernels": "sse9"}}, "choose from: .*portable"),
        ({"additional_config": {"thread": 2}}, "no option 'thread'; its options: arithmetic, kernels, threads"),
        ({"block_size": 8}, r"block_size must be one of \[16, 32, 64, 128\]"),
        ({"device": "cpu:1"}, "no device cpu:1"),
    ],
)
def test_bad_options_are_named(tiny_llama, options, message):
    with pytest.raises((ConfigurationError, DeviceError), match=message):
        LLM(tiny_llama, **options)


def test_a_thread_started_during_a_step_gets_the_users_torch_threads():
    def threads_of_a_new_thread():
        with ThreadPoolExecutor(1) as fresh:
            return fresh.submit(torch.get_num_threads).result()

    assert with_core_lock(7, lambda: (torch.get_num_threads(), threads_of_a_new_thread())) == (
        7,
        threads_of_a_new_thread(),
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_step_can_take_its_turn():
    process = multiprocessing.get_context("fork").Process(target=with_core_lock, args=(1, int), daemon=True)
    with_core_lock(1, process.start)
    process.join(60)
    assert process.exitcode == 0
