"""Tokenizers made from a file's vocabulary, against llama.cpp's and against those that the files are made from."""

import base64
import json

import pytest
import tokenizers
import transformers
from gguf import TokenType

from hotshoe import InvalidRequestError, ModelLoadError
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


def built(values):
    files = vocabulary.tokenizer_files(Metadata({"general.architecture": "any", **values}))
    return tokenizers.Tokenizer.from_str(json.dumps(files["tokenizer.json"]))


def as_the_converter_writes(original, kind, pre):
    rules = json.loads(original.backend_tokenizer.to_str())
    tokens = list(map(original.backend_tokenizer.id_to_token, range(len(original))))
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
    values = as_the_converter_writes(original, kind, pre)
    if kind == "bert":  # a file need not name the usual ids
        values = {key: value for key, value in values.items() if not key.endswith("_token_id")}
    tokenizer = built(values)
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
    tokenizer = built(values | {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False})
    for text in ["abc ab\n\n\na<eos> abc", *TEXTS]:
        ids = tokenizer.encode(text).ids
        assert ids == [original.bos_token_id, *original.encode(text, add_special_tokens=False)]
        assert tokenizer.decode(ids[1:], skip_special_tokens=False) == text


def test_a_file_may_say_that_only_its_first_word_gets_a_space():
    pieces = ["<unk>", "<s>", "</s>", *"▁ab", "▁a"]
    original = transformers.LlamaTokenizer({piece: index for index, piece in enumerate(pieces)}, [("▁", "a")])
    values = {"model": "llama", "tokens": pieces, "token_type": [2, 3, 3, 1, 1, 1, 1]}
    values = {f"tokenizer.ggml.{key}": each for key, each in {**values, "metaspace.prepend_scheme": "first"}.items()}
    for text in ("a b", "a</s>a", "</s> a"):
        assert built(values).encode(text).ids == [1, *original.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize(
    ("name", "words"),
    [("pixtral", ["camel", "Case", *"12345"]), ("tekken-num3", ["camel", "Case", "12", "345"])],
)
def test_mistrals_later_patterns(name, words):
    values = {"model": "gpt2", "pre": name, "tokens": ["a"], "merges": []}
    splitter = built({f"tokenizer.ggml.{key}": each for key, each in values.items()}).pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("camelCase12345")] == words


def test_an_end_of_turn_that_a_file_calls_an_ordinary_token_is_special():
    values = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "<|im_end|>"], "token_type": [2, 3, 3, 1]}
    tokenizer = built({f"tokenizer.ggml.{key}": each for key, each in values.items()})
    assert (tokenizer.encode("<|im_end|>").ids, tokenizer.decode([3])) == ([1, 3], "")


def test_the_name_of_a_template_is_not_taken_for_a_template(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "llama", metadata={"tokenizer.chat_template": "mistral-v7-tekken"})
    with pytest.raises(InvalidRequestError, match="has no chat template"):
        tokenizer_of(path).render_chat([{"role": "user", "content": "hi"}], None, {})


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return load(write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", "llama"))


def test_a_chat_takes_the_files_template_and_ends_at_any_end_of_turn(llm):
    (result,) = llm.chat([{"role": "user", "content": "hi"}], greedy(5, ignore_eos=False, logit_bias={3: 100}))
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == "<s> user: hi\nassistant:"
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([3], "stop")


def test_a_grammar_reads_the_files_vocabulary(llm):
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
