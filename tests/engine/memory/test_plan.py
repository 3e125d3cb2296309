import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotshoe import LLM, EngineArgs, InsufficientMemoryError, InvalidRequestError
from hotshoe.engine.memory.plan import Footprint, agree, plan_memory
from hotshoe.plugin import Capabilities, DeviceMemory
from hotshoe.portable import PortableGenerationRunner, PortableOps
from tests.support.platforms import HostPlatform
from tests.support.reference import greedy, random_prompts

MIB = 1 << 20
# 1000 MiB of weights, 1 MiB of activations a token, 50 MiB of graphs, and 1 MiB of cache a token.
FOOTPRINT = Footprint(
    weights=1000 * MIB,
    activations=lambda size: size.tokens * MIB,
    graphs=lambda size: 50 * MIB,
    block_bytes=16 * MIB,
    block_size=16,
    spare_blocks=1,
    chunks_prompts=True,
)


def plan(mebibytes, context=4096, **options):
    args = EngineArgs("model", **{"gpu_memory_utilization": 1.0, **options})
    memory = DeviceMemory(total=mebibytes * MIB, available=mebibytes * MIB)
    return plan_memory(FOOTPRINT, memory, Capabilities(), args, args.max_model_len or context)


@pytest.mark.parametrize(
    ("mebibytes", "step_tokens", "context", "blocks", "said"),
    [
        (1066 + 2048 + 8000, 2048, 4096, 500, None),
        (1066 + 2048 + 4096, 2048, 4096, 256, None),
        (1066 + 2047 + 4096, 1024, 4096, 319, "shrank the step budget from 2048 to 1024 tokens to fit"),
        (1066 + 32 + 4096, 32, 4096, 256, "shrank the step budget from 2048 to 32 tokens to fit"),
        (1066 + 32 + 1000, 32, 992, 62, "from 2048 to 32 tokens and the context from 4096 to 992 tokens"),
    ],
)
def test_the_step_budget_shrinks_before_the_context(mebibytes, step_tokens, context, blocks, said):
    result = plan(mebibytes)
    assert (result.step_tokens, result.max_model_len, result.blocks) == (step_tokens, context, blocks)
    assert said in result.concession if said else result.concession is None


def test_a_step_budget_that_was_asked_for_is_kept():
    result = plan(1066 + 512 + 1600, max_num_batched_tokens=512)
    assert (result.step_tokens, result.max_model_len) == (512, 1600)


def test_what_cannot_fit_is_refused_with_the_sums_and_a_cure_that_works():
    with pytest.raises(InsufficientMemoryError) as caught:
        plan(2098, max_model_len=2048)
    assert " ".join(str(caught.value).split()) == (
        "model does not fit with a context of 2048 tokens and steps of 32: weights 1000.00 MiB "
        "activations 32.00 MiB graphs 50.00 MiB cache for 2048 tokens 2.02 GiB needed 3.07 GiB "
        "The budget is 2.05 GiB at a utilisation of 1, with 2.05 GiB free of 2.05 GiB device. "
        "You can: set max_model_len to 992 or less; "
        "use a smaller or quantised model, a device with more memory, or a higher tensor_parallel_size."
    )
    assert plan(2098, max_model_len=992).blocks == 62


def test_a_low_utilisation_is_pointed_out():
    with pytest.raises(InsufficientMemoryError, match=r"raise gpu_memory_utilization to 0\.62"):
        plan(2000, gpu_memory_utilization=0.4)
    assert plan(2000, gpu_memory_utilization=0.62).max_model_len == 128


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_memory_bytes": 1}, "gives 0 blocks"),
        ({"kv_cache_memory_bytes": 16 * MIB}, "gives 0 blocks"),
        ({"num_gpu_blocks_override": 50, "max_model_len": 1000}, "needs 63 blocks.*max_model_len to 800 or less"),
        ({"kv_cache_memory_bytes": 20_000 * MIB}, "lower kv_cache_memory_bytes"),
    ],
)
def test_a_cache_size_that_cannot_work_is_refused(options, message):
    with pytest.raises(InsufficientMemoryError, match=message):
        plan(10_000, **options)


