"""Models in a container such as GGUF: finding their files, and presenting them as a transformers checkpoint."""

import json
import pkgutil
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from hotshoe._types.errors import HotshoeError, ModelLoadError, one_line
from hotshoe._util.lfs import refuse_lfs_pointer
from hotshoe.checkpoint.packed import check_packed
from hotshoe.checkpoint.source import ModelSource, has_weights
from hotshoe.checkpoint.tensors import StoredTensor
from hotshoe.plugin import ContainedTensor, Container, ContainerSpec, PackedWeight

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.[^./]+$)")
_COMPANIONS = ("mmproj", "imatrix")  # published beside a model, in the same kind of file
_NAMES_SHOWN = 30


def open_source(
    name: str, containers: Sequence[ContainerSpec], *, exact: bool = False, enough: Sequence[str] = (), **hub: Any
) -> ModelSource:
    """Open a folder or a repository, or the container that `name` picks from it.

    `exact` rules out integer products. If any of the files `enough` is there, no container is looked for.
    """
    place, wanted = _split_name(name, containers)
    path = Path(place).expanduser()
    if path.is_file():
        spec = _recognise(path, containers)
        if spec is None:
            kinds = " or ".join(f"a {each.suffix} file" for each in containers)
            advice = " or ".join(filter(None, ["the folder that holds config.json and the weights", kinds]))
            raise ModelLoadError(f"{name} is a file; give {advice}")
        return ContainerSource(name, ModelSource(str(path.absolute().parent)), path.name, spec, exact=exact)
    if wanted is None:
        source = ModelSource(place, **hub)
        if source.is_complete() or any(map(source.has, enough)):
            return source
    else:
        source = ModelSource(place, **hub, weights=partial(_is_among, wanted, containers))
    files = source.list_files(nested=True)
    if wanted is None and source.has("config.json") and has_weights(files):
        return source
    candidates = _candidates(files, wanted, containers)
    if len(candidates) == 1:
        ((file, spec),) = candidates.items()
        return ContainerSource(name, source, file, spec, exact=exact)
    offered = list(candidates or _candidates(files, None, containers))
    if wanted is None and not offered:
        return source
    problem = "has several models" if candidates else f"has no model file for {wanted}{source.where_it_looked}"
    if offered:
        more = ", ..." if len(offered) > _NAMES_SHOWN else ""
        problem += (
            f". Choose one as {place}:NAME, by its name or the end of it: {', '.join(offered[:_NAMES_SHOWN])}{more}"
        )
    raise ModelLoadError(f"{place} {problem}")


def _split_name(name: str, containers: Sequence[ContainerSpec]) -> tuple[str, str | None]:
    """Separate `owner/repo:Q4_K_M` or `owner/repo/file.gguf` into a place, and what is wanted from it."""
    if Path(name).expanduser().exists():
        return name, None
    place, _, wanted = name.rpartition(":")
    if place and wanted:
        return place, wanted
    if name.lower().endswith(tuple(each.suffix for each in containers)):
        owner, *rest = name.split("/", 2)
        if len(rest) == 2 and owner and not owner.startswith((".", "~")) and not Path(owner).is_dir():
            return f"{owner}/{rest[0]}", rest[1]
        if len(rest) != 1 or not owner or owner.startswith((".", "~")) or Path(owner).is_dir():
            raise ModelLoadError(f"there is no file {name}")
    return name, None


def _recognise(path: Path, containers: Sequence[ContainerSpec]) -> ContainerSpec | None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelLoadError(f"{path} cannot be read: {one_line(error)}") from error
    for spec in containers:
        if path.name.lower().endswith(spec.suffix) or (spec.magic and start.startswith(spec.magic)):
            return spec
    return None


