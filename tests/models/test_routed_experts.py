"""The routed experts layer against transformers' own modules, from each form that files have."""

import itertools
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from hotshoe import ModelLoadError
from hotshoe.checkpoint.loader import WeightLoader
from hotshoe.layers import CheckpointNames, ExpertNames, ModelContext, Ranks, RoutedExperts
from hotshoe.plugin import ExpertsSpec, Ops, PlatformConfig, StackedExperts
from hotshoe.portable import PortableOps
from hotshoe.portable import _experts as portable_experts
from hotshoe_cpu._platform import CpuPlatform
from tests.support import checkpoints, families, quantised, tiny
from tests.support.layers import as_files, reader_for
from tests.support.platforms import HostPlatform
from tests.support.reference import greedy, reference_logits
from tests.support.released import released_device  # noqa: F401

COUNT, CHOSEN, SIZE, INNER = 5, 2, 64, 64
SIZES = dict(count=COUNT, chosen=CHOSEN, size=SIZE, inner_size=INNER)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = torch.randn(parameter.shape) / 6
    return module.requires_grad_(False)


def config(model_type, **fields):
    return transformers.AutoConfig.for_model(model_type, hidden_size=SIZE, experts_implementation="eager", **fields)


def qwen():
    module = randomised(Qwen3MoeExperts(config("qwen3_moe", num_experts=COUNT, moe_intermediate_size=INNER)))
    return module, module.state_dict(), ExpertsSpec(**SIZES), {}


def qwen_one_by_one():
    module, _, spec, _ = qwen()
    tensors = {}
    for index in range(COUNT):
        tensors[f"{index}.w1.weight"], tensors[f"{index}.w3.weight"] = module.gate_up_proj[index].chunk(2)
        tensors[f"{index}.w2.weight"] = module.down_proj[index]
    return module, tensors, spec, {"names": ExpertNames(gate="w1", up="w3", down="w2")}


def gpt_oss():
    module = randomised(GptOssExperts(config("gpt_oss", num_local_experts=COUNT, intermediate_size=INNER)))
    module.limit = 1.0
    spec = ExpertsSpec(**SIZES, limit=1.0, alpha=module.alpha, offset=1.0)
    return module, module.state_dict(), spec, {"bias": True, "names": ExpertNames(transposed=True, interleaved=True)}


def nemotron():
    module = randomised(NemotronHExperts(config("nemotron_h", n_routed_experts=COUNT, moe_intermediate_size=INNER)))
    return module, module.state_dict(), ExpertsSpec(**SIZES, activation="relu2", gated=False), {}


def llama4():
    module = randomised(Llama4TextExperts(config("llama4_text", num_local_experts=COUNT, intermediate_size=INNER)))

    def mix(x, experts, shares):
        of_all = torch.zeros(len(x), COUNT).scatter(1, experts, shares)
        return module((of_all.T[..., None] * x).flatten(0, 1)).view(COUNT, *x.shape).sum(0)

    return mix, module.state_dict(), ExpertsSpec(**SIZES, scales_input=True), {"names": ExpertNames(transposed=True)}


class WithoutStacks(HostPlatform):
    def ops(self, precision):
        table = type("Declines", (PortableOps,), {"routed_experts": Ops.routed_experts})
        return table(self.device, precision)


class Unsummed(Ranks):
    def sum(self, x):
        return x


def load(tensors, spec, platform=HostPlatform, rank=(0, 1), reader=None, **options):
    platform = platform(PlatformConfig())
    precision = platform.precision("float32")
    ranks = Unsummed(index=rank[0], count=rank[1])
    ops = platform.ops(precision)
    context = ModelContext(
        task="generate", ops=ops, attention=None, device=platform.device, precision=precision, ranks=ranks
    )
    root = torch.nn.ModuleDict({"experts": RoutedExperts(context, spec, **options)})
    files = as_files({f"experts.{name}": tensor for name, tensor in tensors.items()})
    WeightLoader(root, CheckpointNames(), files, "the file", reader, ("4bit", "int8")).load(lambda size: None)
    return root["experts"]


