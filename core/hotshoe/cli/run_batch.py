"""`hotshoe run-batch`: one of OpenAI's batch files, through the server's own routes but with no port."""

import asyncio
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotshoe._types.errors import ConfigurationError, HotshoeError
from hotshoe._util.progress import progress_bar
from hotshoe.cli.flags import with_flags
from hotshoe.cli.input_file import read_lines
from hotshoe.cli.output_file import ResumableOutput
from hotshoe.cli.serve import MODEL_FLAGS, model_settings
from hotshoe.server.settings import ModelSettings, ServerSettings

if TYPE_CHECKING:
    import httpx

_logger = logging.getLogger("hotshoe")
_CALLS_AT_ONCE = 256


@dataclass
class _Line:
    """One line of the batch."""

    id: str
    """Made from its text and the model, so that a rerun knows it again."""
    number: int
    custom_id: object = None
    url: str = ""
    body: bytes = b""
    fault: str | None = None


@with_flags(given=MODEL_FLAGS)
def run_batch(
    input_file: Annotated[str, typer.Option("--input-file", "-i", metavar="FILE", help="The requests; - for stdin.")],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", metavar="FILE", help="The results.")],
    *,
    given: dict[str, Any],
) -> None:
    """Run a file in OpenAI's batch format. A bad line fails alone, and a rerun resumes."""
    from hotshoe.server.routes.table import routes_by_path

    if "model" not in given:
        raise ConfigurationError("give a --model")
    settings = model_settings(given)
    # Bytes that are not text fail only their own line.
    lines = list(_parse(read_lines(input_file, errors="surrogateescape"), given["model"], routes_by_path()))
    if not lines:
        raise HotshoeError(f"{input_file} holds no requests")
    with ResumableOutput(output_file, "id", {line.id: 1 for line in lines}) as output:
        left = [line for line in lines if line.id not in output.done]
        if output.done:
            _logger.info("%d of %d lines were already done", len(output.done), len(lines))
        failed = _run(left, settings, output) if left else {}
    if failed:
        first = min(failed)
        raise HotshoeError(f"{len(failed)} of {len(lines)} lines failed; the first is line {first}: {failed[first]}")


def _parse(texts: Sequence[str], model: str, urls: Collection[str]) -> Iterator[_Line]:
    occurrences: Counter[str] = Counter()
    custom_ids: set[str] = set()
    for number, text in enumerate(map(str.strip, texts), 1):
        if not text:
            continue
        occurrences[text] += 1
        digest = hashlib.sha256(json.dumps([model, text, occurrences[text]]).encode()).hexdigest()
        line = _Line(f"batch_req_{digest[:32]}", number)
        try:
            request = json.loads(text)
        except (ValueError, RecursionError) as error:
            line.fault = f"the line is not valid JSON: {error}"
        else:
            line.custom_id = request.get("custom_id") if isinstance(request, dict) else None
            line.fault = _fault_of(request, urls, custom_ids)
        if not line.fault:
            custom_ids.add(request["custom_id"])
            line.url = request["url"]
            line.body = json.dumps(request["body"]).encode()
        yield line


def _fault_of(request: Any, urls: Collection[str], custom_ids: Collection[str]) -> str | None:
    if not isinstance(request, dict) or not isinstance(request.get("body"), dict):
        return "a line must be an object with custom_id, url, and a body that is an object"
    if not isinstance(request.get("custom_id"), str):
        return "custom_id must be a string"
    if request["custom_id"] in custom_ids:
        return "an earlier line has the same custom_id"
    if request.get("method", "POST") != "POST":
        return "method must be POST"
    if not isinstance(request.get("url"), str) or request["url"] not in urls:
        return f"url must be one of: {', '.join(urls)}"
    if request["body"].get("stream"):
        return "a batch cannot stream"
    return None


def _run(lines: Sequence[_Line], settings: ModelSettings, output: ResumableOutput) -> dict[int, str]:
    """Return the reason for each line that failed, by its number."""
    import httpx

    from hotshoe.server.app import build_app
    from hotshoe.server.http.middleware import Traffic
    from hotshoe.server.serving.registry import Models

    server = ServerSettings()
    models = Models([settings], server)
    models.load()
    (model,) = models.all
    if model.load_error:
        raise model.load_error
    transport = httpx.ASGITransport(build_app(server, models, Traffic()))
    waiting = iter(lines)
    failed = {}

    async def work(client: httpx.AsyncClient, advance: Callable[[int], None]) -> None:
        for line in waiting:
            reply = None
            while not line.fault and (reply is None or (reply.status_code == 503 and not model.failure)):
                if reply is not None:  # the queue is full
                    await asyncio.sleep(int(reply.headers["Retry-After"]))
                reply = await client.post(line.url, content=line.body)
            result = _result(line, reply)
            output.append(line.id, [result])
            if result["error"]:
                failed[line.number] = result["error"]["message"]
            advance(1)

    async def run_all() -> None:
        async with httpx.AsyncClient(transport=transport, base_url="http://batch", trust_env=False) as client:
            with progress_bar("Running", len(lines), enabled=len(lines) > 1) as advance:
                await asyncio.gather(*(work(client, advance) for _ in range(_CALLS_AT_ONCE)))

    try:
        asyncio.run(run_all())
    finally:
        models.close()
    return failed


def _result(line: _Line, reply: "httpx.Response | None") -> dict[str, Any]:
    result = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
    if reply is None:
        result["error"] = {"code": "invalid_request", "message": line.fault, "line": line.number}
        return result
    body = reply.json()
    result["response"] = {"status_code": reply.status_code, "request_id": line.id, "body": body}
    if reply.status_code != 200:
        result["error"] = {"code": body["error"]["type"], "message": body["error"]["message"], "line": line.number}
    return result
