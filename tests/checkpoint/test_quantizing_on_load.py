import pytest
import torch
from transformers import AutoModelForCausalLM

from hotshoe import LLM, ConfigurationError
from hotshoe.checkpoint.quantizer import Quantizer
from hotshoe.layers import Linear, ModelContext, Router
from hotshoe.plugin import Capabilities
from hotshoe.portable import PortableMatrix
from tests.support import checkpoints, quantised
from tests.support.platforms import HostPlatform
from tests.support.reference import answers, assert_matches_reference, greedy, random_prompts

LAYER = Linear(ModelContext(task="generate", ops=None, attention=None, device=None, precision=None), 1, 1, bias=False)


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    # The MLP's 80 inputs are no whole number of groups.
    return checkpoints.save_llama(tmp_path_factory.mktemp("wide"), hidden_size=96, head_dim=16, intermediate_size=80)


def restored(kind, weight):
    rounded = Quantizer(kind, ["int8", "4bit"])(LAYER, weight)
    return PortableMatrix(rounded, torch.device("cpu"), torch.float32).rows(torch.arange(len(weight)).int())


@pytest.mark.parametrize(("kind", "levels", "share"), [("int8", 127, 0.95), ("4bit", 8, 0.8)])
@pytest.mark.parametrize("size", [1e-12, 0.02, 1e12])
def test_it_errs_less_than_rounding_each_group_to_even_levels(kind, levels, share, size):
    weight = torch.randn(300, 512, generator=torch.Generator().manual_seed(0)) * size
    groups = weight.view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -levels
    plain = (groups / step).round().clamp(-levels, levels - (levels == 8)) * step
    error = ((restored(kind, weight) - weight) / size).square().sum()
    assert error < share * ((plain - groups) / size).square().sum()


@pytest.mark.parametrize("kind", ["int8", "4bit"])
def test_zeros_stay_zeros(kind):
    weight = torch.zeros(2, 64)
    weight[1, 5] = 3
    result = restored(kind, weight)
    assert torch.equal(result == 0, weight == 0)
    assert result[1, 5] == pytest.approx(3, rel=0.01)


@torch.no_grad()
def twin_logprobs(folder, kind, token_ids):
    """From transformers, with the rounded weights put in. The vocabulary's matrices get 8 bits at the least."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if kind and weight.ndim == 2 and "down_proj" not in name:
            weight[:] = restored(kind if ".layers." in name else "int8", weight)
    ids = torch.tensor([token_ids])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@pytest.mark.parametrize(("quantization", "kind"), [("int8", "int8"), ("int4", "4bit")])
def test_a_model_answers_as_its_rounded_weights_say(wide_llama, quantization, kind):
    (prompt,) = random_prompts(200)
    expected, eight_bit, original = (
        twin_logprobs(wide_llama, each, prompt["prompt_token_ids"]) for each in (kind, "int8", None)
    )

    def error(dtype):
        llm = LLM(wide_llama, quantization=quantization, dtype=dtype)
        (result,) = llm.generate(prompt, greedy(1, prompt_logprobs=0))
        return (
            torch.tensor([each.logprob for row in result.prompt_logprobs[1:] for each in row.values()]) - expected
        ).abs()

    assert error("float32").max() < 1e-3
    # Rounding activations to 8 bits costs about what rounding the weights to 8 bits does.
    assert 0.25 < error("auto").mean() / (eight_bit - original).abs().mean() < 2


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_integer_products_give_the_same_bits_batched(wide_llama, quantization):
    llm = LLM(wide_llama, quantization=quantization, max_num_batched_tokens=37)
    prompts = random_prompts(90, 1, 33)
    assert answers(llm.generate(prompts, greedy())) == [answers(llm.generate(each, greedy()))[0] for each in prompts]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("awq", {"quantization": "awq_marlin"}),
        ("awq", {"quantization": "AWQ"}),
        ("gptq", {"quantization": "gptq_marlin"}),
        ("fbgemm_fp8", {"quantization": "fp8"}),
        ("bnb-nf4", {"quantization": "bitsandbytes", "load_format": "bitsandbytes"}),
        ("bnb-int8", {"quantization": "bitsandbytes", "hf_overrides": {"quantization_config": {"load_in_8bit": True}}}),
    ],
)
def test_vllms_names_for_the_stored_format_change_nothing(tmp_path, name, options):
    folder, twin = quantised.save_quantised_llama(tmp_path / "model", name)
    assert_matches_reference(twin, LLM(folder, dtype="float32", **options).generate(random_prompts(9), greedy(2))[0])


@pytest.mark.parametrize("name", ["gptq", "fbgemm_fp8"])
def test_random_weights_are_about_as_narrow_as_the_checkpoints(tmp_path, name):
    folder, _ = quantised.save_quantised_llama(tmp_path / "model", name)
    unquantised = {"hf_overrides": {"quantization_config": None}}
    narrow, dense = (
        LLM(folder, load_format="dummy", dtype="bfloat16", **options)._factory.runtime.plan.weights
        for options in ({}, unquantised)
    )
    assert narrow / dense == pytest.approx(0.4 if name == "gptq" else 0.57, abs=0.04)


def test_what_cannot_be_done_is_refused(wide_llama, on_platform):
    with pytest.raises(ConfigurationError, match=r"must be 'int8' or 'int4' .* not 'awq'"):
        LLM(wide_llama, quantization="awq")
    with pytest.raises(ConfigurationError, match=r"quantised already \(fp8\), so leave out quantization='int4'"):
        LLM(wide_llama, quantization="int4", hf_overrides={"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(ConfigurationError, match=r"leave out load_format='bitsandbytes'; quantization='int4'"):
        LLM(wide_llama, load_format="bitsandbytes")

    class DenseOnly(HostPlatform):
        def capabilities(self):
            return Capabilities(weights=("dense",))

    with pytest.raises(ConfigurationError, match="has no quantization='int8'; its weights are dense"):
        on_platform(DenseOnly, wide_llama, quantization="int8")


def test_a_subclass_of_linear_is_rounded_but_a_router_is_not():
    class Projection(Linear):
        pass

    quantizer = Quantizer("4bit", ["int8", "4bit"])
    # Half a byte for each weight, and four bytes for each scale.
    assert quantizer.size(Projection(LAYER.context, 64, 8, bias=False), (8, 64)) == 256 + 4 * 16
    assert quantizer.size(Router(LAYER.context, 64, 8, bias=False), (8, 64)) is None
