"""Each architecture's config, tensor names and conventions, against transformers and against llama.cpp's answers."""

import json

import gguf
import pytest
import torch
from torch.testing import assert_close

from hotshoe import ModelLoadError
from hotshoe.checkpoint.gguf.blocks import BLOCK_TYPES, to_packed
from hotshoe.checkpoint.packed import reorder_columns
from hotshoe.portable import dequantize
from tests.checkpoint.gguf.record import FILES
from tests.support.gguf_files import (
    FAMILIES,
    PROMPT,
    decoded_twin,
    load,
    next_logprobs,
    tiny_model,
    write_gguf,
    write_raw,
)

LLAMA_CPP = json.loads((FILES / "answers.json").read_text())
QUICK = ("llama", "llama3", "qwen3moe", "gemma2")
FUSED = ("llama", "qwen35", "gemma4", "gemma4moe", "phi2")
DECODERS = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES if name != "bert"]


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_answers_as_transformers_and_llama_cpp_do(tmp_path, family, caplog):
    model = tiny_model(family)
    prompt, logprobs = next_logprobs(load(write_gguf(tmp_path / "model.gguf", family, model, fused=family in FUSED)))
    assert "model.gguf" not in caplog.text
    with torch.no_grad():
        assert_close(logprobs, model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1), atol=2e-4, rtol=0)
    assert prompt == LLAMA_CPP[family]["prompt"]
    if family == "phimoe":  # llama.cpp routes by a plain softmax, and the model does not
        return
    if family == "gpt-oss":  # llama.cpp rounds the ends of YaRN's ramp, and the model does not
        rounded = write_gguf(tmp_path / "rounded.gguf", family, model, metadata={"{}.rope.scaling.yarn_truncate": True})
        _, logprobs = next_logprobs(load(rounded))
    theirs = torch.tensor(LLAMA_CPP[family]["values"])
    ours = logprobs[: len(theirs)]
    assert_close(ours - ours.mean(), theirs - theirs.mean(), atol=0.005, rtol=0)  # its GELU has 16 bits


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("mixtral", "Q4_0"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("gpt-oss", "MXFP4"), ("qwen35moe", "Q5_1")]),
    ],
)
def test_quantised_experts_are_those_that_the_library_decodes(tmp_path, family, kind):
    path = write_gguf(tmp_path / "model.gguf", family, quantise=gguf.GGMLQuantizationType[kind])
    _, expected = next_logprobs(load(decoded_twin([path], tmp_path / "twin.gguf")))
    assert_close(next_logprobs(load(path))[1], expected, atol=1e-4, rtol=0)
    assert_close(next_logprobs(load(path, dtype="auto"))[1], expected, atol=0.15, rtol=0)


@pytest.mark.slow
def test_experts_whose_gate_and_up_are_one_tensor_stay_compressed(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "model.gguf", "gemma4moe", quantise=gguf.GGMLQuantizationType.Q4_0)
    _, expected = next_logprobs(load(decoded_twin([path], tmp_path / "twin.gguf")))
    monkeypatch.setattr("hotshoe.checkpoint.tensors.dequantize", lambda weight: pytest.fail("a tensor was widened"))
    assert_close(next_logprobs(load(path))[1], expected, atol=1e-4, rtol=0)
    assert_close(next_logprobs(load(path, dtype="auto", enforce_eager=False))[1], expected, atol=0.15, rtol=0)


@pytest.mark.slow
def test_qwen3_nexts_first_layout_and_its_layer_for_drafts(tmp_path):
    model = tiny_model("qwen3next")
    reader = gguf.GGUFReader(write_gguf(tmp_path / "model.gguf", "qwen3next", model))
    fields = {key: each.contents() for key, each in reader.fields.items() if not key.startswith(("GGUF.", "general."))}
    fields |= {"qwen3next.block_count": 3, "qwen3next.nextn_predict_layers": 1}
    tensors = {
        each.name: each.data
        for each in reader.tensors
        if not each.name.startswith(("blk.0.attn_qkv", "blk.0.attn_gate"))
    }
    tensors["blk.0.ssm_in.weight"] = model.model.layers[0].linear_attn.in_proj_qkvz.weight.detach().numpy()
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    _, found = next_logprobs(load(write_raw(tmp_path / "first.gguf", "qwen3next", fields, tensors)))
    with torch.no_grad():
        expected = model(torch.tensor([LLAMA_CPP["qwen3next"]["prompt"]])).logits[0, -1].log_softmax(-1)
    assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_heads_are_put_in_order_inside_larger_blocks(kind):
    files = [gguf.GGUFReader(path) for path in FILES.glob("*.gguf")]
    stored = next(each for file in files for each in file.tensors if each.tensor_type.name == kind)
    expected = torch.from_numpy(gguf.quants.dequantize(stored.data, stored.tensor_type))
    weight = to_packed(
        BLOCK_TYPES[stored.tensor_type], expected.shape, lambda rows: stored.data[rows.start : rows.stop]
    )
    order = torch.tensor([2, 0, 3, 1])
    assert torch.equal(dequantize(reorder_columns(weight, order)), expected.unflatten(1, (4, -1))[:, order].flatten(1))


@pytest.mark.parametrize(
    ("family", "metadata", "message"),
    [
        ("qwen35", {"{}.ssm.group_count": 4}, "do not make 6 heads that share 4 keys"),
        ("qwen35", {"{}.ssm.state_size": 2**31}, r"ssm_conv1d\.weight has shape \[320, 4\], but its metadata implies"),
        ("qwen35", {"{}.nextn_predict_layers": 2}, "leaves no other layers"),
        ("gemma4", {"{}.attention.sliding_window_pattern": [True]}, "should have a bool for each layer"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_by_name(tmp_path, family, metadata, message):
    with pytest.raises(ModelLoadError, match=rf"odd\.gguf .*{message}"):
        load(write_gguf(tmp_path / "odd.gguf", family, metadata=metadata))


def test_settings_that_are_not_applied_are_named_and_the_files_defaults_are_kept(tmp_path, caplog):
    metadata = {"{}.attention.scale": 0.5, "{}.vocab_size": 9, "other.note": 1, "tokenizer.ggml.suppress_tokens": [7]}
    llm = load(write_gguf(tmp_path / "odd.gguf", "llama", metadata={**metadata, "general.sampling.top_k": -1}))
    (warning,) = (each for each in caplog.messages if "odd.gguf" in each)
    assert "not applied, and may answer wrongly without them: attention.scale. " in warning
    defaults = llm.get_default_sampling_params()
    assert (defaults.top_k, list(defaults.logit_bias)) == (-1, [7])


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
        ({"prism.hadamard.version": 1}, "weights are rotated"),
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
