"""Counts a step's launches, and times the host's share of a step, with a card that does nothing.

    python -m tests.platforms.gpu.host_costs

The models have real depths and numbers of experts, but are so narrow that torch's arithmetic on the host is small.
The times are medians of the thread's CPU time. What a real launch, copy or replay costs the host is not in them, so
those are counted beside them.
"""

import statistics
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from hotshoe import SamplingParams
from hotshoe._discovery import Plugins
from hotshoe.conformance._subject import Subject
from hotshoe.plugin import DeviceMemory, PlatformConfig
from hotshoe.portable import PortableTransfer, blank_generation_step
from hotshoe_cuda._platform import CudaPlatform
from tests.platforms.gpu.chips import properties

NARROW = dict(hidden_size=16, intermediate_size=16, num_attention_heads=1, num_key_value_heads=1, head_dim=16)
LLAMA = dict(NARROW, architectures=["LlamaForCausalLM"], model_type="llama", max_position_embeddings=8192)
QWEN = dict(LLAMA, architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", moe_intermediate_size=16)
launched = []


class IdleCard(CudaPlatform):
    def __init__(self):
        super().__init__(PlatformConfig(options={"check_kernels": False}))
        self._device = torch.device("cpu")

    def memory(self):
        return DeviceMemory(total=4 << 30, available=4 << 30)

    def peak_bytes(self, work):
        return None

    def transfer(self):
        return CountedTransfer(self._device)


class CountedTransfer(PortableTransfer):
    def upload(self, array):
        launched.append("upload")
        return super().upload(array)


class TorchLaunches(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            launched.append(func)
        return func(*args, **(kwargs or {}))


def idle_kernel(kernel, result, *args, **options):
    launched.append(kernel)
    if kernel.__name__ != "write_cache":
        with torch._C._DisableTorchDispatch():
            result.zero_()


def engine(config, **options):
    subject = Subject("cuda", IdleCard(), Plugins())
    return subject.engine(config, "generate", dtype="float32", num_gpu_blocks_override=17000, **options)


def launches(work):
    launched.clear()
    with TorchLaunches():
        work()
    uploads = launched.count("upload")
    return f"{len(launched) - uploads} launches and {uploads} uploads"


def compare(title, works):
    """The works take turns, so that a change in the host's load falls on all of them."""
    times = {name: [] for name in works}
    for _ in range(50):
        for name, work in works.items():
            start = time.thread_time()
            work()
            times[name].append(time.thread_time() - start)
    for name, work in works.items():
        print(f"{title}, {name}: {1000 * statistics.median(times[name]):.2f} ms, {launches(work)}")


def count_launches():
    config = dict(QWEN, num_hidden_layers=48, num_experts=128, num_experts_per_tok=8)
    worker = engine(config, enforce_eager=True).runtime.engine._executor
    steps = {"1 decode": [1], "64 decodes": [1] * 64, "64 decodes and a prompt": [1] * 64 + [40]}
    for name, lengths in steps.items():
        step = blank_generation_step(lengths, [1024] * len(lengths), 16)
        print(f"Qwen3-30B-A3B's layers, {name}: {launches(partial(worker.submit, step, ()))}")


def time_a_mixed_step():
    step = blank_generation_step([1] * 16 + [40], [1024] * 16 + [40], 16)
    for name, eager in (("eager", True), ("as a graph", False)):
        config = dict(LLAMA, num_hidden_layers=32)
        worker = engine(config, enforce_eager=eager, max_num_seqs=32).runtime.engine._executor
        compare("Submitting 16 decodes and a prompt of 40 to 32 layers", {name: partial(worker.submit, step, ())})


def time_penalties():
    # As with a real vocabulary, the texts hold a small share of it, and only their tokens' logits are visited.
    config, steps = dict(LLAMA, num_hidden_layers=1, vocab_size=1024), {}
    repetition = dict(repetition_penalty=1.1)
    cases = {
        "no penalty": {},
        "repetition": repetition,
        "all three": dict(repetition, frequency_penalty=1, presence_penalty=1),
    }
    for name, penalties in cases.items():
        factory = engine(config, max_num_seqs=64, max_num_batched_tokens=1 << 16)
        loop = factory.runtime.engine
        params = SamplingParams(max_tokens=80, ignore_eos=True, detokenize=False, **penalties)
        prompts = [{"prompt_token_ids": each} for each in torch.randint(3, 7, (64, 4096)).tolist()]
        for request in factory.generate(prompts, params, None):
            loop.add(request)
        for _ in range(10):
            loop.step()
        steps[name] = loop.step
    compare("A whole step of 64 sequences of 4,096 tokens", steps)


def main():
    stream = SimpleNamespace(wait_stream=lambda other: None)
    members = dict.fromkeys(("device", "device_of", "stream", "graph"), lambda *args, **options: nullcontext())
    members.update(
        device_count=lambda: 1,
        get_device_properties=lambda device: properties("sm90"),
        Stream=lambda: stream,
        current_stream=lambda: stream,
        graph_pool_handle=object,
        CUDAGraph=lambda: SimpleNamespace(replay=lambda: None),
    )
    torch.set_num_threads(1)
    with mock.patch.multiple(torch.cuda, **members), mock.patch.object(JITFunction, "run", idle_kernel):
        count_launches()
        time_a_mixed_step()
        time_penalties()


if __name__ == "__main__":
    main()
