"""A GGUF file's vocabulary, as the files of a `tokenizers` tokenizer."""

import base64
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from hotshoe.checkpoint.gguf.header import Metadata

Json = dict[str, Any]

_ADVICE = "name the model that it was made from with tokenizer="
_SPACE = "▁"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    word = letters if letters == r"\p{L}" else f"[{letters}]"
    return rf"{_CONTRACTIONS}|{_LEAD}{word}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe")
_TEKKEN_NAMES = ("tekken", "pixtral", "tekken-num3")
_QWEN2_NAMES = ("qwen2", "deepseek-r1-qwen")
# A file only names the patterns by which text is split before bytes are merged.
_SPLITS = {
    **dict.fromkeys(("gpt-2", "phi-2", "jina-v2-es", "jina-v2-de", "jina-v2-code", "roberta-bpe"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*_LLAMA3_NAMES, "dbrx", "smaug-bpe"), (_by_words(r"\p{N}{1,3}"),)),
    **dict.fromkeys(_QWEN2_NAMES, (_by_words(r"\p{N}"),)),
    "qwen35": (_by_words(r"\p{N}", r"\p{L}\p{M}"),),
    **dict.fromkeys(("tekken", "pixtral"), (_by_case(r"\p{N}"),)),
    "tekken-num3": (_by_case(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"),),  # in threes, from the right
    "gpt-4o": (_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),),
}
# A file has room for few end tokens, so llama.cpp also knows these by their text.
_END_TOKENS = {
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
}
_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",  # as the format spells it
    "cls_token": "cls",
    "mask_token": "mask",
}
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def end_ids(metadata: Metadata) -> list[int]:
    """Return the tokens that end a reply."""
    stated = [metadata.get(f"tokenizer.ggml.{role}_token_id", int) for role in ("eos", "eot", "eom")]
    tokens = metadata.get("tokenizer.ggml.tokens", list, [])
    named = {token: index for index, token in enumerate(tokens) if token in _END_TOKENS}
    if "<|return|>" in named:  # gpt-oss ends its reasoning with <|end|>, and goes on
        named.pop("<|end|>", None)
    return sorted({*named.values(), *(index for index in stated if index is not None)})


def tokenizer_files(metadata: Metadata) -> dict[str, Json]:
    kind = metadata.get("tokenizer.ggml.model", str, "none")
    builders = {
        "gpt2": _ByteLevel,
        "llama": _SentencePiece,
        "gemma4": _ListedMerges,
        "bert": _WordPiece,
        "t5": _Unigram,
    }
    if kind not in builders:
        found = "no vocabulary" if kind in ("none", "no_vocab") else f"a tokenizer of the unknown kind {kind!r:.40}"
        raise ValueError(f"it has {found}; {_ADVICE}")
    vocabulary = builders[kind](metadata)
    return {"tokenizer.json": vocabulary.tokenizer(), "tokenizer_config.json": vocabulary.settings()}


