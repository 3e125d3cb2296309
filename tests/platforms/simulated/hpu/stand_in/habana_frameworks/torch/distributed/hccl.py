"""Collectives over gloo, under the bridge's rules."""

import os

import torch
from torch import distributed

from habana_frameworks.torch import Machine, calls, require

_marks_so_far = 0


def _group(store, rank, size, timeout):
    require(os.environ.get("HLS_MODULE_ID"), "a rank must be bound to a card")
    require(os.environ.get("HCCL_SOCKET_IFNAME") == os.environ["GLOO_SOCKET_IFNAME"], "hccl would leave loopback")
    require(not Machine.lazy or os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES"), "graphs need lazy collectives")
    return distributed.ProcessGroupGloo(store, rank, size, timeout)


def _strict(collective):
    @torch.compiler.disable  # importing the bridge's hccl bars collectives from compiled graphs
    def run(*args, **options):
        global _marks_so_far
        require(not Machine.lazy or calls["mark_step"] > _marks_so_far, "a lazy collective needs a mark_step first")
        _marks_so_far = calls["mark_step"]
        return collective(*args, **options)

    return run


distributed.Backend.register_backend("hccl", _group, devices=["hpu", "cpu"])
for _name in ("all_reduce", "all_gather", "broadcast"):
    setattr(distributed, _name, _strict(getattr(distributed, _name)))
