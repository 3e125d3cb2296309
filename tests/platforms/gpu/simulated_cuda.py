"""A strict stand-in for `torch.cuda`. Tensors stay on the host, and their storage is labelled with a card's number.

As on real cards, tensors of different places do not mix, a kernel runs on the current card, a capture runs nothing
and a replay runs no Python of the caller's. Unlike there, a download is always late: its values arrive only when an
event that was recorded after it is waited for.
"""

import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from tests.platforms.gpu import interpreter

MEMORY = 1 << 28
_WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal", "allclose", "unique"}


def card_of(tensor):
    return getattr(tensor.untyped_storage(), "card", None)


def _is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class SimulatedCuda(TorchFunctionMode):
    def __init__(self, monkeypatch, properties, count):
        super().__init__()
        self.properties = properties
        self.syncs = 0
        self.launches = Counter()
        """By kernel and card, of those that Python asked for: replays do not count."""
        self.captures, self.replays = [], []
        self.cached = 0
        self._current, self._recording = 0, None
        self._allocated, self._peak = Counter(), Counter()
        self._downloads, self._compiled = [], set()

        def reset_peak(device):
            self._peak[device.index] = self._allocated[device.index]

        members = {
            "device_count": lambda: count,
            "get_device_properties": lambda device: ([properties] * count)[device.index],
            "device": lambda device: self._on_card(device.index),
            "set_device": lambda device: setattr(self, "_current", device.index),
            "device_of": lambda tensor: self._on_card(card_of(tensor)),
            "Stream": lambda: self._new_stream(self._current, side=True),
            "current_stream": lambda device=None: self._new_stream(device.index if device else self._current),
            "stream": self._on_stream,
            "CUDAGraph": self._graph,
            "graph": self._capture,
            "graph_pool_handle": object,
            "mem_get_info": lambda device: (MEMORY - self._allocated[device.index] - self.cached, MEMORY),
            "memory_allocated": lambda device: self._allocated[device.index],
            "memory_reserved": lambda device: self._allocated[device.index] + self.cached,
            "max_memory_allocated": lambda device: self._peak[device.index],
            "reset_peak_memory_stats": reset_peak,
        }
        for name, member in members.items():
            monkeypatch.setattr(torch.cuda, name, member)
        # These graphs can be freed at any time, and a collection takes a second beside a test run's heap.
        monkeypatch.setattr("hotshoe_triton._graphs.gc", SimpleNamespace(collect=lambda: None))
        monkeypatch.setattr(torch, "Event", lambda device: self._event())
        monkeypatch.setattr(torch.accelerator, "current_stream", members["current_stream"])
        monkeypatch.setattr(torch.version, "hip" if hasattr(properties, "gcnArchName") else "cuda", "simulated")
        monkeypatch.setattr(JITFunction, "run", lambda *args, **options: self._launch(*args, **options))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func == Tensor.device.__get__ and card_of(args[0]) is not None:
            return torch.device("cuda", card_of(args[0]))
        if name == "pin_memory":
            return _pinned(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return _pinned(func(*args, **kwargs))
        if name in ("to", "cpu"):
            return self._move(*args, **({"device": "cpu"} if name == "cpu" else {}), **kwargs)
        if name == "copy_" and card_of(args[0]) != card_of(args[1]):
            return self._transfer(*args, **kwargs)

        tensors = _tensors((args, kwargs))
        places = {card_of(tensor) for tensor in tensors if tensor.ndim or card_of(tensor) is not None}
        assert len(places) < 2, f"{name} mixes tensors of {places}"
        card = next(iter(places), None)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type in ("cpu", "cuda"):
            card, kwargs["device"] = self._index(torch.device(kwargs["device"])), "cpu"
        if card is None:
            return func(*args, **kwargs)
        assert name != "numpy", "a tensor on a card has no numpy view"
        masks = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if masks or name in _WAITING or name in ("tensor", "as_tensor"):
            self._wait()
        return self._compute(card, func, args, kwargs)

    def _compute(self, card, func, args, kwargs):
        name = getattr(func, "__name__", "")
        if self._recording is not None and (name == "__setitem__" or (name.endswith("_") and name[-2] != "_")):
            self._recording.append(lambda: func(*args, **kwargs))
            return args[0]
        result = func(*args, **kwargs)
        fresh = [tensor for tensor in _tensors(result) if card_of(tensor) is None]
        for tensor in fresh:
            self._allocate(tensor, card)
            if tensor.is_floating_point() and ("empty" in name or self._recording is not None):
                tensor.fill_(torch.nan)
        if fresh and self._recording is not None:
            self._recording.append(lambda: torch._foreach_copy_(fresh, _tensors(func(*args, **kwargs))))
        return result

    def _index(self, device):
        return None if device.type != "cuda" else self._current if device.index is None else device.index

    def _allocate(self, tensor, card):
        storage = tensor.untyped_storage()
        if card is not None and card_of(tensor) is None:
            storage.card = card
            self._allocated[card] += storage.nbytes()
            self._peak[card] = max(self._peak[card], self._allocated[card])
            weakref.finalize(storage, self._allocated.subtract, {card: storage.nbytes()})
        return tensor

    def _move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            card, dtype, non_blocking = card_of(args[0]), args[0].dtype, False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(device, dtype)
            card, dtype = card_of(tensor) if device is None else self._index(device), dtype or tensor.dtype
        if card == card_of(tensor):
            convert = (Tensor.to, (tensor, dtype), {"copy": copy})
            return tensor.to(dtype, copy=copy) if card is None else self._compute(card, *convert)
        return self._transfer(self._allocate(torch.empty_like(tensor, dtype=dtype), card), tensor, non_blocking)

    def _transfer(self, target, source, non_blocking=False):
        assert self._recording is None, "a capture would keep a host address"
        if not (non_blocking and (_is_pinned(source) or _is_pinned(target))):
            self._wait()
        elif _is_pinned(target):
            self._downloads.append((card_of(source), target, source.clone()))
            return target.fill_(torch.nan if target.is_floating_point() else 0)
        return target.copy_(source)

    def _wait(self):
        assert self._recording is None, "the host cannot wait during a capture"
        self.syncs += 1

    def _launch(self, kernel, *args, **options):
        with torch._C.DisableTorchFunction():
            places = {card_of(tensor) for tensor in _tensors(args)}
            assert places == {self._current}, f"{kernel.__name__} ran on card {self._current} with tensors of {places}"
            self.launches[kernel.__name__, self._current] += 1
            variant = (kernel, self._current, *(item for item in options.items() if item[0] != "grid"))
            if self._recording is None:
                self._compiled.add(variant)
                interpreter.run(kernel, *args, **options)
            else:
                assert variant in self._compiled, f"{kernel.__name__} would be loaded during a capture"
                self._recording.append(lambda: interpreter.run(kernel, *args, **options))

    @contextmanager
    def _on_card(self, card):
        before, self._current = self._current, self._current if card is None else card
        try:
            yield
        finally:
            self._current = before

    def _new_stream(self, card, side=False):
        stream = SimpleNamespace(card=card, side=side, ordered=not side)
        stream.wait_stream = lambda other: setattr(stream, "ordered", other.card == card)
        return stream

    def _on_stream(self, stream):
        assert stream.ordered, "a side stream would race with the uploads before it"
        return self._on_card(stream.card)

    def _event(self):
        covered = []

        def record(stream):
            covered.extend(each for each in self._downloads if each[0] == stream.card)
            self._downloads = [each for each in self._downloads if each[0] != stream.card]

        def synchronize():
            self._wait()
            for _, target, values in covered:
                target.copy_(values)

        return SimpleNamespace(record=record, synchronize=synchronize)

    def _graph(self):
        work = []

        def replay():
            self.replays.append(id(work))
            with torch._C.DisableTorchFunction():
                for piece in work:
                    piece()

        return SimpleNamespace(work=work, replay=replay)

    @contextmanager
    def _capture(self, graph, *, pool, stream, capture_error_mode):
        assert stream.side, "the default stream cannot capture"
        assert stream.card == self._current
        self._wait()
        self.captures.append(SimpleNamespace(id=id(graph.work), pool=pool))
        self._recording = graph.work
        try:
            yield
        finally:
            self._recording = None
