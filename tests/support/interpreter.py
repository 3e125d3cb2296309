"""A graph compiler that only interprets, on arrays that torch code cannot touch by mistake."""

from dataclasses import replace

from hotshoe.plugin import DeviceMemory
from hotshoe.portable import Buckets, CompilerPlatform, StepBuckets


class Array:
    def __init__(self, tensor):
        self.tensor = tensor


class InterpretingPlatform(CompilerPlatform):
    buckets = StepBuckets(
        tokens=Buckets(64, 1 << 20, growth=4), sequences=Buckets(4, 1 << 10), keys=Buckets(512, 1 << 20, growth=4)
    )

    def __init__(self, config):
        super().__init__(config)
        self.graphs, self.launches, self.uploads = [], [], []

    def memory(self):
        return DeviceMemory(total=1 << 30, available=1 << 30, default_cache_limit=1 << 20)

    def capabilities(self):
        return replace(super().capabilities(), dtypes=("float32",), block_sizes=(16,))

    def upload(self, tensor):
        self.uploads.append(tensor)
        return Array(tensor)

    def download(self, array):
        return array.tensor.clone()

    def compile(self, graph):
        self.graphs.append(graph)

        def run(*arrays):
            self.launches.append(graph)
            outputs = graph.module(*(each.tensor for each in arrays))
            for index in graph.updated:
                del arrays[index].tensor  # donated
            return [Array(each.contiguous()) for each in outputs]

        return run
