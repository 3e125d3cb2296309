import ctypes
import mmap
import platform
import threading
import time

import pytest
import torch

from hotshoe import LLM
from hotshoe_cpu import _headroom
from hotshoe_cpu._headroom import Headroom
from tests.support.reference import greedy, random_prompts

KERNEL = tuple(map(int, platform.release().split(".")[:2])) if platform.system() == "Linux" else ()
pytestmark = pytest.mark.skipif(KERNEL < (5, 14), reason="needs Linux 5.14")

BLOCKS, BLOCK_SIZE = 40, 1024  # so 8 blocks hold the 8,192 tokens


def resident_pages(tensor):
    flags = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), flags) == 0
    return [page for page, flag in enumerate(flags) if flag & 1]


def new_layer():
    """A block is a page."""
    region = mmap.mmap(-1, BLOCKS * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    region.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8).view(BLOCKS, -1)


def wait_for_filling():
    for thread in threading.enumerate():
        if thread.name == "hotshoe-headroom":
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("used", "most_pages", "expected"), [(0, 99, range(8)), (37, 99, range(37, 40)), (5, 5, range(5, 7))]
)
def test_the_next_blocks_become_resident_and_keep_their_contents(monkeypatch, used, most_pages, expected):
    monkeypatch.setattr(_headroom, "_MOST_BYTES", most_pages * mmap.PAGESIZE)
    layers = [new_layer(), new_layer()]
    layers[0][used] = 7
    Headroom(layers, BLOCK_SIZE).resume(used)
    wait_for_filling()
    assert [resident_pages(layer) for layer in layers] == [list(expected)] * 2
    assert layers[0][used].eq(7).all()


def test_it_waits_while_a_step_runs_and_can_be_stopped_meanwhile(monkeypatch):
    layer = new_layer()
    headroom = Headroom([layer], BLOCK_SIZE)
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (headroom.pause(), start(thread)))
    headroom.resume(0)
    time.sleep(0.2)
    headroom.stop()
    headroom.resume(0)
    wait_for_filling()
    assert resident_pages(layer) == []


def test_an_engine_runs_where_no_thread_can_start(tiny_llama, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with LLM(tiny_llama, device="cpu") as llm:
        wait_for_filling()
        monkeypatch.setattr(threading.Thread, "start", refuse)
        (result,) = llm.generate(random_prompts(160), greedy(2), use_tqdm=False)
        assert len(result.outputs[0].token_ids) == 2


def test_an_engine_keeps_ahead_of_its_requests(tiny_llama):
    with LLM(tiny_llama, device="cpu", block_size=16) as llm:
        llm.generate(random_prompts(160), greedy(1))
        wait_for_filling()
        assert llm._factory.runtime.engine._executor._runner._headroom._resident == (160 + 8192) // 16
