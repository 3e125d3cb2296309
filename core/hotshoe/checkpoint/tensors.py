"""The tensors in a model's weight files: listed from headers, read one at a time."""

import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import safetensors
import torch
from torch import Tensor

from hotshoe._types.errors import ModelLoadError, one_line
from hotshoe._util.lfs import refuse_lfs_pointer
from hotshoe.checkpoint.packed import bytes_per_row
from hotshoe.checkpoint.source import ADAPTER_FILES, ModelSource
from hotshoe.plugin import PackedWeight
from hotshoe.portable import dequantize

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_FEWEST_MAPS = 64
_MOST_BYTES_PER_MAP = 256 << 20
_HEADERS_AT_ONCE = 8


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a weight file, known by its header until it is read."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str
    """The file's own word for it, if it is a type that no format uses."""
    size: int
    read: Callable[[], Tensor]
    """Map the tensor from its file. Only the pages that are then touched get read."""
    read_rows: Callable[[range], Tensor | PackedWeight] | None = None
    """For a container's tensor, as `ContainedTensor.read`. If that gives packed weights, `read` widens them."""

    @classmethod
    def by_rows(
        cls, name: str, shape: tuple[int, ...], read_rows: Callable[[range], Tensor | PackedWeight]
    ) -> "StoredTensor":
        rows = math.prod(shape[:-1])

        def read() -> Tensor:
            whole = read_rows(range(rows))
            return (whole if isinstance(whole, Tensor) else dequantize(whole)).reshape(shape)

        # A mixture asks for its type once for each of thousands of experts.
        empty = read_rows(range(0))

        def read_some(rows: range) -> Tensor | PackedWeight:
            return read_rows(rows) if rows else empty

        if isinstance(empty, Tensor):
            return cls(name, shape, empty.dtype, math.prod(shape) * empty.itemsize, read, read_some)
        return cls(name, shape, torch.float32, rows * bytes_per_row(empty), read, read_some)

    @property
    def is_downloaded(self) -> bool:
        return self.read is not _not_downloaded


def list_tensors(source: ModelSource, folder: str = "", *, safetensors_only: bool = False) -> dict[str, StoredTensor]:
    """List the tensors of the weight file in `folder`, or of all its shards, downloading them if need be."""
    if (contained := source.own_tensors(download=True)) is not None:
        return contained
    names = _WEIGHT_FILES[:1] if safetensors_only else _WEIGHT_FILES
    for name in names:
        whole = str(PurePosixPath(folder, name))
        shards = _shards(source, folder, name)
        if not shards or not source.fetch(shards[0]):
            path = source.fetch(whole)
            if path:
                return _merged({name: _list_file(path)})
        if shards:
            return _merged({shard: _list_file(_shard(source, shard, f"{name}.index.json")) for shard in shards})
    if files := _named_otherwise(source, folder):
        return _merged({file: _list_file(_shard(source, file, "the hub")) for file in files})
    missing = PurePosixPath(folder, " or ".join(names))
    raise ModelLoadError(f"{source.name} has no weights: there is no {missing}{source.where_it_looked}")


def list_headers(source: ModelSource, folder: str = "") -> dict[str, StoredTensor] | None:
    """Like `list_tensors`, but download no weights. Return None if the listing cannot be had without them."""
    if (contained := source.own_tensors(download=False)) is not None:
        return contained

    def listed(file: str) -> list[StoredTensor] | None:
        if source.has(file):
            return _list_file(source.folder / file)
        if not file.endswith(".safetensors"):
            return None
        header = source.fetch_header(file)
        if header is None:
            return None
        return [_from_header(*entry, _not_downloaded) for entry in header]

    def all_listed(files: Sequence[str]) -> dict[str, StoredTensor] | None:
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            found = {file: each for file, each in zip(files, pool.map(listed, files), strict=True) if each is not None}
        return _merged(found) if len(found) == len(files) else None

    for name in _WEIGHT_FILES:
        shards = _shards(source, folder, name)
        tensors = all_listed(shards) if shards else None
        if not tensors:
            tensors = all_listed([str(PurePosixPath(folder, name))])
        if tensors:
            return tensors
        if shards:
            return None
    return all_listed(_named_otherwise(source, folder)) or None


def list_adapter_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    """List the tensors of an adapter that PEFT saved, downloading them if need be."""
    for name in ADAPTER_FILES:
        if path := source.fetch(name):
            return _merged({name: _list_file(path)})
    missing = " or ".join(ADAPTER_FILES)
    raise ModelLoadError(f"the adapter {source.name} has no weights: there is no {missing}{source.where_it_looked}")


