"""A model that llama.cpp quantised and split: from disk and from the hub, planned, shared and on other devices."""

import json
import shutil

import gguf
import huggingface_hub
import pytest
from torch.testing import assert_close

from hotshoe import LLM, ConfigurationError, ModelLoadError
from tests.checkpoint.gguf.record import FILES
from tests.support.gguf_files import decoded_twin, load, next_logprobs, tiny_model, write_gguf
from tests.support.hub import Hub
from tests.support.reference import answers, greedy, random_prompts

NAME = "acme/tiny-GGUF"
PARTS = sorted(FILES.glob("*.gguf"))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return next_logprobs(load(decoded_twin(PARTS, tmp_path_factory.mktemp("twin") / "twin.gguf")))[1]


def assert_is_the_model(llm, expected, tolerance=1e-4):
    assert_close(next_logprobs(llm)[1], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [PARTS[0], PARTS[1], FILES, f"{FILES}:q4_k_m"], ids=["first", "last", "folder", "tag"])
def test_in_float32_it_is_the_model_that_the_library_decodes(name, expected):
    assert_is_the_model(load(name), expected)


def test_by_default_products_are_of_integers_and_the_same_in_any_batch(expected):
    llm = load(PARTS[0], dtype="auto", enforce_eager=False, max_num_batched_tokens=16, enable_prefix_caching=False)
    assert 1e-3 < (next_logprobs(llm)[1] - expected).abs().max() < 0.2
    prompts = random_prompts(1, 30, 7)
    assert answers(llm.generate(prompts, greedy(4))) == [answers(llm.generate(each, greedy(4)))[0] for each in prompts]


def test_a_released_plugin_runs_it_on_the_portable_matrix(released_device, expected):
    assert_is_the_model(LLM(PARTS[0], device=released_device, dtype="float32", max_logprobs=-1), expected)


@pytest.mark.slow
def test_two_ranks_share_it_even_inside_blocks(expected, monkeypatch):
    monkeypatch.chdir(FILES)
    assert_is_the_model(load(PARTS[0].name, tensor_parallel_size=2, additional_config={}), expected)


def test_ranks_that_would_split_a_run_of_codes_are_refused(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "llama", quantise=gguf.GGMLQuantizationType.Q8_0)
    with pytest.raises(ConfigurationError, match=r"cannot hold 48 inputs\. The sizes that work for this model: 1$"):
        load(path, tensor_parallel_size=2)


def test_vllms_names_for_the_format_are_taken_and_others_refused(tiny_llama, expected):
    assert_is_the_model(load(PARTS[0], quantization="gguf", load_format="gguf"), expected)
    with pytest.raises(ConfigurationError, match="quantised already"):
        load(PARTS[0], quantization="int8")
    with pytest.raises(ConfigurationError, match="is not a GGUF file"):
        load(tiny_llama, load_format="gguf")


def test_a_file_is_known_by_its_content_and_a_missing_one_is_named(tmp_path):
    blob = write_gguf(tmp_path / "sha256-0123", "llama", metadata={"general.sampling.temp": 0.25})
    assert load(blob).get_default_sampling_params().temperature == 0.25
    with pytest.raises(ModelLoadError, match=r"there is no file .*absent\.gguf"):
        load(tmp_path / "absent.gguf")