def routed(tokens, count=COUNT):
    return torch.randn(tokens, SIZE), torch.rand(tokens, count).argsort()[:, :CHOSEN], torch.rand(tokens, CHOSEN)


@pytest.mark.parametrize("platform", [HostPlatform, CpuPlatform, WithoutStacks])
@pytest.mark.parametrize("family", [qwen, qwen_one_by_one, gpt_oss, nemotron, llama4])
def test_it_computes_what_transformers_does_on_any_number_of_ranks(family, platform):
    reference, tensors, spec, options = family()
    for count in (1, 2):
        layers = [load(tensors, spec, platform, (rank, count), **options) for rank in range(count)]
        for inputs in (routed(1), routed(23)):
            torch.testing.assert_close(sum(layer(*inputs) for layer in layers), reference(*inputs), atol=1e-4, rtol=0)


def test_every_token_may_choose_the_same_experts():
    reference, tensors, spec, _ = qwen()
    x, experts, shares = routed(23)
    experts = experts[:1].expand(23, -1)
    torch.testing.assert_close(load(tensors, spec)(x, experts, shares), reference(x, experts, shares))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda stack: {"down_proj": stack[1:]}, r"experts.down_proj .* \[4, 64, 64\], which is not that of 5 experts"),
        (lambda stack: {"down_proj": stack[:, 1:]}, r"\[5, 63, 64\], but its config implies \[5, 64, 64\]"),
        (lambda stack: {"0.down_proj.weight": stack[0]}, "one expert twice"),
        (lambda stack: {"down_proj_bias": stack[:, 0]}, "no place in the model for the tensor experts.down_proj_bias$"),
    ],
)
def test_a_stack_that_does_not_fit_is_named(change, words):
    _, tensors, spec, _ = qwen()
    with pytest.raises(ModelLoadError, match=words):
        load({**tensors, **change(tensors["down_proj"])}, spec)


class OpCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("tokens", [1, 9, 128])
@pytest.mark.parametrize(("size", "inner_size"), [(64, 64), (2048, 768), (7168, 2048)])
def test_the_portable_op_costs_no_more_for_more_experts(size, inner_size, tokens):
    """On the meta device, so that the experts can be as large as Qwen3's and DeepSeek's."""
    meta = torch.device("meta")
    table = PortableOps(meta, HostPlatform(None).precision("float32"))
    counts = set()
    for count in (16, 64, 512):
        spec = ExpertsSpec(count=count, chosen=8, size=size, inner_size=inner_size)
        with meta:
            up, down = torch.empty(count * 2 * inner_size, size), torch.empty(count * size, inner_size)
            inputs = torch.empty(tokens, size), torch.empty(tokens, 8, dtype=torch.int32), torch.empty(tokens, 8)
        mix = table.routed_experts(spec, StackedExperts(up=up, down=down))
        with FlopCounterMode(display=False) as flops, OpCounter() as ops:
            mix(*inputs)
        counts.add(ops.count)
        assert 0 < flops.get_total_flops() <= 2 * (tokens * 8 * 2 * 3 * size * inner_size)
    assert len(counts) == 1


def test_the_portable_op_in_several_passes(monkeypatch):
    monkeypatch.setattr(portable_experts, "_WEIGHTS_IN_A_PASS", 12 * 2 * INNER * SIZE)
    reference, tensors, spec, _ = qwen()
    inputs = routed(23)  # eight tiles, in passes of two
    torch.testing.assert_close(load(tensors, spec)(*inputs), reference(*inputs))


