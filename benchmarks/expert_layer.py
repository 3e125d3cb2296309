"""One layer of routed experts on the CPU, against the machine's limits: python -m benchmarks.expert_layer"""

import argparse
import time
from statistics import median

import psutil
import torch

from benchmarks.limits import Machine
from benchmarks.models import MIXTURE
from hotshoe.plugin import EightBitWeight, ExpertsSpec, FourBitWeight, PlatformConfig, StackedExperts
from hotshoe_cpu._platform import CpuPlatform

_SPEC = ExpertsSpec(
    count=MIXTURE["num_experts"],
    chosen=MIXTURE["num_experts_per_tok"],
    size=MIXTURE["hidden_size"],
    inner_size=MIXTURE["moe_intermediate_size"],
)
_BYTES = {"bfloat16": 2, "int8": 34 / 32, "int4": 18 / 32, "4-bit, exact": 20 / 32}
_LAYERS = 4  # taken in turn, so that no weights stay in the processor's caches
_TOKENS_AND_CALLS = ((1, 80), (16, 12), (512, 4))


def _weight(kind: str, outputs: int, inputs: int) -> torch.Tensor | EightBitWeight | FourBitWeight:
    codes = torch.randint(256, (outputs, inputs), dtype=torch.uint8)
    scales = torch.full((outputs, inputs // 32), 2.0**-12)
    if kind == "bfloat16":
        return codes.view(torch.int8).bfloat16() / 4096
    if kind == "int8":
        return EightBitWeight(values=codes.view(torch.int8), scales=scales, block=(1, 32), integer_products=True)
    levels = torch.arange(-8.0, 8.0) * 16
    codes = codes[:, : inputs // 2]
    return FourBitWeight(codes=codes, scales=scales, group_size=32, table=levels, integer_products=kind == "int4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    threads = parser.parse_args().threads
    machine = Machine.measure(threads)
    print(f"{threads} threads read {machine.bytes_per_second / 1e9:.0f} GB/s and do {machine.flops / 1e9:.0f} GFLOP/s.")
    print("\n| Weights | Tokens | Milliseconds | GB/s | GFLOP/s |\n|---|---|---|---|---|")
    torch.set_num_threads(1)
    spec = _SPEC
    expert_weights = spec.size * (spec.up_size + spec.inner_size)
    for kind, weight_bytes in _BYTES.items():
        platform = CpuPlatform(PlatformConfig(options={"threads": threads}))
        ops = platform.ops(platform.precision("auto"))
        up = _weight(kind, spec.count * spec.up_size, spec.size)
        down = _weight(kind, spec.count * spec.size, spec.inner_size)
        layers = [ops.routed_experts(spec, StackedExperts(up=up, down=down)) for _ in range(_LAYERS)]
        for tokens, calls in _TOKENS_AND_CALLS:
            x = torch.randn(tokens, spec.size)
            times = []
            used = 0
            for call in range(calls):
                shares, experts = torch.rand(tokens, spec.count).topk(spec.chosen)
                experts = experts.int()
                used += len(experts.unique())
                mix = layers[call % _LAYERS]
                assert mix is not None
                start = time.perf_counter()
                mix(x, experts, shares)
                times.append(time.perf_counter() - start)
            seconds = median(times)
            gigabytes = used / calls * expert_weights * weight_bytes / seconds / 1e9
            gigaflops = 2 * tokens * spec.chosen * expert_weights / seconds / 1e9
            print(f"| {kind} | {tokens} | {1000 * seconds:.2f} | {gigabytes:.0f} | {gigaflops:.0f} |", flush=True)


if __name__ == "__main__":
    main()
