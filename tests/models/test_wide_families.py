"""Today's families in the wide tier: wrappers' decoders, mixtures, sinks, chunks and shared keys."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.models.gemma3 import modeling_gemma3

from hotshoe import ModelLoadError
from hotshoe.checkpoint.loader import wanted_tensors
from hotshoe.layers import Attention, ModelContext, Ranks
from hotshoe_models.fallback import Fallback
from hotshoe_models.fallback._names import TensorNames
from hotshoe_models.fallback._skeleton import Skeleton
from tests.models import survey
from tests.support import checkpoints, families, quantised, tiny
from tests.support.platforms import HostPlatform

SLOW = pytest.mark.slow


def assert_right(folder, reference, **options):
    assert tiny.largest_error(tiny.load(folder, **options), reference) < 1e-3


def build(model_type, ranks=1, **fields):
    """The model with no weights."""
    config = tiny.config(model_type, **fields)
    config.architectures = ["TransformersForCausalLM"]
    platform = HostPlatform(None)
    precision = platform.precision("float32")
    parts = dict(ops=platform.ops(precision), attention=None, device=platform.device, precision=precision)
    return Fallback(config, ModelContext(task="generate", ranks=Ranks(count=ranks), **parts))


@pytest.mark.parametrize("model_type", ["olmoe", pytest.param("llava", marks=SLOW)])
def test_files_may_hold_tensors_as_they_are_in_memory(tmp_path, model_type):
    assert_right(tmp_path, tiny.save(tmp_path, model_type, as_in_memory=True))


@SLOW
def test_stacks_may_be_transposed_as_qwen3_vl_publishes_them(tmp_path):
    def transpose(tensors):
        tensors.update({name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name})

    reference = tiny.save(tmp_path, "qwen3_vl_moe", as_in_memory=True, moe_intermediate_size=24)
    checkpoints.edit_tensors(tmp_path, transpose)
    assert_right(tmp_path, reference)


def test_a_draft_layer_is_skipped_only_if_the_config_has_one(tmp_path):
    reference = tiny.save(tmp_path, "glm4_moe")
    draft = f"model.layers.{reference.config.num_hidden_layers}.eh_proj.weight"
    checkpoints.edit_tensors(tmp_path, lambda tensors: tensors.update({draft: torch.ones(2, 2)}))
    assert_right(tmp_path, reference, hf_overrides={"num_nextn_predict_layers": 1, "num_mtp_layers": 1})
    with pytest.raises(ModelLoadError, match=f"no place .* {draft}"):
        tiny.load(tmp_path, hf_overrides={"num_nextn_predict_layers": 0, "num_mtp_layers": 0})


def test_a_missing_expert_is_named_as_in_the_file(tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    tiny.save(tmp_path, "minimax_m2")
    checkpoints.edit_tensors(tmp_path, lambda tensors: tensors.pop(name))
    with pytest.raises(ModelLoadError, match=f"lacks the tensor {name}$"):
        tiny.load(tmp_path)


@SLOW
def test_a_tower_is_not_read(tmp_path):
    def spoil(tensors):
        tensors.update({name: each * torch.nan for name, each in tensors.items() if "language_model" not in name})

    reference = tiny.save(tmp_path, "mistral3")
    checkpoints.edit_tensors(tmp_path, spoil)
    assert_right(tmp_path, reference)


@SLOW
def test_gemma_3n_needs_no_package_for_its_tower(tmp_path):
    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors["model.vision_tower.timm_model.conv_stem.conv.weight"] = torch.ones(2, 2, 3, 3)

    reference = tiny.save(tmp_path, "gemma3n_text", as_in_memory=True)
    checkpoints.edit_tensors(tmp_path, wrap)
    wrapper = {"architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n"}
    text_config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**wrapper, "text_config": text_config}))
    assert_right(tmp_path, reference)


@SLOW
def test_a_wrapper_may_be_named_as_its_decoder(tmp_path):
    reference = tiny.save(tmp_path, "qwen3_5")
    assert_right(tmp_path, reference, hf_overrides={"architectures": ["Qwen3_5ForCausalLM"]})


def test_an_override_changes_only_its_own_field_of_the_decoder(tmp_path):
    reference = tiny.save(tmp_path, "gemma3", sliding_window=5)
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    checkpoints.edit_json(tmp_path / "config.json", text_config={**text_config, "sliding_window": 20})
    assert_right(tmp_path, reference, hf_overrides={"text_config": {"sliding_window": 5}})


def test_a_config_may_spell_infinity_as_transformers_does(tmp_path):
    reference = tiny.save(tmp_path, "mamba2")
    assert '"__float__": "Infinity"' in (tmp_path / "config.json").read_text()
    assert_right(tmp_path, reference)


def test_layers_that_share_keys_have_no_cache_of_their_own():
    assert sum(isinstance(each, Attention) for each in build("gemma4_text", num_kv_shared_layers=2).modules()) == 2


@pytest.mark.parametrize(
    ("model_type", "whole"),
    [("gpt_oss", set()), ("gemma3_text", set()), ("olmoe", {"q_proj", "k_proj", "v_proj", "o_proj"})],
)
def test_ranks_share_every_matrix_that_they_can(model_type, whole):
    """OLMoE normalises across heads, so each rank keeps them all."""
    model = build(model_type, ranks=2)
    uncut = [parts for _, spec, parts in wanted_tensors(model, model.names) if spec.is_matrix and spec.cut is None]
    assert {each.name.split(".")[-2] for parts in uncut for each in parts} - {"router", "gate"} == whole


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss"])
def test_layers_are_recorded_as_kernels(tmp_path, model_type):
    tiny.save(tmp_path, model_type)
    llm = tiny.load(tmp_path, device="cpu")
    assert llm._factory.runtime.engine._executor._runner.model.segments < 30  # the rotary angles, once a step


def test_modules_that_only_resemble_our_ops_keep_their_own_code(tmp_path, monkeypatch):
    def clamped_mlp(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-2, 2))

    def shifted_norm(self, x):
        return self._norm(x) * (2 + self.weight)

    def rotate_neighbours(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)

    monkeypatch.setattr(modeling_gemma3.Gemma3MLP, "forward", clamped_mlp)
    monkeypatch.setattr(modeling_gemma3.Gemma3RMSNorm, "forward", shifted_norm)
    monkeypatch.setattr(modeling_gemma3, "rotate_half", rotate_neighbours)
    assert_right(tmp_path, tiny.save(tmp_path, "gemma3_text"))


@SLOW
@pytest.mark.parametrize(("model_type", "name"), [("deepseek_v3", "fp8-block"), ("qwen2_moe", "gptq")])
def test_mixtures_read_published_formats(tmp_path, model_type, name):
    tiny.save(tmp_path / "model", model_type)
    twin = quantised.quantise(tmp_path / "model", name)
    families.assert_generates_like_transformers(families.load(tmp_path / "model"), twin)


@SLOW
def test_quantising_on_load_shrinks_the_decoder_and_stays_close(tmp_path):
    reference = tiny.save(tmp_path, "qwen2_moe", num_experts_per_tok=8)  # so that rounding changes no choice
    llm = tiny.load(tmp_path, quantization="int8")
    stored = sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    assert llm._factory.runtime.engine._executor.footprint().weights < 0.3 * stored
    assert 1e-3 < tiny.largest_error(llm, reference) < 0.3


@SLOW
def test_exaone_as_it_is_published_and_as_transformers_saves_it(tmp_path):
    reference = tiny.save(tmp_path, "exaone")  # which names it a LlamaForCausalLM, with tensors that are not Llama's
    assert_right(tmp_path, reference)
    assert_right(tmp_path, reference, hf_overrides={"architectures": ["ExaoneForCausalLM"]})


@SLOW
def test_falcon_runs_but_not_with_alibi(tmp_path):
    assert_right(tmp_path, tiny.save(tmp_path, "falcon", new_decoder_architecture=True, bias=True))
    with pytest.raises(ModelLoadError, match="attention mask of its own"):
        tiny.load(tmp_path, hf_overrides={"alibi": True})


def test_a_matrix_that_files_hold_transposed_is_turned(tmp_path):
    expected = tiny.save(tmp_path, "ovis2_5").state_dict()
    stored = load_file(tmp_path / "model.safetensors")["vte.weight"]
    names = TensorNames(Skeleton(AutoConfig.from_pretrained(tmp_path), torch.device("cpu"), torch.float32))
    ((name, view),) = names.convert("vte.weight", stored.shape).items()
    assert torch.equal(view(stored), expected[name])


@SLOW
@pytest.mark.parametrize(
    ("model_type", "outcome", "words"),
    [
        *((name, "right", "e-0") for name in ("granitemoe", "ministral3", "ovis2_5", "phimoe")),
        ("diffllama", "refused", "attend more than once"),
        ("kosmos-2.5", "refused", "positions in a way of its own"),
        ("mamba", "refused", "recurrent layer of a kind that Hotshoe lacks (MambaMixer)"),
        ("zamba2", "refused", "layers share weights"),
    ],
)
def test_a_sample_of_the_survey(model_type, outcome, words):
    found, detail = survey.try_family(model_type)
    assert found == outcome
    assert words in detail
