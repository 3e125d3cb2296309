"""The loader's side of a quantised checkpoint, with a format that stores canonical weights as they are."""

import ast
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hotshoe import LLM, ModelLoadError
from hotshoe.checkpoint import formats
from hotshoe.layers import CheckpointNames
from hotshoe.plugin import Capabilities, EightBitWeight, FourBitWeight, ShardableFormat, WeightFormat, WeightLayout
from tests.support import checkpoints
from tests.support.gguf_files import tiny_model
from tests.support.layers import as_dense, as_files, assert_same_weights, load_linear
from tests.support.platforms import HostPlatform
from tests.support.reference import assert_matches_reference, greedy, random_prompts

UP = "model.layers.1.mlp.up_proj"


class Plain(WeightFormat):
    def needs(self, present):
        if "codes" in present:
            return ("codes", "scales", *{"zeros", "table", "permutation"}.intersection(present))
        return ("values", "scales") if "values" in present else None

    def decode(self, tensors, shape):
        if "values" in tensors:
            return EightBitWeight(**tensors, block=(16, 32))
        return FourBitWeight(**tensors, group_size=2)


class Sharded(ShardableFormat):
    def needs(self, present):
        return ("values", "scales") if "values" in present else None

    def layout(self, module):
        layout = WeightLayout(kind="int8", shape=module.shape, block=(16, 32))
        module.expect("values", [torch.int8], module.shape)
        module.expect("scales", [torch.float32], layout.grid)
        return layout

    def decode_shard(self, tensors, shard):
        values = tensors["values"][shard.rows.start : shard.rows.stop, shard.columns.start : shard.columns.stop]
        return EightBitWeight(values=values, scales=shard.per_block(tensors["scales"]), block=shard.block)


class ByRows(WeightFormat):
    def needs(self, present):
        return ("levels", "steps") if "levels" in present else None

    def decode(self, tensors, shape):
        return EightBitWeight(values=tensors["levels"], scales=tensors["steps"], block=(1, shape[1]))


@pytest.fixture(autouse=True)
def plain_format(install_plugin):
    install_plugin(
        "plain-format",
        f"""
        from hotshoe.plugin import WeightFormatSpec, hookimpl

        @hookimpl
        def hotshoe_weight_formats():
            return [
                WeightFormatSpec(method="plain", format="{__name__}:Plain"),
                WeightFormatSpec(method="by-rows", format="{__name__}:ByRows"),
            ]
        """,
    )


