"""A real torch device that computes on the host but is as strict as an accelerator.

Its tensors wrap host tensors, and every operation on them passes through `Simulator.run`. All use of torch's
private and experimental API for that is in this file.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from hotshoe._types.errors import DeviceError

ResultT = TypeVar("ResultT")

_aten = torch.ops.aten
_COPIES = {_aten.copy_, _aten._to_copy, _aten.to}
_UNINITIALISED = {_aten.empty, _aten.empty_strided, _aten.empty_like, _aten.new_empty, _aten.new_empty_strided}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_}


class Simulator:
    """A simulated accelerator.

    Mixing host and device tensors raises, memory is limited, and fresh memory holds NaN.
    """

    _installed: ClassVar[Simulator | None] = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.memory_limit = 1 << 30
        self.allocated = 0
        self.peak = 0
        """The most that `allocated` has been since this was last assigned to."""
        self.syncs = 0
        """How often the host has had to wait for the device."""
        self.shapes: set[Hashable] = set()
        """Each distinct operation and shape so far: what a static-shape device would have had to compile."""
        self._storages: set[int] = set()
        self._tape: list[tuple[Any, Any, Any, Any]] | None = None
        _setup_privateuseone_for_python_backend(name)
        self.device = torch.device(name, 0)
        self._library = torch.library.Library("aten", "IMPL")
        # `arange` would otherwise resize an empty tensor, which a replay cannot repeat.
        ranges = (_aten.arange.default, _aten.arange.start, _aten.arange.start_step)
        for factory in (_aten.empty.memory_format, _aten.empty_strided.default, *ranges):
            self._library.impl(factory, self._kernel(factory), "PrivateUse1")
        self._library.impl("_copy_from", self._copy_from, "PrivateUse1")

    @classmethod
    def install(cls, name: str) -> Simulator:
        if cls._installed is None:
            try:
                cls._installed = cls(name)
            except RuntimeError as error:
                raise DeviceError(f"torch has no room for a simulated device named {name!r}: {error}") from error
        if cls._installed.name != name:
            raise DeviceError(f"this process already simulates {cls._installed.name!r}, so it cannot be {name!r} too")
        return cls._installed

    def capture(self, work: Callable[[], ResultT]) -> tuple[ResultT, Callable[[], None]]:
        """Run `work`, and also return a function that repeats its operations on the same memory, as a graph does."""
        tape: list[tuple[Any, Any, Any, Any]] = []
        self._tape = tape
        try:
            result = work()
        finally:
            self._tape = None

        def replay() -> None:
            for operation, args, kwargs, recorded in tape:
                outputs = operation(*args, **kwargs)
                if operation.namespace == "c10d":  # a collective on the host runs in the background
                    torch.distributed.Work.unbox(outputs[-1] if isinstance(outputs, tuple) else outputs).wait()
                for old, new in zip(_tensors(recorded), _tensors(outputs), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return result, replay

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet = operation.overloadpacket
        tensors = _tensors((args, kwargs))
        wrappers = {id(each.on_host): each for each in tensors if isinstance(each, _DeviceTensor)}
        strangers = [each for each in tensors if type(each) is not _DeviceTensor and each.ndim]
        strangers = [each for each in strangers if each.device.type != self.name]
        if strangers and packet not in _COPIES:
            raise RuntimeError(f"{operation} was given tensors on both {self.name} and {strangers[0].device}")
        target = kwargs.get("device") or (args[0].device if packet is _aten.copy_ else self.device)
        leaves = target is not self.device and torch.device(target).type != self.name
        host_args = _map(self._to_host, args)
        host_kwargs = _map(self._to_host, kwargs)
        result = operation(*host_args, **host_kwargs)

        touched = _tensors((host_args, result))
        if not any(isinstance(each, FakeTensor) for each in touched):  # else only being traced
            waits = leaves or isinstance(result, bool | int | float) or _waits_for_values(operation, args)
            self.syncs += waits
            if self._tape is not None:
                if waits or strangers:
                    raise RuntimeError(f"{operation} involves the host, so it cannot be captured")
                self._tape.append((operation, host_args, host_kwargs, result))
            if packet in _UNINITIALISED:  # which needs no kernel, and so no compilation
                if result.is_floating_point():
                    result.fill_(torch.nan)
            elif not (operation.is_view or leaves or strangers or _is_plain_copy(operation, args)):
                self.shapes.add((operation, *((each.shape, each.dtype) for each in touched)))
            if not leaves:
                self._count_memory(result)
        return result if leaves else _map(lambda each: self._wrap(each, wrappers), result)

    def _kernel(self, operation: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(operation, args, kwargs)

    def _copy_from(self, source: Tensor, target: Tensor, non_blocking: bool = False) -> Any:
        return self.run(_aten.copy_.default, (target, source), {})

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, _DeviceTensor):
            return value.on_host
        if isinstance(value, FakeTensor):
            return value.cpu()
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def _wrap(self, inner: Any, wrappers: dict[int, _DeviceTensor]) -> Any:
        if not isinstance(inner, Tensor):
            return inner
        wrapper = wrappers.get(id(inner))
        if wrapper is None:
            return _DeviceTensor(inner, self.device)
        if (wrapper.shape, wrapper.stride()) != (inner.shape, inner.stride()):  # resized or transposed in place
            torch._C.TensorBase.data.__set__(wrapper, _DeviceTensor(inner, self.device))  # type: ignore[attr-defined]
        return wrapper

    def _count_memory(self, result: Any) -> None:
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            address = storage.data_ptr()
            size = storage.nbytes()
            if address not in self._storages:
                if self.allocated + size > self.memory_limit:
                    in_use = f"{self.allocated} of {self.memory_limit} bytes are in use"
                    raise torch.OutOfMemoryError(f"{self.name} is out of memory: {size} were asked for and {in_use}")
                self._storages.add(address)
                self.allocated += size
                self.peak = max(self.peak, self.allocated)
                weakref.finalize(storage, self._free, address, size)

    def _free(self, address: int, size: int) -> None:
        self._storages.discard(address)
        self.allocated -= size


class _DeviceTensor(Tensor):
    """A tensor on the simulated device, whose values are in `on_host`."""

    on_host: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, inner: Tensor, device: torch.device) -> _DeviceTensor:
        # Torch refuses to make a view of an ordinary tensor out of one that was made in inference mode.
        with torch.inference_mode(False):
            wrapper: _DeviceTensor = Tensor._make_wrapper_subclass(
                cls,
                inner.shape,
                inner.stride(),
                inner.storage_offset(),
                dtype=inner.dtype,
                device=device,
                storage_size=None if inner.numel() else 1,  # torch.compile resizes an empty one, which we cannot
            )
        wrapper.on_host = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        assert Simulator._installed is not None
        return Simulator._installed.run(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], torch.device]:
        return ["on_host"], self.device

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], device: torch.device, size: Any, stride: Any) -> Tensor:
        return _DeviceTensor(parts["on_host"], device)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.on_host!r} on {self.device}"


# An operation's arguments nest only in these, and torch's pytree would cost more than all the rest of `run`.


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, (list, tuple)):
        return type(tree)([_map(function, each) for each in tree])
    if isinstance(tree, dict):
        return {name: _map(function, each) for name, each in tree.items()}
    return function(tree)


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, (list, tuple)):
        tree = (tree,)
    found = []
    for each in tree:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, (list, tuple, dict)):
            found += _tensors(each)
    return found


def _is_plain_copy(operation: Any, args: Any) -> bool:
    """Say whether an operation only moves bytes, which needs no kernel and so no compilation."""
    if operation.overloadpacket is not _aten.copy_:
        return False
    target, source = args[:2]
    alike = target.shape == source.shape and target.dtype == source.dtype
    return bool(alike and target.is_contiguous() and source.is_contiguous())


def _waits_for_values(operation: Any, args: Any) -> bool:
    if operation.overloadpacket in _INDEXING:  # a mask hides a call to nonzero
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return _depends_on_values(operation)


@cache
def _depends_on_values(operation: Any) -> bool:
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags))
