"""MiniCPM-V, against a reference built from transformers' and torch's modules, and the way of images to it."""

import asyncio
import base64
import io
import pickle
import random
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from hotshoe import LLM, AsyncLLM, ConfigurationError, InvalidRequestError, ModelLoadError
from hotshoe.engine.image_feeder import ImageFeeder
from hotshoe.engine.worker import Worker
from hotshoe.text.images import read_image
from hotshoe_models.minicpmv_slicing import Slicer
from tests.support import checkpoints, minicpmv
from tests.support.minicpmv import MARKER, about, picture
from tests.support.reference import answers, assert_all_blocks_returned, greedy, scheduler_of

WIDE, TALL, SMALL = picture(230, 150), picture(60, 260, seed=1), picture(30, 20, seed=2)
OPTIONS = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return minicpmv.save_minicpmv(tmp_path_factory.mktemp("minicpmv"))


@pytest.fixture(scope="module")
def reference(folder):
    return minicpmv.Reference.load(folder)


@pytest.fixture(scope="module")
def vlm(folder):
    return LLM(folder, **OPTIONS, limit_mm_per_prompt={"image": 40, "video": 0})


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def test_int4_answers_about_a_sliced_image_as_the_reference_does(tmp_path):
    """MiniCPM-V-2_6-int4 once died with a KeyError, for want of two flags."""
    reference = minicpmv.save_minicpmv_int4(tmp_path / "int4")
    (result,) = LLM(tmp_path / "int4", **OPTIONS).generate(about(WIDE), greedy())
    assert result.prompt_token_ids.count(reference.tokenizer.convert_tokens_to_ids("<slice>")) == 6
    reference.check(result, [WIDE])


def test_prompts_with_several_images_and_with_none_share_a_batch(vlm, reference):
    batch = [(SMALL,), (), (TALL, WIDE, SMALL), (picture(400, 2),)]
    for result, images in zip(vlm.generate([about(*each) for each in batch], greedy()), batch, strict=True):
        reference.check(result, images)


@pytest.mark.parametrize("options", [{"max_num_batched_tokens": 7}, {"enforce_eager": True, "swap_space": 0.01}])
def test_chunks_and_preemption_change_no_bit_and_steps_are_plain_data(vlm, folder, monkeypatch, options):
    prompts, params = [about(TALL), about(SMALL, SMALL), about(WIDE)], greedy(50)
    expected, submit = answers(vlm.generate(prompts, params)), Worker.submit
    monkeypatch.setattr(Worker, "submit", lambda self, *work: submit(self, *pickle.loads(pickle.dumps(work))))
    cramped = LLM(folder, **OPTIONS, **options, num_gpu_blocks_override=10, enable_prefix_caching=False)
    assert answers(cramped.generate(prompts, params)) == expected
    assert scheduler_of(cramped).preemptions
    assert_all_blocks_returned(cramped)


def test_a_piece_is_encoded_once_however_it_is_chunked(folder, monkeypatch):
    encoded, encode = [], ImageFeeder._encode
    monkeypatch.setattr(ImageFeeder, "_encode", lambda *args: encoded.append(1) or encode(*args))
    LLM(folder, **OPTIONS, max_num_batched_tokens=4).generate(about(WIDE), greedy(1))
    assert len(encoded) == 7


