import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotshoe.text.detokenizer import Detokenizer
from hotshoe.text.stops import StopStrings
from hotshoe.text.tokenizer import Tokenizer
from tests.support import checkpoints

TEXTS = st.lists(
    st.sampled_from(["the", " cat", " ", "  ", "한", " 하", "😀", "👩‍🚀", "é", "\n", "\ufffd", "</s>"])
).map("".join)


def load(folder, made):
    made.save_pretrained(folder)
    return Tokenizer(folder, "test", None, trust_remote_code=False)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return load(tmp_path_factory.mktemp("bytes"), checkpoints.byte_level_tokenizer())


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return load(tmp_path_factory.mktemp("pieces"), checkpoints.sentencepiece_style_tokenizer())


def stream(tokenizer, prompt, token_ids, skip_special):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special=skip_special)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


@given(prompt=TEXTS, text=TEXTS, skip_special=st.booleans())
def test_joined_deltas_equal_a_one_shot_decode(byte_level, sentencepiece, prompt, text, skip_special):
    for tokenizer in (byte_level, sentencepiece):
        before = tokenizer.encode(prompt, add_special_tokens=True).token_ids
        after = tokenizer.encode(text, add_special_tokens=False).token_ids
        start, whole = (tokenizer.transformers.decode(ids, skip_special) for ids in (before, before + after))
        assert start + "".join(stream(tokenizer, before, after, skip_special)) == whole


@given(st.lists(st.integers(0, 300), max_size=40))
def test_arbitrary_bytes_and_ids_past_the_vocabulary_stream_as_they_decode(byte_level, token_ids):
    assert "".join(stream(byte_level, [], token_ids, True)) == byte_level.transformers.decode(token_ids, True)


def test_a_character_comes_as_soon_as_it_is_whole(byte_level):
    token_ids = byte_level.encode("a 한", add_special_tokens=False).token_ids
    assert stream(byte_level, [], token_ids, True) == ["a", " ", "", "한", ""]


def test_a_tokens_own_text_keeps_its_space(sentencepiece):
    assert sentencepiece.token_text(sentencepiece.transformers.convert_tokens_to_ids("▁cat")) == " cat"


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), st.booleans())
def test_a_stream_stops_where_reading_letter_by_letter_would(pieces, stops, include):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if hits := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(map(len, hits))]
            break

    matcher, shown = StopStrings(stops, include_match=include), ""
    for piece in pieces:
        shown += matcher.push(piece)
        if matcher.matched:
            break
    assert shown + matcher.flush() == expected


def test_only_what_could_start_a_stop_string_is_held():
    matcher = StopStrings(["END"], include_match=False)
    assert [matcher.push(piece) for piece in ("the E", "N", "T", "E")] == ["the ", "", "ENT", ""]
    assert matcher.flush() == "E"
