"""The tensors in a model's weight files: listed from headers, read one at a time."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import safetensors
import torch
from torch import Tensor

from hotshoe._errors import ModelLoadError, one_line
from hotshoe.checkpoint.source import ModelSource

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str
    """The file's own word for it, unless it is one of the plain floating-point types."""
    size: int
    read: Callable[[], Tensor]


def list_tensors(source: ModelSource, folder: str = "", *, safetensors_only: bool = False) -> dict[str, StoredTensor]:
    """List the tensors of the weight file in `folder`, or of all its shards."""
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(source, PurePosixPath(folder), _WEIGHT_FILES[:1] if safetensors_only else _WEIGHT_FILES):
        with _explaining_damage(path):
            listed = _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)
        for tensor in listed:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelLoadError(f"the tensor {tensor.name} is in {path.name} and in another shard too")
    return tensors


def _weight_files(source: ModelSource, folder: PurePosixPath, names: tuple[str, ...]) -> list[Path]:
    for name in names:
        index_name = str(folder / f"{name}.index.json")
        # Saving a model in one file leaves an earlier index behind, so the one file wins, as in transformers.
        if not (source.folder / folder / name).is_file() and (index := source.read_json(index_name)) is not None:
            if not isinstance(index.get("weight_map"), dict):
                raise ModelLoadError(f"{index_name} of {source.name} has no weight_map")
            shards = sorted(set(map(str, index["weight_map"].values())))
            return [_shard(source, str(folder / shard), index_name) for shard in shards]
        if path := source.fetch(str(folder / name)):
            return [path]
    raise ModelLoadError(f"{source.name} has no weights: there is no {folder / ' or '.join(names)}")


def _shard(source: ModelSource, name: str, index_name: str) -> Path:
    path = source.fetch(name)
    if path is None:
        raise ModelLoadError(f"{source.name} lacks the shard {name}, which {index_name} lists")
    return path


def _list_safetensors(path: Path) -> list[StoredTensor]:
    with safetensors.safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it cannot be iterated)
        headers = [(name, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()]
    return [
        StoredTensor(
            name,
            shape,
            _FLOAT_TYPES.get(dtype, dtype),
            math.prod(shape) * _bits(dtype) // 8,
            partial(_read_safetensor, path, name),
        )
        for name, shape, dtype in headers
    ]


def _bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)  # as in I32 or F8_E4M3; BOOL has none
    return int(width[0]) if width else 8


def _read_safetensor(path: Path, name: str) -> Tensor:
    # Mapped anew for each tensor, so that pages already copied to the device do not stay resident.
    with _explaining_damage(path), safetensors.safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
        return tensor


def _list_pickle(path: Path) -> list[StoredTensor]:
    with path.open("rb") as file:
        mappable = file.read(2) == b"PK"  # saves older than torch 1.6 are not zip files
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
    return [
        StoredTensor(
            name, tuple(t.shape), t.dtype if t.dtype in _FLOAT_TYPES.values() else str(t.dtype), t.nbytes, t.detach
        )
        for name, t in tensors.items()
    ]


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be read: {one_line(error)}") from error
    except Exception as error:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelLoadError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from error
        raise ModelLoadError(f"{path} is truncated or damaged ({one_line(error)}); download it again") from error