def _candidates(
    files: Sequence[str], wanted: str | None, containers: Sequence[ContainerSpec]
) -> dict[str, ContainerSpec]:
    """Return the first file of each model that `wanted` may mean: its name, or a tag that its name ends with."""
    found = {}
    for file in files:
        spec = next((each for each in containers if file.lower().endswith(each.suffix)), None)
        if spec is None:
            continue
        first = _parts(file)[0]
        if wanted == file:
            return {first: spec}
        stem = _PART.sub("", file)[: -len(spec.suffix)]
        is_wanted = wanted is None or re.search(rf"(?:^|[-_./]){re.escape(wanted)}$", stem, re.IGNORECASE)
        if is_wanted and not any(word in PurePosixPath(file).name.lower() for word in _COMPANIONS):
            found[first] = spec
    return found


def _is_among(wanted: str, containers: Sequence[ContainerSpec], files: Sequence[str]) -> bool:
    return any(set(_parts(first)) <= set(files) for first in _candidates(files, wanted, containers))


def _parts(file: str) -> list[str]:
    part = _PART.search(file)
    if part is None or not int(part[2]):
        return [file]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in range(1, int(part[2]) + 1)]


class ContainerSource(ModelSource):
    """A container, as a temporary folder of small files and a list of tensors."""

    def __init__(self, name: str, holder: ModelSource, file: str, spec: ContainerSpec, *, exact: bool) -> None:
        super().__init__(tempfile.mkdtemp(prefix="hotshoe-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.name = name
        self.container_name = spec.name
        self._holder = holder
        self._files = _parts(file)
        self._exact = exact
        with self._explaining():
            self._container: Container = pkgutil.resolve_name(spec.container)(self._files, holder.open)
            _write_json(self.folder, self._container.other_files())

    @property
    def pinned(self) -> tuple[str, str | None]:
        place, commit = self._holder.pinned
        return (f"{place}:{self._files[0]}" if commit else str(Path(place, self._files[0]))), commit

    def read_json(self, relative: str, kind: type = dict) -> Any:
        if relative == "config.json" and self.other_config is None:
            with self._explaining():
                return dict(self._container.config())
        content = super().read_json(relative, kind)
        if relative == "config.json":  # of the checkpoint that it was made from, whose weights were stored otherwise
            content.pop("quantization_config", None)
        return content

    @cached_property
    def tokenizer_folder(self) -> Path:
        folder = self.folder / "tokenizer"
        with self._explaining():
            _write_json(folder, self._container.tokenizer_files())
        return folder

    def own_tensors(self, *, download: bool) -> dict[str, StoredTensor]:
        if download:
            for file in self._files:
                if self._holder.fetch(file) is None:
                    raise ModelLoadError(f"{self.name} lacks the file {file}{self._holder.where_it_looked}")
        tensors: dict[str, StoredTensor] = {}
        with self._explaining():
            for tensor in self._container.tensors():
                if tensor.name in tensors:
                    raise ValueError(f"it has the tensor {tensor.name} twice")
                tensors[tensor.name] = StoredTensor.by_rows(tensor.name, tensor.shape, partial(self._read_rows, tensor))
        return tensors

    def _read_rows(self, tensor: ContainedTensor, rows: range) -> Tensor | PackedWeight:
        with self._explaining(f"the tensor {tensor.name} of "):
            weight = tensor.read(rows)
            if isinstance(weight, Tensor):
                return weight
            check_packed(weight, (len(rows), tensor.shape[-1]))
        return replace(weight, integer_products=not self._exact)

    @contextmanager
    def _explaining(self, part: str = "") -> Iterator[None]:
        try:
            yield
        except HotshoeError:
            raise
        except Exception as error:
            for file in filter(self._holder.has, self._files):
                refuse_lfs_pointer(self._holder.folder / file)
            cause = str(error) if type(error) is ValueError else one_line(error)
            raise ModelLoadError(f"{part}{self.name} cannot be loaded: {cause}") from error


def _write_json(folder: Path, files: Mapping[str, Any]) -> None:
    for relative, content in files.items():
        path = folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content), encoding="utf-8")
