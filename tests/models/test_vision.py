"""The families that take images through transformers' towers and processors, against transformers."""

import functools
import json
import shutil

import pytest
import torch
from transformers import Gemma3Model

from hotshoe import ConfigurationError, InvalidRequestError, ModelLoadError
from hotshoe.portable import PortableAttention
from tests.support import checkpoints, vision
from tests.support.minicpmv import picture
from tests.support.platforms import HostPlatform
from tests.support.reference import answers, assert_all_blocks_returned, scheduler_of
from tests.support.vision import ask, every_logprob

WIDE, TALL = picture(57, 33), picture(20, 45, seed=1)
CONVERSATIONS = [ask("the cat", WIDE, "\nsat on", TALL, "a mat"), ask("no image at all"), ask(TALL, WIDE)]
QUICK = ("gemma3", "qwen3_vl")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: vision.Reference(tmp_path_factory.mktemp(name), name))


def assert_answers_like_transformers(llm, reference, conversations=CONVERSATIONS, **fields):
    results = llm.chat(conversations, every_logprob(**fields))
    for messages, result in zip(conversations, results, strict=True):
        assert reference.largest_error(messages, result) < 1e-3
    return results


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in vision.FAMILIES]
)
def test_a_batch_in_chunks(saved, name, caplog):
    llm = vision.load(saved(name).folder, enable_prefix_caching=False)
    assert not [record.message for record in caplog.records if record.name.startswith("hotshoe")]
    together = assert_answers_like_transformers(llm, saved(name))
    assert answers(llm.chat(CONVERSATIONS[-1], every_logprob())) == answers(together[-1:])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_samples_that_are_preempted_and_drafted(saved, name):
    options = {"num_gpu_blocks_override": 9, "max_model_len": 128, "speculative_config": {"prompt_lookup_min": 1}}
    llm = vision.load(saved(name).folder, **options, enable_prefix_caching=False)
    conversations = [ask("the", WIDE, "cat"), ask(TALL, "a dog")]
    fields = {"n": 2, "temperature": 1, "seed": 0, "max_tokens": 40, "allowed_token_ids": [7, 8]}
    assert_answers_like_transformers(llm, saved(name), conversations, **fields)
    assert scheduler_of(llm).preemptions
    assert llm._factory.runtime.engine.handler.accepted
    assert_all_blocks_returned(llm)


@pytest.mark.parametrize("name", QUICK)
def test_the_prefix_cache_goes_by_the_image(saved, name):
    llm = vision.load(saved(name).folder)
    same_size = picture(57, 33, seed=5)
    ending = "the cat sat on a mat in a hat"
    results = [
        assert_answers_like_transformers(llm, saved(name), [ask("it", image, ending)], prompt_logprobs=None)[0]
        for image in (WIDE, same_size, WIDE)
    ]
    assert [result.num_cached_tokens >= 32 for result in results] == [False, False, True]
    assert results[1].num_cached_tokens == 0
    assert answers(results[:1]) == answers(results[2:])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(vision.FAMILIES.keys() - {"llava_next", "qwen2_vl"}))
def test_on_the_released_plugin(saved, name, released_device):
    llm = vision.load(saved(name).folder, device=released_device)
    assert_answers_like_transformers(llm, saved(name), CONVERSATIONS[:1])


@pytest.mark.slow
def test_on_two_ranks(saved):
    with vision.load(saved("qwen3_vl").folder, tensor_parallel_size=2) as llm:
        assert_answers_like_transformers(llm, saved("qwen3_vl"))


def test_with_images_turned_off_the_tower_is_not_read(saved, tmp_path):
    reference = saved("gemma3")
    folder = shutil.copytree(reference.folder, tmp_path / "copy")
    checkpoints.edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if "vision" in name])
    llm = vision.load(folder, limit_mm_per_prompt={"image": 0})
    assert_answers_like_transformers(llm, reference, [ask("the cat")])
    with pytest.raises(InvalidRequestError, match="takes only text"):
        llm.chat(ask(WIDE))
    with pytest.raises(ModelLoadError, match="lacks the tensors vision_tower"):
        vision.load(folder)


def test_what_cannot_run_is_refused(saved):
    llm = vision.load(saved("gemma3").folder, max_num_batched_tokens=15)
    with pytest.raises(InvalidRequestError, match="16 tokens must run in one step, which has room for 15"):
        llm.chat(ask(WIDE))
    with pytest.raises(InvalidRequestError, match="which only an image may bring"):
        llm.generate({"prompt": "<image_soft_token><start_of_image>", "multi_modal_data": {"image": WIDE}})
    with pytest.raises(ConfigurationError, match="mm_processor_kwargs has 'max_pixel'"):
        vision.load(saved("qwen3_vl").folder, mm_processor_kwargs={"max_pixel": 1})


def test_processor_options_and_a_user_who_spells_the_marker(saved):
    llm = vision.load(saved("qwen3_vl").folder, mm_processor_kwargs={"max_pixels": 64 * 6})
    (result,) = llm.chat(ask("<|image_pad|>", picture(96, 64)), every_logprob())
    assert result.prompt_token_ids.count(saved("qwen3_vl").model.config.image_token_id) == 6
    with pytest.raises(InvalidRequestError, match=r"image 0 cannot be used: .*aspect ratio"):
        llm.chat(ask(picture(900, 2)))


@pytest.mark.slow
def test_a_wrapper_that_does_more_than_we_would_takes_only_text(saved, monkeypatch, caplog):
    def scaled(self, input_ids, inputs_embeds, image_features):
        image_features *= 2
        return (input_ids == self.config.image_token_id)[..., None]

    folder = saved("gemma3").folder
    monkeypatch.setattr(Gemma3Model, "get_placeholder_mask", scaled)
    with pytest.raises(InvalidRequestError, match="takes only text"):
        vision.load(folder).chat(ask(WIDE))
    assert "takes only text, because it has its own way of making embeddings" in caplog.text


@pytest.mark.slow
def test_quantised_weights_stay_close(saved):
    llm = vision.load(saved("qwen3_vl").folder, quantization="int8")
    (result,) = llm.chat(CONVERSATIONS[0], every_logprob())
    assert 1e-3 < saved("qwen3_vl").largest_error(CONVERSATIONS[0], result) < 0.3


class _Blinkered(PortableAttention):
    supported_features = PortableAttention.supported_features

    def with_lookahead(self, query, key, value, cache, metadata, spec, lookahead):
        return super().with_lookahead(query, key, value, cache, metadata, spec, torch.zeros_like(lookahead))


class NeverLooksAhead(HostPlatform):
    def attention(self, precision):
        return _Blinkered(self.transfer())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "platform", "op"),
    [("gemma3", None, None), ("qwen2_5_vl", None, None), ("gemma3", NeverLooksAhead, "attention with lookahead")],
)
def test_verify_takes_an_image(saved, hotshoe, as_test_device, tmp_path, name, platform, op):
    WIDE.save(tmp_path / "image.png")
    device = as_test_device(platform) if platform else "cpu"
    flags = ["--device", device, "--dtype", "float32", "--image", tmp_path / "image.png", "--json"]
    verdict = json.loads(hotshoe("verify", saved(name).folder, *flags).out)
    assert (verdict["divergence"] or {}).get("op") == op
