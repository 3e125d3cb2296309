"""Each architecture's config, tensor names and conventions, against transformers and against llama.cpp's answers."""

import json

import gguf
import pytest
import torch
from torch.testing import assert_close

from hotshoe import ModelLoadError
from tests.checkpoint.gguf.record import FILES
from tests.support.gguf_files import FAMILIES, PROMPT, decoded_twin, load, next_logprobs, tiny_model, write_gguf

LLAMA_CPP = json.loads((FILES / "answers.json").read_text())
QUICK = ("llama", "llama3", "qwen3moe", "gemma2")
DECODERS = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES if name != "bert"]


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_answers_as_transformers_and_llama_cpp_do(tmp_path, family):
    model = tiny_model(family)
    prompt, logprobs = next_logprobs(load(write_gguf(tmp_path / "model.gguf", family, model)))
    with torch.no_grad():
        assert_close(logprobs, model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1), atol=2e-4, rtol=0)
    assert prompt == LLAMA_CPP[family]["prompt"]
    if family == "phimoe":  # llama.cpp routes by a plain softmax, and the model does not
        return
    if family == "gpt-oss":  # llama.cpp rounds the ends of YaRN's ramp, and the model does not
        rope = {**model.config.rope_parameters, "truncate": True}
        _, logprobs = next_logprobs(load(tmp_path / "model.gguf", hf_overrides={"rope_parameters": rope}))
    theirs = torch.tensor(LLAMA_CPP[family]["values"])
    ours = logprobs[: len(theirs)]
    assert_close(ours - ours.mean(), theirs - theirs.mean(), atol=0.005, rtol=0)  # its GELU has 16 bits


@pytest.mark.parametrize(
    ("family", "kind"), [("mixtral", "Q4_0"), pytest.param("gpt-oss", "MXFP4", marks=pytest.mark.slow)]
)
def test_quantised_experts_are_those_that_the_library_decodes(tmp_path, family, kind):
    path = write_gguf(tmp_path / "model.gguf", family, quantise=gguf.GGMLQuantizationType[kind])
    _, expected = next_logprobs(load(decoded_twin([path], tmp_path / "twin.gguf")))
    assert_close(next_logprobs(load(path))[1], expected, atol=1e-4, rtol=0)
    assert_close(next_logprobs(load(path, dtype="auto"))[1], expected, atol=0.15, rtol=0)


def test_an_embedder_pools_as_its_file_says(tmp_path):
    model = tiny_model("bert")
    llm = load(write_gguf(tmp_path / "mean.gguf", "bert", model))
    (result,) = llm.embed(PROMPT)
    assert result.prompt_token_ids == LLAMA_CPP["bert"]["prompt"]
    with torch.no_grad():
        hidden = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0]
    ours, theirs = torch.tensor(result.outputs.embedding), torch.tensor(LLAMA_CPP["bert"]["values"])
    assert_close(ours, torch.nn.functional.normalize(hidden.mean(0), dim=0), atol=1e-5, rtol=0)
    assert_close(ours[: len(theirs)], theirs, atol=1e-3, rtol=0)

    (first,) = load(write_gguf(tmp_path / "cls.gguf", "bert", model, metadata={"{}.pooling_type": 2})).embed(PROMPT)
    assert_close(torch.tensor(first.outputs.embedding), torch.nn.functional.normalize(hidden[0], dim=0))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, "the architecture 'rwkv7' are not supported; these are: llama, "),
        ({"general.type": "adapter"}, "holds 'adapter', and not a model"),
        ({"{}.rope.scaling.type": "spiral"}, "RoPE scaling 'spiral'"),
        ({"{}.rope.scaling.attn_factor": 2.0}, "has an attn_factor"),
        ({"{}.rope.dimension_count": 8}, "rotates 8 of a head's 16 features"),
        ({"{}.pooling_type": 4}, "rerankers in GGUF files are not supported"),
        ({"{}.context_length": None}, r"lacks llama\.context_length"),
        ({"{}.block_count": "two"}, r"llama\.block_count should be a valid int"),
        ({"{}.block_count": 2**31}, "block_count is 2147483648, which is more than its tensors allow"),
        ({"{}.attention.key_length": 2**31, "{}.rope.dimension_count": None}, "not those of its tensors"),
        ({"{}.block_count": 3}, r"lacks the tensors model\.layers\.2\."),
        ({"{}.block_count": 1}, r"has no place in the model for the tensors model\.layers\.1\."),
        ({"{}.feed_forward_length": 64}, r"gate_proj\.weight of .* has shape \[96, 64\], but its config implies"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, metadata, message):
    with pytest.raises(ModelLoadError, match=message) as refusal:
        load(write_gguf(tmp_path / "odd.gguf", "llama", metadata=metadata))
    assert "odd.gguf" in str(refusal.value)
