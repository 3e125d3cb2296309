"""Installs the peers in a venv of their own, runs the benchmarks and prints their tables: python -m benchmarks"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks import chart, features, quality, speed, wide_tier
from benchmarks.contestant import ROOT
from benchmarks.limits import Machine
from benchmarks.peers.install import Peers

_PARTS = ("16", "8", "4", "embed", "long", "1b", "1b-4", "moe", "hybrid", "gguf", "quality", "features", "wide", "core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="The numbers are weight widths.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv-peers", help="Where the peers and their models go.")
    parser.add_argument("--chart", type=Path, help="Write the speed table to this file as an SVG chart.")
    parser.add_argument("--earlier", type=Path, help="The python of a venv with an earlier release, to run as well.")
    args = parser.parse_args()

    peers, machine = Peers(args.peers.resolve(), args.threads), Machine.measure(args.threads)
    gigabytes, gigaflops = machine.bytes_per_second / 1e9, machine.flops / 1e9
    print(f"{args.threads} threads read {gigabytes:.0f} GB/s and do {gigaflops:.0f} GFLOP/s.")
    if machine.byte_ops:
        print(f"They do {machine.bfloat16_flops / 1e9:.0f} in bfloat16, and {machine.byte_ops / 1e9:.0f} on bytes.")
    race = speed.Race(peers, machine, args.threads, args.rounds, args.earlier)
    races = [race.small(bits) for bits in (16, 8, 4) if str(bits) in args.only]
    races += [race.embedding(bits) for bits in (32, 8) if "embed" in args.only]
    races += [race.long_context(bits) for bits in (16, 4) if "long" in args.only]
    races += [race.large(args.peers.resolve() / "large", 16)] if "1b" in args.only else []
    races += [race.large(args.peers.resolve() / "large", 4)] if "1b-4" in args.only else []
    races += [race.gguf(args.peers.resolve() / "large")] if "gguf" in args.only else []
    races += [race.mixture(args.peers.resolve() / "moe", bits) for bits in (16, 4) if "moe" in args.only]
    races += [race.hybrid(args.peers.resolve() / "hybrid", bits) for bits in (16, 4) if "hybrid" in args.only]
    if races:
        print(f"Tokens or texts a second: the median of {args.rounds} rounds, and their range.\n\n{speed.HEADER}")
        cells = []
        for cell in itertools.chain(*races):
            cells.append(cell)
            print(cell.row(), flush=True)
            print({name: [round(rate, 1) for rate in rates] for name, rates in cell.rates.items()}, file=sys.stderr)
        if args.chart:
            args.chart.write_text(chart.draw(cells))
    if "quality" in args.only:
        print()
        quality.report(peers)
    if "features" in args.only:
        print()
        features.report(args.threads, max(5, args.rounds))  # it looks for small differences
    if "wide" in args.only:
        print()
        wide_tier.report(args.threads, max(5, args.rounds))
    if "core" in args.only:
        print(flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.core_overhead"], check=True, cwd=ROOT)


if __name__ == "__main__":
    main()