@pytest.mark.parametrize("platform", [HostPlatform, CpuPlatform])
@pytest.mark.parametrize("name", ["gptq-act-order", "gptq-8bit-act-order"])
def test_experts_with_act_order_are_stacked_though_each_has_its_own_order(platform, name, monkeypatch):
    def groups(inputs, size, shuffled):
        seed = index + COUNT * (matrix == "w2")  # the gate and what it multiplies were calibrated on the same inputs
        return torch.randperm(inputs, generator=torch.Generator().manual_seed(seed)) // size

    monkeypatch.setattr(quantised, "_groups", groups)
    monkeypatch.delattr(RoutedExperts, "_project")  # by which every expert would run on every token
    reference, dense, spec, options = qwen_one_by_one()
    settings, write = quantised.FORMATS[name]
    tensors = {}
    for index, matrix in itertools.product(range(COUNT), ("w1", "w3", "w2")):
        weight = dense[f"{index}.{matrix}.weight"]  # a view of the reference's own
        stored, rounded = write(weight)
        weight.copy_(rounded)
        tensors |= {f"{index}.{matrix}.{suffix}": tensor for suffix, tensor in stored.items()}
    layer = load(tensors, spec, platform, reader=reader_for(settings), **options)
    for inputs in (routed(1), routed(23)):
        torch.testing.assert_close(layer(*inputs), reference(*inputs), atol=1e-4, rtol=0)


def mxfp4():
    """Return gpt-oss's experts, with the weights that transformers unpacks from random bytes, and those bytes."""
    module, _, spec, options = gpt_oss()
    tensors = {name: tensor for name, tensor in module.state_dict().items() if name.endswith("_bias")}
    for name, outputs, inputs in (("gate_up_proj", 2 * INNER, SIZE), ("down_proj", SIZE, INNER)):
        blocks = torch.randint(256, (COUNT, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        getattr(module, name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return module, tensors, spec, {**options, "reader": reader_for({"quant_method": "mxfp4"})}


@pytest.mark.parametrize("platform", [HostPlatform, CpuPlatform])
@pytest.mark.parametrize("ranks", [1, 4])  # four cut through the groups of 32
def test_mxfp4(platform, ranks):
    reference, tensors, spec, options = mxfp4()
    inputs = routed(23)
    result = sum(load(tensors, spec, platform, (rank, ranks), **options)(*inputs) for rank in range(ranks))
    torch.testing.assert_close(result, reference(*inputs), atol=1e-4, rtol=0)


def test_an_mxfp4_scale_of_nan_is_refused():
    _, tensors, spec, options = mxfp4()
    tensors["down_proj_scales"][3, 1, 0] = 255
    with pytest.raises(ModelLoadError, match=r"experts\.3\.down_proj .* scales hold NaN"):
        load(tensors, spec, **options)


def test_gpt_oss_as_published(tmp_path, released_device):  # noqa: F811
    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()

    unpacked = {}
    dense = tmp_path / "dense"
    tiny.save(dense, "gpt_oss", hidden_size=64, intermediate_size=64)
    packed = shutil.copytree(dense, tmp_path / "packed")
    checkpoints.edit_tensors(packed, pack)
    checkpoints.edit_tensors(dense, lambda tensors: tensors.update(unpacked))
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    checkpoints.edit_json(packed / "config.json", quantization_config=settings)
    for device in ("cpu", released_device):
        families.assert_generates_like_transformers(families.load(packed, device=device), dense)

    (result,) = families.load(packed, dtype="auto").generate(families.PROMPTS[2:], greedy(1, prompt_logprobs=0))
    ids = result.prompt_token_ids
    expected = reference_logits(dense, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    ours = torch.tensor([row[token].logprob for row, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)])
    assert (ours - expected).abs().median() < 0.05  # with integer products, which may tip a close routing


def test_mixtral_saved_as_it_is_in_memory(tmp_path):
    tiny.save(tmp_path, "mixtral", as_in_memory=True)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    families.assert_generates_like_transformers(families.load(tmp_path), tmp_path)
