"""ATen ops in JAX. A lowering takes a tensor that describes the result, and then the op's own arguments."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor, fx

from hotshoe.plugin import DeviceError

aten = torch.ops.aten
_library = torch.library.Library("hotshoe_xla", "DEF")

_FEW_ROWS = 32

DTYPES: dict[torch.dtype, Any] = {
    torch.bool: jnp.bool_,
    torch.uint8: jnp.uint8,
    torch.int8: jnp.int8,
    torch.int16: jnp.int16,
    torch.int32: jnp.int32,
    torch.int64: jnp.int32,
    torch.float8_e4m3fn: jnp.float8_e4m3fn,
    torch.bfloat16: jnp.bfloat16,
    torch.float16: jnp.float16,
    torch.float32: jnp.float32,
    torch.float64: jnp.float32,
}


def run_graph(module: fx.GraphModule, *inputs: Array) -> Sequence[Array]:
    """Compute a traced graph with JAX. Each result gets the type that torch would give it."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif (weight := _untransposed_weight(node)) is not None:
            linear = _linear(args[-2], values[weight])
            values[node] = linear + args[0] if node.target is aten.addmm.default else linear
        elif node.op == "call_function":
            lowering = LOWERINGS.get(node.target) or LOWERINGS.get(node.target.overloadpacket)
            if lowering is None:
                raise DeviceError(f"this model uses {node.target}, which the xla plugin cannot compile")
            values[node] = lowering(node.meta["val"], *args, **kwargs)
        if node.op == "call_function" and isinstance(node.meta["val"], Tensor):
            values[node] = jnp.asarray(values[node], DTYPES[node.meta["val"].dtype])
    outputs: Sequence[Array] = args[0]
    return outputs