def quantise(kind, outputs, inputs):
    """Returns random tensors of a kind, and the weight that they stand for, worked out one entry at a time."""
    entries = [(n, k) for n in range(outputs) for k in range(inputs)]
    weight = torch.zeros(outputs, inputs)
    if kind in (torch.int8, torch.float8_e4m3fn):
        values = torch.randint(-100, 100, (outputs, inputs)).to(kind)
        stored = {"values": values, "scales": torch.rand(-(-outputs // 16), -(-inputs // 32)) / 200}
        numbers, scales = values.float().tolist(), stored["scales"].tolist()
        return stored, torch.tensor([numbers[n][k] * scales[n // 16][k // 32] for n, k in entries]).view_as(weight)
    groups = (outputs, inputs // 2)
    stored = {"codes": torch.randint(256, groups, dtype=torch.uint8), "scales": torch.rand(groups) / 20}
    stored |= (
        {"table": torch.linspace(-2, 2, 16) ** 3}
        if kind == "table"
        else {"zeros": torch.randint(16, groups, dtype=torch.uint8)}
    )
    stored |= {"permutation": torch.randperm(inputs).int()} if kind == "permuted" else {}
    lists, rows = {name: tensor.tolist() for name, tensor in stored.items()}, weight.tolist()
    for n, k in entries:
        code = lists["codes"][n][k // 2] // 16 ** (k % 2) % 16
        level = lists["table"][code] if kind == "table" else code - lists["zeros"][n][k // 2]
        rows[n][lists.get("permutation", range(inputs))[k]] = level * lists["scales"][n][k // 2]
    return stored, torch.tensor(rows)


def save_quantised(folder, kinds):
    """Quantises the projections with each kind in turn, and returns a float twin."""
    torch.manual_seed(0)
    twin, twin_weights = shutil.copytree(folder, folder.with_name("twin")), {}

    def change(tensors):
        for index, name in enumerate(sorted(name for name in tensors if name.endswith("_proj.weight"))):
            if kind := kinds[index % len(kinds)]:
                stored, twin_weights[name] = quantise(kind, *tensors.pop(name).shape)
                tensors.update({name.replace("weight", suffix): tensor for suffix, tensor in stored.items()})

    checkpoints.edit_tensors(folder, change)
    checkpoints.edit_tensors(twin, lambda tensors: tensors.update(twin_weights))
    checkpoints.edit_json(folder / "config.json", quantization_config={"quant_method": "plain"})
    return twin


@pytest.mark.parametrize(
    "kinds",
    [[torch.int8], [torch.float8_e4m3fn], ["zeros"], ["table"], ["permuted"], [torch.int8, None, "table", "zeros"]],
    ids=str,
)
def test_a_quantised_model_matches_its_float_twin(tmp_path, kinds):
    folder = checkpoints.save_llama(tmp_path / "model", attention_bias=True)
    twin = save_quantised(folder, kinds)
    assert_matches_reference(twin, LLM(folder, dtype="float32").generate(random_prompts(20), greedy())[0])


def test_a_format_may_keep_its_tensors_for_all_experts_in_stacks(tmp_path):
    folder, twin = tmp_path / "model", tmp_path / "twin"
    model = tiny_model("qwen3moe")
    stacks = {}
    for name, stack in model.named_parameters():
        if ".experts." in name:
            steps = stack.data.abs().amax(-1, keepdim=True) / 127
            levels = (stack.data / steps).round()
            stacks[name] = {f"{name}_levels": levels.to(torch.int8), f"{name}.steps": steps}
            stack.data = levels * steps
    model.save_pretrained(twin, save_original_format=False)
    checkpoints.byte_level_tokenizer().save_pretrained(twin)
    shutil.copytree(twin, folder)

    def change(tensors):
        for name, parts in stacks.items():
            del tensors[name]
            tensors.update(parts)

    checkpoints.edit_tensors(folder, change)
    checkpoints.edit_json(folder / "config.json", quantization_config={"quant_method": "by-rows"})
    assert_matches_reference(twin, LLM(folder, dtype="float32").generate(random_prompts(20), greedy())[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.scales"), f"lacks the tensor {UP}.scales"),
        (lambda t: t.update({f"{UP}.offsets": torch.ones(1)}), f"no place in the model for the tensor {UP}.offsets"),
        (lambda t: t[f"{UP}.scales"].fill_(torch.inf), f"{UP}.scales holds NaN or infinite"),
        (
            lambda t: t.update({f"{UP}.scales": torch.ones(1, 1)}),
            rf"module {UP} .* scales are .*\[1, 1\], not .*\[5, 2\]",
        ),
        (lambda t: t[f"{UP}.values"].view(torch.uint8)[0].fill_(0xFF), f"{UP}.values holds NaN"),
    ],
)
def test_scales_are_checked_like_weights(llama_copy, change, message):
    save_quantised(llama_copy, [torch.float8_e4m3fn])
    checkpoints.edit_tensors(llama_copy, change)
    with pytest.raises(ModelLoadError, match=message):
        LLM(llama_copy)


def test_a_kind_of_weight_that_the_device_lacks_is_refused(on_platform, llama_copy):
    save_quantised(llama_copy, ["table"])
    platform = type("Dense", (HostPlatform,), {"capabilities": lambda self: Capabilities(weights=("dense",))})
    with pytest.raises(ModelLoadError, match="is 4bit, and the device takes dense"):
        on_platform(platform, llama_copy)


@pytest.mark.parametrize("split", ["outputs", "inputs"])
@pytest.mark.parametrize("kind", [torch.int8, "zeros", "table"], ids=str)
def test_a_format_that_can_only_decode_is_cut_all_the_same(kind, split):
    tensors, dense = quantise(kind, 60, 84)
    tensors = as_files({f"layer.{suffix}": tensor for suffix, tensor in tensors.items()})
    for rank, own in enumerate(dense.chunk(3, dim=int(split == "inputs"))):
        layer, _ = load_linear(tensors, 84, 60, reader=Plain({}), split=split, rank=(rank, 3))
        assert_same_weights(as_dense(layer.weight, own.shape[1]), own)


@pytest.mark.parametrize("split", ["outputs", "inputs"])
def test_a_shardable_format_decodes_only_its_ranks_part(split):
    stored, dense = quantise(torch.int8, 60, 84)
    stored["scales"][-1, -1] = torch.nan
    tensors = as_files({f"layer.{suffix}": tensor for suffix, tensor in stored.items()})
    for rank, own in enumerate(dense.chunk(3, dim=int(split == "inputs"))[:2]):
        layer, size = load_linear(tensors, 84, 60, reader=Sharded({}), split=split, rank=(rank, 3))
        assert_same_weights(as_dense(layer.weight, own.shape[1]), own)
        assert size == layer.weight.weight.values.nbytes + layer.weight.weight.scales.nbytes
    with pytest.raises(ModelLoadError, match=r"layer\.scales holds NaN"):
        load_linear(tensors, 84, 60, reader=Sharded({}), split=split, rank=(2, 3))


def test_the_built_in_formats_import_only_the_plugin_api():
    imported = set()
    for path in Path(formats.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    ours = {name for name in imported if name.startswith("hotshoe") and not name.startswith(formats.__name__)}
    assert ours == {"hotshoe.plugin"}


@pytest.mark.parametrize("kind", [torch.int8, "table"], ids=str)
def test_cutting_and_joining_keep_integer_products(kind):
    class Fast(Plain):
        def decode(self, tensors, shape):
            return replace(super().decode(tensors, shape), integer_products=True)

    tensors = as_files({f"{part}.{suffix}": each for part in "ab" for suffix, each in quantise(kind, 8, 32)[0].items()})
    names = CheckpointNames(renames={"layer": ("a", "b")})
    layer, _ = load_linear(tensors, 32, (8, 8), names=names, reader=Fast({}), split="outputs", rank=(1, 2))
    assert layer.weight.weight.integer_products
