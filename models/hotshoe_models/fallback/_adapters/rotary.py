"""The rotation of queries and keys. Its cosines and sines still come from transformers, whatever their scaling."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.layers import ModelContext
from hotshoe.plugin import Ops
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import Adapter
from hotshoe_models.fallback._skeleton import Skeleton

_FUNCTION = "apply_rotary_pos_emb"
_DECORATORS = ("transformers.utils.deprecation", "kernels.")


class RotaryAdapter(Adapter):
    """A module that calls transformers' function by that name gets a copy of its `forward` that calls ours."""

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        forward = _bare_forward(type(module))
        return _FUNCTION in forward.__code__.co_names and _FUNCTION in forward.__globals__

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        theirs = _bare_forward(type(module)).__globals__[_FUNCTION]
        if isinstance(theirs, nn.Module):  # as it is if the `kernels` package is installed
            theirs = inspect.getclosurevars(type(theirs).forward).nonlocals.get("func", theirs)
        self._signature = inspect.signature(theirs)
        self._repeats: set[int | None] = set()
        if _halves_can_differ(skeleton.body):
            return

        def compare(*args: Any, **kwargs: Any) -> Any:
            found = theirs(*args, **kwargs)
            self._repeats.add(next((each for each in (2, 1) if self._agrees(each, theirs, args, kwargs)), None))
            return found

        vars(module)["forward"] = types.MethodType(_calling(type(module), compare), module)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if self._repeats in ({1}, {2}):
            (repeats,) = self._repeats
            assert repeats is not None
            kind: type = type(module)
            rotations = vars(skeleton).setdefault("_rotations", {})  # so that like layers share one class
            if (kind, repeats) not in rotations:
                rotate = _Rotate(context.ops, self._signature, repeats)
                rotations[kind, repeats] = type(kind.__name__, (kind,), {"forward": _calling(kind, rotate)})
            module.__class__ = rotations[kind, repeats]

    def _agrees(self, repeats: int, theirs: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Compare at random angles, as the trial run's are too small to show how the slowest features are paired."""
        bound = self._signature.bind(*args, **kwargs)
        for seed, name in enumerate(("cos", "sin")):
            given = bound.arguments.get(name)
            if not isinstance(given, Tensor) or given.ndim != 3 or given.shape[-1] % repeats:
                return False
            if repeats == 2 and not torch.equal(*given.chunk(2, dim=-1)):
                return False
            bound.arguments[name] = trials.noise(*given.shape[:2], given.shape[2] // repeats, seed=seed).tile(repeats)
        found = trials.attempt(theirs, *bound.args, **bound.kwargs)
        expected = trials.attempt(_Rotate(trials.OPS, self._signature, repeats), *bound.args, **bound.kwargs)
        if isinstance(expected, Tensor):
            return trials.same(found, expected)
        return isinstance(found, tuple) and expected is not None and all(map(trials.same, found, expected))


class _Rotate:
    """Takes the arguments of transformers' function. Each cosine and sine comes `repeats` times in a row's halves."""

    def __init__(self, ops: Ops, signature: inspect.Signature, repeats: int) -> None:
        self._ops = ops
        self._names = tuple(signature.parameters)
        self._rotated = self._names[: self._names.index("cos")]
        self._defaults = {name: each.default for name, each in signature.parameters.items()}
        self._repeats = repeats

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        given = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        angles = self._angles(given["cos"], given["sin"])
        if given.get("unsqueeze_dim", 1) == 1:  # heads come before tokens
            results = [
                self._ops.rotary(given[name][0].transpose(0, 1), angles).transpose(0, 1) for name in self._rotated
            ]
        else:
            results = [self._ops.rotary(given[name][0], angles) for name in self._rotated]
        return results[0][None] if len(results) == 1 else tuple(each[None] for each in results)

    def _angles(self, cos: Tensor, sin: Tensor) -> Tensor:
        """Join them once a step, and not once a layer. A compiler sees to that itself."""
        is_compiling = torch.compiler.is_compiling()
        angles: Tensor | None = None if is_compiling else getattr(cos, "hotshoe_angles", None)
        if angles is None:
            pairs = cos.shape[-1] // self._repeats
            angles = torch.cat((cos[0, :, :pairs], sin[0, :, :pairs]), dim=-1).float()
            if not is_compiling:
                cos.hotshoe_angles = angles  # type: ignore[attr-defined]
        return angles


def _bare_forward(kind: Any) -> Any:
    """Return a class's `forward`, without the decorators that only warn of old arguments or offer kernels."""
    forward = kind.forward
    while hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith(_DECORATORS):
        forward = forward.__wrapped__
    return forward


def _calling(kind: type, rotate: Callable[..., Any]) -> Any:
    forward = _bare_forward(kind)
    names = {**forward.__globals__, _FUNCTION: rotate}
    del names["__name__"]  # or torch.compile would look the function up in that module
    copied = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copied.__kwdefaults__ = forward.__kwdefaults__
    return copied


def _halves_can_differ(body: nn.Module) -> bool:
    """Whether positions with several axes, as an image's have, would turn a pair's two features by different angles."""
    for module in body.children():
        for axes in (3, 4) if hasattr(module, "inv_freq") else ():
            found = trials.attempt(module, torch.zeros(1), torch.arange(axes * 2).view(axes, 1, 2))
            if isinstance(found, tuple) and found[0].ndim == 3 and not torch.equal(*found[0].chunk(2, dim=-1)):
                return True
    return False