def custom_op(schema: str, lowering: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
    """Define a torch op that stays one node, and is `lowering` in JAX. `result` gives empty tensors like its own."""
    name = _library.define(schema)
    _library.impl(name, result, "Meta")
    op: Callable[..., Any] = getattr(torch.ops.hotshoe_xla, name)
    LOWERINGS[op] = partial(_exact, lowering)
    return op


def _untransposed_weight(node: fx.Node) -> fx.Node | None:
    """Find the weight of a linear layer. Given its transpose, XLA reads it across its rows, several times slower."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    operand: Any = node.args[-1]
    return operand.args[0] if operand.target is aten.permute.default and list(operand.args[1]) == [1, 0] else None


def _wide(x: Any, out: Tensor) -> Any:
    """Convert an operand as torch does: to the result's type, or to float32 if that is a narrower float."""
    return jnp.asarray(x, jnp.float32 if out.is_floating_point() else DTYPES[out.dtype])


def _arithmetic(function: Callable[..., Array], out: Tensor, *args: Any, **kwargs: Any) -> Array:
    return function(*(None if each is None else _wide(each, out) for each in args), **kwargs)


def _exact(function: Callable[..., Array], out: Tensor, *args: Any) -> Array:
    return function(*args)


def _reduction(
    function: Callable[..., Array], out: Tensor, x: Array, dim: Any = None, keepdim: bool = False, **_: Any
) -> Array:
    axis = tuple(dim) or None if isinstance(dim, list | tuple) else dim
    return function(_wide(x, out), axis=axis, keepdims=keepdim)


def _divide(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        return jnp.sign(x) * jnp.sign(y) * (abs(x) // abs(y))
    return x // y if rounding_mode == "floor" else x / y


def product(x: Array, y: Array, inputs_axis: int = -2) -> Array:
    """Multiply matrices, or stacks of them, into float32."""
    if jax.default_backend() == "cpu":  # which fails at run time on bfloat16 in some layouts
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    # A TPU would otherwise multiply float32 as bfloat16.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    batch = tuple(range(x.ndim - 2))
    axes = (((x.ndim - 1,), (inputs_axis % y.ndim,)), (batch, batch))
    return lax.dot_general(x, y, axes, precision=precision, preferred_element_type=jnp.float32)


def _linear(x: Array, weight: Array) -> Array:
    if 1 < len(x) <= _FEW_ROWS and jax.default_backend() == "cpu":
        # A CPU repacks the right operand in each product, so that should be the smaller. XLA would swap them back.
        transposed: Array = lax.optimization_barrier(product(weight, x.T))
        return transposed.T
    return product(x, weight, inputs_axis=1)


def _view(out: Tensor, x: Array, argument: Any = None, *_: Any) -> Array:
    return (x.view(DTYPES[argument]) if isinstance(argument, torch.dtype) else x).reshape(out.shape)


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    """Return the subscript that applies `index` to one dimension."""
    return (*[slice(None)] * (dim % x.ndim), index)


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> tuple[Any, ...]:
    return _along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))


def _elements(index: Array, dim: int) -> tuple[Array, ...]:
    """Return the subscript that `gather` and `scatter` mean."""
    grids = list(jnp.indices(index.shape, sparse=True))
    grids[dim] = index
    return tuple(grids)


def _subscript(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _scatter(
    out: Tensor, x: Array, dim: int, index: Array, source: Any, reduce: str = "set", include_self: bool = True
) -> Array:
    if not include_self or reduce == "mean":
        raise DeviceError("the xla plugin cannot compile this kind of scatter_reduce")
    if jnp.ndim(source):
        source = source[tuple(map(slice, index.shape))]
    method = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, reduce)
    result: Array = getattr(x.at[_elements(index, dim)], method)(source)
    return result


def _index_put(
    out: Tensor, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    if not accumulate and all(index is not None and index.shape == (1,) for index in indices):
        # XLA fuses a write to one place into its readers, and then copies all of `x`. The same write twice it does not.
        indices = [jnp.repeat(index, 2) for index in indices if index is not None]
    places = x.at[_subscript(indices)]
    return places.add(values) if accumulate else places.set(values)


def _topk(out: Any, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    values, indices = lax.top_k(jnp.moveaxis(x if largest else -x, dim, -1), k)
    return jnp.moveaxis(values if largest else -values, -1, dim), jnp.moveaxis(indices, -1, dim)


def _sort(out: Any, x: Array, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Array, Array]:
    return jnp.sort(x, dim, descending=descending), jnp.argsort(x, dim, descending=descending)


def _extreme(name: str, out: Any, x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
    values = getattr(jnp, name)(x, dim, keepdims=keepdim)
    return values if dim is None else (values, getattr(jnp, f"arg{name}")(x, dim, keepdims=keepdim))


def _layer_norm(out: Any, x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Array, ...]:
    axes = tuple(range(-len(shape), 0))
    mean = x.astype(jnp.float32).mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    return (x - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias), mean, scale


def _pad(out: Tensor, x: Array, pad: Sequence[int], value: float = 0) -> Array:
    edges = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(edges)) + edges[::-1])


_ARITHMETIC: dict[Any, Callable[..., Array]] = {
    aten.add: lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    aten.sub: lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    aten.mul: jnp.multiply,
    aten.div: _divide,
    aten.clamp: lambda x, min=None, max=None: jnp.clip(x, min, max),
    aten.gelu: lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    aten.relu: jax.nn.relu,
    aten.sigmoid: jax.nn.sigmoid,
    aten.silu: jax.nn.silu,
    aten.rsqrt: lax.rsqrt,
    aten.erf: lax.erf,
    aten.neg: jnp.negative,
    aten.bitwise_not: jnp.invert,
    aten.__rshift__: jnp.right_shift,
    aten.__lshift__: jnp.left_shift,
    **{
        getattr(aten, name): getattr(jnp, name)
        for name in "abs bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor ceil cos exp expm1 "  # noqa: SIM905
        "floor fmod log log1p maximum minimum reciprocal remainder round sign sin sqrt tanh".split()
    },
}
_EXACT: dict[Any, Callable[..., Array]] = {
    **{getattr(aten, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{getattr(aten, name): getattr(jnp, name) for name in ("isinf", "isnan", "where", "flip")},
    **{getattr(aten, f"logical_{name}"): getattr(jnp, f"logical_{name}") for name in ("and", "or", "not", "xor")},
    aten.permute: jnp.transpose,
    aten.repeat: jnp.tile,
    aten.mm: product,
    aten.bmm: product,
}
_REDUCTIONS = {getattr(aten, name): getattr(jnp, name) for name in ("sum", "mean", "prod", "amax", "amin", "any")}

LOWERINGS: dict[Any, Callable[..., Any]] = {
    **{op: partial(_arithmetic, function) for op, function in _ARITHMETIC.items()},
    **{op: partial(_exact, function) for op, function in _EXACT.items()},
    **{op: partial(_reduction, function) for op, function in _REDUCTIONS.items()},
    **dict.fromkeys((aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze), _view),
    **dict.fromkeys((aten.alias, aten.clone, aten._to_copy), lambda out, x, **_: x),
    **dict.fromkeys((aten.empty, aten.empty_permuted, aten.empty_strided), lambda out, *_, **__: jnp.zeros(out.shape)),
    **dict.fromkeys((aten.full, aten.full_like), lambda out, _, value, **__: jnp.full(out.shape, value)),
    **dict.fromkeys((aten.scatter, aten.scatter_reduce), _scatter),
    aten.scalar_tensor: lambda out, value, **_: value,
    aten.arange.start_step: lambda out, start, end, step=1, **_: jnp.arange(start, end, step),
    aten.expand: lambda out, x, *_, **__: jnp.broadcast_to(x, out.shape),
    aten.copy: lambda out, _, source, *__: jnp.broadcast_to(source, out.shape),
    aten.cat: lambda out, parts, dim=0: jnp.concatenate([each for each in parts if each.ndim == out.ndim], dim),
    aten.split_with_sizes: lambda out, x, sizes, dim=0: jnp.split(x, list(accumulate(sizes[:-1])), dim),
    aten.constant_pad_nd: _pad,
    aten.slice: lambda out, x, *where: x[_slice(x, *where)],
    aten.slice_scatter: lambda out, x, source, *where: x.at[_slice(x, *where)].set(source),
    aten.select: lambda out, x, dim, index: x[_along(x, dim, index)],
    aten.select_scatter: lambda out, x, source, dim, index: x.at[_along(x, dim, index)].set(source),
    aten.embedding: lambda out, table, ids, *_: table[ids],
    aten.index_select: lambda out, x, dim, index: x[_along(x, dim, index)].reshape(out.shape),
    aten.index: lambda out, x, indices: x[_subscript(indices)],
    aten.index_put: _index_put,
    aten.gather: lambda out, x, dim, index, **_: x[_elements(index, dim)],
    aten.scatter_add: partial(_scatter, reduce="sum"),
    aten.pow: lambda out, x, y: _wide(x, out) ** y,
    aten.addmm: lambda out, bias, x, y, beta=1, alpha=1: beta * bias + alpha * product(x, y),
    aten.cumsum: lambda out, x, dim, **_: jnp.cumsum(_wide(x, out), dim),
    aten._softmax: lambda out, x, dim, _: jax.nn.softmax(_wide(x, out), dim),
    aten._log_softmax: lambda out, x, dim, _: jax.nn.log_softmax(_wide(x, out), dim),
    aten.native_layer_norm: _layer_norm,
    aten.argmax: lambda out, x, dim=None, keepdim=False: jnp.argmax(x, dim, keepdims=keepdim),
    aten.max: partial(_extreme, "max"),
    aten.min: partial(_extreme, "min"),
    aten.topk: _topk,
    aten.sort: _sort,
}
