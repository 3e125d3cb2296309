"""Bounds a conversation's images, and replaces the URLs of those on listed hosts with their data."""

import asyncio
import base64
import io
from collections.abc import Collection, Iterator
from contextlib import suppress

from hotshoe._types.errors import InvalidRequestError
from hotshoe._util.units import format_bytes
from hotshoe.server import limits
from hotshoe.server.serving import costs
from hotshoe.server.serving.calls import Caller, Object
from hotshoe.server.settings import ServerSettings
from hotshoe.text.images import FORMATS, data_url_bytes


async def inline_images(messages: list[Object], server: ServerSettings, caller: Caller) -> None:
    parts = list(image_parts(messages))
    if len(parts) > limits.IMAGES:
        raise _refusal(f"messages hold {len(parts)} images, and the limit is {limits.IMAGES}")
    # What is fetched counts as if it had come in the body.
    room = server.max_body_bytes
    for part in parts:
        given = part.get("image_url")
        url = given.get("url") if isinstance(given, dict) else given
        if not isinstance(url, str):
            raise _refusal("an image_url in messages must be {'url': ...}")
        if url[:5].lower() != "data:":
            most_bytes = min(room, limits.IMAGE_BYTES)
            await caller.reserve(costs.of_fetching(most_bytes))
            data = await fetch(url, server.allowed_media_domains, most_bytes)
            caller.body_cost += costs.of_fetching(len(data))
            room -= len(data)
            url = "data:image/*;base64," + base64.b64encode(data).decode()
        elif len(url) * 3 // 4 > limits.IMAGE_BYTES:
            raise _too_large(limits.IMAGE_BYTES)
        part["image_url"] = {"url": url}


def largest_image(messages: list[Object]) -> int:
    """Return its pixels. A small file can hold a huge picture, so the headers are added up before any is decoded."""
    from PIL import Image

    pixels = [0]
    for part in image_parts(messages):
        with suppress(Exception):  # the engine says what is wrong with it
            picture = Image.open(io.BytesIO(data_url_bytes(part["image_url"]["url"])), formats=FORMATS)
            pixels.append(picture.width * picture.height)
        if sum(pixels) > limits.CALL_PIXELS:
            raise _refusal(f"the images in messages have more than {limits.CALL_PIXELS:,} pixels together")
    return max(pixels)


async def fetch(url: str, hosts: Collection[str], most_bytes: int) -> bytes:
    import httpx

    async def follow(target: httpx.URL) -> bytes:
        # No proxy or credentials from the environment, and no compression, which could hide the size.
        async with httpx.AsyncClient(trust_env=False, timeout=None, headers={"Accept-Encoding": "identity"}) as client:
            for _ in range(1 + limits.IMAGE_REDIRECTS):
                _check_listed(target.scheme, target.host, target.port, hosts)
                async with client.stream("GET", target) as reply:
                    if reply.next_request:
                        target = reply.next_request.url
                        continue
                    if reply.status_code != 200:
                        raise _refusal(f"an image in messages cannot be fetched: its host answered {reply.status_code}")
                    data = bytearray()
                    async for piece in reply.aiter_raw():
                        data += piece
                        if len(data) > most_bytes:
                            raise _too_large(most_bytes)
                    return bytes(data)
        raise _refusal(f"an image in messages is behind more than {limits.IMAGE_REDIRECTS} redirects")

    try:
        target = httpx.URL(url)
        _check_listed(target.scheme, target.host, target.port, hosts)  # before the cost of a client
        return await asyncio.wait_for(follow(target), limits.IMAGE_SECONDS)
    except asyncio.TimeoutError:
        raise _refusal(f"an image in messages did not arrive within {limits.IMAGE_SECONDS} s") from None
    except InvalidRequestError:
        raise
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
        raise _refusal(f"an image in messages cannot be fetched: {type(error).__name__}") from None


def _check_listed(scheme: str, host: str, port: int | None, hosts: Collection[str]) -> None:
    if scheme not in ("http", "https"):
        raise _refusal("an image in messages must be a data: URL, or an http(s) URL on a host that the server lists")
    if (port or 0) > 65535 or not {host, f"{host}:{port}"} & {each.lower() for each in hosts}:
        raise _refusal(f"an image in messages is on {host!r}, which --allowed-media-domains lacks; send a data: URL")


def is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def image_parts(messages: list[Object]) -> Iterator[Object]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from filter(is_image, content)


def _too_large(most_bytes: int) -> InvalidRequestError:
    return _refusal(f"an image in messages is larger than {format_bytes(most_bytes)}")


def _refusal(reason: str) -> InvalidRequestError:
    return InvalidRequestError(reason, "messages")
