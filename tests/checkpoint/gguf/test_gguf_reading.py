"""Our reading of headers and blocks against the `gguf` library's, and what becomes of damaged files."""

import io
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from hypothesis import given, settings
from hypothesis import strategies as st

from hotshoe import ModelLoadError
from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe.checkpoint.gguf import blocks
from hotshoe.checkpoint.gguf.header import read_header
from hotshoe.checkpoint.packed import check_packed, cut_columns
from hotshoe.checkpoint.tensors import list_tensors
from hotshoe.engine.startup.model_files import ModelFiles
from hotshoe.portable import dequantize
from tests.checkpoint.gguf.record import FILES
from tests.support.gguf_files import decoded_twin, load, next_logprobs, tiny_model, write_gguf, write_raw

PARTS = sorted(FILES.glob("*.gguf"))


def packed(kind, stored):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (len(stored), stored.shape[1] // block_bytes * block_size)
    return blocks.to_packed(blocks.BLOCK_TYPES[kind], shape, lambda rows: stored[rows.start : rows.stop])


def test_what_llama_cpp_wrote_is_decoded_exactly_and_hardly_grows():
    tensors = [each for part in PARTS for each in gguf.GGUFReader(part).tensors if each.data.ndim == 2]
    assert {each.tensor_type for each in tensors} == blocks.BLOCK_TYPES.keys() - {GGMLQuantizationType.MXFP4}
    for tensor in tensors:
        weight = packed(tensor.tensor_type, np.array(tensor.data))
        check_packed(weight, tuple(map(int, tensor.shape[::-1])))
        assert np.array_equal(dequantize(weight), gguf.quants.dequantize(tensor.data, tensor.tensor_type)), tensor.name
        size = sum(each.nbytes for each in vars(weight).values() if isinstance(each, torch.Tensor))
        assert size <= tensor.n_bytes * (1.2 if tensor.tensor_type.name == "Q2_K" else 1.07)


@pytest.mark.parametrize("kind", blocks.BLOCK_TYPES, ids=lambda kind: kind.name)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales are often infinite
def test_any_bytes_are_decoded_as_the_library_does_and_can_be_cut(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_WEIGHTS_AT_ONCE", 5000)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(0).integers(256, size=(67, 768 // block_size * block_bytes), dtype=np.uint8)
    stored[:4, 0] = 0, 1, 2, 255  # MXFP4's extreme exponents
    weight, expected = packed(kind, stored), gguf.quants.dequantize(stored, kind)
    np.testing.assert_array_equal(dequantize(weight), expected)
    for columns in (range(384, 768), range(256, 512), range(96, 160)):
        np.testing.assert_array_equal(dequantize(cut_columns(weight, columns)), expected[:, columns])


SCALARS = st.one_of(
    st.tuples(st.sampled_from(["", "a", "naïve \0 東京"]), st.just(GGUFValueType.STRING)),
    st.tuples(st.booleans(), st.just(GGUFValueType.BOOL)),
    st.tuples(st.floats(width=32, allow_nan=False), st.sampled_from([GGUFValueType.FLOAT32, GGUFValueType.FLOAT64])),
    st.tuples(st.integers(0, 127), st.sampled_from([each for each in GGUFValueType if "INT" in each.name])),
)


@settings(max_examples=40)
@given(
    values=st.dictionaries(
        st.sampled_from(["a", "b.c", "é", "d" * 70]), st.tuples(SCALARS, st.integers(0, 3)), max_size=6
    ),
    shapes=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=4),
    alignment=st.sampled_from([8, 32, 128]),
)
def test_a_header_reads_as_the_library_reads_it(tmp_path_factory, values, shapes, alignment):
    path = tmp_path_factory.getbasetemp() / "any.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(alignment)
    for key, ((value, kind), repeats) in values.items():
        writer.add_key_value(key, *(([value] * repeats, GGUFValueType.ARRAY, kind) if repeats else (value, kind)))
    for index, shape in enumerate(shapes):
        writer.add_tensor(f"t{index}", np.zeros(shape, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    header, theirs = read_header("any.gguf", io.BytesIO(path.read_bytes())), gguf.GGUFReader(path)
    assert header.metadata == {key: each.contents() for key, each in theirs.fields.items() if "GGUF" not in key}
    assert [(each.name, each.shape, each.start) for each in header.tensors] == [
        (each.name, each.data.shape, each.data_offset) for each in theirs.tensors
    ]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = write_gguf(tmp_path_factory.mktemp("gguf") / "sound.gguf", "llama3", quantise=GGMLQuantizationType.Q4_0)
    return path, path.read_bytes(), gguf.GGUFReader(path), Plugins()


@settings(max_examples=150)
@given(data=st.data())
def test_any_damage_to_a_header_is_harmless_or_an_error_that_names_the_file(sound, data):
    path, content, reader, plugins = sound
    # Most of a header is vocabulary, so aim at where each entry starts.
    entries = [*reader.fields.values(), *(each.field for each in reader.tensors)]
    at = data.draw(st.sampled_from([each.offset for each in entries])) + data.draw(st.integers(0, 60))
    noise = data.draw(st.binary(min_size=1, max_size=8))
    damaged = path.with_name("damaged.gguf")
    damaged.write_bytes(content[:at] + noise + content[at + len(noise) :])
    try:
        list_tensors(ModelFiles(EngineArgs(damaged), plugins).source)
    except ModelLoadError as error:
        assert "damaged.gguf" in str(error)  # noqa: PT017


@settings(max_examples=40)
@given(data=st.data())
def test_a_file_cut_anywhere_is_refused(sound, data):
    _, content, reader, _ = sound
    length = data.draw(st.integers(4, int(reader.data_offset)) | st.integers(4, len(content) - 1))
    with pytest.raises(ValueError, match=r"cut\.gguf is truncated or damaged"):
        read_header("cut.gguf", io.BytesIO(content[:length]))


@pytest.mark.parametrize(
    "claim",
    [
        struct.pack("<QQ", 2**40, 0),
        struct.pack("<QQQ", 0, 1, 2**30),
        struct.pack("<QQQcIIQ", 0, 1, 1, b"k", GGUFValueType.ARRAY, GGUFValueType.STRING, 2**28),
        struct.pack("<QQQcIQQIQ", 1, 0, 1, b"t", 2, 2**30, 2**30, GGMLQuantizationType.F32, 0),
    ],
    ids=["tensors", "a key", "an array", "a shape"],
)
def test_no_memory_is_spent_on_what_a_header_claims(claim):
    stream = io.BytesIO(b"GGUF\3\0\0\0" + claim + bytes(1 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated or damaged"):
            read_header("liar.gguf", stream)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not start as a GGUF file does"),
        (b"<!DOCTYPE html>", "does not start as a GGUF file does"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS"),
    ],
)
def test_what_is_no_usable_gguf_file_says_what_it_is(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(ModelLoadError, match=rf"model\.gguf.*{message}"):
        load(tmp_path / "model.gguf")


def test_a_scale_that_is_not_finite_names_its_tensor(sound, tmp_path):
    _, content, reader, _ = sound
    at = next(each.data_offset for each in reader.tensors if each.name == "blk.1.ffn_down.weight")
    (tmp_path / "nan.gguf").write_bytes(content[:at] + b"\xff\x7f" + content[at + 2 :])
    with pytest.raises(ModelLoadError, match=r"layers\.1\.mlp\.down_proj\.weight of .*nan\.gguf.*NaN"):
        load(tmp_path / "nan.gguf")


def test_a_split_file_needs_all_its_parts_under_their_names(tmp_path):
    with pytest.raises(ModelLoadError, match=r"lacks the file tiny-Q4_K_M-00002-of-00002\.gguf"):
        load(shutil.copy(PARTS[0], tmp_path))
    with pytest.raises(ModelLoadError, match="is part 1 of 2"):
        load(shutil.copy(PARTS[0], tmp_path / "renamed.gguf"))


def test_a_stray_tensor_is_named_as_in_the_file(sound, tmp_path):
    reader = sound[2]
    fields = {key: each.contents() for key, each in reader.fields.items() if not key.startswith(("GGUF", "general"))}
    tensors = {each.name: gguf.quants.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    path = write_raw(tmp_path / "stray.gguf", "llama", fields, {**tensors, "blk.0.ssm_a": np.ones(4, np.float32)})
    with pytest.raises(ModelLoadError, match=r"has no place in the model for the tensor blk\.0\.ssm_a"):
        load(path)


@pytest.mark.parametrize("kind", ["F16", "BF16", "TQ2_0"])
def test_other_types_are_floats_and_widening_has_a_warning(tmp_path, caplog, kind):
    model = tiny_model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    path = write_gguf(tmp_path / "model.gguf", "llama", model, quantise=GGMLQuantizationType[kind])
    twin = decoded_twin([path], tmp_path / "twin.gguf")
    assert torch.equal(next_logprobs(load(path))[1], next_logprobs(load(twin))[1])
    assert ("TQ2_0, which have no kernel: they are widened to float16, from 140" in caplog.text) == (kind == "TQ2_0")
