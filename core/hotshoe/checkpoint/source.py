"""Where a model's files are: a folder, or a hub repository from which only what is needed gets downloaded."""

from __future__ import annotations

import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, BinaryIO

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from hotshoe._types.errors import ModelLoadError, one_line
from hotshoe.checkpoint.hub_file import HubFile

if TYPE_CHECKING:
    from hotshoe.checkpoint.tensors import StoredTensor

_logger = logging.getLogger("hotshoe")

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*"]
# Without one of these, a model that has it would load and give other answers.
_SETTINGS = [
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
]
_BYTES_PER_REQUEST = 4 << 20
_SHARD = re.compile(r"-\d+-of-(\d+)\.(safetensors|bin)$")


def has_weights(files: Sequence[str]) -> bool:
    """Say whether these are a transformers checkpoint's weight files, with all their shards."""
    own = [file for file in files if "/" not in file and file not in ADAPTER_FILES]
    weights = [file for file in own if re.search(r"\.safetensors$|^pytorch_model.*\.bin$", file)]
    kinds = [shard.groups() for file in weights if (shard := _SHARD.search(file))]
    return len(kinds) < len(weights) or any(kinds.count(kind) >= int(kind[0]) for kind in kinds)


class ModelSource:
    """A model's folder, or its repository on the hub.

    Configs and tokenizer files are in `folder` from the start; weights arrive through `fetch`. `weights` says
    whether a list of files has all the weights that will be wanted.
    """

    container_name: str | None = None
    """The kind of container that the model is in, if any."""
    other_config: dict[str, Any] | None = None
    """If set, it takes the place of config.json."""

    def __init__(
        self,
        name: str,
        *,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
        weights: Callable[[Sequence[str]], bool] = has_weights,
    ) -> None:
        self.name = name
        self._hub_options: dict[str, Any] = {"cache_dir": download_dir, "token": token}
        path = Path(name).expanduser()
        self.is_local = path.is_dir()
        if self.is_local:
            self.folder = path
        elif path.exists():
            raise ModelLoadError(f"{name} is a file; give the folder that holds config.json and the weights")
        elif name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ModelLoadError(f"there is no folder {name}")
        else:
            with self._explaining_hub_errors():
                self.folder = self._download_small_files(revision)
            if revision in (None, "main") and not weights(_files_in(self.folder)):
                self._go_back_if_offline(weights)

    @property
    def pinned(self) -> tuple[str, str | None]:
        """A name and a revision that lead any process to these very files."""
        return (str(self.folder.absolute()), None) if self.is_local else (self.name, self.folder.name)

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder

    def own_tensors(self, *, download: bool) -> dict[str, StoredTensor] | None:
        """List the tensors, if they are in a container and not in transformers' weight files."""
        return None

    @property
    def where_it_looked(self) -> str:
        """The end of a message about a missing file."""
        offline = not self.is_local and huggingface_hub.is_offline_mode()
        return " (only the cache was searched, since HF_HUB_OFFLINE is set)" if offline else ""

    def has(self, relative: str) -> bool:
        """Whether a file is on this machine already."""
        return self._inside(relative).is_file()

    def list_files(self, *, nested: bool = False) -> list[str]:
        """Name all of the hub's files if it can be reached, and otherwise those that are here."""
        names = self._files_on_hub() or _files_in(self.folder)
        return sorted(name for name in names if nested or "/" not in name)

    def is_complete(self) -> bool:
        """Whether a transformers checkpoint's config and weights are on this machine."""
        return self.has("config.json") and has_weights(_files_in(self.folder))

    def open(self, relative: str) -> BinaryIO:
        """Open a file. Of one that has not been downloaded, only what is read is fetched."""
        if self.has(relative):
            return self._inside(relative).open("rb")
        if not self.is_local and not huggingface_hub.is_offline_mode():
            with self._explaining_hub_errors(), suppress(hub_errors.RemoteEntryNotFoundError):
                file = HubFile(self.name, relative, self.folder.name, self._hub_options["token"])
                return io.BufferedReader(file, _BYTES_PER_REQUEST)
        raise ModelLoadError(f"{self.name} lacks the file {relative}{self.where_it_looked}")

    def fetch(self, relative: str) -> Path | None:
        """Return a file's path, downloading it if need be, or None if the model has no such file."""
        path = self._inside(relative)
        if path.is_file():
            return path
        if self.is_local:
            return None
        # The hub's cache remembers what a commit lacks, which saves asking again when the network is down.
        cache_dir = self._hub_options["cache_dir"]
        cached = huggingface_hub.try_to_load_from_cache(self.name, relative, cache_dir, self.folder.name)
        if not isinstance(cached, str | None):
            return None
        # The snapshot's folder is named after its commit, so a push in the meantime cannot mix two revisions.
        with self._explaining_hub_errors():
            try:
                options = {"revision": self.folder.name, **self._hub_options}
                return Path(huggingface_hub.hf_hub_download(self.name, relative, **options))
            except hub_errors.RemoteEntryNotFoundError:
                return None
            except hub_errors.LocalEntryNotFoundError:
                if huggingface_hub.is_offline_mode():
                    return None
                raise

    def fetch_header(self, relative: str) -> list[tuple[str, list[int], str]] | None:
        """Return the name, shape and type of each tensor in a safetensors file on the hub, if it can be reached."""
        if self.is_local or huggingface_hub.is_offline_mode():
            return None
        with self._explaining_hub_errors():
            try:
                header = huggingface_hub.parse_safetensors_file_metadata(
                    self.name, relative, revision=self.folder.name, token=self._hub_options["token"]
                )
            except hub_errors.GatedRepoError:
                raise
            except Exception as error:  # no such file, or no network
                _logger.info("no header of %s from %s: %s", relative, self.name, one_line(error))
                return None
        return [(name, tensor.shape, tensor.dtype) for name, tensor in header.tensors.items()]

    def read_json(self, relative: str, kind: type = dict) -> Any:
        """Return a JSON file's content, which must be of `kind`, or None if there is no such file."""
        if relative == "config.json" and self.other_config is not None:
            return dict(self.other_config)
        path = self._inside(relative)
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ModelLoadError(f"{relative} of {self.name} cannot be read: {one_line(error)}") from error
        if not isinstance(content, kind):
            raise ModelLoadError(f"{relative} of {self.name} should hold a JSON {kind.__name__}")
        return content

    def _download_small_files(self, revision: str | None) -> Path:
        options = {"revision": revision, "ignore_patterns": _OTHER_RUNTIMES, "tqdm_class": _NoBar, **self._hub_options}
        try:
            folder = huggingface_hub.snapshot_download(self.name, allow_patterns=_SMALL_FILES, **options)
        except hub_errors.LocalEntryNotFoundError as error:
            if not hasattr(error, "snapshot_path"):
                raise
            # There is no hub to ask, and another tool filled the cache. It may well lack a licence, say.
            folder = huggingface_hub.snapshot_download(
                self.name, allow_patterns=_SETTINGS, local_files_only=True, **options
            )
        return Path(folder)

    def _go_back_if_offline(self, weights: Callable[[Sequence[str]], bool]) -> None:
        """Take the latest commit whose weights are cached, if those of `main` can be had from nowhere.

        Opening a model after a push, as `plan` does, moves the cache's `main` and downloads no weights.
        """
        cache = self.folder.parent.parent
        branches = {ref.read_text().strip() for ref in cache.glob("refs/**/*") if ref.is_file()}
        earlier = [each for each in cache.glob("snapshots/*") if each.name not in branches and weights(_files_in(each))]
        if earlier and self._files_on_hub() is None:
            self.folder = max(earlier, key=lambda each: each.stat().st_mtime)
            _logger.warning(
                "the hub cannot be reached, and the cache lacks the latest weights of %s; using those of commit %s",
                self.name,
                self.folder.name,
            )

    def _files_on_hub(self) -> list[str] | None:
        if self.is_local or huggingface_hub.is_offline_mode():
            return None
        try:
            # Not `list_repo_files`, which goes on trying for 20 seconds when the network is down.
            info = huggingface_hub.model_info(self.name, revision=self.folder.name, token=self._hub_options["token"])
        except Exception as error:
            _logger.info("no list of files from %s: %s", self.name, one_line(error))
            return None
        return [file.rfilename for file in info.siblings or ()]

    def _inside(self, relative: str) -> Path:
        # Index files and modules.json name other files, and anyone can publish one.
        if PurePosixPath(relative).is_absolute() or ".." in PurePosixPath(relative).parts:
            raise ModelLoadError(f"{self.name} refers to {relative}, which is outside its folder")
        return self.folder / relative

    @contextmanager
    def _explaining_hub_errors(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except ModelLoadError:
            raise
        except hub_errors.GatedRepoError as error:
            advice = f"accept its terms at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN"
            raise ModelLoadError(f"{name} is gated: {advice}") from error
        except hub_errors.RevisionNotFoundError as error:
            raise ModelLoadError(f"{name} has no such revision on the hub") from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            advice = "check the spelling, and set HF_TOKEN if it is private"
            raise ModelLoadError(f"{name} is neither a folder nor a model on the hub; {advice}") from error
        except Exception as error:
            raise ModelLoadError(f"{name} is not a folder, and could not be downloaded: {one_line(error)}") from error


def _files_in(folder: Path) -> list[str]:
    """Name what is in a folder, and one level below."""
    paths = [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
    return [path for path in paths if not path.startswith(".") and "/." not in path]


class _NoBar(tqdm):
    """A progress bar that never shows.

    The hub would draw a bar for the small files even when all of them are cached.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]
