"""Tokenizers made from a file's vocabulary, against llama.cpp's and against those that the files are made from."""

import base64
import json

import pytest
import tokenizers
import transformers
from gguf import TokenType

from hotshoe import ModelLoadError
from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe.checkpoint.gguf import vocabulary
from hotshoe.checkpoint.gguf.header import Metadata
from hotshoe.engine.startup.model_files import ModelFiles
from tests.checkpoint.gguf.record import FILES
from tests.support.gguf_files import load, write_gguf
from tests.support.reference import greedy

TEXTS = [
    "Hello, World! It's 12345 o'clock; THEY'LL camelCase/paths\n\n  indented\tcode()\r\n",
    "  naïve café, 東京 and Привет 🐈‍⬛ …  ",
    "",
]


def tokenizer_of(path, **options):
    return ModelFiles(EngineArgs(path, **options), Plugins()).tokenizer()


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_texts_get_llama_cpps_tokens(tmp_path, family):
    tokenizer = tokenizer_of(write_gguf(tmp_path / "model.gguf", family))
    for text, expected in json.loads((FILES / "answers.json").read_text())[family]["texts"].items():
        assert tokenizer.encode(text, add_special_tokens=True).token_ids == expected, text
    if family == "llama":
        assert tokenizer.decode(tokenizer.encode(TEXTS[1], add_special_tokens=False).token_ids) == TEXTS[1]


def as_the_converter_writes(original, kind, pre):
    rules = json.loads(original.backend_tokenizer.to_str())
    tokens = original.convert_ids_to_tokens(range(len(original)))
    types = [TokenType.NORMAL] * len(tokens)
    for index, token in original.added_tokens_decoder.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    values = {"model": kind, "pre": pre, "tokens": tokens, "token_type": list(map(int, types))}
    roles = {"bos": "bos", "eos": "eos", "unknown": "unk", "seperator": "sep"}
    values |= {f"{theirs}_token_id": getattr(original, f"{ours}_token_id") for theirs, ours in roles.items()}
    if kind in ("gpt2", "gemma4"):
        values["merges"] = [" ".join(pair) for pair in rules["model"]["merges"]]
    elif kind == "bert":
        values["bos_token_id"] = original.cls_token_id
        values["tokens"] = [
            token if kind == TokenType.CONTROL else token[2:] if token.startswith("##") else f"▁{token}"
            for token, kind in zip(tokens, types, strict=True)
        ]
    else:
        normalizer = rules["normalizer"].get("normalizers", [rules["normalizer"]])[0]
        values["precompiled_charsmap"] = list(base64.b64decode(normalizer["precompiled_charsmap"]))
        values["scores"] = [score for _, score in rules["model"]["vocab"]]
        values |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2", "smollm"),
        ("openai-community/gpt2", "gpt2", "gpt-2"),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert", "bert-bge"),
        ("FacebookAI/xlm-roberta-base", "t5", "default"),
    ],
)
def test_a_real_vocabulary_gives_the_originals_tokens(name, kind, pre):
    original = transformers.AutoTokenizer.from_pretrained(name)
    metadata = Metadata({"general.architecture": "any", **as_the_converter_writes(original, kind, pre)})
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.tokenizer_files(metadata)["tokenizer.json"]))
    for text in [*TEXTS, f"one{original.all_special_tokens[0]}two"]:
        assert tokenizer.encode(text).ids == original.encode(text), text


@pytest.mark.parametrize("name", ["llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_text_is_split_by_the_patterns_that_transformers_knows(name):
    theirs = pytest.importorskip("transformers.integrations.gguf.gguf_tokenizer_mapping").GGUF_PRE_TOKENIZER_SPLITS
    assert vocabulary._SPLITS[name] == (theirs[name],)


def test_gemma_4s_merges_are_taken_in_their_order():
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁\nabc", "ab", "bc", "▁a", "\n\n"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("b", "c"), ("▁", "a"), ("a", "b"), ("\n", "\n")]
    original = transformers.GemmaTokenizer({piece: index for index, piece in enumerate(pieces)}, merges)
    values = as_the_converter_writes(original, "gemma4", "default")
    values |= {"tokenizer.ggml.add_space_prefix": False, "general.architecture": "gemma4"}
    tokenizer = tokenizers.Tokenizer.from_str(
        json.dumps(vocabulary.tokenizer_files(Metadata(values))["tokenizer.json"])
    )
    for text in ["abc ab\n\n\na<eos> abc", *TEXTS]:
        ids = tokenizer.encode(text).ids
        assert ids == [original.bos_token_id, *original.encode(text, add_special_tokens=False)]
        assert tokenizer.decode(ids[1:], skip_special_tokens=False) == text


def test_a_chat_takes_the_files_template_and_ends_at_any_end_of_turn(tmp_path):
    llm = load(write_gguf(tmp_path / "model.gguf", "llama"))
    (result,) = llm.chat([{"role": "user", "content": "hi"}], greedy(5, ignore_eos=False, logit_bias={3: 100}))
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == "<s> user: hi\nassistant:"
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([3], "stop")


def test_a_grammar_reads_the_files_vocabulary(tmp_path):
    llm = load(write_gguf(tmp_path / "model.gguf", "llama"))
    params = greedy(30, ignore_eos=False, structured_outputs={"choice": ["the café 🐈"]})
    assert llm.generate("a", params)[0].outputs[0].text == "the café 🐈"


def test_the_end_of_gpt_osss_reasoning_does_not_end_its_reply():
    def end_ids(*tokens):
        return vocabulary.end_ids(Metadata({"general.architecture": "any", "tokenizer.ggml.tokens": list(tokens)}))

    assert end_ids("a", "<|end|>") == [1]
    assert end_ids("a", "<|end|>", "<|return|>", "<|call|>") == [2, 3]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.model": "none"}, "has no vocabulary"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel' are not known"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_asks_for_another_tokenizer(tmp_path, tiny_llama, metadata, message):
    path = write_gguf(tmp_path / "model.gguf", "llama", metadata=metadata)
    with pytest.raises(ModelLoadError, match=f"{message}; name the model that it was made from with tokenizer="):
        load(path)
    (result,) = load(path, tokenizer=tiny_llama).generate("the cat", greedy(1))
    assert result.prompt_token_ids == transformers.AutoTokenizer.from_pretrained(tiny_llama).encode("the cat")