def test_another_config_takes_the_place_of_the_files(tmp_path):
    model = tiny_model("llama")
    _, right = next_logprobs(load(write_gguf(tmp_path / "right.gguf", "llama", model)))
    odd = write_gguf(tmp_path / "odd.gguf", "llama", model, metadata={"{}.rope.scaling.type": "spiral"})
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.quantization_config = {"quant_method": "of the original"}
    model.config.save_pretrained(tmp_path / "original")
    assert_is_the_model(load(odd, hf_config_path=tmp_path / "original"), right)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ModelLoadError, match=r"which hf_config_path names, has no config\.json"):
        load(odd, hf_config_path=tmp_path / "empty")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The model is in a folder of its own, beside others whose names are easily taken for its own."""
    repository = tmp_path / "repository"
    shutil.copytree(FILES, repository / "Q4_K_M", ignore=shutil.ignore_patterns("*.json", ".*"))
    (repository / "README.md").write_text("Tiny.")
    for name in ("tiny-IQ4_K_M", "tiny-Q4_K_M_XL", "mmproj-Q4_K_M", "tiny-Q8_0", "other-Q8_0"):
        (repository / f"{name}.gguf").write_bytes(b"not wanted")
    write_gguf(repository / "tiny.F32.gguf", "llama", metadata={"general.architecture": "rwkv7"})
    hub = Hub(NAME, {"main": repository})
    with hub.in_use(monkeypatch, tmp_path / "cache"):
        yield hub


@pytest.mark.parametrize("declared", [False, True])
def test_a_tag_downloads_only_its_files_which_then_serve_offline(hub, expected, tmp_path, monkeypatch, declared):
    name = f"{NAME}/Q4_K_M/{PARTS[0].name}" if declared else f"{NAME}:Q4_K_M"
    assert_is_the_model(load(name), expected)
    assert hub.downloaded == [f"Q4_K_M/{part.name}" for part in PARTS]
    hub.reachable = False
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", declared)
    assert_is_the_model(load(f"{NAME}:Q4_K_M"), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (NAME, r"has several models\. Choose one as acme/tiny-GGUF:NAME.*tiny-Q4_K_M-00001-of-00002\.gguf, other-Q8_0"),
        (f"{NAME}:Q8_0", r"has several models.*: other-Q8_0\.gguf, tiny-Q8_0\.gguf$"),
        (f"{NAME}:Q4_K", r"has no model file for Q4_K\. Choose"),
        (f"{NAME}:F32", "the architecture 'rwkv7'"),
        ("acme/absent:Q4_0", "neither a folder nor a model on the hub"),
    ],
)
def test_what_cannot_be_chosen_or_run_is_refused_before_any_download(hub, name, message):
    with pytest.raises(ModelLoadError, match=message):
        load(name)
    assert hub.downloaded == []


def test_a_plan_needs_only_headers_and_counts_the_weights_as_compressed(hub, hotshoe):
    plan = json.loads(hotshoe("plan", f"{NAME}:Q4_K_M", "--device-memory", "1GiB", "--json").out)
    assert plan["bytes"]["weights"] == pytest.approx(sum(part.stat().st_size for part in PARTS), rel=0.04)
    assert hub.downloaded == []


def test_a_stranger_can_add_a_container(install_plugin, tiny_llama, tmp_path):
    source = """
        import json, zipfile
        import safetensors.torch
        from hotshoe.plugin import ContainedTensor, Container, ContainerSpec, hookimpl

        class Zipped(Container):
            def member(self, name):
                with self.open_file(self.files[0]) as stream:
                    return zipfile.ZipFile(stream).read(name)

            def config(self):
                return json.loads(self.member("config.json"))

            def tokenizer_files(self):
                return {name: json.loads(self.member(name)) for name in ("tokenizer.json", "tokenizer_config.json")}

            def tensors(self):
                for name, tensor in safetensors.torch.load(self.member("model.safetensors")).items():
                    read = lambda rows, whole=tensor.view(-1, tensor.shape[-1]): whole[rows.start : rows.stop]
                    yield ContainedTensor(name=name, shape=tuple(tensor.shape), read=read)

        @hookimpl
        def hotshoe_containers():
            return [ContainerSpec(name="zip", suffix=".zip", container=f"{__name__}:Zipped")]
    """
    install_plugin("hotshoe-zip", source)
    zipped = shutil.make_archive(tmp_path / "model", "zip", tiny_llama)
    assert_is_the_model(load(zipped), next_logprobs(load(tiny_llama))[1], tolerance=0)
