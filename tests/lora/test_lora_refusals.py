"""An adapter that cannot be served exactly is an error that says why, and the engine goes on."""

import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from hotshoe import LLM, InvalidRequestError, LoRARequest, ModelLoadError
from tests.support import checkpoints
from tests.support.adapters import generate, largest_error, save_adapter

Q = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture
def adapter(llama, tmp_path):
    return shutil.copytree(llama.requests[0].lora_path, tmp_path / "adapter")


def use(llm, folder):
    return generate(llm, [LoRARequest("tried", 1, folder, load_inplace=True)], max_tokens=1)


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("saved_with", "message"),
    [
        ({"use_dora": True}, r"use_dora=True \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, r"lm_head.weight .* replaces a weight of the base \(modules_to_save\)"),
        ({"target_modules": ["embed_tokens"]}, r"embed_tokens\.\w+.* not supported"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"rank_pattern": {"o_proj": 9}}, r"o_proj\.lora_A\.weight .* has rank 9, above max_lora_rank=8"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_can_save_and_we_cannot_serve(llm, llama, tmp_path, saved_with, message):
    save_adapter(tmp_path, llama.base, **saved_with)
    with pytest.raises(ModelLoadError, match=message):
        use(llm, tmp_path)


def moved_to(module):
    return lambda tensors: tensors.update({name.replace(Q, module): tensors.pop(name) for name in (A, B)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(B), f"lacks the tensor {B}"),
        (lambda tensors: tensors.update({A: torch.ones(8, 43)}), rf"{A} .* has shape \[8, 43\], but .* \[8, 42\]"),
        (lambda tensors: tensors.update({B: torch.ones(72, 7)}), rf"{B} .* has shape \[72, 7\], but .* rank of 8"),
        (lambda tensors: tensors[B][3].fill_(torch.nan), f"{B} .* holds NaN"),
        (lambda tensors: tensors.update({A: tensors[A].to(torch.int8)}), f"{A} .* is torch.int8"),
        (moved_to(Q.replace("layers.1", "layers.2")), r"layers\.2\.self_attn\.q_proj\.lora_A\.weight .* has no place"),
        (moved_to("base_model.model.lm_head"), r"lm_head\.lora_A\.weight .* takes no adapter"),
        (moved_to("layers.0.self_attn.q_proj"), "adapts one module twice"),
        (dict.clear, "has no LoRA matrices"),
    ],
)
def test_an_adapter_that_does_not_fit_its_base_names_the_tensor(llm, adapter, change, message):
    edit_tensors(adapter, change)
    with pytest.raises(ModelLoadError, match=message):
        use(llm, adapter)


def test_an_untrained_pair_needs_no_place(llm, llama, adapter):
    tower = "base_model.model.model.vision_tower.layers.0.q_proj"
    pair = {f"{tower}.lora_A.weight": torch.ones(8, 5), f"{tower}.lora_B.weight": torch.zeros(5, 8)}
    edit_tensors(adapter, lambda tensors: tensors.update(pair))
    assert largest_error(use(llm, adapter), llama.references[:1]) < 1e-3


def test_damaged_and_missing_files_are_named(llm, adapter):
    weights = adapter / "adapter_model.safetensors"
    whole = weights.read_bytes()
    for damaged in (whole[:-1], whole[:100], b"", (1 << 60).to_bytes(8, "little") + whole[8:]):
        weights.write_bytes(damaged)
        with pytest.raises(ModelLoadError, match=r"adapter_model\.safetensors is truncated or damaged"):
            use(llm, adapter)
    weights.unlink()
    with pytest.raises(ModelLoadError, match=r"has no weights: there is no adapter_model\.safetensors"):
        use(llm, adapter)
    (adapter / "adapter_config.json").write_text('{"r": 8')
    with pytest.raises(ModelLoadError, match=r"adapter_config\.json of .* cannot be read"):
        use(llm, adapter)
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(ModelLoadError, match=r"has no adapter_config\.json"):
        use(llm, adapter)
    with pytest.raises(ModelLoadError, match="there is no folder"):
        use(llm, adapter / "absent")


def test_any_value_in_the_config_loads_or_is_refused(llm, adapter):
    path = adapter / "adapter_config.json"
    saved = json.loads(path.read_text())
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("a.*(\\[", max_size=4)
    values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text("q_.*(\\", max_size=3), scalars)
    read = ["r", "lora_alpha", "rank_pattern", "alpha_pattern", "peft_type", "bias", "init_lora_weights", "use_rslora"]

    @settings(max_examples=50)
    @given(st.sampled_from(read), values)
    def check(name, value):
        path.write_text(json.dumps({**saved, name: value}))
        try:
            (result,) = use(llm, adapter)
        except ModelLoadError as error:
            assert str(adapter) in str(error)  # noqa: PT017
        else:
            assert result.finished

    check()


@pytest.mark.parametrize(
    ("saved_with", "message"),
    [
        ({"task_type": "SEQ_CLS"}, r"classifier\.\w+ .* \(modules_to_save\)"),
        ({"bias": "lora_only"}, r"query\.base_layer\.bias .* \(bias='lora_only'\)"),
    ],
)
def test_a_classifiers_trained_head_or_biases_are_not_dropped(tmp_path, saved_with, message):
    folder = checkpoints.save_bert(tmp_path / "base", transformers.BertForSequenceClassification)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    save_adapter(tmp_path / "adapter", base, target_modules=["query"], **saved_with)
    with pytest.raises(ModelLoadError, match=message):
        LLM(tmp_path / "adapter", device="cpu")


def test_an_adapter_as_the_model_needs_its_base(adapter):
    for base, message in ((None, "names no base"), ("/gone", "is an adapter of /gone, but there is no folder")):
        checkpoints.edit_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(ModelLoadError, match=message):
            LLM(adapter, device="cpu")


def test_bad_lora_requests(llm, llama):
    with pytest.raises(InvalidRequestError, match="lora_request must be a LoRARequest"):
        llm.generate("a", lora_request="adapter")
    with pytest.raises(InvalidRequestError, match="1 prompts but 4 LoRA requests"):
        llm.generate("a", lora_request=llama.requests)
    with pytest.raises(InvalidRequestError, match="lora_int_id must be"):
        LoRARequest("a", 0, "b")