def test_the_prefix_cache_tells_images_apart_by_their_pixels(vlm, reference):
    other = picture(230, 150, seed=9)
    vlm.reset_prefix_cache()
    first, same, changed = (vlm.generate(about(image), greedy())[0] for image in (WIDE, WIDE.copy(), other))
    assert first.prompt_token_ids == changed.prompt_token_ids
    assert (same.num_cached_tokens, changed.num_cached_tokens) == ((len(first.prompt_token_ids) - 1) // 16 * 16, 0)
    reference.check(same, [WIDE])
    reference.check(changed, [other])


def test_the_text_may_hold_the_placeholder_too(vlm):
    (result,) = vlm.generate(about(SMALL, question="<unk>"), greedy())
    assert result.prompt_token_ids.count(result.prompt_token_ids[-1]) == minicpmv.QUERIES + 1


def test_chat_takes_data_urls_and_pil_images_in_their_order(vlm, folder, reference):
    parts = [url_part(file_of(WIDE)), {"type": "text", "text": "or"}, {"type": "image_pil", "image_pil": SMALL}]
    messages = [{"role": "user", "content": parts}]
    (result,) = vlm.chat(messages, greedy())
    assert result.prompt == f"<s>user: {MARKER}\nor\n{MARKER}\nassistant:"
    reference.check(result, [WIDE, SMALL])

    async def streamed():
        async with AsyncLLM(folder, **OPTIONS) as llm:
            return [output async for output in llm.chat(messages, greedy())][-1]

    assert answers([asyncio.run(streamed())]) == answers([result])


def test_slicing_at_the_real_size_agrees_with_the_reference_and_stays_within_the_plan():
    rng, slicer = random.Random(0), Slicer(side=448, patch_size=14, most_slices=9, features=64, numbers_images=True)
    for size in [(448, 448), (449, 448), (1, 1), (1344, 1344), (1920, 1080), (7, 1400), (8000, 40), (333, 1001)]:
        image = picture(*size)
        overview, grid = minicpmv.cut_up(image, 448)
        pieces = [part.pixels for part in slicer.expand(image, 0) if not isinstance(part, str)]
        for ours, theirs in zip(pieces, [overview, *(piece for row in grid for piece in row)], strict=True):
            assert np.array_equal(ours, theirs)
    assert (slicer.grid(1344, 1344), slicer.grid(1920, 1080), slicer.fit(1920, 1080)) == ((3, 3), (4, 2), (602, 336))
    for _ in range(20_000):
        width, height = slicer.fit(round(1000 * 200 ** rng.uniform(-1, 1)), 1000)
        assert 512 <= width * height // 14**2 <= slicer.most_patches


@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = file_of(WIDE, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(stored)))
    assert expected.size == (WIDE.size[::-1] if 5 <= orientation <= 8 else WIDE.size)
    for given in (stored, Image.open(io.BytesIO(stored))):
        assert np.array_equal(read_image(given), expected)


def test_faulty_exif_data_does_not_spoil_a_sound_image():
    clockwise, resolution_as_text = "0112 0003 00000001 00060000", "011a 0002 00000003 61620000"
    odd = b"Exif\0\0MM\0*" + bytes.fromhex(f"00000008 0002 {clockwise} {resolution_as_text} 00000000")
    assert np.array_equal(read_image(file_of(WIDE, exif=odd)), np.rot90(np.asarray(WIDE), -1))
    assert np.array_equal(read_image(file_of(WIDE, exif=b"Exif\0\0nonsense")), WIDE)


def with_clear_colour():
    image = Image.new("P", (2, 2), 0)
    image.putpalette([9, 9, 9])
    return file_of(image, "GIF", transparency=0)


