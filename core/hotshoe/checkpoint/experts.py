"""Experts in checkpoints. A stack in a file is read as one tensor for each expert, and devices get stacks."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe._types.errors import ModelLoadError
from hotshoe.checkpoint.parts import Wanted
from hotshoe.checkpoint.quantised import Weight, join
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.layers import RoutedExperts, WeightedLayer, WeightSpec
from hotshoe.plugin import EightBitWeight, ExpertsSpec, FourBitWeight, PackedWeight, StackedExperts

# A stack's name, and what follows it after a dot or an underscore. That is the tensor's name in one expert's module.
_STACKED = re.compile(r"(.+\.(?:gate_up|gate|up|down)_proj)(?:[._](.+))?")
_OTHER_SUFFIXES = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


class _Stack(NamedTuple):
    """A stack that a file may have."""

    name: str
    modules: Sequence[str]
    """The matrices that it holds of each expert, one after the other or interleaved."""
    shape: tuple[int, int]
    """Their outputs together, and their inputs."""


def unstack_experts(
    tensors: dict[str, StoredTensor], weights: Sequence[tuple[WeightedLayer, WeightSpec, list[Wanted]]], origin: str
) -> None:
    """Replace each stack among `tensors` with its slices, under the names that its layer wants."""
    of_first_expert: dict[RoutedExperts, list[Wanted]] = {}
    for layer, spec, wanted in weights:
        if isinstance(layer, RoutedExperts) and spec.is_matrix and spec.name.startswith("0."):
            of_first_expert.setdefault(layer, []).extend(wanted)
    by_stack: dict[str, list[re.Match[str]]] = {}
    for found in filter(None, map(_STACKED.fullmatch, tensors)):
        by_stack.setdefault(found[1], []).append(found)
    for layer, wanted in of_first_expert.items():
        path = wanted[0].name.rpartition(".0.")[0]
        for stack in _possible_stacks(wanted, gated=layer.spec.gated):
            for found in by_stack.pop(f"{path}.{stack.name}", ()):
                tensor = tensors.pop(found[0])
                suffix = _OTHER_SUFFIXES.get(found[2], found[2])
                for name, piece in _slices(tensor, stack, suffix, layer, origin):
                    other = tensors.setdefault(f"{path}.{name}", piece)
                    if other is not piece:
                        raise ModelLoadError(f"{origin} has one expert twice, in {tensor.name} and as {other.name}")


def _possible_stacks(wanted: Sequence[Wanted], *, gated: bool) -> list[_Stack]:
    *up, down = [each.name.rpartition(".0.")[2].removesuffix(".weight") for each in wanted]
    outputs, inputs = wanted[0].shape
    stacks = [
        _Stack("gate_up_proj" if gated else "up_proj", up, (len(up) * outputs, inputs)),
        _Stack("down_proj", [down], (inputs, wanted[-1].shape[1])),
    ]
    if len(up) == 2:
        stacks += [_Stack("gate_proj", up[:1], (outputs, inputs)), _Stack("up_proj", up[1:], (outputs, inputs))]
    return stacks


def _slices(
    tensor: StoredTensor, stack: _Stack, suffix: str, layer: RoutedExperts, origin: str
) -> Iterator[tuple[str, StoredTensor]]:
    count = layer.spec.count
    if tensor.read_rows and tensor.shape[:1] == (count,) and len(tensor.shape) > 1:
        is_in_halves = len(tensor.shape) == 3 and tensor.shape[1] % 2 == 0 and not layer.names.interleaved
        if len(stack.modules) == 1 or is_in_halves:
            yield from _slices_of_rows(tensor, [f"{module}.{suffix}" for module in stack.modules])
            return
    if "scale" in suffix and tensor.shape in ((), (1,)):  # one for the whole stack
        yield from ((f"{index}.{module}.{suffix}", tensor) for module in stack.modules for index in range(count))
        return
    parts = len(stack.modules)
    shape = tensor.shape[1:]
    where = f"the tensor {tensor.name} of {origin} has shape {list(tensor.shape)}"
    transposed = False
    if suffix == "weight":
        outputs, inputs = stack.shape
        matrix = (outputs, inputs // 2 if tensor.dtype == torch.uint8 else inputs)  # bytes hold two weights
        if shape not in (matrix, matrix[::-1]):
            raise ModelLoadError(f"{where}, but its config implies {[count, *matrix]}")
        transposed = layer.names.transposed if shape[0] == shape[1] else shape != matrix
    elif tensor.name.endswith("_weight_scale") and len(shape) == 2:  # ModelOpt keeps the model's order of axes
        transposed = layer.names.transposed
    if transposed:
        shape = shape[::-1]
    if not shape or tensor.shape[0] != count or shape[0] % parts:
        raise ModelLoadError(f"{where}, which is not that of {count} experts' {' and '.join(stack.modules)}")
    height = shape[0] // parts
    for part, module in enumerate(stack.modules):
        rows = slice(part, None, parts) if layer.names.interleaved else slice(part * height, (part + 1) * height)
        for index in range(count):
            read = tensor.read
            if tensor.is_downloaded:
                read = partial(_read_slice, tensor, index, rows, transposed=transposed)
            size = tensor.size // (count * parts)
            yield (
                f"{index}.{module}.{suffix}",
                StoredTensor(tensor.name, (height, *shape[1:]), tensor.dtype, size, read),
            )


def _slices_of_rows(stack: StoredTensor, names: Sequence[str]) -> Iterator[tuple[str, StoredTensor]]:
    """Slice a container's stack, which is never transposed, so that reading one expert touches no other."""
    shape = (stack.shape[1] // len(names), *stack.shape[2:])
    height = math.prod(shape[:-1])

    def read_rows(first: int, rows: range) -> Tensor | PackedWeight:
        assert stack.read_rows is not None
        return stack.read_rows(range(first + rows.start, first + rows.stop))

    for position, (index, name) in enumerate(itertools.product(range(stack.shape[0]), names)):
        yield f"{index}.{name}", StoredTensor.by_rows(stack.name, shape, partial(read_rows, position * height))


def _read_slice(stack: StoredTensor, index: int, rows: slice, *, transposed: bool) -> Tensor:
    expert = stack.read()[index]
    return (expert.T if transposed else expert)[rows]


def load_stacked(layer: RoutedExperts, readers: Mapping[str, Callable[[], list[Weight]]]) -> bool:
    """Give a layer its experts as stacks. Return False if they differ in layout, or the device wants none."""
    if not layer._stacks:
        return False

    def read(suffix: str, *, down: bool) -> list[Weight]:
        names = [name for name in readers if name.endswith(suffix) and (f".{layer.names.down}." in name) == down]
        return [part for name in names for part in readers[name]()]

    def join_biases(parts: Sequence[Weight]) -> Tensor | None:
        joined = join(parts) if parts else None
        return joined.view(layer.spec.count, -1) if isinstance(joined, torch.Tensor) else None

    ups, up_biases, downs = read(".weight", down=False), read(".bias", down=False), read(".weight", down=True)
    input_orders = None
    if any(getattr(part, "permutation", None) is not None for part in (*ups, *downs)):
        # A rank's share of a permuted `down` takes inputs from every rank.
        input_orders = _input_orders(ups, layer.spec) if layer.context.ranks.count == 1 else None
        if input_orders is None:
            return False
        ups, up_biases = (_in_order_for(downs, parts, layer.spec) for parts in (ups, up_biases))
        ups, downs = ([_without_permutation(part) for part in parts] for parts in (ups, downs))
    up = join(ups)
    del ups
    down = join(downs)
    del downs
    if up is None or down is None:
        return False
    biases = {"up_bias": join_biases(up_biases), "down_bias": join_biases(read(".bias", down=True))}
    return layer._load_stacked(StackedExperts(up=up, down=down, **biases), input_orders)


def _order(weight: Weight, inputs: int) -> Tensor:
    permutation: Tensor | None = getattr(weight, "permutation", None)
    return torch.arange(inputs) if permutation is None else permutation.long()


def _without_permutation(weight: Weight) -> Weight:
    return replace(weight, permutation=None) if isinstance(weight, EightBitWeight | FourBitWeight) else weight


def _input_orders(ups: Sequence[Weight], spec: ExpertsSpec) -> Tensor | None:
    """Return the order of each expert's inputs, unless its gate and what that multiplies have different ones."""
    if any(isinstance(part, PackedWeight) for part in ups):
        return None
    orders = torch.stack([_order(part, spec.size) for part in ups]).view(spec.count, -1, spec.size)
    return orders[:, 0] if (orders == orders[:, :1]).all() else None


def _in_order_for(downs: Sequence[Weight], parts: Sequence[Weight], spec: ExpertsSpec) -> list[Weight]:
    """Put the outputs of each expert's `up` in the order in which its `down` takes them."""
    reordered = []
    for index, part in enumerate(parts):
        order = _order(downs[index * spec.count // len(parts)], spec.inner_size)
        if len(parts) == spec.count and spec.gated:  # one part holds the gate too
            order = torch.cat((order, order + spec.inner_size))
        reordered.append(_rows(part, order))
    return reordered


def _rows(weight: Weight, rows: Tensor) -> Weight:
    if isinstance(weight, Tensor):
        return weight[rows]
    if isinstance(weight, EightBitWeight):
        height, width = weight.block
        return replace(weight, values=weight.values[rows], scales=weight.scales[rows // height], block=(1, width))
    assert isinstance(weight, FourBitWeight)
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return replace(weight, codes=weight.codes[rows], scales=weight.scales[rows], zeros=zeros)
