"""A request that goes wrong fails alone, and leaves nothing behind."""

import math
import sys

import pytest

from hotshoe import LLM, EngineError
from hotshoe.plugin import SchedulingLimits
from hotshoe.portable import PortableGenerationRunner, PortablePoolingRunner, PortableTransfer
from tests.support import checkpoints
from tests.support.platforms import HostPlatform
from tests.support.reference import answers, assert_all_blocks_returned, greedy, random_prompts, scheduler_of, tokens

POISON = 4
HEALTHY = random_prompts(20, 40, vocabulary=range(5, 100))
POISONED = {"prompt_token_ids": [7] * 20 + [POISON] + [8] * 30}


@pytest.fixture(scope="module")
def poisoned_gpt2(tmp_path_factory):
    folder = checkpoints.save_gpt2(tmp_path_factory.mktemp("poisoned"), tie_word_embeddings=False)
    checkpoints.poison(folder, POISON)
    return folder


@pytest.mark.parametrize("kernels", [{}, {"kernels": "portable"}])
@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "top_p": 0.5, "n": 2}, {"prompt_logprobs": 1}])
def test_non_finite_logits_fail_one_request_and_keep_it_out_of_the_cache(poisoned_gpt2, kernels, fields):
    llm = LLM(poisoned_gpt2, dtype="float32", max_num_batched_tokens=16, additional_config=kernels)
    expected = llm.generate(HEALTHY, greedy())

    first, failed, second = llm.generate([HEALTHY[0], POISONED, HEALTHY[1]], [greedy(), greedy(**fields), greedy()])
    assert {sample.finish_reason for sample in failed.outputs} == {"error"}
    assert "NaN or infinite" in failed.error
    assert tokens([first, second]) == tokens(expected)
    with pytest.raises(EngineError, match="NaN or infinite"):
        llm.generate(POISONED, greedy(**fields))
    assert llm.generate({"prompt_token_ids": [7] * 20}, greedy())[0].num_cached_tokens == 0

    # These blocks have just held NaN.
    assert tokens(llm.generate(HEALTHY, greedy())) == tokens(expected)
    assert_all_blocks_returned(llm)


def test_a_request_that_fails_late_takes_its_blocks_out_of_the_cache(poisoned_gpt2):
    llm = LLM(poisoned_gpt2)
    with pytest.raises(EngineError):
        llm.generate(HEALTHY[1], greedy(allowed_token_ids=[POISON]))
    assert llm.generate(HEALTHY[1], greedy())[0].num_cached_tokens == 0


@pytest.mark.parametrize("pooling", ["CLS", "MEAN", "MAX"])
def test_a_non_finite_embedding_fails_alone(bert_copy, pooling):
    checkpoints.poison(bert_copy, POISON)
    llm = LLM(bert_copy, pooler_config={"pooling_type": pooling})
    first, failed, second = llm.embed([HEALTHY[0], POISONED, HEALTHY[1]])
    assert failed.finish_reason == "error"
    assert all(map(math.isnan, failed.outputs.embedding))
    assert [first.outputs, second.outputs] == [result.outputs for result in llm.embed(HEALTHY)]
    with pytest.raises(EngineError, match="NaN or infinite"):
        llm.embed(POISONED)


def throwing_platform(overlaps, late):
    class Failure:
        def result(self):
            raise RuntimeError("bad kernel launch")

    class Throws:
        def limits(self):
            return SchedulingLimits(overlaps_steps=overlaps)

        def submit(self, step):
            handle = super().submit(step)
            if POISON in step.token_ids:
                return Failure() if late else Failure().result()
            return handle

    class Platform(HostPlatform):
        def generation_runner(self, setup):
            return type("Runner", (Throws, PortableGenerationRunner), {})(setup)

        def pooling_runner(self, setup):
            return type("Runner", (Throws, PortablePoolingRunner), {})(setup)

    return Platform


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_a_step_that_throws_fails_only_the_guilty_request(on_platform, tiny_llama, tiny_bert, llm, overlaps, late):
    prompts, params = [HEALTHY[0], POISONED, HEALTHY[1]], greedy(logit_bias={POISON: -100})
    engine = on_platform(throwing_platform(overlaps, late), tiny_llama, max_num_batched_tokens=32)
    first, failed, second = engine.generate(prompts, params)
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert "RuntimeError: bad kernel launch" in failed.error
    assert tokens([first, second]) == tokens(llm.generate(HEALTHY, params))
    assert_all_blocks_returned(engine)

    embedded = on_platform(throwing_platform(overlaps, late), tiny_bert, max_num_batched_tokens=80).embed(prompts)
    assert [result.finish_reason for result in embedded] == ["stop", "error", "stop"]


def test_a_device_that_is_lost_ends_the_engine(on_platform, tiny_llama):
    class Transfer(PortableTransfer):
        is_lost = False

        def upload(self, array):
            Transfer.is_lost |= array.tolist() == POISONED["prompt_token_ids"]
            if Transfer.is_lost:
                raise RuntimeError("an illegal memory access")
            return super().upload(array)

    class Platform(HostPlatform):
        def transfer(self):
            return Transfer(self.device)

    llm = on_platform(Platform, tiny_llama)
    assert llm._factory.runtime.engine.failure() is None
    for prompts in (POISONED, HEALTHY):
        with pytest.raises(EngineError, match="the device is lost: RuntimeError: an illegal memory access"):
            llm.generate(prompts, greedy())
    assert "the device is lost" in llm._factory.runtime.engine.failure()


def test_ctrl_c_at_any_line_leaves_the_engine_usable(tiny_llama):
    llm = LLM(tiny_llama, num_gpu_blocks_override=5, swap_space=0.001)
    expected = answers(llm.generate(HEALTHY, greedy(14)))
    assert scheduler_of(llm).preemptions

    def interrupted_after(lines):
        def trace(frame, event, argument):
            nonlocal lines
            if not any(part in frame.f_code.co_filename for part in ("hotshoe/engine", "hotshoe_cpu/_runners")):
                return None
            lines -= event == "line"
            if lines == 0:
                raise KeyboardInterrupt
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            llm.generate(HEALTHY, greedy(14))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
        return False

    interruptions = 0
    while interrupted_after(1 + 37 * interruptions):
        interruptions += 1
        assert_all_blocks_returned(llm)
        assert answers(llm.generate(HEALTHY, greedy(14))) == expected
    assert interruptions > 50
