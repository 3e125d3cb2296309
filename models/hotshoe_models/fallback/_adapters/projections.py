"""The matrices around attention: fused where they share an input, and split among ranks by heads."""

import copy
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import Tensor, nn

from hotshoe.layers import Linear, ModelContext, QKVLinear, Ranks
from hotshoe.plugin import AttentionSpec
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import unloaded
from hotshoe_models.fallback._adapters.matrices import delegate
from hotshoe_models.fallback._skeleton import PROBE, Skeleton

_USUAL_PLAN = {"*.q_proj": "colwise", "*.k_proj": "colwise", "*.v_proj": "colwise", "*.o_proj": "rowwise"}


class Projections:
    """Watches an attention module in the trial run, so that it can later be run again as each rank would.

    The config's plan says which matrices to split. They are split only if that gives each rank its share of the result.
    """

    def __init__(self, path: str, module: nn.Module, skeleton: Skeleton) -> None:
        stated = getattr(skeleton.config, "base_model_tp_plan", None) or {}
        plan = [*stated.items(), *_USUAL_PLAN.items()]
        own_path = path.removeprefix(f"{skeleton.body_path}.")
        self._module = module
        self._styles: dict[str, str] = {}
        self._calls: dict[str, tuple[Tensor, Tensor]] = {}
        """Each matrix's input and result, in the order of their use."""
        self._arguments: Any = None
        self._with_bias = {name for name, child in module.named_children() if "bias" in unloaded(child)}
        for name, child in module.named_children():
            if type(child) is nn.Linear:
                styles = [style for pattern, style in plan if fnmatchcase(f"{own_path}.{name}", pattern)]
                self._styles[name] = styles[0] if styles else ""
                child.register_forward_hook(self._noting(name))
        module.register_forward_pre_hook(self._note_arguments, with_kwargs=True)

    def can_split(self, spec: AttentionSpec, count: int) -> bool:
        if len(self._planned("rowwise")) != 1 or not self._planned("colwise") or spec.heads % count:
            return False
        if spec.kv_heads % count and (count % spec.kv_heads or not self._are_plain(self._planned("colwise"), spec)):
            return False
        every_rank = [Ranks(), *(Ranks(index=index, count=count) for index in range(count))]
        return all(self._gives_its_share(spec, ranks) for ranks in every_rank)

    def install(self, module: nn.Module, spec: AttentionSpec, skeleton: Skeleton, context: ModelContext) -> None:
        """Take over the matrices, which are split if `context` has several ranks."""
        names = [name for name in self._planned("colwise") if unloaded(getattr(module, name))]
        repeats_keys = spec.kv_heads % context.ranks.count != 0
        # A norm of each head would have to copy its part of a fused result.
        has_norms = any("Norm" in type(each).__name__ for each in module.children())
        if self._are_plain(names, spec) and (repeats_keys or not has_norms) and self._takes_slices(spec):
            first = getattr(module, names[0])
            fused = QKVLinear(context, first.in_features, spec, bias=first.bias is not None)
            module.add_module("+".join(names), fused)
            skeleton.renames["+".join(names)] = tuple(names)
            results: list[Tensor] = []
            for index, name in enumerate(names):
                delegate(getattr(module, name), _Part(None if index else fused, results), skeleton)
        if context.ranks.count > 1:
            self._split(module, names, "outputs", skeleton, context)
            self._split(module, self._planned("rowwise"), "inputs", skeleton, context)

    @staticmethod
    def _split(
        module: nn.Module,
        names: list[str],
        way: Literal["outputs", "inputs"],
        skeleton: Skeleton,
        context: ModelContext,
    ) -> None:
        for each in (getattr(module, name) for name in names):
            if unloaded(each):
                linear = Linear(context, each.in_features, each.out_features, bias=each.bias is not None, split=way)
                delegate(each, linear, skeleton)

    def _planned(self, style: str) -> list[str]:
        return [name for name in self._calls if self._styles[name].startswith(style)]

    def _are_plain(self, names: list[str], spec: AttentionSpec) -> bool:
        """Whether these make queries, keys and values, in that order, from one input."""
        sizes = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        if [self._calls[name][1].shape[-1] for name in names] != sizes:
            return False
        same_input = all(self._calls[name][0] is self._calls[names[0]][0] for name in names)
        return same_input and len({name in self._with_bias for name in names}) == 1

    def _takes_slices(self, spec: AttentionSpec) -> bool:
        return len(self._planned("rowwise")) == 1 and self._gives_its_share(spec, Ranks())

    def _gives_its_share(self, spec: AttentionSpec, ranks: Ranks) -> bool:
        """Run the module on one rank's features, as slices of a wider tensor, and compare what it makes of them."""

        def share(x: Tensor, *, of_keys: bool = False) -> Tensor:
            heads = spec.kv_heads if of_keys else spec.heads
            own = ranks.heads(heads)
            return x.tile(2)[..., x.shape[-1] * own.start // heads : x.shape[-1] * own.stop // heads]

        (last,) = self._planned("rowwise")
        inputs: list[tuple[Tensor, Tensor]] = []

        def fake(name: str) -> Callable[[Tensor], Tensor]:
            expected, result = self._calls[name]
            if name in self._planned("colwise"):
                result = share(result, of_keys=result.shape[-1] == spec.kv_heads * spec.head_size)

            def call(x: Tensor) -> Tensor:
                inputs.append((x, share(expected) if name == last else expected))
                return result

            return call

        twin = copy.copy(self._module)
        fakes: dict[str, Any] = {name: fake(name) for name in self._calls}
        twin._modules = {**self._module._modules, **fakes}
        vars(twin)[PROBE] = lambda *_, **__: None  # what the trial run has noted stands
        args, kwargs = self._arguments
        ran = trials.attempt(type(twin).forward, twin, *args, **kwargs) is not None
        return ran and len(inputs) == len(self._calls) and all(trials.same(*pair) for pair in inputs)

    def _noting(self, name: str) -> Callable[..., None]:
        def note(_: nn.Module, args: tuple[Tensor], result: Tensor) -> None:
            self._calls.setdefault(name, (args[0], result.clone()))

        return note

    def _note_arguments(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._arguments = self._arguments or (args, kwargs)


class _Part(nn.Module):
    """One of the three results of a fused matrix. The first computes them all."""

    def __init__(self, fused: QKVLinear | None, results: list[Tensor]) -> None:
        super().__init__()
        self._fused = (fused,)  # in a tuple, or torch would adopt it as a child
        self._results = results

    def forward(self, x: Tensor) -> Tensor:
        (fused,) = self._fused
        if fused is not None:
            self._results[:] = fused.forward(x)
        return self._results.pop(0).flatten(1)