def _named_otherwise(source: ModelSource, folder: str) -> list[str]:
    """Return the safetensors files, for a checkpoint that has none under the usual names.

    AutoGPTQ, for one, names its file after its settings, and writes no index.
    """
    if folder:
        return []
    return [file for file in source.list_files() if file.endswith(".safetensors") and file not in ADAPTER_FILES]


def _shards(source: ModelSource, folder: str, name: str) -> list[str]:
    whole = str(PurePosixPath(folder, name))
    # Saving a model in one file leaves an earlier index behind, so the one file wins, as in transformers.
    if source.has(whole):
        return []
    index = source.read_json(f"{whole}.index.json")
    if index is None:
        return []
    if not index.get("weight_map") or not isinstance(index["weight_map"], dict):
        raise ModelLoadError(f"{whole}.index.json of {source.name} has no weight_map")
    return sorted({str(PurePosixPath(folder, str(shard))) for shard in index["weight_map"].values()})


def _merged(files: Mapping[str, Sequence[StoredTensor]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file, listed in files.items():
        for tensor in listed:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelLoadError(f"the tensor {tensor.name} is in {file} and in another shard too")
    return tensors


def _list_file(path: Path) -> list[StoredTensor]:
    with _explaining_damage(path):
        return _list_safetensors(path) if path.suffix == ".safetensors" else _Pickle(path).tensors()


def _shard(source: ModelSource, name: str, lister: str) -> Path:
    path = source.fetch(name)
    if path is None:
        raise ModelLoadError(f"{source.name} lacks the shard {name}, which {lister} lists{source.where_it_looked}")
    return path


def _list_safetensors(path: Path) -> list[StoredTensor]:
    mapped = _MappedFile(path, lambda: safetensors.safe_open(path, "pt").get_tensor)
    with safetensors.safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it cannot be iterated)
        return [
            _from_header(name, each.get_shape(), each.get_dtype(), partial(mapped.read, name))
            for name, each in slices.items()
        ]


def _from_header(name: str, shape: Sequence[int], dtype: str, read: Callable[[], Tensor]) -> StoredTensor:
    return StoredTensor(name, tuple(shape), _TYPES.get(dtype, dtype), math.prod(shape) * _bits(dtype) // 8, read)


def _not_downloaded() -> Tensor:
    raise RuntimeError("only this tensor's header was fetched")


def _bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)  # as in I32 or F8_E4M3; BOOL has none
    return int(width[0]) if width else 8


class _MappedFile:
    """A memory-mapped weight file.

    What has been read stays resident until its whole map is dropped, so the file is mapped anew now and then.

    Not for every tensor, since each time its header is parsed, and a mixture of experts has tens of thousands.
    """

    def __init__(self, path: Path, map_file: Callable[[], Callable[[str], Tensor]]) -> None:
        self._path = path
        self._map_file = map_file
        self._get: Callable[[str], Tensor] | None = None
        self._allowance = 0

    def read(self, name: str) -> Tensor:
        with _explaining_damage(self._path):
            if self._get is None:
                self._get = self._map_file()
                self._allowance = min(self._path.stat().st_size // _FEWEST_MAPS, _MOST_BYTES_PER_MAP)
            tensor = self._get(name).detach()
        self._allowance -= tensor.nbytes
        if self._allowance < 0:
            self._get = None
        return tensor


class _Pickle:
    """A .bin file."""

    def __init__(self, path: Path) -> None:
        self._path = self._mappable = path
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        if not is_zip:  # saves older than torch 1.6 cannot be mapped, and a copy of one can
            content = self._load(path, mmap=False)
            self._scratch = tempfile.NamedTemporaryFile(prefix="hotshoe-", suffix=".bin")  # noqa: SIM115
            self._mappable = Path(self._scratch.name)
            try:
                torch.save(content, self._mappable)
            except (OSError, RuntimeError) as error:
                raise ModelLoadError(f"{path} needs a copy in {self._mappable.parent}: {one_line(error)}") from error

    def tensors(self) -> list[StoredTensor]:
        mapped = _MappedFile(self._path, lambda: self._load(self._mappable, mmap=True).__getitem__)
        return [
            StoredTensor(name, tuple(tensor.shape), tensor.dtype, tensor.nbytes, partial(mapped.read, name))
            for name, tensor in self._load(self._mappable, mmap=True).items()
        ]

    def _load(self, path: Path, *, mmap: bool) -> dict[str, Tensor]:
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise ModelLoadError(f"{self._path} holds code ({found[1]}), and only weights are loaded") from error
            raise
        if not isinstance(content, dict) or not all(isinstance(each, Tensor) for each in content.values()):
            raise ModelLoadError(f"{self._path} is not a plain table of names and tensors")
        return content


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be read: {one_line(error)}") from error
    except Exception as error:
        refuse_lfs_pointer(path)
        raise ModelLoadError(f"{path} is truncated or damaged ({one_line(error)}); download it again") from error
