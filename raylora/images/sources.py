"""Gets a row's image from where the row says it is, if the job allows that place."""

import asyncio
import base64
import os
import re
import stat
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import numpy as np
from PIL import Image

from raylora.errors import RequestError
from raylora.images.decode import check_pixels
from raylora.storage.uris import is_uri

MAX_IMAGE_BYTES = 64 * 2**20
# For one URL, with its redirects.
FETCH_SECONDS = 30.0

_BYTES = (bytes, bytearray, memoryview)
_JOINED = re.compile(r"\.\w{3,4} *[,;|\n]")
_DATA_URL = re.compile(r"data:(?P<type>[^,]{0,256}),", re.IGNORECASE)


class ImageSources:
    """Nothing in it changes, so threads can share it."""

    def __init__(
        self, allowed_local_media_path: str | None, allowed_media_domains: Sequence[str] | None
    ) -> None:
        folder = allowed_local_media_path
        self._folder = os.path.realpath(os.path.expanduser(folder)) if folder else None
        self._hosts = {host.lower().strip("[]") for host in allowed_media_domains or ()}

    def read(self, source: object) -> bytes | Image.Image:
        """Blocks, so it is not for a thread that runs an event loop."""
        source = _unwrapped(source)
        check_size(source)
        if isinstance(source, Image.Image):
            return source
        if isinstance(source, _BYTES):
            return bytes(source)
        if isinstance(source, np.ndarray):
            return _from_array(source)
        if isinstance(source, os.PathLike):
            return self._read_file(os.fsdecode(source))
        if isinstance(source, str):
            return self._read_location(source)
        raise RequestError(
            "an image is bytes, a PIL image, a uint8 array, a path or a URL, "
            f"not {'null' if source is None else type(source).__name__}"
        )

    def _read_location(self, text: str) -> bytes:
        if not text.strip():
            raise RequestError("an image's path or URL is empty")
        if text[:5].lower() == "data:":
            return _from_data_url(text)
        if not is_uri(text):
            return self._read_file(text)
        scheme, _, rest = text.partition("://")
        if scheme.lower() in ("http", "https"):
            return self._read_url(text)
        if scheme.lower() != "file":
            raise RequestError(
                f"images are not read from {scheme[:20]}:// locations; read the bytes into the "
                "column, or give a path, an http(s) URL or a data: URL"
            )
        host, slash, path = rest.partition("/")
        if host not in ("", "localhost"):
            raise RequestError("a file URL needs an absolute path, as in file:///data/a.png")
        return self._read_file(unquote(slash + path, errors="surrogateescape"))

    def _read_file(self, path: str) -> bytes:
        if len(path) > 4096 or path.startswith(("/9j/", "iVBORw0KGgo")):
            raise RequestError(
                f"the image {path[:20]!r}... is no path or URL; "
                "if it is base64, put 'data:image/png;base64,' before it"
            )
        name = f"the image file {path[:300]!r}"
        if self._folder is None:
            raise RequestError(
                f"{name} is not read, since no folder is allowed; set allowed_local_media_path "
                "(--allowed-local-media-path) to the folder that holds the images"
            )
        try:
            real = os.path.realpath(os.path.join(self._folder, path))
            # After a loop of links, `realpath` follows none of the path's other links.
            is_resolved = os.path.realpath(real) == real
            if is_resolved and os.path.commonpath((self._folder, real)) == self._folder:
                return _read_regular(real, name)
        except RequestError:
            raise
        except FileNotFoundError:
            start = "" if os.path.isabs(path) else f"; a relative path starts at {self._folder}"
            several = '; list several as ["a.png", "b.png"]' * bool(_JOINED.search(path))
            raise RequestError(f"{name} does not exist{start}{several}") from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise RequestError(f"{name} cannot be read: {reason}") from None
        raise RequestError(
            f"{name} is outside {self._folder}, once links are followed; move it there, "
            "or change allowed_local_media_path (--allowed-local-media-path)"
        )

    def _read_url(self, url: str) -> bytes:
        # Slow to import, and most jobs fetch nothing.
        import aiohttp

        name = f"the image at {_shown(url)}"
        try:
            return asyncio.run(self._fetch(url, name))
        except RequestError:
            raise
        except TimeoutError:
            reason = f"it took more than {FETCH_SECONDS:g} seconds"
        except aiohttp.ClientConnectorError as error:
            reason = f"no connection to {error.host} ({error.os_error})"
        except aiohttp.TooManyRedirects:
            reason = "it redirects too often"
        except aiohttp.RedirectClientError:
            reason = "it redirects to something that is no http(s) URL"
        except ValueError:
            reason = "the URL is malformed"
        # Their messages quote the URL, with its signature.
        except (aiohttp.ClientError, OSError) as error:
            reason = f"the answer is cut short or malformed ({type(error).__name__})"
        raise RequestError(f"{name} cannot be fetched: {reason}")

    async def _fetch(self, url: str, name: str) -> bytes:
        import aiohttp
        from yarl import URL

        # Runs before each connection, a redirect's too, on the host that the client itself parsed.
        async def guard(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
            host = str(request.url.host).lower()
            if not self._hosts & {host, request.url.raw_host}:
                raise RequestError(
                    f"{name} is not fetched, since it leads to the host "
                    f"{host[:100]!r}; add that to allowed_media_domains "
                    "(--allowed-media-domains), or send the image itself"
                )
            return await send(request)

        # A signature holds only for the URL as it was spelt, and the client would escape it anew.
        exact = URL(url, encoded=bool(re.fullmatch(r"[!-~]+", url)))
        options: dict[str, Any] = {"auto_decompress": False, "requote_redirect_url": False}
        async with (
            asyncio.timeout(FETCH_SECONDS),
            aiohttp.ClientSession(middlewares=[guard], **options) as session,
            session.get(exact, headers={"Accept-Encoding": "identity"}) as response,
        ):
            if response.status != 200:
                raise RequestError(f"{name} cannot be fetched: HTTP status {response.status}")
            _refuse_audio_and_video(response.content_type)
            _check_bytes(response.content_length or 0, name)
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                _check_bytes(len(data), name)
            return bytes(data)


def check_size(source: object) -> None:
    """Refuses bytes or a data: URL past the limit. It reads and decodes nothing."""
    if isinstance(source, Mapping):
        source = source.get("bytes") if source.get("bytes") is not None else source.get("path")
    if isinstance(source, _BYTES):
        _check_bytes(memoryview(source).nbytes)
    elif isinstance(source, str) and (url := _DATA_URL.match(source)):
        length = len(source) - url.end()
        if url["type"].lower().endswith(";base64"):
            length = (length - source[-2:].count("=")) * 3 // 4
        _check_bytes(length)


def _check_bytes(count: int, name: str = "the image") -> None:
    if count > MAX_IMAGE_BYTES:
        raise RequestError(
            f"{name} is larger than the limit of {MAX_IMAGE_BYTES / 2**20:g} MiB; "
            "scale it down, or save it as a JPEG"
        )


def _unwrapped(source: object) -> object:
    """Opens the form in which Hugging Face's datasets store an image."""
    if not isinstance(source, Mapping):
        return source
    for key in ("bytes", "path"):
        if source.get(key) is not None:
            return source[key]
    raise RequestError("an image that is a mapping needs a value for 'bytes' or 'path'")


def _from_array(array: np.ndarray) -> Image.Image:
    # Ray gives a grey picture a first axis of 1 where its column has coloured ones too.
    if array.ndim == 3 and len(array) == 1 and array.shape[2] > 4:
        array = array[0]
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or channels > 4 or not array.size:
        raise RequestError(
            "an image's array must be uint8, of shape (height, width) or (height, width, 1 to 4 "
            f"channels); this one is {array.dtype}, of shape {array.shape}"
        )
    check_pixels(array.shape[1], array.shape[0])
    return Image.fromarray(array.reshape(array.shape[:2]) if channels == 1 else array)


def _from_data_url(text: str) -> bytes:
    url = _DATA_URL.match(text)
    if url is None:
        raise RequestError("an image's data: URL must start like 'data:image/png;base64,'")
    kind = url["type"].lower()
    _refuse_audio_and_video(kind)
    try:
        data = unquote_to_bytes(text[url.end() :])
        if not kind.endswith(";base64"):
            return data
        # Encoders differ in line breaks, padding and two of the letters.
        data = b"".join(data.split()).rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise RequestError(
            f"an image's data: URL is not valid base64: it has {text[url.end() :][:20]!r} "
            "after the comma; encode the file again"
        ) from None


def _refuse_audio_and_video(media_type: str) -> None:
    kind = media_type.partition("/")[0]
    if kind in ("audio", "video"):
        raise RequestError(f"the image's URL holds {kind}, which is not supported; send images")


def _read_regular(path: str, name: str) -> bytes:
    facts = os.stat(path)
    if not stat.S_ISREG(facts.st_mode):
        raise RequestError(f"{name} is a folder, a pipe or a device; name a regular file")
    _check_bytes(facts.st_size, name)
    # The flags are for a file that has since been swapped for a pipe or a link.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        return file.read(facts.st_size) or b""


def _shown(url: str) -> str:
    """Without credentials, query and fragment, any of which may be secret."""
    try:
        parts = urlsplit(url)
        # A password with a slash in it ends up here.
        _ = parts.port
    except ValueError:
        return "a URL"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"[:300]
