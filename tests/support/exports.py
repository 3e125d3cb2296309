"""The tiny checkpoints that vendors' own libraries wrote. tests/checkpoint/exports/write.py makes them."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support import checkpoints
from tests.support.reference import greedy

FOLDER = Path(__file__).parents[1] / "checkpoint" / "exports"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))


def copy(name, folder):
    shutil.copytree(FOLDER / name, folder / name, ignore=shutil.ignore_patterns("logits.*"))
    checkpoints.byte_level_tokenizer().save_pretrained(folder / name)
    return folder / name


def assert_answers_as_its_library(llm, name):
    reference = load_file(FOLDER / name / "logits.safetensors")
    expected = reference["logits"].log_softmax(-1)
    size = expected.shape[1]
    (result,) = llm.generate(
        {"prompt_token_ids": reference["ids"].tolist()}, greedy(1, logprobs=size, prompt_logprobs=size)
    )
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    found = torch.tensor([[row[token].logprob for token in range(size)] for row in rows])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
