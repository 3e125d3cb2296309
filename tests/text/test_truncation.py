"""Texts are cut exactly as transformers cuts them, though the tokenizer's own truncation is never turned on."""

import itertools

import pytest
import transformers

from hotshoe.text.tokenizer import Tokenizer


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("special", [True, False])
def test_a_text_or_a_pair_is_cut_as_by_transformers(tiny_bert, side, special):
    ours = Tokenizer(tiny_bert, "bert", transformers.AutoConfig.from_pretrained(tiny_bert), trust_remote_code=False)
    theirs = transformers.AutoTokenizer.from_pretrained(tiny_bert, truncation_side=side)
    texts = ["", "the", "cat [SEP] sat", "on it and dog ran", "to in a mat the cat sat on it"]
    for text, pair, max_length in itertools.product(texts, [None, *texts], range(4, 14)):
        options = {"add_special_tokens": special, "max_length": max_length}
        expected = theirs([text], None if pair is None else [pair], truncation=True, **options)
        encoded = ours.encode(text, pair, truncation_side=side, **options)
        assert encoded == (expected["input_ids"][0], expected["token_type_ids"][0]), (text, pair, max_length)
        assert ours.transformers.backend_tokenizer.truncation is None
