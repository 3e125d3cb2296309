"""Models on one device share its memory by plan. The device is simulated."""

import pytest

from hotshoe import EngineArgs, InsufficientMemoryError, ModelLoadError
from hotshoe._api.request_factory import RequestFactory
from hotshoe.engine.memory.sharing import share_memory
from hotshoe.plugin import DeviceMemory
from tests.support import checkpoints
from tests.support.platforms import HostPlatform

SMALL_STEPS = {"max_num_seqs": 1, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 16)


@pytest.fixture
def share(as_test_device):
    """Plan for a device of this size, then load each model from what the ones before it have left."""

    def load(size, *models, own_process=False):
        plans = []

        class Device(HostPlatform):
            needs_own_process = own_process

            def memory(self):
                return DeviceMemory(total=size, available=size - sum(getattr(plan, "total", 0) for plan in plans))

        device = as_test_device(Device)
        planned = share_memory([EngineArgs(path, device=device, **SMALL_STEPS, **options) for path, options in models])
        for args in planned:
            plans.append(args if isinstance(args, Exception) else RequestFactory.load(args).runtime.plan)
        return plans

    return load


@pytest.mark.parametrize("options", [{}, {"gpu_memory_utilization": 0.9}])
@pytest.mark.parametrize("own_process", [False, True])
def test_the_first_does_not_take_everything(share, tiny_llama, tiny_bert, options, own_process):
    size = 1 << 26
    first, second, pooling = share(size, *[(tiny_llama, options)] * 2, (tiny_bert, {}), own_process=own_process)
    assert first.blocks == pytest.approx(second.blocks, abs=1)
    assert 0.7 * size < first.total + second.total + pooling.total <= 0.92 * size


def test_sizes_that_were_asked_for_are_kept(share, tiny_llama):
    models = [{}, {"num_gpu_blocks_override": 10000}, {"gpu_memory_utilization": 0.1}]
    rest, fixed, capped = share(1 << 26, *((tiny_llama, options) for options in models))
    assert fixed.blocks == 10000
    assert capped.total == pytest.approx(0.1 * 2**26, rel=0.01)
    assert rest.total + fixed.total + capped.total == pytest.approx(0.92 * 2**26, rel=0.01)


def test_only_a_context_that_was_left_unset_shrinks(share, long_llama):
    (alone,) = share(1 << 30, (long_llama, {"num_gpu_blocks_override": 4096}))
    size = int((2 * alone.total - alone.cache / 2) / 0.92)
    shrunk, kept = share(size, (long_llama, {}), (long_llama, {"max_model_len": 1 << 16}))
    assert (shrunk.max_model_len, kept.max_model_len) == (pytest.approx(1 << 15, rel=0.01), 1 << 16)


def test_one_that_cannot_load_costs_the_others_nothing(share, tiny_llama, tmp_path):
    large = (tiny_llama, {"kv_cache_memory_bytes": 40 << 20})
    missing, first, second = share(1 << 26, (tmp_path, {}), large, large)
    assert isinstance(missing, ModelLoadError)
    assert first.cache == pytest.approx(40 << 20, rel=0.01)
    assert isinstance(second, InsufficientMemoryError)
    assert "the budget is 58.88 MiB" in str(second)
