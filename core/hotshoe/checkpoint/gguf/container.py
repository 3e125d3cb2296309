"""A GGUF file, or a split one, as a transformers checkpoint."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from hotshoe._util.units import format_bytes
from hotshoe.checkpoint.gguf import vocabulary
from hotshoe.checkpoint.gguf.architectures import (
    NEEDLESS_KEYS,
    ROPE_TENSORS,
    Described,
    count_layers,
    find_architecture,
)
from hotshoe.checkpoint.gguf.blocks import BLOCK_TYPES, Array, to_packed
from hotshoe.checkpoint.gguf.delta_net import Rearranged, rearrange_delta_net
from hotshoe.checkpoint.gguf.fused import take_apart
from hotshoe.checkpoint.gguf.header import Metadata, TensorInfo, read_header
from hotshoe.checkpoint.packed import reorder_columns
from hotshoe.plugin import ContainedTensor, Container, PackedWeight

_logger = logging.getLogger("hotshoe")

_FLOATS = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_WIDENED_AT_ONCE = 1 << 20
_ONE_ROW_MATRICES = ("ffn_gate_inp_shexp", "token_types")  # llama.cpp drops leading axes of size 1
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_SAMPLING = {
    "temperature": ("general.sampling.temp", float),
    "top_k": ("general.sampling.top_k", int),
    "top_p": ("general.sampling.top_p", float),
    "min_p": ("general.sampling.min_p", float),
    "repetition_penalty": ("general.sampling.penalty_repeat", float),
    "suppress_tokens": ("tokenizer.ggml.suppress_tokens", list),
}


class Gguf(Container):
    """The container for llama.cpp's files."""

    def __init__(self, files: Sequence[str], open_file: Callable[[str], BinaryIO]) -> None:
        super().__init__(files, open_file)
        stored: list[TensorInfo] = []
        for index, file in enumerate(files):
            with open_file(file) as stream:
                header = read_header(file, stream)
            part = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
            if part != (index, len(files)):
                raise ValueError(
                    f"{file} is part {part[0] + 1} of {part[1]}, which its name must say, as in -00001-of-00002.gguf"
                )
            if index == 0:
                self._metadata = metadata = Metadata(header.metadata)
                self._architecture = find_architecture(metadata)
            stored += header.tensors
        if metadata.get("general.type", str, "model") != "model":
            raise ValueError(f"it holds {metadata.need('general.type', str)!r}, and not a model")
        if metadata.get("prism.hadamard.version", int):
            raise ValueError("its weights are rotated (prism.hadamard), which is not supported")
        self._check_counts(stored)
        self._tensors = _by_name(take_apart(_by_name(stored), metadata, kept=self._architecture.in_layers))
        self._warnings: set[str] = set()

    def config(self) -> dict[str, Any]:
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        config = self._architecture.config(Described(self._metadata, shapes, self._read_values))
        width = shapes["token_embd.weight"][-1]
        heads = (config["num_attention_heads"] * config.get("head_dim", 1), config.get("num_key_value_heads", 1))
        if config["hidden_size"] != width or max(heads) > max(map(max, shapes.values())):
            raise ValueError("the sizes in its metadata are not those of its tensors")
        if unread := [key for key in self._metadata.unread() if key not in NEEDLESS_KEYS]:
            self._warn(
                f"has settings that are not applied, and may answer wrongly without them: {', '.join(unread):.300}. "
                "Name the model that it was made from with hf_config_path="
            )
        return config

    def tokenizer_files(self) -> dict[str, Any]:
        return vocabulary.tokenizer_files(self._metadata)

    def other_files(self) -> dict[str, Any]:
        metadata = self._metadata
        generation = {name: metadata.get(key, kind, signed=True) for name, (key, kind) in _SAMPLING.items()}
        files: dict[str, Any] = {"generation_config.json": {**generation, "eos_token_id": vocabulary.end_ids(metadata)}}
        pooling = metadata.get("{}.pooling_type", int)
        if not pooling:
            return files
        if pooling not in _POOLING_MODES:
            raise ValueError(
                f"its pooling_type is {pooling}: rerankers in GGUF files are not supported, only embedders"
            )
        # The file does not say whether embeddings are normalised. llama.cpp's server does that.
        modules = {"Transformer": "", "Pooling": "pooling", "Normalize": "normalize"}
        files["modules.json"] = [{"type": f"sentence_transformers.{kind}", "path": at} for kind, at in modules.items()]
        files["pooling/config.json"] = {"pooling_mode": _POOLING_MODES[pooling]}
        return files

    def tensors(self) -> Iterator[ContainedTensor]:
        self._warn_of_widening()
        for tensor in self._tensors.values():
            if tensor.name not in ROPE_TENSORS:
                yield from self._presented(tensor)

    def _check_counts(self, tensors: Sequence[TensorInfo]) -> None:
        """A model is built before its tensors are matched, so its layers and experts must not be taken on trust."""
        stacks = [tensor.shape[0] for tensor in tensors if len(tensor.shape) == 3]
        for key, most in (("block_count", len(tensors)), ("expert_count", max([len(tensors), *stacks]))):
            stated = self._metadata.get("{}." + key, int, 0)
            if stated > most:
                raise ValueError(f"its {key} is {stated}, which is more than its tensors allow")

    def _presented(self, tensor: TensorInfo) -> Iterator[ContainedTensor]:
        architecture = self._architecture
        layer = re.fullmatch(r"blk\.(\d+)\.(.+)", tensor.name)
        prefix, own = (f"{architecture.layers}.{layer[1]}.", layer[2]) if layer else ("", tensor.name)
        if layer and count_layers(self._metadata) <= int(layer[1]) < self._metadata.count("{}.block_count"):
            return
        if architecture.has_delta_net and (parts := rearrange_delta_net(self._metadata, own, tensor)):
            for each in parts:
                yield ContainedTensor(
                    name=prefix + each.name, shape=each.shape, read=partial(self._read_rearranged, tensor, each)
                )
            return
        names = architecture.in_layers if layer else architecture.outside
        module, _, suffix = own.rpartition(".")
        name = tensor.name
        if own in names:
            name = prefix + names[own]
        elif module in names:
            name = f"{prefix}{names[module]}.{suffix}"
        shape = tensor.shape
        if module in _ONE_ROW_MATRICES and len(shape) == 1:
            shape = (1, *shape)
        read: Callable[[range], Tensor | PackedWeight] = partial(self._read, tensor)
        if architecture.interleaves_rotary and module in ("attn_q", "attn_k"):
            read = self._pairing_halves(tensor, "head_count" if module == "attn_q" else "head_count_kv")
        elif architecture.norms_include_one and own.endswith("norm.weight"):
            read = partial(self._read_less_one, tensor)
        yield ContainedTensor(name=name, shape=shape, read=read)

    def _heads(self, key: str) -> int:
        return self._metadata.get(f"{{}}.attention.{key}", int) or self._metadata.count("{}.attention.head_count")

    def _pairing_halves(self, tensor: TensorInfo, heads_key: str) -> Callable[[range], Tensor | PackedWeight]:
        """Return a reader that puts each head's even features before its odd ones."""
        heads = self._heads(heads_key)
        if tensor.shape[0] % (2 * heads):
            raise ValueError(f"the tensor {tensor.name} has {tensor.shape[0]} outputs, which do not make {heads} heads")
        order = np.arange(tensor.shape[0]).reshape(heads, -1, 2).transpose(0, 2, 1).reshape(-1)
        if len(tensor.shape) == 1:
            return lambda rows: self._read_floats(tensor, rows)[:, torch.from_numpy(order)]
        return partial(self._read, tensor, order=order)

    def _read_rearranged(self, tensor: TensorInfo, wanted: Rearranged, rows: range) -> Tensor | PackedWeight:
        if len(tensor.shape) == 1:
            vector = self._read_floats(tensor, rows)
            if wanted.rows is not None:
                vector = vector[:, torch.from_numpy(wanted.rows)]
            return wanted.convert(vector) if wanted.convert else vector
        weight = self._read(tensor, rows, wanted.rows)
        if wanted.input_heads is None:
            return weight
        order = torch.from_numpy(wanted.input_heads)
        if isinstance(weight, PackedWeight):
            return reorder_columns(weight, order)
        return torch.unflatten(weight, 1, (len(order), -1))[:, order].flatten(1)

    def _read_less_one(self, tensor: TensorInfo, rows: range) -> Tensor:
        return self._read_floats(tensor, rows).float() - 1

    def _read_values(self, name: str) -> list[float]:
        values: list[float] = self._read_floats(self._tensors[name], range(1))[0].tolist()
        if not all(0 < value < math.inf for value in values):
            raise ValueError(f"the tensor {name} holds values that are not positive numbers")
        return values

    def _read_floats(self, tensor: TensorInfo, rows: range) -> Tensor:
        values = self._read(tensor, rows)
        if not isinstance(values, Tensor):
            raise ValueError(f"the tensor {tensor.name} is {tensor.type.name}, and not a float type")
        return values

    def _read(self, tensor: TensorInfo, rows: range, order: Array | None = None) -> Tensor | PackedWeight:
        """Read rows of a tensor. With `order`, row i is the file's `order[i]`."""
        inputs = tensor.shape[-1]

        def read_bytes(part: range) -> Array:
            wanted = rows[part.start : part.stop]
            if order is None:
                return self._read_bytes(tensor, wanted)
            stored = order[wanted.start : wanted.stop]
            span = range(stored.min(), stored.max() + 1)
            return self._read_bytes(tensor, span).take(stored - span.start, axis=0)

        if tensor.type in BLOCK_TYPES:
            return to_packed(BLOCK_TYPES[tensor.type], (len(rows), inputs), read_bytes)
        if tensor.type in _FLOATS and rows:
            return torch.from_numpy(read_bytes(range(len(rows)))).view(_FLOATS[tensor.type])
        values = torch.empty(len(rows), inputs, dtype=_FLOATS.get(tensor.type, torch.float16))
        height = max(1, _WIDENED_AT_ONCE // inputs)
        for first in range(0, len(rows), height):
            widened = quants.dequantize(read_bytes(range(first, first + height)), tensor.type)
            values[first : first + height] = torch.from_numpy(widened)
        return values

    def _read_bytes(self, tensor: TensorInfo, rows: range) -> Array:
        # Not mapped, for what has been read of a map counts as the process's memory.
        stored = np.empty((len(rows), tensor.row_bytes), np.uint8)
        with self.open_file(tensor.file) as stream:
            stream.seek(tensor.start + rows.start * tensor.row_bytes)
            if stream.readinto(stored.data) != stored.nbytes:  # type: ignore[attr-defined]
                raise ValueError(f"{tensor.file} has been cut short since it was opened")
        return stored

    def _warn_of_widening(self) -> None:
        others = [each for each in self._tensors.values() if each.type not in BLOCK_TYPES and each.type not in _FLOATS]
        for tensor in others:
            try:
                quants.dequantize(np.zeros((1, tensor.row_bytes), np.uint8), tensor.type)
            except NotImplementedError:
                raise ValueError(f"the tensor {tensor.name} is {tensor.type.name}, which is not supported") from None
        if others:
            types = ", ".join(sorted({tensor.type.name for tensor in others}))
            stored = format_bytes(sum(tensor.rows * tensor.row_bytes for tensor in others))
            widened = format_bytes(sum(2 * math.prod(tensor.shape) for tensor in others))
            self._warn(
                f"has tensors of type {types}, which have no kernel: they are widened to float16, from {stored} to "
                f"{widened}, and run at its speed. A Q2_K, Q3_K_M or IQ4_XS file stays compressed"
            )

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _logger.warning("%s %s", self.files[0], message)


def _by_name(tensors: Iterable[TensorInfo]) -> dict[str, TensorInfo]:
    found: dict[str, TensorInfo] = {}
    for tensor in tensors:
        if found.setdefault(tensor.name, tensor) is not tensor:
            raise ValueError(f"it has the tensor {tensor.name} twice")
    return found