class _Vocabulary:
    """What all kinds of vocabulary have."""

    is_encoders = False
    """Whether texts are framed as BERT's are."""
    usual_ids: Mapping[str, int] = {}
    """By role, the tokens that llama.cpp takes where a file names none."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.tokens: list[str] = metadata.need("tokenizer.ggml.tokens", list)
        self.types: list[int] = self.per_token("token_type", TokenType.NORMAL)

    def rules(self) -> Json:
        """Return the model, and whichever of the normalizer, pre-tokenizer and decoder there are."""
        raise NotImplementedError

    def adds_bos(self) -> bool:
        return bool(self.metadata.get("tokenizer.ggml.add_bos_token", bool, True))

    def strips_after(self, token: str) -> bool:
        return False

    def per_token(self, key: str, default: Any) -> list[Any]:
        values: list[Any] = self.metadata.get(f"tokenizer.ggml.{key}", list) or [default] * len(self.tokens)
        if len(values) != len(self.tokens):
            raise ValueError(f"it has {len(self.tokens)} tokens, but {len(values)} values in tokenizer.ggml.{key}")
        return values

    def ids(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for index, token in enumerate(self.tokens):
            found.setdefault(token, index)
        return found

    def special(self, *roles: str) -> str | None:
        """Return the token of the first of these roles that has one."""
        for role in roles:
            index: int | None = self.metadata.get(f"tokenizer.ggml.{role}_token_id", int, self.usual_ids.get(role))
            if index is not None and index < len(self.tokens):
                return self.tokens[index]
        return None

    def tokenizer(self) -> Json:
        ids = self.ids()
        flags = {"single_word": False, "lstrip": False, "normalized": False}
        added = [
            {
                "id": index,
                "content": token,
                "special": kind != TokenType.USER_DEFINED or token in _END_TOKENS,
                "rstrip": self.strips_after(token),
                **flags,
            }
            for index, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if (kind in _ADDED or token in _END_TOKENS) and token and ids[token] == index
        ]
        return {"version": "1.0", "added_tokens": added, "post_processor": self._framing(ids), **self.rules()}

    def settings(self) -> Json:
        settings: Json = {name: self.special(role) for name, role in _ROLES.items() if self.special(role)}
        settings.update(tokenizer_class="PreTrainedTokenizerFast", clean_up_tokenization_spaces=False)
        default = self.metadata.get("tokenizer.chat_template", str, "")
        if "{" not in default:  # only a name for code in llama.cpp, such as mistral-v7, which would be the whole prompt
            return settings
        named = {
            name: self.metadata.need(f"tokenizer.chat_template.{name}", str)
            for name in self.metadata.get("tokenizer.chat_templates", list, [])
        }
        settings["chat_template"] = default
        if named:
            settings["chat_template"] = [
                {"name": name, "template": text} for name, text in {**named, "default": default}.items()
            ]
        return settings

    def _framing(self, ids: dict[str, int]) -> Json:
        first = last = None
        if self.is_encoders or self.adds_bos():
            first = self.special("cls", "bos") if self.is_encoders else self.special("bos")
        if self.metadata.get("tokenizer.ggml.add_eos_token", bool, False) or self.is_encoders:
            last = self.special("seperator", "eos") if self.is_encoders else self.special("eos")

        def framed(sequence: str) -> list[Json]:
            before, after = (
                [{"SpecialToken": {"id": token, "type_id": 0}}] if token else [] for token in (first, last)
            )
            return [*before, {"Sequence": {"id": sequence, "type_id": 0}}, *after]

        used = {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in (first, last) if token}
        return {
            "type": "TemplateProcessing",
            "single": framed("A"),
            "pair": framed("A") + framed("B"),
            "special_tokens": used,
        }


class _ByteLevel(_Vocabulary):
    """Byte-pair encoding over bytes, as from GPT-2 on."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._name = metadata.get("tokenizer.ggml.pre", str, "default")
        if self._name not in _SPLITS:
            raise ValueError(f"the rules of its pre-tokenizer {self._name!r:.40} are not known; {_ADVICE}")

    def adds_bos(self) -> bool:
        usual = self._name in (*_LLAMA3_NAMES, *_TEKKEN_NAMES)
        return bool(self.metadata.get("tokenizer.ggml.add_bos_token", bool, usual))

    def rules(self) -> Json:
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in _SPLITS[self._name]
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        merges = [merge.split(" ") for merge in self.metadata.need("tokenizer.ggml.merges", list)]
        whole_words_first = self._name in (*_LLAMA3_NAMES, *_TEKKEN_NAMES, "gpt-4o")
        composes = self.metadata.get("tokenizer.ggml.normalizer.nfc", bool, self._name in (*_QWEN2_NAMES, "qwen35"))
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "model": {"type": "BPE", "vocab": self.ids(), "merges": merges, "ignore_merges": whole_words_first},
            "decoder": to_bytes,
        }


