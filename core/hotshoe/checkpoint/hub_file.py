"""Reading parts of a file on the hub without downloading it."""

import io
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]


class HubFile(io.RawIOBase):
    """A stream that asks for a range of bytes with each read. Put a buffer in front of it."""

    def __init__(self, repository: str, file: str, commit: str, token: str | bool | None) -> None:
        self._url = huggingface_hub.hf_hub_url(repository, file, revision=commit)
        self._headers = build_hf_headers(token=token)
        self._size = huggingface_hub.get_hf_file_metadata(self._url, token=token).size or 0
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        headers = {**self._headers, "range": f"bytes={self._position}-{self._position + count - 1}"}
        timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        session = huggingface_hub.get_session()
        with session.stream("GET", self._url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and count < self._size:
                raise OSError("the hub does not send parts of files")
            buffer[:count] = response.read()
        self._position += count
        return count
