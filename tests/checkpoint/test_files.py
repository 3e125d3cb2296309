"""Weight files in every form and from every place, and the memory that reading them takes."""

import ctypes
import gc
import json
import re
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

from hotshoe import LLM, ModelLoadError
from hotshoe.checkpoint.source import ModelSource
from hotshoe.checkpoint.tensors import list_headers, list_tensors
from tests.support import checkpoints, quantised
from tests.support.hub import Hub
from tests.support.reference import assert_matches_reference, greedy, random_prompts

FORMS = {
    "safetensors": ("model.safetensors", save_file),
    "bin": ("pytorch_model.bin", torch.save),
    "old bin": ("pytorch_model.bin", lambda t, path: torch.save(t, path, _use_new_zipfile_serialization=False)),
}
NAME = "acme/tiny"


def resave(folder, form, shards=1):
    """Tensors are dealt to the shards in turn, so that no module's tensors stay together."""
    (name, save), tensors = FORMS[form], load_file(folder / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    files = [name] if shards == 1 else [name.replace(".", f"-{i + 1:05}-of-{shards:05}.") for i in range(shards)]
    weight_map = {key: files[index % shards] for index, key in enumerate(tensors)}
    for file in files:
        save({key: tensor for key, tensor in tensors.items() if weight_map[key] == file}, folder / file)
    if shards > 1:
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [folder / file for file in files]


def assert_same_model(llm, folder):
    assert_matches_reference(folder, llm.generate(random_prompts(9), greedy(3))[0])


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_quantised_model_in_every_form_of_file(tmp_path, form, shards):
    folder, twin = quantised.save_quantised_llama(tmp_path / "model", "gptq-act-order")
    resave(folder, form, shards)
    assert_same_model(LLM(folder, dtype="float32"), twin)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "{} is truncated or damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "{} is a Git LFS pointer"),
        (Path.unlink, "lacks the shard {}"),
    ],
)
def test_a_bad_shard_is_named(llama_copy, form, change, words):
    shard = resave(llama_copy, form, 3)[1]
    change(shard)
    with pytest.raises(ModelLoadError, match=words.format(shard.name)):
        LLM(llama_copy)


def test_a_bin_file_is_read_as_weights_only(llama_copy):
    class Code:
        def __reduce__(self):
            return Path.touch, (llama_copy / "ran",)

    (path,) = resave(llama_copy, "bin")
    torch.save({"model.norm.weight": Code()}, path)
    with pytest.raises(ModelLoadError, match=r"pytorch_model\.bin holds code"):
        LLM(llama_copy)
    assert not (llama_copy / "ran").exists()
    torch.save({"epoch": 3, "state_dict": {}}, path)
    with pytest.raises(ModelLoadError, match="not a plain table of names and tensors"):
        LLM(llama_copy)


@pytest.fixture
def hub(tiny_llama, llama_copy, tmp_path, monkeypatch):
    """`main` has the model in both kinds of file, `old` as .bin shards only, and `broken` lacks a tensor.

    `renamed` has its file under another name, and `merged` has one file beside the index of its former shards.
    """
    old, broken = (shutil.copytree(tiny_llama, tmp_path / name) for name in ("old", "broken"))
    resave(llama_copy, "safetensors", 2)
    (llama_copy / "pytorch_model.bin").write_bytes(b"not wanted")
    resave(old, "bin", 2)
    checkpoints.edit_tensors(broken, lambda tensors: tensors.pop("model.norm.weight"))
    renamed, merged = (shutil.copytree(tiny_llama, tmp_path / name) for name in ("renamed", "merged"))
    (renamed / "model.safetensors").rename(renamed / "gptq_model-4bit-128g.safetensors")
    shutil.copy(llama_copy / "model.safetensors.index.json", merged)
    hub = Hub(NAME, {"main": llama_copy, "old": old, "broken": broken, "renamed": renamed, "merged": merged})
    with hub.in_use(monkeypatch, tmp_path / "cache"):
        yield hub


def weights_among(files):
    return sorted(name for name in files if name.endswith((".safetensors", ".bin")))


def test_only_the_weights_that_are_needed_are_downloaded(hub, tiny_llama):
    assert_same_model(LLM(NAME, dtype="float32"), tiny_llama)
    assert weights_among(hub.downloaded) == [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]


def test_a_revision_is_honoured(hub):
    with pytest.raises(ModelLoadError, match=r"lacks the tensor model\.norm\.weight"):
        LLM(NAME, revision="broken")
    with pytest.raises(ModelLoadError, match="no such revision"):
        LLM(NAME, revision="v9")
    with pytest.raises(ModelLoadError, match="neither a folder nor a model on the hub"):
        LLM("acme/other")


@pytest.mark.parametrize("revision", ["main", "old", "renamed", "merged"])
@pytest.mark.parametrize("declared", [False, True])
def test_a_cached_model_loads_with_no_network(hub, tiny_llama, monkeypatch, revision, declared):
    list_tensors(ModelSource(NAME, revision=revision))
    hub.reachable = False
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", declared)
    assert_same_model(LLM(NAME, revision=revision, dtype="float32"), tiny_llama)


def test_offline_a_file_that_was_never_downloaded_is_not_said_to_be_absent(hub, monkeypatch):
    ModelSource(NAME)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelLoadError, match=r"model-00001-of-00002\.safetensors.*HF_HUB_OFFLINE"):
        LLM(NAME)


