"""Decoders that have no file of their own run by transformers' code, or are refused by name."""

import shutil

import pytest
import torch
from transformers.models.gemma2 import modeling_gemma2

from hotshoe import LLM, ModelLoadError
from tests.support import checkpoints, families

SIZES = dict(hidden_size=48, intermediate_size=72, num_attention_heads=4, num_key_value_heads=2)
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("gemma"), "gemma2")


@pytest.mark.parametrize("name", families.FALLBACKS)
def test_it_generates_and_embeds_like_transformers(tmp_path, caplog, name):
    families.assert_generates_like_transformers(families.load(families.save(tmp_path, name)), tmp_path)
    embedder = families.load(tmp_path, runner="pooling", pooler_config=families.RAW_MEAN)
    families.assert_embeds_like_transformers(embedder, tmp_path)
    assert not [record for record in caplog.records if record.name.startswith("hotshoe")]


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("apertus", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
        ("cohere", {"logit_scale": 0.5}),
        ("gemma3_text", {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
        ("phi", {"tie_word_embeddings": True}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
        ("phi3", {"sliding_window": 9}),
    ],
)
def test_scalar_weights_scaled_logits_tied_heads_with_a_bias_windows_and_rope(tmp_path, model_type, fields):
    families.save_as(tmp_path, model_type, **SIZES, **fields)
    families.assert_generates_like_transformers(families.load(tmp_path), tmp_path)


def test_it_can_be_asked_for_by_name(tiny_llama):
    llm = families.load(tiny_llama, hf_overrides={"architectures": ["TransformersForCausalLM"]})
    families.assert_generates_like_transformers(llm, tiny_llama)


def test_the_loader_is_as_strict_as_ever(tmp_path):
    def change(tensors):
        tensors["gpt_neox.layers.0.attention.masked_bias"] = torch.tensor(-1e9)  # as in Pythia's files
        tensors["gpt_neox.layers.1.stray.weight"] = tensors.pop("gpt_neox.layers.1.input_layernorm.weight")
        del tensors["embed_out.weight"]

    checkpoints.edit_tensors(families.save(tmp_path, "gpt-neox"), change)
    lacks = "lacks the tensors gpt_neox.layers.1.input_layernorm.weight, embed_out.weight"
    with pytest.raises(ModelLoadError, match=f"{lacks}, and has no place .* tensor gpt_neox.layers.1.stray.weight$"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "model_type", "reason"),
    [
        ("BloomForCausalLM", "bloom", "does not let its attention be replaced"),
        ("MptForCausalLM", "mpt", "does not let its attention be replaced"),
        ("RwkvForCausalLM", "rwkv", "does not let its attention be replaced"),
        ("Gemma2ForQuestionAnswering", "gemma2", "not one that generates text"),
        ("ViTModel", "vit", "not a model that generates text"),
        ("WhisperForConditionalGeneration", "whisper", "an encoder-decoder"),
        ("AcmeForCausalLM", "acme", "does not know its model_type, .* own model code is never run"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tmp_path, architecture, model_type, reason):
    checkpoints.byte_level_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('a checkpoint ran its code')")
    own_code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    fields = {"architectures": [architecture], "model_type": model_type, "auto_map": own_code}
    checkpoints.edit_json(tmp_path / "config.json", **fields, num_hidden_layers=2)
    with pytest.raises(ModelLoadError, match=f"is a {architecture}, .*{reason}"):
        LLM(tmp_path, trust_remote_code=True)


def skip_attention(forward):
    return lambda self, hidden_states, **kw: (
        forward(self, hidden_states, **kw) if self.layer_idx else (hidden_states, None)
    )


def add_sinks(forward):
    return lambda self, **kw: forward(self, **kw, s_aux=torch.zeros(4))


def add_to_the_mask(forward):
    return lambda self, attention_mask, **kw: forward(self, attention_mask=attention_mask + 1, **kw)


def recur(forward):
    return lambda self, x: forward(self, x + 0.1 * x.roll(1, dims=1))


def count_rows(forward):
    return lambda self, x, positions: forward(self, x, torch.arange(x.shape[1])[None])


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("Attention", skip_attention, "only 1 of its 2 layers"),
        ("Attention", add_sinks, "its attention has sinks"),
        ("Attention", add_to_the_mask, "an attention mask of its own"),
        ("MLP", recur, "outside attention"),
        ("RotaryEmbedding", count_rows, "outside attention"),
    ],
)
def test_a_model_that_only_claims_to_be_compatible_is_found_out(gemma, monkeypatch, part, change, reason):
    module = getattr(modeling_gemma2, f"Gemma2{part}")
    monkeypatch.setattr(module, "forward", change(module.forward))
    with pytest.raises(ModelLoadError, match=f"Gemma2ForCausalLM.*{reason}"):
        LLM(gemma)


@pytest.mark.parametrize("name", ["gemma2", "gpt-neox"])
def test_it_reads_quantised_weights(tmp_path, name):
    """Each row as fp8 with a scale, against transformers on the float twin."""
    twin = families.save(tmp_path / "twin", name)
    quantised, narrow = shutil.copytree(twin, tmp_path / "fp8"), {}

    def round_to_fp8(tensors):
        for key in [key for key, tensor in tensors.items() if ".layers." in key and tensor.ndim == 2]:
            scale = tensors[key].abs().amax(1, keepdim=True) / 448
            narrow.update({key: (tensors[key] / scale).to(torch.float8_e4m3fn), f"{key}_scale": scale})
            tensors[key] = narrow[key].float() * scale

    checkpoints.edit_tensors(twin, round_to_fp8)
    checkpoints.edit_tensors(quantised, lambda tensors: tensors.update(narrow))
    checkpoints.edit_json(quantised / "config.json", quantization_config={"quant_method": "fbgemm_fp8"})
    families.assert_generates_like_transformers(families.load(quantised), twin)
