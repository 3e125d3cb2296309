"""Turns a function of tensors into a pure graph. Every tensor that it reads or writes becomes an input.

All the kit's use of torch's tracing machinery is in this file.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from hotshoe.plugin import DeviceError

_aten = torch.ops.aten


@dataclass(frozen=True, kw_only=True)
class TracedGraph:
    """A pure function of tensors, at fixed shapes, for `CompilerPlatform.compile`."""

    module: fx.GraphModule
    """Core ATen ops and the platform's `kept_ops`, with no constant tensors. It returns a flat tuple.

    Each node's `meta["val"]` is a tensor without data that has its shape and type.
    """
    input_names: tuple[str, ...]
    """A name for each input, such as "layers.0.mlp.down_proj.weight.weight", "cache.3" or "arguments[0].positions"."""
    updated: tuple[int, ...]
    """The inputs whose new values are the last outputs, in order. Nothing reads the old, so reuse their memory."""


class Trace(NamedTuple):
    """A graph, the tensors that are its inputs after the arguments, and how its first outputs nest."""

    graph: TracedGraph
    captured: list[Tensor]
    results: pytree.TreeSpec


class Described(NamedTuple):
    """What tracing needs of a tensor."""

    shape: torch.Size
    dtype: torch.dtype


def trace(
    function: Callable[..., Any],
    arguments: Mapping[str, Described],
    names: Mapping[int, str],
    kept_ops: Collection[Any],
) -> Trace:
    """Trace `function(*arguments)`. `names` has, by their `id`, the names of tensors that it may use besides those."""
    recorder = _Recorder(kept_ops)
    capture = _Capture()
    nesting = []

    def run() -> tuple[list[Tensor], list[Tensor]]:
        # Each input starts as an `empty` of its own, whose node then becomes a placeholder.
        stand_ins = [recorder.new_input(each) for each in arguments.values()]
        capture.new_input = recorder.new_input
        with capture:
            results, structure = pytree.tree_flatten(function(*stand_ins))
        nesting.append(structure)
        return [each for each in results if each is not None], [*stand_ins, *capture.stand_ins.values()]

    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), recorder:
        results, finals = torch.func.functionalize(run)()

    final_nodes = [recorder.node_of(each) for each in finals]
    updated = [index for index, node in enumerate(final_nodes) if node is not recorder.inputs[index]]
    outputs = (*map(recorder.node_of, results), *(final_nodes[index] for index in updated))
    captured = [*capture.tensors, *recorder.constants.values()]
    input_names = [*arguments, *(names.get(id(each), f"tensor.{index}") for index, each in enumerate(captured))]
    module = _finished(recorder.graph, [*recorder.inputs, *recorder.constants], outputs)
    return Trace(TracedGraph(module=module, input_names=tuple(input_names), updated=tuple(updated)), captured, *nesting)


def _finished(graph: fx.Graph, inputs: Sequence[fx.Node], outputs: tuple[fx.Node, ...]) -> fx.GraphModule:
    graph.output(outputs)
    with graph.inserting_before(next(iter(graph.nodes))):
        placeholders = [graph.placeholder(f"input_{index}") for index in range(len(inputs))]
    for node, placeholder in zip(inputs, placeholders, strict=True):
        placeholder.meta = node.meta
        node.replace_all_uses_with(placeholder)
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    return fx.GraphModule(nn.Module(), graph)


class _Capture(TorchFunctionMode):
    """Replaces each real tensor that the function uses, such as a weight or the cache, by an input."""

    new_input: Callable[[Tensor], Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.stand_ins: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_map(self._stand_in, args), **_map(self._stand_in, kwargs or {}))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor) or torch._is_functional_tensor(tensor):
            return tensor
        if id(tensor) not in self.stand_ins:
            self.tensors.append(tensor)
            self.stand_ins[id(tensor)] = self.new_input(tensor)
        return self.stand_ins[id(tensor)]


class _Recorder(TorchDispatchMode):
    """Adds a node for each op, once it is free of mutation and decomposed."""

    def __init__(self, kept_ops: Collection[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.inputs: list[fx.Node] = []
        self.constants: dict[fx.Node, Tensor] = {}
        self._kept_ops = kept_ops
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # with the tensor, so that its id is not reused

    def new_input(self, like: Described | Tensor) -> Tensor:
        stand_in = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        self.inputs.append(next(iter(reversed(self.graph.nodes))))
        return stand_in

    def node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:  # as from `torch.tensor([1, 2])`
            node = self.graph.call_function(_aten.empty.memory_format, (tensor.shape,))
            self.constants[node] = tensor
            self._bind(tensor, node)
        return self._nodes[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # asks for a tensor's device
            return func(*args, **kwargs)
        if func not in self._kept_ops and func.overloadpacket not in self._kept_ops:
            with self:
                result = _decompositions().get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func._schema.is_mutable:
            raise DeviceError(f"{func} changes a tensor in a way that cannot be traced")
        target = _aten.alias.default if func is _aten.lift_fresh.default else func
        node = self.graph.call_function(target, _map(self.node_of, args), _map(self.node_of, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._bind(result, node)
        else:
            node.meta["val"] = result
            for index, each in enumerate(result or ()):
                self._bind(each, self.graph.call_function(operator.getitem, (node, index)))
        return result

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        node.meta["val"] = tensor
        self._nodes[id(tensor)] = tensor, node


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(torch.export.default_decompositions().decomp_table)


def _map(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """An op's arguments nest only in these, and torch's pytree would double the time of a trace."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map(partial(_map, function), tree))
    if isinstance(tree, dict):
        return {name: _map(function, each) for name, each in tree.items()}
    return tree
