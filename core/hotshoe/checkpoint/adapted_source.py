"""An adapter's folder, given as the model."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotshoe._types.errors import ModelLoadError
from hotshoe.checkpoint.lora import AdapterConfig
from hotshoe.checkpoint.source import ADAPTER_CONFIG, ModelSource, has_weights
from hotshoe.checkpoint.tensors import StoredTensor

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_OF_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json", "config.json", "*quant*_config.json")


def with_its_base(
    adapter: ModelSource, config: AdapterConfig, open_source: Callable[[str, str | None], ModelSource]
) -> ModelSource:
    """Return the files of the model that an adapter applies to: those beside it in a folder, or those that it names.

    That is transformers' rule. Weights beside an adapter on the hub are mostly those that it was merged into.
    """
    name = config.fields.get("base_model_name_or_path")
    may_be_base = adapter.is_local or not name or name == adapter.name
    if may_be_base and adapter.has("config.json") and has_weights(adapter.list_files()):
        return adapter
    revision = config.fields.get("revision")
    advice = "load the base with enable_lora, and name the adapter in a LoRARequest or in --lora-modules"
    if not name or not isinstance(name, str) or not isinstance(revision, str | None):
        raise ModelLoadError(f"{adapter.name} is an adapter whose {ADAPTER_CONFIG} names no base; {advice}")
    try:
        return AdaptedSource(adapter, open_source(name, revision))
    except ModelLoadError as error:
        raise ModelLoadError(f"{adapter.name} is an adapter of {name}, but {error}; {advice}") from error


class AdaptedSource(ModelSource):
    """A base model's files, with those that were saved beside its adapter laid over them.

    Those may be a tokenizer, a chat template, sampling defaults, or sentence-transformers' modules.
    """

    def __init__(self, adapter: ModelSource, base: ModelSource) -> None:
        super().__init__(tempfile.mkdtemp(prefix="hotshoe-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.name = base.name
        self.container_name = base.container_name
        self._adapter = adapter
        self._base = base
        overlay = [entry for entry in adapter.folder.iterdir() if not any(map(entry.match, _OF_WEIGHTS))]
        entries = {entry.name: entry for entry in (*base.folder.iterdir(), *overlay)}
        for name, entry in entries.items():
            (self.folder / name).symlink_to(entry.absolute())

    @property
    def pinned(self) -> tuple[str, str | None]:
        return self._adapter.pinned

    @property
    def tokenizer_folder(self) -> Path:
        if any(map(self._adapter.has, _VOCABULARIES)):
            return self._adapter.folder
        return self._base.tokenizer_folder if self.container_name else self.folder

    def read_json(self, relative: str, kind: type = dict) -> Any:
        if relative == "config.json" and self.other_config is None:
            return self._base.read_json(relative, kind)
        return super().read_json(relative, kind)

    def own_tensors(self, *, download: bool) -> dict[str, StoredTensor] | None:
        return self._base.own_tensors(download=download)

    def list_files(self, *, nested: bool = False) -> list[str]:
        return self._base.list_files(nested=nested)

    def fetch(self, relative: str) -> Path | None:
        own = self._adapter.fetch(relative) if "/" in relative else None  # the weights of a pooling module
        return own or self._base.fetch(relative)

    def fetch_header(self, relative: str) -> list[tuple[str, list[int], str]] | None:
        return self._base.fetch_header(relative)
