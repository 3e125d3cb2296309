import os
import weakref
from collections import Counter

import torch
from torch.utils import _pytree as pytree

from hotshoe.conformance import simulate

simulator = simulate("hpu")
calls = Counter()


class Machine:
    """What tests may change between engines. The real bridge reads its mode once, at import."""

    lazy = os.environ.get("PT_HPU_LAZY_MODE", "1") == "1"
    chip = "GAUDI2"
    cards = 2
    initialised = False


def require(condition, otherwise):
    if not condition:
        raise RuntimeError(f"the Gaudi bridge would not take this: {otherwise}")


def _initialising(value):
    Machine.initialised = True
    return value


def _capture_without_tensor_cache(work):
    """Such a graph holds only its result on the card. The simulator's tape needs the rest, so that is not counted."""
    before = simulator.allocated
    result, replay = simulator.capture(work)
    temporary = simulator.allocated - before - result.nbytes
    simulator.allocated -= temporary
    weakref.finalize(replay, lambda: setattr(simulator, "allocated", simulator.allocated + temporary))
    return result, replay


def wrap_in_hpu_graph(module, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None):
    """Graphs are keyed on shapes and on the values of Python numbers. A replay runs no Python of the module's."""
    require(Machine.lazy, "HPU graphs exist only in lazy mode")
    if not disable_tensor_cache:
        calls["graphs that keep their tensors"] += 1
    forward, graphs = module.forward, {}
    capture = _capture_without_tensor_cache if disable_tensor_cache else simulator.capture

    def replaying(*args):
        leaves, nesting = pytree.tree_flatten(args)
        key = (str(nesting), *((each.shape, each.dtype) if torch.is_tensor(each) else each for each in leaves))
        if key not in graphs:
            calls["graph captures"] += 1
            graphs[key] = (leaves, *capture(lambda: forward(*args)))
            return graphs[key][1]
        captured, result, replay = graphs[key]
        for old, new in zip(captured, leaves, strict=True):
            if torch.is_tensor(new) and old is not new:
                old.copy_(new)
        calls["graph replays"] += 1
        replay()
        return result

    module.forward = replaying
    return module


def _backend(graph, example_inputs):
    require(not Machine.lazy, "torch.compile exists only in eager mode")
    require(not any(isinstance(each, torch.SymInt) for each in example_inputs), "dynamic shapes fail to compile")
    writes = (node for node in graph.graph.nodes if node.target == "index_put_")
    require(all(node.args[0].op == "placeholder" for node in writes), "the cache is written through a view")
    calls["compilations"] += 1
    return graph.forward


class Event:
    recorded = False

    def record(self):
        self.recorded = True

    def synchronize(self):
        require(self.recorded, "an event is recorded before it is waited for")


torch._dynamo.register_backend(_backend, "hpu_backend")
vars(torch.hpu).update(
    is_available=lambda: Machine.cards > 0,
    is_initialized=lambda: Machine.initialised,
    device_count=lambda: Machine.cards,
    get_device_name=lambda: _initialising(Machine.chip),
    mem_get_info=lambda: _initialising((simulator.memory_limit - simulator.allocated, simulator.memory_limit)),
    Event=Event,
    wrap_in_hpu_graph=wrap_in_hpu_graph,
)


def fp8_values(tensor):
    """Gaudi2 reads the top exponent as infinity and NaN."""
    require(Machine.chip != "GAUDI" and tensor.dtype == torch.float8_e4m3fn, "fp8 is float8_e4m3fn, from Gaudi2 on")
    values = tensor.float()
    return values.masked_fill(values.abs() > 240, torch.nan) if Machine.chip == "GAUDI2" else values


def _cast_to_fp8_v2(x, scale, stochastic_rounding, is_amax, dtype):
    require(not stochastic_rounding and not is_amax, "only plain rounding is known to work")
    narrow = (x.float() * scale).to(dtype)
    return narrow, fp8_values(narrow).new_empty(0)


def _fp8_gemm_v2(a, trans_a, b, trans_b, d, out_dtype, a_scale_inv, b_scale_inv, bias, accumulate):
    require(d is None and not accumulate and not trans_a, "only a plain product is known to work")
    require(bias is None or bias.dtype == out_dtype, "the bias must have the output's type")
    b = fp8_values(b)
    product = (fp8_values(a) @ (b.T if trans_b else b)) * a_scale_inv * b_scale_inv
    return (product if bias is None else product + bias).to(out_dtype)


def _convert_from_uint4(words, scale, zero_point, out_dtype):
    require(words.dtype == zero_point.dtype == torch.int32, "codes and zero points come eight to an int32")
    require(scale.dtype == out_dtype == torch.bfloat16, "only bfloat16 is known to work")
    codes, zeros = (torch.stack([each >> 4 * i & 15 for i in range(8)], -1).flatten(1) for each in (words, zero_point))
    require(scale.shape == zeros.shape and codes.shape[1] == scale.shape[1], "scales are [groups, outputs]")
    levels = codes.unflatten(0, (len(scale), -1)) - zeros[:, None]
    return (levels * scale.float()[:, None]).flatten(0, 1).to(out_dtype)


def _mixture_of_experts(x, routing_table, router_weights, w12, w3, permuted_weights, activation, first, last):
    require(Machine.chip != "GAUDI" and activation == "silu", "only silu is simulated, from Gaudi2 on")
    require(permuted_weights and len(w12) == len(w3) == last - first + 1, "each expert is [outputs, inputs]")
    require(routing_table.dtype == torch.int64 and router_weights.dtype == x.dtype, "int64 experts, shares like x")
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, (gate_up, down) in enumerate(zip(w12, w3, strict=True), first):
        gate, up = (x @ gate_up.T).chunk(2, dim=-1)
        output = (torch.nn.functional.silu(gate) * up) @ down.T
        chosen = routing_table == expert
        share = torch.where(chosen, router_weights, 0).sum(-1, keepdim=True)
        total = total + torch.where(chosen.any(-1, keepdim=True), output * share, 0)
    return total.to(x.dtype)


_library = torch.library.Library("hpu", "DEF")
_library.define(
    "cast_to_fp8_v2(Tensor x, Tensor scale, bool stochastic, bool is_amax, ScalarType dtype) -> (Tensor, Tensor)"
)
_library.define(
    "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, "
    "Tensor A_scale_inv, Tensor B_scale_inv, Tensor? bias, bool accumulate) -> Tensor"
)
_library.impl("cast_to_fp8_v2", _cast_to_fp8_v2, "CompositeImplicitAutograd")
_library.impl("fp8_gemm_v2", _fp8_gemm_v2, "CompositeImplicitAutograd")
_library.define("convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) -> Tensor")
_library.define(
    "mixture_of_experts.fused_weights(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
    "Tensor[] w12, Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"
)
_library.impl("convert_from_uint4", _convert_from_uint4, "CompositeImplicitAutograd")
_library.impl("mixture_of_experts.fused_weights", _mixture_of_experts, "CompositeImplicitAutograd")