@settings(max_examples=300)
@given(
    st.integers(0, 9000),
    st.fixed_dictionaries(
        {},
        optional={
            "max_model_len": st.integers(1, 4096),
            "max_num_batched_tokens": st.integers(1, 4096),
            "max_num_seqs": st.integers(1, 4096),
            "kv_cache_memory_bytes": st.integers(1, 6000 * MIB),
            "num_gpu_blocks_override": st.integers(1, 400),
        },
    ),
)
def test_a_plan_fits_and_holds_a_whole_context_or_there_is_no_plan(mebibytes, options):
    try:
        result = plan(mebibytes, **options)
    except InsufficientMemoryError:
        assert mebibytes < 1226 or options
        return
    assert 1 <= result.max_model_len <= result.blocks * 16
    assert 1066 + result.size.tokens + result.blocks * 16 <= mebibytes
    assert result.max_model_len == options.get("max_model_len", result.max_model_len)
    assert result.step_tokens == options.get("max_num_batched_tokens", result.step_tokens)


@given(st.lists(st.integers(1226, 9000), min_size=1, max_size=4))
def test_the_plan_that_ranks_agree_on_fits_on_each_and_holds_a_whole_context(sizes):
    agreed = agree([plan(mebibytes) for mebibytes in sizes])
    assert agreed.max_model_len == plan(min(sizes)).max_model_len <= agreed.blocks * 16
    assert 1066 + agreed.size.tokens + agreed.blocks * 16 <= min(sizes)


def test_memory_that_others_take_during_start_up_is_not_charged_to_us(on_platform, tiny_llama):
    class Crowded(HostPlatform):
        free = 64 * MIB

        def memory(self):
            return DeviceMemory(total=64 * MIB, available=Crowded.free)

    undisturbed = on_platform(Crowded, tiny_llama)._factory.runtime.plan

    class Ops(PortableOps):
        def dense(self, weight):
            Crowded.free = 0
            return super().dense(weight)

    Crowded.ops = lambda self, precision: Ops(self.device, precision)
    assert on_platform(Crowded, tiny_llama)._factory.runtime.plan == undisturbed
    with pytest.raises(InsufficientMemoryError, match=r"0 bytes free of 64.00 MiB.*other programs"):
        on_platform(Crowded, tiny_llama)


def test_nothing_is_allocated_when_the_graphs_leave_no_room(on_platform, tiny_llama):
    class Runner(PortableGenerationRunner):
        def reserved_bytes(self, size):
            return 1 << 30

    class Ops(PortableOps):
        def dense(self, weight):
            pytest.fail("a weight was loaded")

    class Greedy(HostPlatform):
        def ops(self, precision):
            return Ops(self.device, precision)

        def generation_runner(self, setup):
            return Runner(setup)

    with pytest.raises(InsufficientMemoryError, match=r"graphs +1.00 GiB"):
        on_platform(Greedy, tiny_llama)


def test_a_prompt_larger_than_the_cache_is_refused_and_a_short_one_served(tiny_gpt2, caplog):
    llm = LLM(tiny_gpt2, num_gpu_blocks_override=50)
    assert "shrank the context from 1024 to 800 tokens" in caplog.text
    too_long, long, short = random_prompts(1000, 700, 10)
    with pytest.raises(InvalidRequestError, match=r"1000 tokens, but the context is 800 tokens \(shrunk from 1024"):
        llm.generate(too_long, greedy())
    with pytest.raises(InvalidRequestError, match="700 tokens and max_tokens is 300"):
        llm.generate(long, greedy(300))
    assert [len(each.outputs[0].token_ids) for each in llm.generate([long, short], greedy(100))] == [100, 100]
