"""Runs functions of torch tensors on a device that torch does not know, by tracing and compiling each shape once.

Tensors stay on the host, and the device gets copies. One that a function only reads, such as a weight or a side
buffer, is uploaded again whenever the host has changed it. One that a function writes, such as the cache or a
recurrent state, moves to the device for good.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hotshoe.plugin import DeviceError, Transfer
from hotshoe.portable._tracing import Described, trace

if TYPE_CHECKING:
    from hotshoe.portable._compiler import CompilerPlatform

_COPY = "_hotshoe_device_copy"
_DESCRIBING = {"__get__", "__len__", "__hash__", "size", "dim", "numel", "element_size", "is_floating_point"}


class DeviceArray:
    """A value on the device, in the platform's own type."""

    __slots__ = ("dtype", "shape", "value", "version")

    def __init__(self, value: Any, like: Described | Tensor, version: int = 0) -> None:
        self.value = value
        self.shape = like.shape
        self.dtype = like.dtype
        self.version = version


class _Program(NamedTuple):
    run: Callable[..., Sequence[Any]]
    captured: list[Tensor]
    updated: tuple[int, ...]
    outputs: list[Described]
    results: pytree.TreeSpec


class Launcher(Transfer):
    """One engine's programs. As a `Transfer` it leaves arrays on the host, until a launch takes them."""

    def __init__(self, platform: CompilerPlatform) -> None:
        self._platform = platform
        self._programs: dict[Hashable, _Program] = {}
        self._names: dict[int, str] = {}
        self._weights: set[int] = set()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensors: Sequence[Any]) -> Callable[[], list[NDArray[Any]]]:
        return lambda: [self._to_host(each).numpy() for each in tensors]

    def name_tensors(self, model: object, cache: Sequence[Any] = ()) -> None:
        """Learn what to call the model's tensors, and which of them are matrices, which never change."""
        seen: set[int] = set()
        for name, tensor, is_weight in (*_tensors_in(model, "", seen), *_tensors_in(cache, "cache.", seen)):
            self._names[id(tensor)] = name
            if is_weight:
                self._weights.add(id(tensor))

    def launch(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Start `function(*arguments)` on the device. Its results are `DeviceArray`s, which later launches take."""
        leaves, nesting = pytree.tree_flatten(arguments)
        key = (function, nesting, *map(_key, leaves))
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = self._build(function, arguments)
        given = [each for each in leaves if isinstance(each, Tensor | DeviceArray)]
        inputs = [self._on_device(each, changes=False) for each in given]
        inputs += [self._on_device(each, changes=id(each) not in self._weights) for each in program.captured]
        values = program.run(*[each.value for each in inputs])

        count = len(program.outputs)
        for index, value in zip(program.updated, values[count:], strict=True):
            inputs[index].value = value
            if index < len(given) and type(argument := given[index]) is Tensor:
                argument.copy_(self._to_host(inputs[index]))
        results = [DeviceArray(value, like) for value, like in zip(values, program.outputs, strict=False)]
        return pytree.tree_unflatten(results, program.results) if results else None

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Run a function on the device, wait for it, and return its results as tensors on the host."""
        results = self.launch(_apply, function, arguments, options)
        return pytree.tree_map_only(DeviceArray, self._to_host, results)

    def _build(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Program:
        paths, nesting = pytree.tree_flatten_with_path(arguments)
        leaves = [leaf for _, leaf in paths]
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor | DeviceArray)]
        described = {
            f"arguments{pytree.keystr(paths[index][0])}": Described(leaves[index].shape, leaves[index].dtype)
            for index in places
        }

        def on_stand_ins(*stand_ins: Tensor) -> Any:
            replaced = dict(zip(places, stand_ins, strict=True))
            return function(*pytree.tree_unflatten([replaced.get(*each) for each in enumerate(leaves)], nesting))

        graph, captured, results = trace(on_stand_ins, described, self._names, self._platform.kept_ops)
        for index in graph.updated:
            if index >= len(places):
                self._move_to_device(captured[index - len(places)], graph.input_names[index])
        (returned,) = graph.module.graph.output_node().args
        outputs = [Described(node.meta["val"].shape, node.meta["val"].dtype) for node in returned]  # type: ignore[union-attr]
        del outputs[len(outputs) - len(graph.updated) :]
        return _Program(self._platform._compiled(graph), captured, graph.updated, outputs, results)

    def _on_device(self, tensor: Tensor | DeviceArray, *, changes: bool) -> DeviceArray:
        if isinstance(tensor, DeviceArray):
            return tensor
        copy: DeviceArray | None = vars(tensor).get(_COPY)
        if copy is None or (type(tensor) is not _MovedTensor and copy.version != tensor._version):
            # An upload may share memory or finish later, so it gets a tensor that the host will leave alone.
            source = tensor.clone(memory_format=torch.contiguous_format) if changes else tensor.contiguous()
            copy = vars(tensor)[_COPY] = DeviceArray(self._platform.upload(source.detach()), tensor, tensor._version)
        return copy

    def _move_to_device(self, tensor: Tensor, name: str) -> None:
        if isinstance(tensor, _MovedTensor):
            return
        if tensor._base is not None:
            raise DeviceError(f"{name} is written in a compiled function, so it must not be a view of another tensor")
        self._on_device(tensor, changes=False)
        tensor.data = tensor.new_empty(()).expand(tensor.shape)  # lets go of the host's memory
        tensor.__class__ = _MovedTensor
        vars(tensor)["_launcher"] = Launcher(self._platform)  # not this one, whose programs hold the tensor

    def _to_host(self, array: Tensor | DeviceArray) -> Tensor:
        return self._platform.download(array.value).to(array.dtype) if isinstance(array, DeviceArray) else array


class _MovedTensor(Tensor):
    """A tensor whose values are on the device. An op on it, as in a swap, runs there and gives a copy on the host."""

    _launcher: Launcher

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        launcher = next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls))._launcher
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            launcher.launch(_apply_in_place, func, args, kwargs)
            return args[0]
        return launcher.call(func, *args, **kwargs)


def _apply(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    return function(*arguments, **options)


def _apply_in_place(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> None:
    function(*arguments, **options)


def _key(leaf: Any) -> object:
    if isinstance(leaf, Tensor | DeviceArray):
        return leaf.shape, leaf.dtype
    return repr(leaf) if isinstance(leaf, slice) else (type(leaf), leaf)


def _tensors_in(value: Any, prefix: str, seen: set[int], is_weight: bool = False) -> Iterator[tuple[str, Tensor, bool]]:
    """Yield each tensor's path, and whether an op table's object holds it and not a module."""
    if id(value) in seen:
        return
    if isinstance(value, Tensor):
        seen.add(id(value))
        yield prefix[:-1], value, is_weight
        return
    members: dict[Any, Any] = {}
    if isinstance(value, nn.Module):
        members = {**value._modules, **value._parameters, **value._buffers, **vars(value)}
        is_weight = False
    elif isinstance(value, list | tuple):
        members = dict(enumerate(value))
    elif isinstance(value, partial):
        members = dict(enumerate(value.args))
    elif hasattr(value, "__dict__") and not isinstance(value, type | Transfer) and type(value).__module__ != "builtins":
        members = vars(value)
        is_weight = True
    if members:
        seen.add(id(value))
    for name, member in members.items():
        yield from _tensors_in(member, f"{prefix}{name}.", seen, is_weight)