class _SentencePiece(_Vocabulary):
    """SentencePiece's byte-pair encoding, which merges whichever pair makes the token of highest score."""

    usual_ids: Mapping[str, int] = {"unknown": 0, "bos": 1, "eos": 2}

    def strips_after(self, token: str) -> bool:
        return self.metadata.architecture in ("phi3", "phimoe") and token not in ("<unk>", "<s>", "<|endoftext|>")

    def merges(self, ids: dict[str, int]) -> list[list[str]]:
        scores = self.per_token("scores", 0.0)
        ranked = sorted(ids, key=lambda token: -scores[ids[token]])
        return [
            [token[:cut], token[cut:]]
            for token in ranked
            if self.types[ids[token]] == TokenType.NORMAL
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]

    def rules(self) -> Json:
        ids = self.ids()
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        first_space = None
        if self.metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
            if self.metadata.get("tokenizer.ggml.metaspace.prepend_scheme", str) == "first":
                first_space = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
            else:  # after every special token too
                normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = {"unk_token": self.special("unknown"), "fuse_unk": True, "byte_fallback": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": first_space,
            "model": {"type": "BPE", "vocab": ids, "merges": self.merges(ids), **unknown},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }


class _ListedMerges(_SentencePiece):
    """Gemma 4's, whose file lists the merges. Its scores mean nothing."""

    usual_ids: Mapping[str, int] = {}

    def adds_bos(self) -> bool:
        return True  # the first files said otherwise, by mistake

    def merges(self, ids: dict[str, int]) -> list[list[str]]:
        return [merge.split(" ") for merge in self.metadata.need("tokenizer.ggml.merges", list)]


class _WordPiece(_Vocabulary):
    """BERT's. The file marks the pieces that start a word, where BERT marks the others."""

    is_encoders = True
    usual_ids: Mapping[str, int] = {"unknown": 100, "bos": 101, "seperator": 102}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.tokens = [self._respelt(token, kind) for token, kind in zip(self.tokens, self.types, strict=True)]

    @staticmethod
    def _respelt(token: str, kind: int) -> str:
        if token.startswith(_SPACE):
            return token[1:]
        return token if kind in _ADDED or (token.startswith("[") and token.endswith("]")) else f"##{token}"

    def rules(self) -> Json:
        ids = self.ids()
        lower_case = self.metadata.get("tokenizer.ggml.normalizer.lowercase", bool, "A" not in ids)
        accents = self.metadata.get("tokenizer.ggml.normalizer.strip_accents", bool)
        cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": accents, "lowercase": lower_case}
        pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
        return {
            "normalizer": {"type": "BertNormalizer", **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {"type": "WordPiece", "vocab": ids, "unk_token": self.special("unknown") or "[UNK]", **pieces},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        }


class _Unigram(_Vocabulary):
    """SentencePiece's unigram model, which multilingual embedders have."""

    is_encoders = True

    def rules(self) -> Json:
        normalizers: list[Json] = []
        if table := self.metadata.get("tokenizer.ggml.precompiled_charsmap", list):
            encoded = base64.b64encode(bytes(byte & 0xFF for byte in table)).decode()
            normalizers.append({"type": "Precompiled", "precompiled_charsmap": encoded})
        if self.metadata.get("tokenizer.ggml.remove_extra_whitespaces", bool, False):
            normalizers.append({"type": "Replace", "pattern": {"Regex": "^ +| +$| +(?= )"}, "content": ""})
        scheme = "always" if self.metadata.get("tokenizer.ggml.add_space_prefix", bool, False) else "never"
        spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": True}
        pieces = list(zip(self.tokens, self.per_token("scores", 0.0), strict=True))
        unknown = self.metadata.need("tokenizer.ggml.unknown_token_id", int)
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": spaces,
            "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown},
            "decoder": spaces,
        }
