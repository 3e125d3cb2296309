"""Checkpoints that people have failed to load, in their real files and with no flags."""

import json

import numpy as np
import pytest
import sentencepiece
from sentence_transformers import SentenceTransformer

from hotshoe import LLM, ModelLoadError, PoolingParams
from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe.checkpoint.config import ModelConfig
from hotshoe.checkpoint.source import ModelSource
from tests.support import checkpoints, families, layouts
from tests.support.reference import assert_matches_reference, greedy

TEXT = "the cat sat on the mat, 한"
TEXTS = [TEXT, "", "a<|endoftext|>", "the cat " * 200]


def assert_continues_like_transformers(folder):
    (result,) = LLM(folder, dtype="float32").generate(TEXT, greedy(prompt_logprobs=1))
    assert_matches_reference(folder, result)
    return result


def test_olmo_2(tmp_path):
    assert_continues_like_transformers(layouts.save_olmo2(tmp_path))


@pytest.mark.parametrize(("tokenizer_appends_eos", "trusted"), [(False, False), (True, False), (False, True)])
def test_gte_qwen2(tmp_path, tokenizer_appends_eos, trusted):
    llm = LLM(layouts.save_gte_qwen2(tmp_path, tokenizer_appends_eos=tokenizer_appends_eos), trust_remote_code=trusted)
    reference = SentenceTransformer(str(tmp_path), device="cpu")
    reference.tokenizer.add_eos_token = True  # what the checkpoint's own tokenizer class does
    for prompt_name in (None, "query"):
        results = llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name=prompt_name))
        ours = [result.outputs.embedding for result in results]
        np.testing.assert_allclose(ours, reference.encode(TEXTS, prompt_name=prompt_name), atol=1e-4, rtol=0)
        assert [result.prompt_token_ids.count(0) for result in results] == [1, 1, 2, 1]
        assert [result.prompt_token_ids[-1] for result in results] == [0] * 4


def test_a_declared_eos_keeps_the_bos_and_never_ends_a_prompt(tmp_path):
    checkpoints.save_llama(tmp_path, tokenizer=checkpoints.sentencepiece_style_tokenizer())
    (prompt,) = LLM(tmp_path).generate("the cat", greedy(1))
    checkpoints.edit_json(tmp_path / "tokenizer_config.json", add_eos_token=True)
    assert LLM(tmp_path).generate("the cat", greedy(1))[0].prompt_token_ids == prompt.prompt_token_ids
    (embedded,) = LLM(tmp_path, runner="pooling").embed("the cat")
    assert embedded.prompt_token_ids == [checkpoints.BOS, *prompt.prompt_token_ids[1:], checkpoints.EOS]


def test_vicuna(tmp_path):
    result = assert_continues_like_transformers(layouts.save_vicuna(tmp_path))
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert result.prompt_token_ids == pieces.encode(TEXT, add_bos=True)
    llm = LLM(tmp_path)
    spelled = greedy(1, allowed_token_ids=[pieces.piece_to_id("▁cat")])
    assert llm.generate("the", spelled)[0].outputs[0].text == " cat"


@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LLaMATokenizer", "bos_token": "<s>"}])
def test_the_first_llamas_start_with_a_bos_that_no_file_mentions(tmp_path, settings):
    path = layouts.save_vicuna(tmp_path) / "tokenizer_config.json"
    layouts.write_json(path, settings) if settings else path.unlink()
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert LLM(tmp_path).generate(TEXT, greedy(1))[0].prompt_token_ids == pieces.encode(TEXT, add_bos=True)


def test_a_sentencepiece_model_that_was_cloned_without_lfs(tmp_path):
    (layouts.save_vicuna(tmp_path) / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelLoadError, match=r"tokenizer\.model is a Git LFS pointer"):
        LLM(tmp_path)


def test_a_model_with_another_familys_tokenizer(tmp_path):
    own = checkpoints.sentencepiece_style_tokenizer()
    own.save_pretrained(families.save(tmp_path, "qwen2", vocab_size=len(own)))
    checkpoints.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    assert LLM(tmp_path).generate(TEXT, greedy(1))[0].prompt_token_ids == own.backend_tokenizer.encode(TEXT).ids


def test_an_embedder_whose_own_code_may_be_bidirectional_is_warned_of(tmp_path, caplog):
    path = layouts.save_gte_qwen2(tmp_path) / "config.json"
    layouts.write_json(path, {key: value for key, value in json.loads(path.read_text()).items() if key != "is_causal"})
    LLM(tmp_path, hf_overrides={"is_causal": False})
    assert "is_causal" not in caplog.text
    LLM(tmp_path)
    assert "(modeling_qwen.Qwen2Model), which is never run" in caplog.text


@pytest.mark.parametrize("prefix", ["model.", ""])
def test_opt(tmp_path, caplog, prefix):
    result = assert_continues_like_transformers(layouts.save_opt(tmp_path, prefix))
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    assert result.prompt_token_ids[:5] == [vocabulary[piece] for piece in ("</s>", "t", "h", "e", "Ġcat")]
    assert not [record for record in caplog.records if record.name.startswith("hotshoe")]


@pytest.mark.parametrize("trusted", [False, True])
def test_the_tokenizer_of_minicpm_v_needs_none_of_its_code(tmp_path, tiny_llama, trusted):
    classes = ["tokenization_qwen2.Qwen2Tokenizer", "tokenization_minicpmv_fast.MiniCPMVTokenizerFast"]
    settings = {"tokenizer_class": "MiniCPMVTokenizerFast", "auto_map": {"AutoTokenizer": classes}}
    layouts.write_qwen_tokenizer(tmp_path, settings)
    (tmp_path / "configuration_minicpm.py").write_text(layouts.EXPLOSIVE)
    own_code = {"AutoConfig": "configuration_minicpm.MiniCPMVConfig"}
    layouts.write_json(tmp_path / "config.json", {"model_type": "minicpmv", "auto_map": own_code})
    tokenizer = LLM(tiny_llama, tokenizer=str(tmp_path), trust_remote_code=trusted).get_tokenizer()
    assert tokenizer.tokenize(" the cat<|endoftext|>") == ["Ġthe", "Ġcat", "<|endoftext|>"]


def test_a_tokenizer_that_needs_its_code_asks_for_trust(tmp_path):
    layouts.save_vicuna(tmp_path)
    (tmp_path / "own.py").write_text(layouts.EXPLOSIVE)
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    checkpoints.edit_json(tmp_path / "tokenizer_config.json", **own)
    with pytest.raises(ModelLoadError, match=r"own\.OwnTokenizer; pass trust_remote_code=True"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("file", "settings", "method"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False, "sym": True}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}, "awq"),
    ],
)
def test_a_quantisers_own_file_stands_in_for_quantization_config(tmp_path, file, settings, method):
    layouts.write_json(families.save(tmp_path, "llama") / file, settings)
    config = ModelConfig(ModelSource(str(tmp_path)), EngineArgs(str(tmp_path)), Plugins())
    assert config.fields["quantization_config"] == {"quant_method": method, **settings}
    assert type(config.weight_format).__name__.lower().startswith(method)
