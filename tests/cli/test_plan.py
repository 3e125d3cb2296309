"""`hotshoe plan` on the real configs of two models that did not fit, or did not work, for someone."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest

from hotshoe import LLM, InsufficientMemoryError
from hotshoe.engine.worker import Worker
from hotshoe.plugin import DeviceMemory
from tests.support.layouts import write_json
from tests.support.platforms import HostPlatform

GIB = 1 << 30
VICUNA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
}
VICUNA_BYTES = 2 * 6_738_415_616
HIDDEN, INNER, LAYERS, VOCABULARY, KV = 16384, 53248, 126, 128256, 8 * 128
UNQUANTISED = [f"model.layers.{i}.self_attn.{part}_proj" for i in range(LAYERS) for part in "qkvo"] + [
    f"model.layers.{i}.mlp.{part}_proj" for i in (0, LAYERS - 1) for part in ("gate", "up", "down")
]
LLAMA_405B = {
    **VICUNA,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "torch_dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "fbgemm_fp8",
        "activation_scale_ub": 1200.0,
        "modules_to_not_convert": UNQUANTISED,
    },
}
# On each of eight ranks. The scales of down_proj, and the norms, are whole on all of them.
BY_HAND = (
    2 * VOCABULARY * HIDDEN * 2 // 8
    + LAYERS * (2 * HIDDEN * HIDDEN + 2 * KV * HIDDEN) * 2 // 8
    + 2 * 3 * HIDDEN * INNER * 2 // 8
    + (LAYERS - 2) * (3 * HIDDEN * INNER // 8 + 2 * INNER * 4 // 8 + HIDDEN * 4)
    + (2 * LAYERS + 1) * HIDDEN * 2
)


def headers_of_405b():
    matrices = {"self_attn.q_proj": (HIDDEN, HIDDEN), "self_attn.o_proj": (HIDDEN, HIDDEN)}
    matrices |= {"self_attn.k_proj": (KV, HIDDEN), "self_attn.v_proj": (KV, HIDDEN)}
    matrices |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    yield from ((f"{name}.weight", (VOCABULARY, HIDDEN), "BF16") for name in ("model.embed_tokens", "lm_head"))
    yield "model.norm.weight", (HIDDEN,), "BF16"
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        yield from ((f"{layer}.{name}_layernorm.weight", (HIDDEN,), "BF16") for name in ("input", "post_attention"))
        for name, shape in matrices.items():
            if f"{layer}.{name}" in UNQUANTISED:
                yield f"{layer}.{name}.weight", shape, "BF16"
            else:
                yield f"{layer}.{name}.weight", shape, "F8_E4M3"
                yield f"{layer}.{name}.weight_scale", (shape[0], 1), "F32"


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """A stand-in for the hub that has the 405B's config and headers, and no weights to download."""
    tensors = {name: SimpleNamespace(shape=shape, dtype=dtype) for name, shape, dtype in headers_of_405b()}
    write_json(tmp_path / "config.json", LLAMA_405B)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": dict.fromkeys(tensors, "all.safetensors")})
    for name, stand_in in {
        "is_offline_mode": lambda: False,
        "snapshot_download": lambda *_, **__: tmp_path,
        "parse_safetensors_file_metadata": lambda *_, **__: SimpleNamespace(tensors=tensors),
        "hf_hub_download": lambda *_, **__: pytest.fail("weights were downloaded"),
    }.items():
        monkeypatch.setattr(huggingface_hub, name, stand_in)
    return "stand-in/Llama-3.1-405B-Instruct-FP8"


@pytest.fixture
def vicuna(tmp_path):
    write_json(tmp_path / "config.json", VICUNA)
    return tmp_path


def report(hotshoe, *arguments):
    outcome = hotshoe("plan", *arguments, "--json")
    found = json.loads(outcome.out)
    assert outcome.status == (0 if found["fits"] else 1)
    return found


def test_vicuna_gets_its_whole_context_on_15_gib(hotshoe, vicuna):
    found = report(hotshoe, vicuna, "--device-memory", "15GiB")
    sizes = found["bytes"]
    assert (found["fits"], found["estimate"], found["context"]) == (True, True, 2048)
    assert found["requests_at_full_context"] == 1
    assert sizes["weights"] == VICUNA_BYTES
    assert sizes["cache"] == found["cache_tokens"] * 32 * 2 * 4096 * 2
    assert sizes["weights"] + sizes["activations"] + sizes["cache"] == sizes["total"] <= 0.92 * 15 * GIB
    said = hotshoe("plan", vicuna, "--device-memory", "15GiB").out
    assert "fits with a context of 2048 tokens" in said
    assert "This is an estimate" in said


