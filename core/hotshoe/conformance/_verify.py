"""Runs a real model on a device beside the portable float32 path, and finds the first op that goes wrong.

Each op's reference gets the device's own inputs, so rounding does not pile up from layer to layer.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from hotshoe._api.request_factory import RequestFactory
from hotshoe._discovery import Plugins
from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError
from hotshoe.checkpoint.auto_dtype import resolve_dtype
from hotshoe.checkpoint.quantised import kind_of
from hotshoe.conformance._compare import (
    FP8_TOLERANCE,
    INTEGER_TOLERANCE,
    MismatchError,
    on_host,
    relative_errors,
    require_close,
    value_tolerance,
)
from hotshoe.conformance._op_by_op import op_by_op
from hotshoe.conformance._op_checks import _matrix
from hotshoe.conformance._platforms import ReferencePlatform
from hotshoe.conformance._whole_runs import WholeRuns, answer
from hotshoe.engine.startup.build import explaining_failure, start
from hotshoe.engine.startup.model_files import ModelFiles
from hotshoe.plugin import (
    AttentionBackend,
    AttentionSpec,
    ExpertsSpec,
    ExpertWeights,
    GenerationSetup,
    GenerationStep,
    Matrix,
    Ops,
    PackedWeight,
    Platform,
    PoolingSetup,
    Precision,
    RoutingSpec,
    StackedExperts,
    Step,
    StepSize,
)
from hotshoe.portable import blank_pooling_step

_MATRIX_OPS = ("dense", "eight_bit", "four_bit")
_UNCOMPARED_OPS = ("argmax", "sample")  # their tokens are judged from end to end
_FEW_OUTPUTS = 8
_OWN_ROUNDING_ALLOWANCE = 2  # the device's rounding and the reference's may go opposite ways


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The first place where a device's result differs from the reference's."""

    layer: str
    op: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What `verify` has found."""

    device: str
    ops_checked: int
    divergence: Divergence | None


def verify(
    args: EngineArgs, name: str, platform: Platform, plugins: Plugins, text: str, image: bytes | None = None
) -> Verdict:
    if args.kv_cache_dtype != "auto":
        raise ConfigurationError("verify would take an fp8 cache's rounding for a fault, so leave out kv_cache_dtype")
    # Watch the parts that an engine would choose, which are the portable ones if the plugin lacks a feature.
    with explaining_failure(args, name):
        files = ModelFiles(args, plugins)
        args = replace(args, dtype=resolve_dtype(args.dtype, files.config, platform.capabilities()))
        worker = files.worker(name, platform)
    precision = worker.precision
    watcher = _Watcher(op_by_op(worker.parts.platform), precision)
    watched = RequestFactory(start(replace(args, enforce_eager=True), name, cast(Platform, watcher), plugins))
    prompt = text if image is None else _with_image(watched, text, image)
    watcher.enable()
    watcher.rows = sys.maxsize  # an image's encoder starts before any step is prepared
    try:
        answer(watched, prompt)
    except MismatchError as error:
        watcher.divergence = watcher.divergence or Divergence(
            layer="the whole model", op="the runner", detail=str(error)
        )
    watcher.model = watched = None  # type: ignore[assignment]  # make room for the next engine
    divergence = watcher.divergence
    runs = WholeRuns(name, platform, plugins, prompt)
    if not divergence and (fault := runs.compare(args, precision, may_round=watcher.has_integer_products)):
        divergence = Divergence(layer="the whole model", op="the runner", detail=f"every op is right, but {fault}")
    return Verdict(device=name, ops_checked=watcher.count, divergence=divergence)


def _with_image(factory: RequestFactory, text: str, image: bytes) -> dict[str, Any]:
    marker = factory.runtime.generation().image_marker or ""
    return {"prompt": text if marker in text else marker + text, "multi_modal_data": {"image": image}}


class _Watcher:
    """Stands in for a platform, and compares each op that the model calls with the reference's."""

    def __init__(self, platform: Platform, precision: Precision) -> None:
        self._enabled = False
        self.count = 0
        self.rows = 0
        """How many of the step's rows are the prompt's own, and not padding."""
        self.divergence: Divergence | None = None
        self.model: Any = None
        self.has_integer_products = False
        self.tolerance = value_tolerance(precision.products or precision.activations)
        self._platform = platform
        self._reference = ReferencePlatform()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._platform, name)

    def enable(self) -> None:
        self._enabled = True

    @property
    def enabled(self) -> bool:
        """Whether to compare ops. Those of a runner that traces even with `enforce_eager` are not the device's."""
        if torch.compiler.is_compiling():
            return False
        return self._enabled and not (torch.jit.is_tracing() or is_in_torch_dispatch_mode())  # type: ignore[attr-defined, no-untyped-call]

    def ops(self, precision: Precision) -> Any:
        reference = self._reference.ops(self._reference.precision("auto"))
        return _WatchedOps(self, self._platform.ops(precision), reference)

    def attention(self, precision: Precision) -> AttentionBackend[Any]:
        return _WatchedAttention(
            self, self._platform.attention(precision), self._reference.attention(precision), precision
        )

    def generation_runner(self, setup: GenerationSetup) -> Any:
        self.model = setup.model
        return self._platform.generation_runner(setup)

    def pooling_runner(self, setup: PoolingSetup) -> Any:
        self.model = setup.model
        return self._platform.pooling_runner(setup)

    def call(
        self, op: str, ours: Callable[..., Any], theirs: Callable[..., Any], tolerance: float, *args: Any, **kwargs: Any
    ) -> Any:
        result = ours(*args, **kwargs)
        if self.enabled and not self.divergence:
            expected = theirs(*map(_host_value, args), **{name: _host_value(each) for name, each in kwargs.items()})
            if isinstance(result, tuple):
                for actual_part, expected_part in zip(result, expected, strict=True):
                    self.compare(op, actual_part, expected_part, tolerance)
            else:
                self.compare(op, result, expected, tolerance)
            self.count += 1
        return result

    def compare(self, op: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
        actual = on_host(actual)[: self.rows]
        expected = expected[: self.rows]
        try:
            if not expected.isfinite().all():
                raise MismatchError("its result is not finite even in float32, so the model's weights are at fault")
            require_close("its result", actual, expected, tolerance)
        except MismatchError as error:
            self.divergence = self.divergence or Divergence(layer=self._calling_layer(), op=op, detail=str(error))

    def product_tolerance(self, weight: Any) -> float:
        """Say how far a product with this weight may be off, and note whether it lets activations be rounded."""
        tolerance = FP8_TOLERANCE if kind_of(weight) == "fp8" else self.tolerance
        if not getattr(weight, "integer_products", False):
            return tolerance
        self.has_integer_products = True
        return tolerance + INTEGER_TOLERANCE

    def _calling_layer(self) -> str:
        paths = {id(module): path for path, module in self.model.named_modules()}
        frame = inspect.currentframe()
        while frame:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                return paths.get(id(owner)) or type(owner).__name__
            frame = frame.f_back
        return "the sampler"


def _host_value(value: Any) -> Any:
    return on_host(value) if isinstance(value, Tensor) else value


class _WatchedOps:
    """A device's ops, each compared with the reference's as it is called."""

    def __init__(self, watcher: _Watcher, ours: Ops, theirs: Ops) -> None:
        self._watcher = watcher
        self._ours = ours
        self._theirs = theirs
        for op in (*Ops.__abstractmethods__, "concat"):
            own = getattr(ours, op)
            reference = getattr(theirs, op)
            if op in _MATRIX_OPS:
                setattr(self, op, partial(_WatchedMatrix, watcher, own, reference))
            elif op == "experts":
                setattr(self, op, partial(_watched_experts, watcher, ours, theirs))
            elif op in _UNCOMPARED_OPS:
                setattr(self, op, own)
            else:
                setattr(self, op, partial(watcher.call, op, own, reference, watcher.tolerance))
        self.rotary_pair = partial(watcher.call, "rotary", ours.rotary_pair, theirs.rotary_pair, watcher.tolerance)
        self._reference_states: dict[int, Tensor] = {}
        for op in ("causal_conv", "gated_delta_rule", "selective_scan"):
            setattr(self, op, partial(self._with_states, op))
        self.gated_rms_norm = partial(
            watcher.call, "gated_rms_norm", ours.gated_rms_norm, theirs.gated_rms_norm, watcher.tolerance
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ours, name)

    def _with_states(self, op: str, *arguments: Any) -> Any:
        """Compare a recurrent op. The reference keeps states of its own, since the device's are opaque."""
        *inputs, states, routes = arguments

        def ours(*_: Any) -> Any:
            return getattr(self._ours, op)(*arguments)

        def expected(*host_arguments: Any) -> Any:
            if id(states) not in self._reference_states:
                self._reference_states[id(states)] = torch.empty(states.shape)
            return getattr(self._theirs, op)(*host_arguments, self._reference_states[id(states)], routes.cpu())

        return self._watcher.call(op, ours, expected, self._watcher.tolerance, *inputs)

    def route(self, logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        def outcome(logits: Tensor, experts: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
            """Return what stays the same in any order, and whichever of two tied experts was chosen."""
            return on_host(logits).gather(1, experts.cpu().long()).sort().values, on_host(shares).sort().values

        def expected(logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
            return outcome(logits, *self._theirs.route(logits, spec, bias))

        routing = self._ours.route(logits, spec, bias)
        if self._watcher.enabled:
            self._watcher.call(
                "route", lambda *_: outcome(logits, *routing), expected, self._watcher.tolerance, logits, bias
            )
        return routing

    def add_lora(self, y: Tensor, *arguments: Any) -> Any:
        def ours(y: Tensor, *arguments: Any) -> Tensor:
            return self._ours.add_lora(y.clone(), *arguments)  # the reference needs `y` as it was

        return self._watcher.call("add_lora", ours, self._theirs.add_lora, 2 * self._watcher.tolerance, y, *arguments)

    def packed(self, weight: PackedWeight) -> Matrix | None:
        own = self._ours.packed(weight)
        return own and _WatchedMatrix(self._watcher, lambda _: own, partial(_matrix, self._theirs), weight)

    def head_linear(self, weight: Tensor) -> Callable[..., Tensor]:
        reference = self._theirs.head_linear(on_host(weight))
        return partial(
            self._watcher.call, "head_linear", self._ours.head_linear(weight), reference, self._watcher.tolerance
        )

    def routed_experts(self, spec: ExpertsSpec, weights: StackedExperts) -> Callable[..., Tensor] | None:
        own = self._ours.routed_experts(spec, weights)
        reference = self._theirs.routed_experts(spec, weights)
        if own is None or reference is None:
            return own
        tolerance = 2 * self._watcher.product_tolerance(weights.up)  # one product follows another
        return partial(self._watcher.call, "routed_experts", own, reference, tolerance)


class _WatchedMatrix(Matrix):
    """A device's matrix, whose products are compared with the reference's."""

    def __init__(self, watcher: _Watcher, ours: Callable[[Any], Matrix], theirs: Callable[[Any], Matrix], weight: Any):
        self._watcher = watcher
        self.theirs = theirs(weight)
        self.ours = ours(weight)
        self.tolerance = watcher.product_tolerance(weight)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        result = self.ours.linear(x, bias)
        if not self._watcher.enabled or self._watcher.divergence:
            return result
        actual = on_host(result)
        expected = self.theirs.linear(on_host(x), _host_value(bias))
        if actual.shape[1] < _FEW_OUTPUTS:
            # An error is measured against its row, and all of a short row's sums may cancel. So their terms count too.
            weight = self.theirs.rows(torch.arange(expected.shape[1]))
            terms = (on_host(x).square() @ weight.square().T).sqrt()
            actual, expected = (torch.cat((each, terms), dim=1) for each in (actual, expected))
        self._watcher.compare("linear", actual, expected, self.tolerance)
        self._watcher.count += 1
        return result

    def rows(self, ids: Tensor) -> Tensor:
        return cast(Tensor, self._watcher.call("embedding", self.ours.rows, self.theirs.rows, self.tolerance, ids))


def _watched_experts(
    watcher: _Watcher, ours: Ops, theirs: Ops, weights: ExpertWeights
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a mixture of experts that is compared as a whole.

    A fused mixture reads its matrices in the device's own layout, so it is given them unwatched.
    """
    matrices = [each for each in (*weights.gate_up, *weights.down) if isinstance(each, _WatchedMatrix)]
    count = len(weights.down)
    if len(matrices) < 2 * count:  # some are joined from several, which are watched one by one
        return ours.experts(weights)
    on_device = tuple(each.ours for each in matrices)
    on_reference = tuple(each.theirs for each in matrices)
    own = ours.experts(replace(weights, gate_up=on_device[:count], down=on_device[count:]))
    reference = theirs.experts(replace(weights, gate_up=on_reference[:count], down=on_reference[count:]))
    tolerance = 2 * max(each.tolerance for each in matrices)  # one product follows another

    def mix(x: Tensor, logits: Tensor) -> Tensor:
        result = own(x, logits)

        def expected(x: Tensor, logits: Tensor) -> Tensor:
            # Logits of 16 bits often tie for the last place, and then either expert is right.
            tied = (logits >= logits.topk(weights.chosen).values[:, -1:]).sum(-1, keepdim=True) > weights.chosen
            return torch.where(tied, on_host(result).nan_to_num(), reference(x, logits))

        return cast(Tensor, watcher.call("experts", lambda *_: result, expected, tolerance, x, logits))

    return mix


class _WatchedAttention(AttentionBackend[Any]):
    """A device's attention, compared with the reference's.

    It keeps the one sequence's queries, keys and values on the host, since the device's KV cache is opaque.
    """

    def __init__(
        self, watcher: _Watcher, ours: AttentionBackend[Any], theirs: AttentionBackend[Any], precision: Precision
    ):
        self._watcher = watcher
        self._ours = ours
        self._theirs = theirs
        self._precision = precision
        self.supported_features = getattr(ours, "supported_features", ())
        self._history: dict[int, list[list[Tensor]]] = defaultdict(list)
        self._layer = 0
        self._context = 0

    def prepare(self, step: Step) -> Any:
        self._layer = 0
        self._watcher.rows = int(step.query_lens[0])
        self._context = int(step.context_lens[0]) if isinstance(step, GenerationStep) else self._watcher.rows
        return self._ours.prepare(step)

    def paged(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Any, metadata: Any, spec: AttentionSpec
    ) -> Tensor:
        mixed = self._ours.paged(query, key, value, cache, metadata, spec)
        self._compare("paged", mixed, (query, key, value), spec, cached=True)
        return mixed

    def cacheless(self, query: Tensor, key: Tensor, value: Tensor, metadata: Any, spec: AttentionSpec) -> Tensor:
        mixed = self._ours.cacheless(query, key, value, metadata, spec)
        self._compare("cacheless", mixed, (query, key, value), spec, cached=False)
        return mixed

    def _optional(
        self,
        method: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Any,
        metadata: Any,
        spec: AttentionSpec,
        extra: Tensor,
    ) -> Tensor:
        mixed: Tensor = getattr(self._ours, method)(query, key, value, cache, metadata, spec, extra)
        self._compare(method, mixed, (query, key, value), spec, cached=cache is not None, extra=extra)
        return mixed

    with_sinks = partialmethod(_optional, "with_sinks")
    with_position_bias = partialmethod(_optional, "with_position_bias")
    with_lookahead = partialmethod(_optional, "with_lookahead")

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        return self._ours.workspace_bytes(spec, size)

    def _compare(
        self,
        method: str,
        mixed: Tensor,
        qkv: tuple[Tensor, ...],
        spec: AttentionSpec,
        *,
        cached: bool,
        extra: Tensor | None = None,
    ) -> None:
        watcher = self._watcher
        if not watcher.enabled or watcher.divergence:
            return
        stored = self._precision.cache if cached else self._precision.activations
        history = self._history[self._layer] if cached else []
        history.append([on_host(each)[: watcher.rows].clone() for each in qkv])
        self._layer += 1
        query, key, value = (torch.cat(parts) for parts in zip(*history, strict=True))
        metadata = self._theirs.prepare(blank_pooling_step([self._context]))
        if extra is None:
            op = f"{method} attention"
        else:
            op = f"attention {method.replace('_', ' ')}"
            extra = on_host(extra)
            if method == "with_lookahead":  # the results of earlier steps' tokens are not looked at
                extra = nn.functional.pad(extra[: watcher.rows], (self._context - watcher.rows, 0))

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if extra is None:
                return self._theirs.cacheless(query, key, value, metadata, spec)[-watcher.rows :]
            result: Tensor = getattr(self._theirs, method)(query, key, value, None, metadata, spec, extra)
            return result[-watcher.rows :]

        # Rounded as the cache rounds them: sharp attention magnifies that, and it is no fault of the op.
        expected = attend(query, _rounded(key, stored), _rounded(value, stored))
        tolerance = max(watcher.tolerance, value_tolerance(stored))
        if products := self._precision.products:
            # The device rounds in a way of its own, which is only about as coarse. So see how much such rounding does.
            coarse = attend(_rounded(query, products), _rounded(key, products), _rounded(value, products))
            tolerance += _OWN_ROUNDING_ALLOWANCE * float(relative_errors(coarse, attend(query, key, value)).max())
        watcher.compare(op, mixed, expected, tolerance)
        watcher.count += 1


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype).float()