@pytest.mark.parametrize("declared", [False, True])
def test_offline_a_cache_that_another_tool_filled_needs_only_the_files_that_count(
    hub, llama_copy, tiny_llama, monkeypatch, declared
):
    (llama_copy / "LICENSE.txt").write_text("Use it well.")
    snapshot = huggingface_hub.snapshot_download(NAME, ignore_patterns=["LICENSE.txt", "*.bin"])
    hub.reachable = False
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", declared)
    assert_same_model(LLM(NAME, dtype="float32"), tiny_llama)
    Path(snapshot, "generation_config.json").unlink()
    with pytest.raises(ModelLoadError, match=r"missing \(generation_config\.json\)"):
        LLM(NAME)


@pytest.mark.parametrize("declared", [False, True])
def test_offline_the_weights_from_before_a_push_are_still_found(
    hub, tiny_llama, tmp_path, monkeypatch, caplog, declared
):
    before = ModelSource(NAME)
    list_tensors(before)
    list_tensors(ModelSource(NAME, revision="broken"))  # newer, but of another branch
    hub.push(tmp_path / "renamed")
    assert ModelSource(NAME).folder != before.folder
    hub.reachable = False
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", declared)
    assert_same_model(LLM(NAME, dtype="float32"), tiny_llama)
    assert f"using those of commit {before.folder.name}" in caplog.text


def test_a_gated_model_says_what_to_do(hub, tiny_llama):
    hub.token = "made-up"
    with pytest.raises(ModelLoadError, match=r"is gated: accept its terms .* HF_TOKEN"):
        LLM(NAME, hf_token=False)
    assert_same_model(LLM(NAME, hf_token="made-up", dtype="float32"), tiny_llama)


@pytest.mark.parametrize("revision", ["main", "broken", "renamed", "merged"])
def test_tensors_are_listed_without_downloading_them(hub, revision):
    def described(tensors):
        return {name: (each.shape, each.dtype, each.size) for name, each in tensors.items()}

    source = ModelSource(NAME, revision=revision)
    headers = list_headers(source)
    assert weights_among(hub.downloaded) == []
    assert described(headers) == described(list_tensors(source))


def test_a_plan_from_headers_counts_a_tied_head_once(hub, hotshoe):
    def planned(*options):
        return json.loads(hotshoe("plan", NAME, "--device-memory", "1GiB", "--json", *options).out)["bytes"]["weights"]

    assert planned() - planned("--hf-overrides", '{"tie_word_embeddings": true}') == 267 * 42 * 2
    assert weights_among(hub.downloaded) == []


def test_shards_need_no_index(llama_copy, tiny_llama):
    resave(llama_copy, "safetensors", 2)
    (llama_copy / "model.safetensors.index.json").unlink()
    assert_same_model(LLM(llama_copy, dtype="float32"), tiny_llama)


def test_there_are_no_headers_for_bin_files_or_with_no_network(hub):
    assert list_headers(ModelSource(NAME, revision="old")) is None
    source, hub.reachable = ModelSource(NAME), False
    assert list_headers(source) is None
    assert weights_among(hub.downloaded) == []


def test_a_header_is_not_parsed_again_for_each_of_its_tensors(tmp_path, monkeypatch):
    save_file({f"experts.{i}.weight": torch.full((64,), i) for i in range(1000)}, tmp_path / "model.safetensors")
    tensors, opened, safe_open = list_tensors(ModelSource(str(tmp_path))), [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *args: opened.append(args) or safe_open(*args))
    assert [tensors[f"experts.{i}.weight"].read()[-1] for i in range(1000)] == list(range(1000))
    assert 1 < len(opened) < 100


def save_deep_llama(folder, layers, weight_format=None):
    """Each layer has 4 million weights, and no tensor more than a million."""
    checkpoints.save_llama(
        folder, hidden_size=512, intermediate_size=2048, num_attention_heads=8, head_dim=64, num_hidden_layers=1
    )
    if weight_format:
        quantised.quantise(folder, weight_format)
    checkpoints.edit_json(folder / "config.json", num_hidden_layers=layers, dtype="bfloat16")

    def deepen(tensors):
        for name, tensor in list(tensors.items()):
            copy = tensor.clone if weight_format else tensor.bfloat16
            tensors.update({name.replace(".0.", f".{index}."): copy() for index in range(layers)})

    checkpoints.edit_tensors(folder, deepen)
    return folder


def resident(which):
    return int(re.search(rf"{which}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize(
    ("form", "shards", "layers", "weight_format"),
    [
        ("safetensors", 1, 14, None),
        ("bin", 1, 14, None),
        ("bin", 3, 14, None),
        ("safetensors", 2, 80, "gptq-act-order"),
    ],
)
def test_loading_takes_little_more_memory_than_the_model(tiny_llama, tmp_path, form, shards, layers, weight_format):
    folder = save_deep_llama(tmp_path / "model", layers, weight_format)
    resave(folder, form, shards)
    sizes = [tensor.size for tensor in list_tensors(ModelSource(str(folder))).values()]
    options = dict(max_model_len=16, max_num_batched_tokens=16, max_num_seqs=1, kv_cache_memory_bytes=1 << 20)
    LLM(tiny_llama, **options).close()  # so that imports and threads are not counted
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the load could hide in memory that is free but resident
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    with LLM(folder, **options) as llm:
        peak = resident("VmHWM") - before
        loaded = llm._factory.runtime.plan.weights if weight_format else sum(sizes)  # its scales are widened
    assert 0.9 * sum(sizes) < peak < 1.25 * loaded + max(sizes)
