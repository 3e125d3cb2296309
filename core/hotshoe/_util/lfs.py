"""Detects Git LFS pointers: the few lines of text that a clone made without LFS has in place of a large file."""

from pathlib import Path

from hotshoe._types.errors import ModelLoadError

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise ModelLoadError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
