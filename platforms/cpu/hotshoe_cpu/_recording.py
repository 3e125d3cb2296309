"""Writes down everything that one forward pass does.

Kernel calls are heard from `Kernels`, and every torch operation through a dispatch mode, so nothing can be lost.
A recording keeps its structure apart from its integers (sizes, strides, offsets), so that recordings at
different token counts can be compared.

This module and `_replay` use private parts of torch, so the runners import them late and can do without them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

from hotshoe.plugin import Batch
from hotshoe_cpu._kernels import Argument, Kernel, Kernels, to_word

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}


class NotReplayableError(Exception):
    """The model does something that a recording cannot repeat."""


@dataclass(frozen=True)
class Number:
    """Stands for `Recording.numbers[index]`."""

    index: int


@dataclass(frozen=True)
class View:
    """Stands for a tensor. Its byte offset, sizes and strides follow each other in `Recording.numbers`."""

    region: int
    dtype: torch.dtype
    ndim: int
    index: int


@dataclass(frozen=True)
class Handle:
    """An opaque argument such as a process group, which torch wraps anew for each call."""

    value: Any = field(compare=False)


@dataclass(frozen=True)
class KernelRun:
    """Consecutive kernel calls, which replay as one native call."""

    first: int
    count: int


@dataclass(frozen=True)
class TorchCall:
    operation: Any
    arguments: tuple[Any, ...]
    nesting: Any
    results: tuple[View | None, ...]
    """Where each result goes; None for one that is not a new tensor."""


@dataclass(frozen=True)
class Temporary:
    """A region that the pass itself allocates, and the first and last moment at which it is used."""

    size: Number
    born: int
    last_used: int


@dataclass
class Recording:
    """Tensors lie in numbered regions: 0 is "not a pointer", then come the inputs, then others as they appear."""

    segments: list[KernelRun | TorchCall] = field(default_factory=list)
    word_regions: list[int] = field(default_factory=list)
    temporaries: dict[int, Temporary] = field(default_factory=dict)
    constant_addresses: dict[int, int] = field(default_factory=dict)
    result: View | None = None
    words: list[int] = field(default_factory=list, compare=False)
    """The kernel calls, with each pointer as an offset into its region."""
    numbers: list[int] = field(default_factory=list, compare=False)
    constants: dict[int, torch.UntypedStorage] = field(default_factory=dict, compare=False)


def inputs_of(batch: Batch) -> list[Tensor]:
    """List the tensors that are new in every step. Each starts at the start of its storage."""
    # Unpacked whole, so that a field which is not handled here is an error. The cache stays where it is.
    token_ids, positions, layout, _cache, token_types = batch
    tensors = [token_ids, positions, layout]
    if token_types is not None:
        tensors.append(token_types)
    return tensors


def record(model: Callable[[Batch], Tensor], batch: Batch, kernels: Kernels) -> Recording:
    recorder = _Recorder(inputs_of(batch), kernels)
    kernels.listener = recorder.hear_kernel
    try:
        with recorder:
            result = model(batch)
    finally:
        kernels.listener = None
    recorder.recording.result = recorder.view(result)
    return recorder.recording


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], kernels: Kernels) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = Recording()
        self._kernels = kernels
        self._regions = {_address(tensor): region for region, tensor in enumerate(inputs, 1)}
        self._kept: list[Tensor] = []  # alive, so that no address is used twice
        self._factory = 0
        self._moment = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the default would spend a second importing the compiler

    def hear_kernel(self, call: Sequence[Argument]) -> None:
        recording = self.recording
        for argument in call:
            if isinstance(argument, Tensor):
                recording.word_regions.append(self._use(argument))
                recording.words.append(argument.data_ptr() - _address(argument))
            else:
                recording.word_regions.append(0)
                recording.words.append(to_word(argument))
        last = recording.segments[-1] if recording.segments else None
        if isinstance(last, KernelRun):
            recording.segments[-1] = KernelRun(last.first, last.count + 1)
        else:
            recording.segments.append(KernelRun(self._factory, 1))
        self._factory += 1
        self._moment += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outcome = func(*args, **(kwargs or {}))
        arguments, nesting = tree_flatten((args, kwargs or {}))
        results = tree_leaves(outcome)
        if _depends_on_values(func, arguments, results):
            raise NotReplayableError(f"it calls {func}, whose result steers Python or has no fixed shape")

        sources = {_address(argument) for argument in arguments if isinstance(argument, Tensor)}
        fresh = [isinstance(result, Tensor) and _address(result) not in sources for result in results]
        # Only aten's schemas can be trusted to declare what they change; the collectives' do not.
        if results and not any(fresh) and func.namespace == "aten" and not func._schema.is_mutable:
            return outcome  # a view: whatever reads it will be recorded with its offset and strides

        for result in (result for result, new in zip(results, fresh, strict=True) if new):
            self._allocate(result)
        if func in (_aten.add.Tensor, _aten.mul.Tensor) and not kwargs and _are_alike(outcome, *args):
            # Such as transformers' residual sums and gates. The kernel gives the same bits without a return to Python.
            size = outcome.shape[-1]
            x, y = ((each, size if each.is_contiguous() else each.stride(0)) for each in args)
            self._kernels.call(Kernel.ADD, outcome, *x, *y, outcome.numel() // size, size, func is _aten.mul.Tensor)
        elif func.overloadpacket not in _ALLOCATIONS:
            targets = tuple(self.view(result) if new else None for result, new in zip(results, fresh, strict=True))
            self.recording.segments.append(TorchCall(func, tuple(map(self._stand_in, arguments)), nesting, targets))
            self._moment += 1
        return outcome

    def view(self, tensor: Tensor) -> View:
        numbers = self.recording.numbers
        view = View(self._use(tensor), tensor.dtype, tensor.ndim, len(numbers))
        numbers += [int(tensor.storage_offset()) * tensor.element_size(), *tensor.shape, *tensor.stride()]
        return view

    def _stand_in(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.view(argument)
        if isinstance(argument, torch.ScriptObject):
            return Handle(argument)
        return self._number(argument) if type(argument) is int else argument

    def _number(self, value: int) -> Number:
        self.recording.numbers.append(value)
        return Number(len(self.recording.numbers) - 1)

    def _allocate(self, tensor: Tensor) -> None:
        if _address(tensor) not in self._regions:
            size = self._number(tensor.untyped_storage().nbytes())
            self.recording.temporaries[self._new_region(tensor)] = Temporary(size, self._moment, self._moment)

    def _use(self, tensor: Tensor) -> int:
        recording, region = self.recording, self._regions.get(_address(tensor))
        if region is None:
            region = self._new_region(tensor)
            recording.constants[region] = tensor.untyped_storage()
            recording.constant_addresses[region] = _address(tensor)
        elif temporary := recording.temporaries.get(region):
            recording.temporaries[region] = Temporary(temporary.size, temporary.born, self._moment)
        return region

    def _new_region(self, tensor: Tensor) -> int:
        self._kept.append(tensor)
        return self._regions.setdefault(_address(tensor), len(self._regions) + 1)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _are_alike(first: Tensor, *others: Any) -> bool:
    """Whether all are float32 tensors of one shape, with no gaps, except between the rows of the other matrices."""
    if first.ndim < 2 or not all(isinstance(each, Tensor) and each.shape == first.shape for each in others):
        return False
    if not first.numel() or not first.is_contiguous() or any(each.dtype != torch.float32 for each in (first, *others)):
        return False
    return all(each.is_contiguous() or (each.ndim == 2 and each.stride(1) == 1) for each in others)


def _depends_on_values(operation: Any, arguments: Sequence[Any], results: Sequence[Any]) -> bool:
    if any(isinstance(result, bool | int | float) for result in results):
        return True
    if operation.overloadpacket is _aten.index:  # tagged below, but only a mask makes its shape vary
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in arguments[1:])
    return torch.Tag.dynamic_output_shape in operation.tags
