"""The pictures that an input's rows hold or name, and where those files are.

A row goes to the engine with its pictures' paths. Only where an engine may be unable to open
those does the job send the files' bytes. Nothing here decodes one.
"""

import json
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from raylora.errors import RequestError
from raylora.images.slots import image_slots
from raylora.images.sources import MAX_IMAGE_BYTES, ImageSources
from raylora.jobs.inputs.listing import InputFile
from raylora.jobs.inputs.options import PICTURES, loosely
from raylora.jobs.inputs.stage_rows import data_url, json_text, unless_repr
from raylora.requests import IMAGE_SETTINGS_COLUMN
from raylora.stage.images import listed_images, only_images
from raylora.storage.paths import StoragePath
from raylora.storage.uris import is_uri
from raylora.values import is_null, parse_json, shown


@dataclass(frozen=True)
class Pictures:
    # The input if it is a folder, and otherwise the folder that it is in.
    root: StoragePath
    # The input's columns.
    columns: tuple[str, ...]
    settings_column: str | None
    # The one local folder whose files rows may name.
    allowed: str | None
    # Whether the engines may be on other machines.
    for_cluster: bool = False

    @property
    def reads(self) -> list[str]:
        return list(filter(None, (*self.columns, self.settings_column)))

    @property
    def sends_bytes(self) -> bool:
        return self.for_cluster or not self.root.is_local

    def images(self, file: InputFile, values: Mapping[str, Any]) -> list[dict[str, Any]]:
        """A row's, as STAGE_SCHEMA holds them. Raises RequestError."""
        if file.format == PICTURES:
            return [{"path": self._in_folder(file, values["image"])}]
        found = {
            name: listed_images(loosely(name), unless_repr(name, values.get(name)))
            for name in self.columns
        }
        sources = [self._placed(file, _unwrapped(source)) for source in only_images(found)]
        return [{"path" if isinstance(source, str) else "bytes": source} for source in sources]

    def completed(
        self, file: InputFile, request: dict[str, Any], values: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The request with the row's settings, and with whole paths in its messages."""
        if not is_null(settings := values.get(self.settings_column or "")):
            name = IMAGE_SETTINGS_COLUMN
            request[name] = json_text(name, unless_repr(name, settings))
        return _with_parts(request, partial(self._placed, file))

    def files(self, request: Mapping[str, Any]) -> Iterator[str]:
        """Those that a request names."""
        named = [image["path"] for image in request["images"] or ()]
        named += [holder[key] for holder, key in _slots(request)[1]]
        return filter(self._is_file, named)

    def with_bytes(self, request: dict[str, Any]) -> dict[str, Any]:
        """The request with each file's content in place of its name. Raises RequestError."""
        request["images"] = request["images"] and [
            {"bytes": self.read(image["path"])} if self._is_file(image["path"]) else image
            for image in request["images"]
        ]
        return _with_parts(request, lambda at: data_url(self.read(at)) if self._is_file(at) else at)

    def read(self, location: str) -> bytes:
        """Raises RequestError, also for a file that the job does not allow."""
        if not self._is_stored(location):
            return bytes(ImageSources(self.allowed, None).read(location))  # type: ignore[arg-type]
        name = f"the image file {location[:300]!r}"
        inside = posixpath.normpath(location.removeprefix(self._store_prefix))
        if inside.startswith("/") or ".." in inside.split("/"):
            raise RequestError(f"{name} is outside {self.root}; move it there")
        try:
            with (self.root / inside).open() as file:
                if file.size() <= MAX_IMAGE_BYTES:
                    return file.read()
        except FileNotFoundError:
            raise RequestError(f"{name} does not exist") from None
        except (OSError, pa.ArrowException) as error:
            raise RequestError(f"{name} cannot be read: {error}") from None
        raise RequestError(f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")

    @property
    def _store_prefix(self) -> str:
        return self.root.shown.rstrip("/") + "/"

    def _is_stored(self, location: str) -> bool:
        return not self.root.is_local and location.startswith(self._store_prefix)

    def _is_file(self, source: Any) -> bool:
        return isinstance(source, str) and (
            source.startswith(("/", "file://")) or self._is_stored(source)
        )

    def _placed(self, file: InputFile, source: Any) -> Any:
        """A relative path, as a whole one. Any other source as it is."""
        if not isinstance(source, str) or not _is_relative(source := source.strip()):
            return source
        as_written = self._in_folder(file, source)
        # A spreadsheet from Windows has `scans\1.png`.
        keeps = "\\" not in source or (self.root.is_local and os.path.lexists(as_written))
        return as_written if keeps else self._in_folder(file, source.replace("\\", "/"))

    def _in_folder(self, file: InputFile, name: str) -> str:
        start = self.root.path if self.root.is_local else self._store_prefix
        return posixpath.join(start, "" if file.format == PICTURES else file.folder, name)


def folder_of(input: str) -> StoragePath:
    root = StoragePath.parse(input)
    root = replace(root, shown=root.shown.rstrip("/") or "/")
    return root.parent if root.info().is_file else root


def _is_relative(text: str) -> bool:
    # The engine has words of its own for nothing, and for bare base64.
    is_path = 0 < len(text) <= 4096 and not text.startswith(("/", "iVBORw0KGgo"))
    return is_path and text[:5].lower() != "data:" and not is_uri(text)


def _unwrapped(source: Any) -> str | bytes:
    if isinstance(source, Mapping):
        content = source.get("bytes")
        # JSON has no bytes, and holds them as base64.
        if isinstance(content, str):
            return data_url(content)
        source = source.get("path") if content is None else content
    if not isinstance(source, str | bytes):
        raise RequestError(f"an image is a path, a URL or a file's bytes, not {shown(source)}")
    return source


def _slots(request: Mapping[str, Any]) -> tuple[Any, list[tuple[Any, str]]]:
    """A request's chat, and the places in it that may name a file."""
    text = request.get("messages")
    if not text or "image" not in text:
        return None, []
    try:
        turns = parse_json("messages", text)
    except RequestError:  # The stage says so.
        return None, []
    slots = [(holder, key) for holder, key in image_slots(turns) if key and key != "base64"]
    return turns, [(h[key], "path") if _has_only_path(h[key]) else (h, key) for h, key in slots]


def _has_only_path(source: Any) -> bool:
    return isinstance(source, dict) and "path" in source and source.get("bytes") is None


def _with_parts(request: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    turns, slots = _slots(request)
    for holder, key in slots:
        holder[key] = change(holder[key])
    return request | {"messages": json.dumps(turns)} if slots else request
