"""A model's tokenizer and chat template, safe to use from several threads."""

import copy
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hotshoe._types.errors import InvalidRequestError, ModelLoadError, one_line
from hotshoe._util.lfs import refuse_lfs_pointer
from hotshoe.text.control_tokens import BREAK
from hotshoe.text.truncation import kept_places

_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
# Checkpoints' own tokenizer classes that add nothing to their files, and whose code is therefore never run.
_NEEDLESS_CLASSES = ("MiniCPMVTokenizerFast", "Qwen2TokenizerFast")


class Encoded(NamedTuple):
    """A text's token ids, and their types if the tokenizer gives any."""

    token_ids: list[int]
    token_types: list[int] | None


class Tokenizer:
    """Wraps a checkpoint's transformers tokenizer."""

    def __init__(self, folder: Path, name: str, config: Any, *, trust_remote_code: bool, lower_case: bool = False):
        # With no vocabulary, transformers would make an empty tokenizer and say nothing.
        files = [file for pattern in _VOCABULARY_FILES for file in folder.glob(pattern)]
        if not files:
            raise ModelLoadError(f"{name} has no tokenizer files; name a folder or model that has them with tokenizer=")
        try:
            settings_file = folder / "tokenizer_config.json"
            settings = json.loads(settings_file.read_bytes()) if settings_file.is_file() else {}
            self.transformers: Any = _load(folder, config, settings, trust_remote_code)
            # Where vision models used to keep their template, which only their processors read.
            if (folder / "chat_template.json").is_file() and not (folder / "chat_template.jinja").is_file():
                self.transformers.chat_template = json.loads((folder / "chat_template.json").read_bytes())[
                    "chat_template"
                ]
        except Exception as error:
            for file in filter(Path.is_file, files):
                refuse_lfs_pointer(file)
            raise ModelLoadError(f"the tokenizer of {name} cannot be loaded: {one_line(error)}") from error
        self._backend = getattr(self.transformers, "backend_tokenizer", None)
        self._declares_eos = settings.get("add_eos_token") is True
        if lower_case:
            self._add_lower_casing()
        added = self.transformers.added_tokens_decoder
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.added_texts = {token.content: i for i, token in added.items()}
        self._usual_truncation_side = self.transformers.truncation_side
        self.anchor = self.encode("a", add_special_tokens=False).token_ids
        """Any whole piece of text. Tokens that are decoded after it read as they do in mid-text."""
        self._anchor_length = len(self.decode(self.anchor))
        self._token_texts: dict[int, str] = {}

    def append_declared_eos(self) -> None:
        """Honour `add_eos_token`, which transformers ignores beside a tokenizer.json. Only pooling wants that."""
        closed = self.encode("a", add_special_tokens=True).token_ids
        if self._declares_eos and closed[-1:] != [self.transformers.eos_token_id]:
            # Either setting rebuilds the whole template, so what it does at the start must be restated.
            self.transformers.add_bos_token = closed != self.anchor and closed[0] == self.transformers.bos_token_id
            self.transformers.add_eos_token = True

    def encode(
        self,
        text: str,
        pair: str | None = None,
        *,
        add_special_tokens: bool,
        max_length: int | None = None,
        truncation_side: str | None = None,
    ) -> Encoded:
        """Tokenise one text or a pair. A cut keeps the special tokens and shortens the longer text."""
        if BREAK in text:
            return Encoded(self._encode_apart(text.split(BREAK), add_special_tokens), None)
        _check_unicode(text)
        _check_unicode(pair or "")
        side = truncation_side or self._usual_truncation_side
        # As a batch of one, because otherwise an empty second text would be taken for none.
        tokenise = partial(_tokenise, [text], None if pair is None else [pair], add_special_tokens=add_special_tokens)
        if max_length and self._backend is None:
            own = copy.copy(self.transformers)
            own.truncation_side = side
            batch = tokenise(by=own, truncation="longest_first", max_length=max_length)
        else:
            # The backend's truncation is one setting for all threads. So it stays off, and no text waits for another.
            batch = tokenise(by=self.transformers)
        token_ids = batch["input_ids"][0]
        token_types = batch["token_type_ids"][0] if "token_type_ids" in batch else None
        if max_length and len(token_ids) > max_length and self._backend is not None:
            first_length = None if pair is None else len(self.encode(text, add_special_tokens=False).token_ids)
            kept = kept_places(batch.encodings[0].special_tokens_mask, first_length, max_length, side)
            token_ids = [token_ids[place] for place in kept]
            token_types = token_types and [token_types[place] for place in kept]
        if max_length and len(token_ids) > max_length:
            raise InvalidRequestError(f"a length of {max_length} leaves no room for the special tokens", "max_length")
        return Encoded(token_ids, token_types)

    def encode_in_mid_text(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise each text without the space that some tokenizers put before a first word."""
        distinct = list(dict.fromkeys(texts))
        tokenise = partial(_tokenise, by=self.transformers, add_special_tokens=False)
        line_break, *preceded = tokenise(["\n", *(f"\n{text}" for text in distinct)])["input_ids"]
        encoded = {}
        for text, token_ids in zip(distinct, preceded, strict=True):
            if token_ids[: len(line_break)] == line_break:
                encoded[text] = token_ids[len(line_break) :]
            else:  # the line break has merged with the text
                encoded[text] = tokenise([text])["input_ids"][0]
        return [encoded[text] for text in texts]

    def special_ids_in(self, markers: Collection[str]) -> frozenset[int]:
        """Return the special tokens that any of these markers is made of."""
        used = (i for text, i in self.added_texts.items() if any(text in marker for marker in markers))
        return self.special_ids.intersection(used)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode every token, special or not, and tidy nothing."""
        if self._backend is not None:
            return str(self._backend.decode(token_ids, skip_special_tokens=False))
        return str(self.transformers.decode(token_ids, clean_up_tokenization_spaces=False))

    def token_text(self, token_id: int) -> str:
        """Spell one token as it reads in mid-text, with the leading space that some decoders drop at the start."""
        if token_id not in self._token_texts:
            self._token_texts[token_id] = self.decode([*self.anchor, token_id])[self._anchor_length :]
        return self._token_texts[token_id]

    def render_chat(self, messages: list[dict[str, Any]], template: str | None, options: Mapping[str, Any]) -> str:
        if not (template or self.transformers.chat_template):
            reason = "this model has no chat template; use plain generation, or give one with chat_template"
            raise InvalidRequestError(reason, "chat_template")
        try:
            return str(
                self.transformers.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
            )
        except Exception as error:
            reason = f"the chat template failed: {one_line(error).replace(BREAK, '')}"
            raise InvalidRequestError(reason, "messages") from error

    def _encode_apart(self, pieces: list[str], add_special_tokens: bool) -> list[int]:
        """Tokenise the pieces of one text so that no token spans two. Special tokens go round the whole."""
        _check_unicode("".join(pieces))
        token_ids = self.encode(pieces[0], add_special_tokens=False).token_ids
        token_ids += itertools.chain.from_iterable(self.encode_in_mid_text(pieces[1:]))
        if not add_special_tokens:
            return token_ids
        framed = self.encode("a", add_special_tokens=True).token_ids
        start = framed.index(self.anchor[0])
        return [*framed[:start], *token_ids, *framed[start + len(self.anchor) :]]

    def _add_lower_casing(self) -> None:
        from tokenizers import normalizers

        if self._backend is None:
            raise ModelLoadError("do_lower_case needs a tokenizer that the tokenizers library can run")
        existing = [self._backend.normalizer] if self._backend.normalizer is not None else []
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        around = text[max(0, error.start - 12) : error.start + 1]
        reason = f"the text is not valid Unicode at {around!a}; was it in another encoding than UTF-8?"
        raise InvalidRequestError(reason, "prompt") from None


def _tokenise(texts: list[str], pairs: list[str] | None = None, *, by: Any, **options: Any) -> Any:
    return by(texts, pairs, **{"truncation": False, **options}, return_attention_mask=False, verbose=False)


def _load(folder: Path, config: Any, settings: Mapping[str, Any], trusted: bool) -> Any:
    from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

    runs_code = _runs_own_code(settings, folder, trusted)
    tokenizer: Any = AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=runs_code, local_files_only=True
    )
    if (folder / "tokenizer.json").is_file():
        # transformers picks a class by name, and that replaces the file's rules. Over another family's vocabulary
        # it loses every space and says nothing.
        spelt = tokenizer.decode(tokenizer.encode("a b c", add_special_tokens=False))
        if len(spelt.split()) != 3 and not (runs_code and settings.get("auto_map")):
            return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    elif "add_bos_token" not in settings and (folder / "tokenizer.model").is_file():
        # Llama's tokenizer added it by default when these were saved, and no longer does.
        is_llamas = str(settings.get("tokenizer_class") or "llama").lower().startswith("llama")
        if is_llamas and config.model_type == "llama" and type(tokenizer) is PreTrainedTokenizerFast:
            # Older transformers fall back on the generic class here, which loses the first word's leading space.
            tokenizer = LlamaTokenizer.from_pretrained(folder, local_files_only=True)
        if is_llamas and tokenizer.bos_token_id is not None:
            tokenizer.add_bos_token = True
    return tokenizer


def _runs_own_code(settings: Mapping[str, Any], folder: Path, trusted: bool) -> bool:
    declared = settings.get("auto_map") or {}
    if isinstance(declared, dict):
        declared = declared.get("AutoTokenizer") or ()
    classes = [each for each in declared if each]
    if not classes:
        return trusted
    if classes[-1].rpartition(".")[2] in _NEEDLESS_CLASSES:
        return False
    # tokenizer.json says everything about a tokenizer. A bare vocabulary leaves the rules to the class.
    if not trusted and not (folder / "tokenizer.json").is_file():
        raise ValueError(f"it needs its own code, {classes[-1]}; pass trust_remote_code=True if you trust that")
    return trusted
