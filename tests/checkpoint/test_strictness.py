"""A damaged or unfamiliar checkpoint is refused, with the cause as the files name it."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hotshoe import LLM, ModelLoadError
from tests.support import checkpoints
from tests.support.reference import assert_matches_reference, greedy, random_prompts
from tests.support.watching import model_of

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_gpt2", "tiny_bert"])
def test_any_missing_tensor_is_named(request, tmp_path, model):
    original = request.getfixturevalue(model)
    names = [name for name in load_file(original / "model.safetensors") if not name.startswith("pooler.")]
    for name in names:
        shutil.copytree(original, tmp_path, dirs_exist_ok=True)
        checkpoints.edit_tensors(tmp_path, lambda tensors, name=name: tensors.pop(name))
        with pytest.raises(ModelLoadError, match=f"lacks the tensor {re.escape(name)}$"):
            LLM(tmp_path)
    assert len(names) > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({"model.layers.0.self_attn.q_norm.weight": torch.ones(12)}), "no place.*q_norm.weight"),
        (lambda t: t.update({"lm_head.bias": torch.ones(267)}), "no place in the model for the tensor lm_head.bias"),
        (lambda t: t.update({"norm.weight": torch.ones(42)}), "twice"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), rf"{UP} .* \[42, 70\], but its config implies \[70, 42\]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"{UP} .* is torch.int8"),
        (lambda t: t.update({UP: t[UP].to(torch.float8_e4m3fn)}), f"{UP} .* is torch.float8_e4m3fn"),
        (lambda t: t[UP][3, 3].fill_(torch.nan), f"{UP} holds NaN or infinite"),
        (lambda t: t["model.norm.weight"][3].fill_(-torch.inf), "model.norm.weight holds NaN or infinite"),
    ],
)
def test_a_wrong_tensor_is_named(llama_copy, change, message):
    checkpoints.edit_tensors(llama_copy, change)
    with pytest.raises(ModelLoadError, match=message):
        LLM(llama_copy)


def test_a_weight_that_overflows_the_chosen_dtype_is_named(llama_copy):
    checkpoints.edit_tensors(llama_copy, lambda tensors: tensors[UP][0, 0].fill_(1e6))
    with pytest.raises(ModelLoadError, match=f"{UP} holds NaN or infinite values as torch.float16"):
        LLM(llama_copy, dtype="half")


def test_known_extras_are_skipped_and_a_stored_head_beats_the_config(llama_copy, tiny_llama, caplog):
    checkpoints.edit_json(llama_copy / "config.json", tie_word_embeddings=True)
    checkpoints.edit_tensors(
        llama_copy, lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    )
    assert_matches_reference(tiny_llama, LLM(llama_copy, dtype="float32").generate(random_prompts(9), greedy())[0])
    assert "says tie_word_embeddings, but lm_head.weight differs" in caplog.text


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_stored_tied_head_is_neither_loaded_nor_counted_twice(tmp_path, caplog, keeps_embedding):
    def add_head(tensors):
        take = tensors.get if keeps_embedding else tensors.pop
        tensors["lm_head.weight"] = take("model.embed_tokens.weight").clone()

    plain = checkpoints.save_llama(tmp_path / "plain", tie_word_embeddings=True)
    checkpoints.edit_tensors(shutil.copytree(plain, tmp_path / "head"), add_head)
    llm = LLM(tmp_path / "head", dtype="float32")
    assert model_of(llm).lm_head.weight is model_of(llm).embed_tokens.weight
    assert llm._factory.runtime.plan.weights == sum(t.nbytes for t in load_file(plain / "model.safetensors").values())
    assert_matches_reference(plain, llm.generate(random_prompts(9), greedy())[0])
    assert "differs" not in caplog.text


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors is truncated or damaged"),
        ("model.safetensors", lambda data: b"", "model.safetensors is truncated or damaged"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:50], "config.json of .* cannot be read"),
        ("config.json", lambda data: b"[]", "should hold a JSON dict"),
        ("tokenizer.json", None, "has no tokenizer files"),
        ("tokenizer.json", lambda data: data[:50], "the tokenizer of .* cannot be loaded"),
        ("tokenizer.json", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "json is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(llama_copy, file, change, message):
    path = llama_copy / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ModelLoadError, match=message):
        LLM(llama_copy)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM, which no plugin implements.*LlamaForCausalLM"),
        ({"architectures": None}, "names no architecture"),
        ({"num_hidden_layers": 1}, "no place in the model for the tensors model.layers.1.* and 5 more"),
        ({"num_hidden_layers": 3}, "lacks the tensors model.layers.2"),
        ({"num_key_value_heads": 4}, "cannot share 4"),
        ({"num_attention_heads": "many"}, "config.json"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"is_causal": False}, "bidirectional, so it cannot generate"),
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 1.0}}, "'novel' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantised \(hqq\)"),
        ({"quantization_config": "fp8"}, "should be a JSON dict, not 'fp8'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_explained(llama_copy, fields, message):
    checkpoints.edit_json(llama_copy / "config.json", **fields)
    with pytest.raises(ModelLoadError, match=message):
        LLM(llama_copy)


def test_a_path_that_is_no_model_folder(llama_copy):
    with pytest.raises(ModelLoadError, match="there is no folder"):
        LLM(llama_copy / "absent")
    with pytest.raises(ModelLoadError, match="is a file; give the folder"):
        LLM(llama_copy / "model.safetensors")


def test_the_tokenizer_can_come_from_elsewhere(llama_copy, tiny_gpt2):
    (llama_copy / "tokenizer.json").unlink()
    assert LLM(llama_copy, tokenizer=tiny_gpt2).generate(" the", greedy())[0].prompt_token_ids == [261]


def test_a_checkpoints_own_code_is_not_run(llama_copy):
    (llama_copy / "custom.py").write_text(f"open({str(llama_copy / 'ran')!r}, 'w')")
    checkpoints.edit_json(llama_copy / "config.json", auto_map={"AutoConfig": "custom.Config"})
    checkpoints.edit_json(llama_copy / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Own", None]})
    LLM(llama_copy)
    assert not (llama_copy / "ran").exists()
