"""Where a model's files are: a folder, or a hub repository from which only what is needed gets downloaded."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import tqdm

from hotshoe._types.errors import ModelLoadError, one_line

_logger = logging.getLogger("hotshoe")

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*"]


class ModelSource:
    """A model's folder, or its repository on the hub.

    Configs and tokenizer files are in `folder` from the start; weights arrive through `fetch`.
    """

    def __init__(
        self,
        name: str,
        *,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
    ) -> None:
        self.name = name
        self._hub_options: dict[str, Any] = {"cache_dir": download_dir, "token": token}
        path = Path(name).expanduser()
        self._is_local = path.is_dir()
        if self._is_local:
            self.folder = path
        elif path.exists():
            raise ModelLoadError(f"{name} is a file; give the folder that holds config.json and the weights")
        elif name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ModelLoadError(f"there is no folder {name}")
        else:
            with self._explaining_hub_errors():
                self.folder = Path(
                    huggingface_hub.snapshot_download(
                        name,
                        revision=revision,
                        allow_patterns=_SMALL_FILES,
                        ignore_patterns=_OTHER_RUNTIMES,
                        tqdm_class=_NoBar,
                        **self._hub_options,
                    )
                )

    @property
    def where_it_looked(self) -> str:
        """The end of a message about a missing file."""
        offline = not self._is_local and huggingface_hub.is_offline_mode()
        return " (only the cache was searched, since HF_HUB_OFFLINE is set)" if offline else ""

    def has(self, relative: str) -> bool:
        """Whether a file is on this machine already."""
        return self._inside(relative).is_file()

    def list_files(self) -> list[str]:
        """Name the files at the top level: all of the hub's if it can be reached, and otherwise those that are here."""
        names = [path.name for path in self.folder.iterdir() if not path.name.startswith(".")]
        if not self._is_local and not huggingface_hub.is_offline_mode():
            try:
                token = self._hub_options["token"]
                names = huggingface_hub.list_repo_files(self.name, revision=self.folder.name, token=token)
            except Exception as error:
                _logger.info("no list of files from %s: %s", self.name, one_line(error))
        return sorted(name for name in names if "/" not in name)

    def fetch(self, relative: str) -> Path | None:
        """Return a file's path, downloading it if need be, or None if the model has no such file."""
        path = self._inside(relative)
        if path.is_file():
            return path
        if self._is_local:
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
        if self._is_local or huggingface_hub.is_offline_mode():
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


class _NoBar(tqdm):
    """A progress bar that never shows.

    The hub would draw a bar for the small files even when all of them are cached.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]