def test_vicuna_on_12_gib_gets_the_sums_and_a_cure_that_works(hotshoe, vicuna):
    status, out, _ = hotshoe("plan", vicuna, "--device-memory", "12GiB")
    assert status == 1
    for words in ("does not fit", "weights 12.55 GiB", "The budget is 11.04 GiB", "With --tensor-parallel-size 2 it"):
        assert words in " ".join(out.split())
    assert report(hotshoe, vicuna, "--device-memory", "12GiB", "-tp", "2")["context"] == 2048
    assert report(hotshoe, vicuna, "--device-memory", "12GiB", "-q", "int8")["context"] == 2048


@pytest.mark.parametrize(("gibibytes", "fits"), [(15, True), (12, False)])
def test_an_engine_for_vicuna_on_a_simulated_device(on_platform, vicuna, tiny_llama, monkeypatch, gibibytes, fits):
    class Small(HostPlatform):
        def memory(self):
            return DeviceMemory(total=gibibytes * GIB, available=gibibytes * GIB)

    class PlannedError(BaseException):
        pass

    def stop_before_loading(self, plan):
        assert plan.weights == VICUNA_BYTES
        assert 512 <= plan.max_model_len <= plan.blocks * plan.block_size
        assert plan.total <= 0.92 * gibibytes * GIB
        raise PlannedError

    monkeypatch.setattr(Worker, "load", stop_before_loading)
    with pytest.raises(PlannedError) if fits else pytest.raises(InsufficientMemoryError, match=r"weights +12\.55 GiB"):
        on_platform(Small, vicuna, dtype="float16", load_format="dummy", tokenizer=tiny_llama)


def test_the_405b_on_eight_devices_agrees_with_a_calculation_by_hand(hotshoe, on_hub):
    found = report(hotshoe, on_hub, "--device-memory", "80GiB", "--tensor-parallel-size", "8")
    sizes, token_bytes = found["bytes"], LAYERS * 2 * 128 * 2
    assert (found["fits"], found["estimate"], found["context"]) == (True, False, 131072)
    assert sizes["weights"] == BY_HAND
    assert sizes["activations"] < 3 * GIB
    left = int(0.92 * 80 * GIB) - BY_HAND - sizes["activations"]
    assert found["cache_tokens"] == left // (16 * token_bytes) * 16


def test_the_405b_is_estimated_from_its_config_alone(hotshoe, tmp_path):
    write_json(tmp_path / "config.json", LLAMA_405B)
    found = report(hotshoe, tmp_path, "--device-memory", "80GiB", "-tp", "4")
    assert (found["fits"], found["estimate"], found["tensor_parallel_size_for_wanted_context"]) == (False, True, 8)
    assert found["bytes"]["weights"] == pytest.approx(2 * BY_HAND, rel=1e-3)


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_bert"])
def test_it_says_what_the_engine_then_does(hotshoe, as_test_device, request, model):
    folder, device = request.getfixturevalue(model), as_test_device(HostPlatform)
    found, plan = report(hotshoe, folder, "--device", device), LLM(folder, device=device)._factory.runtime.plan
    assert (found["estimate"], found["context"], found["step_tokens"]) == (False, plan.max_model_len, plan.step_tokens)
    assert found["bytes"] == {name: getattr(plan, name) for name in found["bytes"]}


def test_activations_are_counted_for_one_rank(hotshoe, vicuna):
    one, four = (report(hotshoe, vicuna, "--device-memory", "80GiB", "-tp", size)["bytes"] for size in (1, 4))
    # The widest product, gate and up, and a copy of it, for a step of 2048 tokens.
    assert one["activations"] - four["activations"] >= 2048 * 2 * (2 * 11008 * 3 // 4) * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-tp", "3"], "does not divide the model's 32 attention heads. The sizes that work for this model: 1, 2, 4"),
        (["-pp", "2"], "pipeline_parallel_size"),
        (["--max-model-len", "4096"], "exceeds the model's 2048 positions"),
        (["--device-memory", "0"], "--device-memory must be more than 0"),
    ],
)
def test_bad_options_are_named(hotshoe, vicuna, flags, message):
    status, out, err = hotshoe("plan", vicuna, "--device-memory", "16GiB", *flags)
    assert (status, out) == (1, "")
    assert message in err
