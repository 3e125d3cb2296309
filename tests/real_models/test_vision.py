"""SmolVLM, with an image, against transformers."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from hotshoe import LLM
from tests.support.reference import greedy
from tests.support.vision import ask

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the circle?"


@torch.no_grad()
def test_smolvlm_sees_a_red_circle():
    image = Image.new("RGB", (160, 120), "white")
    ImageDraw.Draw(image).ellipse((40, 20, 120, 100), fill="red")
    with LLM(SMOLVLM, dtype="float32", max_model_len=256, mm_processor_kwargs={"do_image_splitting": False}) as llm:
        (result,) = llm.chat(ask(image, QUESTION), greedy(6, logprobs=5, ignore_eos=False))
    sample = result.outputs[0]
    assert "red" in sample.text.lower()

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    token_ids = torch.tensor([result.prompt_token_ids + sample.token_ids[:-1]])
    logits = model(input_ids=token_ids, pixel_values=inputs["pixel_values"]).logits[0, -len(sample.token_ids) :]
    for row, expected in zip(sample.logprobs, logits.log_softmax(-1), strict=True):
        assert [entry.logprob for entry in row.values()] == pytest.approx(expected[list(row)].tolist(), abs=1e-3)
