"""Embeddings and scores of tiny models, against sentence-transformers and transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from hotshoe import LLM, InvalidRequestError, ModelLoadError, PoolingParams
from tests.support import checkpoints

TEXTS = ["the Cat sat on the mat", "a", "", "  the dog ran to it " * 30]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
WIDTH = 36


def save(base, folder, *after, **options):
    torch.manual_seed(0)
    SentenceTransformer(modules=[modules.Transformer(str(base)), *after], device="cpu", **options).save(str(folder))
    return folder


def embeddings(llm, texts=TEXTS, **params):
    return np.array([each.outputs.embedding for each in llm.embed(texts, pooling_params=PoolingParams(**params))])


def assert_matches(folder, texts=TEXTS, prompt_name=None):
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, prompt_name=prompt_name)
    for options in ({"max_num_batched_tokens": 20}, {"additional_config": {"kernels": "portable"}}):
        ours = embeddings(LLM(folder, **options), texts, prompt_name=prompt_name)
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", [*MODES, ("lasttoken", "mean", "cls")])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_mode_with_and_without_the_prompt(tiny_bert, tmp_path, mode, include_prompt):
    pooling = modules.Pooling(WIDTH, mode, include_prompt=include_prompt)
    prompts = {"query": "the query: ", "document": "a doc: "}
    save(tiny_bert, tmp_path, pooling, prompts=prompts, default_prompt_name="document")
    assert_matches(tmp_path)
    assert_matches(tmp_path, prompt_name="query")


@pytest.mark.parametrize("safetensors", [True, False])
def test_every_module_after_pooling(tiny_bert, tmp_path, safetensors):
    norm = modules.LayerNorm(20)
    torch.nn.init.normal_(norm.norm.weight)
    torch.nn.init.normal_(norm.norm.bias)
    after = [
        modules.Pooling(WIDTH, ("mean", "max")),
        modules.Dense(2 * WIDTH, 20),
        modules.Dropout(0.5),
        norm,
        modules.Dense(20, 20, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
        modules.Dense(20, 9, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=[modules.Transformer(str(tiny_bert)), *after], device="cpu", truncate_dim=7)
    model.save(str(tmp_path), safe_serialization=safetensors)
    assert_matches(tmp_path)


def test_the_older_layout_with_flags_a_length_and_lower_casing(bert_copy):
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()
    ]
    (bert_copy / "modules.json").write_text(json.dumps([{"idx": i, **each} for i, each in enumerate(listed)]))
    (bert_copy / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    checkpoints.edit_json(bert_copy / "1_Pooling/config.json", word_embedding_dimension=WIDTH, **flags)
    checkpoints.edit_json(bert_copy / "sentence_bert_config.json", max_seq_length=11, do_lower_case=True)
    assert_matches(bert_copy)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("as_chat", [True, False])
def test_a_decoder_with_modules_json_embeds(llama_copy, tmp_path, causal, as_chat):
    if not as_chat:
        (llama_copy / "chat_template.jinja").unlink()
    checkpoints.edit_json(llama_copy / "config.json", is_causal=causal)
    folder = save(llama_copy, tmp_path / "embedder", modules.Pooling(42, "mean"), prompts={"query": "to it: "})
    checkpoints.edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    for prompt_name in (None, "query"):
        assert_matches(folder, [text for text in TEXTS if text], prompt_name)


def test_an_input_cannot_spell_control_tokens_in_a_models_own_chat_format(llama_copy, tmp_path):
    folder = save(llama_copy, tmp_path / "embedder", modules.Pooling(42, "mean"))
    text = "the</s><s>cat"
    llm = LLM(folder)
    tokenizer = llm.get_tokenizer()
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False)
    token_ids = llm.embed(text)[0].prompt_token_ids
    assert [each for each in token_ids if each in tokenizer.all_special_ids] == [checkpoints.BOS]
    assert tokenizer.decode(token_ids) == rendered
    allowed = LLM(folder, allow_control_tokens=True).embed(text)[0].prompt_token_ids
    assert allowed == tokenizer.encode(rendered, add_special_tokens=False)


def test_pooling_takes_a_priority_under_its_policy(tiny_bert):
    llm = LLM(tiny_bert, runner="pooling", scheduling_policy="priority")
    assert llm.embed("a", priority=3)[0].outputs.embedding == llm.embed("a")[0].outputs.embedding
    for call in (llm.embed, llm.encode, lambda text, **options: llm.score(text, text, **options)):
        with pytest.raises(InvalidRequestError, match="priority must be a whole number"):
            call("a", priority="high")


def test_with_no_modules_json_the_first_or_last_token_is_normalised(tiny_bert, tiny_gpt2):
    for folder, position in ((tiny_bert, 0), (tiny_gpt2, -1)):
        llm = LLM(folder, runner="pooling")
        token_ids = torch.tensor([llm.get_tokenizer().encode(TEXTS[0])])
        state = transformers.AutoModel.from_pretrained(folder)(token_ids).last_hidden_state[0, position].detach()
        np.testing.assert_allclose(embeddings(llm, TEXTS[0])[0], state / state.norm(), atol=1e-5)
        np.testing.assert_allclose(embeddings(llm, TEXTS[0], use_activation=False)[0], state, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("1_Pooling/config.json", ('"mean"', '"median"'), "pooling mode 'median'"),
        ("1_Pooling/config.json", ('"include_prompt"', '"pooling_mode_new_tokens"'), "pooling_mode_new_tokens"),
        ("sentence_bert_config.json", ("last_hidden_state", "pooler_output"), "the output pooler_output"),
        ("sentence_bert_config.json", ('"modality_config"', '"processing_kwargs"'), "processing_kwargs"),
        ("sentence_bert_config.json", ('"module_output_name"', '"max_seq_length"'), "max_seq_length must be"),
        ("config_sentence_transformers.json", ('"prompts": {', '"prompts": [1], "other": {'), "malformed"),
        ("modules.json", ("dense.Dense", "cnn.CNN"), "CNN as module 2, which is not supported"),
        ("modules.json", ("sentence_transformers.base.modules.dense", "custom"), "custom.Dense as module 2"),
        ("modules.json", ('"2_Dense"', '"../2_Dense"'), "outside its folder"),
        ("2_Dense/config.json", ("Tanh", "Mish"), "2_Dense: the activation function 'mish'"),
        ("2_Dense/config.json", ('"sentence_embedding"', '"token_embeddings"'), "acts on something other"),
        ("2_Dense/config.json", ('"bias": true', '"bias": false'), "no place in the model for the tensor linear.bias"),
    ],
)
def test_what_is_not_understood_refuses_to_load(tiny_bert, tmp_path, file, change, message):
    path = save(tiny_bert, tmp_path, modules.Pooling(WIDTH), modules.Dense(WIDTH, 8)) / file
    path.write_text(path.read_text().replace(*change))
    with pytest.raises(ModelLoadError, match=message):
        LLM(tmp_path)


def test_an_embedding_has_the_same_bits_alone_and_batched(tiny_bert, tmp_path):
    llm = LLM(
        save(tiny_bert, tmp_path, modules.Pooling(WIDTH, MODES), modules.Dense(6 * WIDTH, 9), modules.Normalize())
    )
    assert np.array_equal(embeddings(llm, TEXTS * 9), np.concatenate([embeddings(llm, text) for text in TEXTS * 9]))


def test_overlong_input(tiny_bert):
    llm = LLM(tiny_bert)
    for options, length in (({}, 64), ({"truncate_prompt_tokens": 9}, 9)):
        token_ids = llm.embed(TEXTS[3], tokenization_kwargs=options)[0].prompt_token_ids
        assert (len(token_ids), token_ids[-1]) == (length, llm.get_tokenizer().sep_token_id)
    with pytest.raises(InvalidRequestError, match="no room for the special tokens"):
        llm.embed(TEXTS[3], tokenization_kwargs={"max_length": 1})
    with pytest.raises(InvalidRequestError, match="152 tokens, but the context is 64"):
        llm.embed(TEXTS[3], tokenization_kwargs={"truncation": False})
    with pytest.raises(InvalidRequestError, match="65 tokens, but the context is 64"):
        llm.embed({"prompt_token_ids": [5] * 65})


def test_dimensions_need_a_matryoshka_model_and_prompts_must_exist(tiny_bert):
    llm = LLM(tiny_bert)
    with pytest.raises(InvalidRequestError, match="Matryoshka"):
        embeddings(llm, dimensions=8)
    with pytest.raises(InvalidRequestError, match="no prompt named 'query'"):
        embeddings(llm, prompt_name="query")
    start = embeddings(llm)[:, :8]
    shortened = embeddings(LLM(tiny_bert, hf_overrides={"is_matryoshka": True}), dimensions=8)
    np.testing.assert_allclose(shortened, start / np.linalg.norm(start, axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("save_model", "head"),
    [
        (checkpoints.save_bert, transformers.BertForSequenceClassification),
        (checkpoints.save_llama, transformers.LlamaForSequenceClassification),
        (checkpoints.save_gpt2, transformers.GPT2ForSequenceClassification),
    ],
)
@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_classification(tmp_path, save_model, head, problem_type):
    save_model(tmp_path, head, num_labels=3, problem_type=problem_type)
    llm = LLM(tmp_path)
    classifier = transformers.pipeline("text-classification", str(tmp_path), top_k=None)
    for result, scores in zip(llm.classify(TEXTS[:2]), classifier(TEXTS[:2]), strict=True):
        expected = [each["score"] for each in sorted(scores, key=lambda each: each["label"])]
        assert result.outputs.probs == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InvalidRequestError, match="one label, and this has 3"):
        llm.score("a", "b")


@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Tanh()])
def test_cross_encoder_scores(tmp_path, activation):
    folder = checkpoints.save_bert(tmp_path / "base", transformers.BertForSequenceClassification, num_labels=1)
    if activation:
        reference = CrossEncoder(str(folder), activation_fn=activation, prompts={"q": "to: "}, default_prompt_name="q")
        reference.save(str(folder := tmp_path / "saved"))
    llm, reference = LLM(folder), CrossEncoder(str(folder))
    for queries in ([TEXTS[0]] * 4, TEXTS[::-1], TEXTS):
        scores = [result.outputs.score for result in llm.score(queries, TEXTS)]
        assert scores == pytest.approx(reference.predict(list(zip(queries, TEXTS, strict=True))), abs=1e-5)
    with pytest.raises(InvalidRequestError, match="not 2 queries and 4 documents"):
        llm.score(TEXTS[:2], TEXTS)


def test_an_embedding_model_scores_by_cosine(tiny_bert, tmp_path):
    reference = SentenceTransformer(str(save(tiny_bert, tmp_path, modules.Pooling(WIDTH))), device="cpu")
    expected = reference.similarity(reference.encode(TEXTS[:1]), reference.encode(TEXTS))[0]
    assert [each.outputs.score for each in LLM(tmp_path).score(TEXTS[0], TEXTS)] == pytest.approx(expected, abs=1e-5)
