"""A client of an OpenAI-compatible server, for the commands that take `--url`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hotshoe._types.errors import HotshoeError, one_line

if TYPE_CHECKING:
    import httpx

_SILENCE_SECONDS = 600


class RefusedError(HotshoeError):
    """The server did not accept a request's fields."""


class RemoteModel:
    """One model of a server. With no name given, it is the first that the server lists."""

    def __init__(self, url: str, name: str | None, api_key: str | None) -> None:
        import httpx

        self.faults = (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError, AttributeError)
        """What a server that is unreachable, or is not what it should be, can make its client raise."""
        self.base = (url if "://" in url else f"http://{url}").rstrip("/")
        if self.base.count("/") == 2:
            self.base += "/v1"
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=_SILENCE_SECONDS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )
        try:
            self.name = name or _checked(self._client.get(f"{self.base}/models")).json()["data"][0]["id"]
        except self.faults as error:
            raise HotshoeError(f"cannot list the models at {self.base}: {one_line(error)}") from error

    def post(self, route: str, body: dict[str, Any]) -> Any:
        return _checked(self._client.post(f"{self.base}/{route}", json={"model": self.name, **body})).json()

    def stream(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the chunks of a streamed reply."""
        body = {"model": self.name, "stream": True, **body}
        finished = False
        with self._client.stream("POST", f"{self.base}/{route}", json=body) as reply:
            for line in _checked(reply).iter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise HotshoeError(f"the stream failed: {json.dumps(chunk['error'])[:300]}")
                finished |= any(choice.get("finish_reason") for choice in chunk.get("choices") or ())
                yield chunk
        if not finished:
            raise HotshoeError("the reply ended without a finish reason")

    def close(self) -> None:
        self._client.close()


def _checked(reply: httpx.Response) -> httpx.Response:
    if reply.status_code != 200:
        text = " ".join(reply.read().decode(errors="replace").split())[:300]
        kind = RefusedError if reply.status_code in (400, 422) else HotshoeError
        raise kind(f"{reply.url} answered {reply.status_code}: {text}")
    return reply
