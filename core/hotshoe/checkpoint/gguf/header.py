"""A GGUF file's header: its metadata and its table of tensors.

The `gguf` library's reader (0.19) makes arrays for each word of the vocabulary. For Qwen's 152,000 that took 10 s and
490 MiB on a Zen 3, against 0.2 s here. It also trusts every count, and needs the whole file on disk. So of that library
only the tables and the decoders are used.
"""

import io
import math
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

_SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
# Vocabularies of a quarter of a million tokens take about 15 MiB.
_LARGEST_HEADER = 128 << 20
_MOST_ENTRIES = 1 << 22
_MOST_AXES = 4


class TensorInfo(NamedTuple):
    """Where a tensor lies. Its shape is in torch's order, which is the reverse of the file's."""

    file: str
    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    start: int

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class Header(NamedTuple):
    """What a file says about itself."""

    metadata: dict[str, Any]
    tensors: list[TensorInfo]


class Metadata:
    """A file's metadata, with errors that name the key. `{}` in a key stands for the architecture."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._asked: set[str] = set()
        self.architecture = ""
        self.architecture = self.need("general.architecture", str)

    def get(self, key: str, kind: type, default: Any = None, *, signed: bool = False) -> Any:
        key = key.format(self.architecture)
        self._asked.add(key)
        if key not in self._values:
            return default
        value = self._values[key]
        if kind is float and type(value) is int:
            value = float(value)
        is_infinite = isinstance(value, float) and not math.isfinite(value)
        is_negative = isinstance(value, int) and value < 0
        if type(value) is not kind or is_infinite or (is_negative and not signed):
            raise ValueError(f"its {key} should be a valid {kind.__name__}, not {value!r:.60}")
        return value

    def per_layer(self, key: str, kind: type, default: Any = None) -> list[Any]:
        """Return a setting for each layer. The file may have one for all."""
        layers = self.count("{}.block_count")
        if not isinstance(self._values.get(key.format(self.architecture)), list):
            return [self.get(key, kind) or default or self.need(key, kind)] * layers
        values: list[Any] = self.get(key, list)
        if len(values) != layers or any(type(value) is not kind for value in values):
            raise ValueError(f"its {key.format(self.architecture)} should have a {kind.__name__} for each layer")
        return values

    def replacing(self, values: Mapping[str, Any]) -> "Metadata":
        other = Metadata({**self._values, **{key.format(self.architecture): value for key, value in values.items()}})
        other._asked = self._asked
        return other

    def unread(self) -> list[str]:
        """Return the architecture's own keys that nothing has asked for yet, without its name."""
        prefix = f"{self.architecture}."
        return [key.removeprefix(prefix) for key in self._values if key.startswith(prefix) and key not in self._asked]

    def need(self, key: str, kind: type) -> Any:
        value = self.get(key, kind)
        if value is None:
            raise ValueError(f"its metadata lacks {key.format(self.architecture)}")
        return value

    def count(self, key: str) -> int:
        value: int = self.need(key, int)
        if value == 0:
            raise ValueError(f"its {key.format(self.architecture)} is 0")
        return value


def read_header(file: str, stream: BinaryIO) -> Header:
    """Read a header, and check that every tensor lies inside the file. No count is believed beyond the file's size."""
    reader = _Reader(file, stream)
    if stream.read(4) != b"GGUF":
        raise ValueError(f"{file} does not start as a GGUF file does")
    version = reader.number("I")
    if version in (2 << 24, 3 << 24):
        raise ValueError(f"{file} is big-endian, which is not supported")
    if version not in (2, 3):
        raise ValueError(f"{file} is of GGUF version {version}, and only 2 and 3 are supported")
    tensor_count = reader.count(each=32)
    metadata: dict[str, Any] = {}
    for _ in range(reader.count(each=13)):
        key = reader.text()
        if key in metadata:
            raise reader.damaged(f"it has the key {key!r:.80} twice")
        metadata[key] = reader.value(reader.number("I"))
    tensors = [reader.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise reader.damaged(f"its alignment is {alignment!r:.20}")
    data_start = reader.position + -reader.position % alignment
    tensors = [tensor._replace(start=data_start + tensor.start) for tensor in tensors]
    end = data_start
    for tensor in sorted(tensors, key=lambda each: each.start):
        if tensor.start < end or tensor.start % alignment:
            raise reader.damaged(f"the tensor {tensor.name!r:.80} is out of place")
        end = tensor.start + tensor.rows * tensor.row_bytes
        if end > reader.size:
            raise reader.damaged(f"it has {reader.size} bytes, and the tensor {tensor.name!r:.80} ends at {end}")
    return Header(metadata, tensors)


class _Reader:
    """Reads a header's values in order, from just after its first four bytes."""

    def __init__(self, file: str, stream: BinaryIO) -> None:
        self._file = file
        self._stream = stream
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        self.position = 4
        self._end = min(self.size, _LARGEST_HEADER)

    def damaged(self, how: str) -> ValueError:
        return ValueError(f"{self._file} is truncated or damaged ({how}); download it again")

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._end:
            raise self._overrun()
        return self._stream.read(size)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, each: int) -> int:
        """Read how many things follow, which take at least `each` bytes."""
        count: int = self.number("Q")
        if self.position + count * each > self._end or count > _MOST_ENTRIES:
            raise self._overrun()
        return count

    def text(self) -> str:
        # Some vocabularies hold pieces of characters.
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.number(self._scalar(kind))
        kind = self.number("I")
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(self.count(each=8))]
        code = self._scalar(kind)
        width = struct.calcsize(code)
        count = self.count(each=width)
        return list(struct.unpack(f"<{count}{code}", self.take(count * width)))

    def tensor(self) -> TensorInfo:
        name = self.text()
        axes = self.number("I")
        if not 1 <= axes <= _MOST_AXES:
            raise self.damaged(f"the tensor {name!r:.80} has {axes} axes")
        shape = tuple(self.number("Q") for _ in range(axes))[::-1]
        kind = self.number("I")
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(
                f"the tensor {name!r:.80} of {self._file} has the type {kind}, which the gguf library lacks"
            )
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self.damaged(f"the tensor {name!r:.80} has the shape {list(shape)}")
        return TensorInfo(self._file, name, shape, GGMLQuantizationType(kind), self.number("Q"))

    def _scalar(self, kind: Any) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a value has the type {kind}")
        return _SCALARS[kind]

    def _overrun(self) -> ValueError:
        return self.damaged(f"its header does not fit in {self._end} bytes")