@pytest.mark.parametrize(
    ("given", "colour"),
    [
        (Image.new("RGBA", (2, 2), (10, 20, 30, 0)), (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (0, 0, 255, 51)), (204, 204, 255)),
        (Image.new("LA", (2, 2), (70, 255)), (70, 70, 70)),
        (with_clear_colour(), (255, 255, 255)),
        (Image.new("1", (2, 2), 1), (255, 255, 255)),
        (file_of(Image.new("I;16", (2, 2), 0x8000)), (128, 128, 128)),
        (Image.new("I", (2, 2), 0x8000), (128, 128, 128)),
        (Image.new("I", (2, 2), 200), (200, 200, 200)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), (0, 255, 255)),
        (np.full((2, 2), 33, np.uint8), (33, 33, 33)),
        (file_of(Image.new("RGB", (2, 2), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_mode_becomes_rgb_on_white(given, colour):
    assert read_image(given).getcolors() == [(4, colour)]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (about(b"not an image"), "image 0 cannot be used: it is damaged, or in none of the formats"),
        (about(SMALL, file_of(WIDE)[:400]), "image 1 cannot be used: it is damaged"),
        (about(file_of(SMALL, "TIFF")), "none of the formats JPEG"),
        (about(file_of(Image.new("1", (8193, 8192)))), "8193 by 8192, and the limit is 67,108,864 pixels"),
        (about(Image.new("RGB", (0, 5))), "0 by 5"),
        (about(picture(402, 2)), "at most 200 times the other"),
        (about("cat.png"), "must be a PIL image.*not str"),
        (about(np.zeros((3, 9, 9), np.float32)), "array of float32"),
        (about(np.zeros((3, 9, 9), np.uint8)), r"must be \[height, width\] .* not \[3, 9, 9\]"),
        (about(*[WIDE] * 40), "before image .*the context is 512"),
        (about(*[SMALL] * 41), "limit_mm_per_prompt allows 40"),
        ({"prompt": "no marker", "multi_modal_data": {"image": SMALL}}, "1 image.* 0 time"),
        ({"prompt": MARKER, "multi_modal_data": {"video": []}}, "'video' is not supported"),
        ({"prompt": MARKER, "multi_modal_data": SMALL}, "multi_modal_data must be"),
        ({"prompt_token_ids": [5], "multi_modal_data": {"image": SMALL}}, "not with prompt_token_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(vlm, prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        vlm.generate(prompt)


def test_a_prompt_is_never_cut_through_its_images(vlm):
    with pytest.raises(InvalidRequestError, match="cannot be cut"):
        vlm.generate(about(WIDE), tokenization_kwargs={"truncate_prompt_tokens": 20})


def test_chat_opens_no_path_and_fetches_nothing(vlm, tmp_path):
    SMALL.save(tmp_path / "small.png")
    urls = (str(tmp_path / "small.png"), (tmp_path / "small.png").as_uri(), "data:image/png;base64,@@", None)
    for part in (*({"type": "image_url", "image_url": {"url": url}} for url in urls), url_part(b"text")):
        with pytest.raises(InvalidRequestError, match="cannot be used") as caught:
            vlm.chat([{"role": "user", "content": [part]}])
        assert caught.value.param == "messages"


def test_a_text_model_says_that_it_takes_no_images(llm):
    with pytest.raises(InvalidRequestError, match="takes only text"):
        llm.generate(about(SMALL))
    with pytest.raises(InvalidRequestError, match="takes only text"):
        llm.chat([{"role": "user", "content": [url_part(file_of(SMALL))]}])


def test_other_versions_and_other_media_are_refused(folder, tmp_path):
    with pytest.raises(ConfigurationError, match=r"limit_mm_per_prompt\['video'"):
        LLM(folder, **OPTIONS, limit_mm_per_prompt={"video": 1})
    checkpoints.edit_json(shutil.copytree(folder, tmp_path / "old") / "config.json", version=2.5)
    with pytest.raises(ModelLoadError, match=r"MiniCPM-V 2\.5 is not supported"):
        LLM(tmp_path / "old", **OPTIONS)


def test_with_images_turned_off_the_encoder_is_not_loaded(folder, vlm):
    blind = LLM(folder, **OPTIONS, limit_mm_per_prompt={"image": 0})
    assert not any("vision" in name for name, _ in blind._factory.runtime.engine._executor.model.named_modules())
    assert answers(blind.generate("the cat", greedy())) == answers(vlm.generate("the cat", greedy()))
    with pytest.raises(InvalidRequestError, match="limit_mm_per_prompt allows 0"):
        blind.generate(about(SMALL))
    with pytest.raises(ConfigurationError, match="no transformers image processor to take mm_processor_kwargs"):
        LLM(folder, **OPTIONS, mm_processor_kwargs={"max_slice_nums": 2})
