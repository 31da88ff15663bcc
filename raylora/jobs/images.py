"""Whether a job reads pictures, which folder it allows, and how its rows carry them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raylora.config import EngineConfig
from raylora.errors import ConfigError, RequestError
from raylora.images.decode import IMAGE_SUFFIXES
from raylora.jobs.inputs.options import PICTURES, loosely
from raylora.jobs.inputs.pictures import Pictures, folder_of
from raylora.jobs.inputs.reading import READ_ERROR, REQUEST_SCHEMA, ROW, Chunk, Note, Source
from raylora.jobs.model_files import vision_of
from raylora.requests import IMAGE_COLUMNS, IMAGE_SETTINGS_COLUMN, MEDIA_DATA_COLUMNS
from raylora.stage.prompt_template import NO_FIELDS

_CHUNK_BYTES = 8 << 20
_ROWS_LOOKED_AT = 100
_LOOKALIKES = (
    *("image_path", "image_paths", "image_url", "image_urls", "image_file", "image_bytes"),
    *("img", "photo", "picture", "scan", "file_name"),
)


def with_pictures(
    source: Source, input: str, engine: EngineConfig, note: Note, for_cluster: bool = False
) -> Source:
    """To a model that takes none, a column of pictures is the input's own, as any other is."""
    options, names = source.options, source.schema.names
    is_folder = source.files[0].format == PICTURES
    if engine.language_model_only or (vision := vision_of(engine)) is None:
        cause = (
            "--language-model-only is set" if engine.language_model_only else "the model takes none"
        )
        if is_folder or "images" in options.columns:
            raise ConfigError(f"{source.name} has images, but {cause}")
        if options.template and not options.template.columns:
            raise ConfigError(f"{NO_FIELDS}, so it is a question about images, but {cause}")
        return source

    def named(*wanted: str) -> list[str]:
        return [name for name in names if loosely(name) in wanted]

    chosen = options.columns.get("images")
    columns = [chosen] if chosen else named(*IMAGE_COLUMNS, *MEDIA_DATA_COLUMNS)
    for name in () if columns else dict.fromkeys([*named(*_LOOKALIKES), *_naming_pictures(source)]):
        note(f"the column {name!r} is only passed through; --image-column reads pictures from it")
    if columns and engine.mm_processor_kwargs:
        from raylora.images.processor import check_settings

        # Or every row would fail, in an output that no other setting could then resume.
        try:
            check_settings(vision, engine.mm_processor_kwargs)
        except RequestError as error:
            raise ConfigError(str(error)) from None
    root, allowed = folder_of(input), engine.allowed_local_media_path
    if allowed:
        allowed = os.path.abspath(os.path.expanduser(allowed))
    elif root.is_local:
        allowed = root.path
    settings = next(iter(named(IMAGE_SETTINGS_COLUMN)), None)
    return replace(source, pictures=Pictures(root, tuple(columns), settings, allowed, for_cluster))


def _naming_pictures(source: Source) -> list[str]:
    """The columns that no request reads, and whose first cells have a picture's path or URL."""
    unread = [name for name in source.schema.names if not source.options.reads(name)]
    # Even one chunk costs a hash of its whole file.
    if not unread or (first := next(source.chunks(), None)) is None:
        return []
    return [name for name in unread if _has_picture_names(first.inputs[name][:_ROWS_LOOKED_AT])]


def _has_picture_names(cells: pa.ChunkedArray) -> bool:
    if pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type):
        return _has_picture_names(pc.list_flatten(cells))
    if cells.type not in (pa.string(), pa.large_string()):
        return False
    # A CSV holds a list as `["a.png"]`.
    ends = pc.utf8_lower(pc.utf8_rtrim(cells, " \"']"))
    return any(pc.any(pc.ends_with(ends, suffix)).as_py() for suffix in IMAGE_SUFFIXES)


def allowing(source: Source, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The stage's arguments, with the folder that the job allows."""
    if source.pictures is None:
        return dict(arguments)
    allowed = {"allowed_local_media_path": source.pictures.allowed}
    return {**arguments, "engine_kwargs": {**(arguments.get("engine_kwargs") or {}), **allowed}}


def carrying(chunk: Chunk, pictures: Pictures | None) -> Iterator[Chunk]:
    """The chunk in pieces, with its files' bytes if the engines need those."""
    if pictures is None or not pictures.sends_bytes:
        yield chunk
        return
    start, size, requests = 0, 0, []
    for end, request in enumerate(chunk.requests.to_pylist(), 1):
        try:
            request = pictures.with_bytes(request)
            size += sum(len(image.get("bytes") or "") for image in request["images"] or ())
            size += len(request["messages"] or "")
        except RequestError as error:
            request = {ROW: request[ROW], READ_ERROR: str(error)}
        requests.append(request)
        if size >= _CHUNK_BYTES or end == len(chunk.requests):
            yield Chunk(chunk.inputs[start:end], pa.Table.from_pylist(requests, REQUEST_SCHEMA))
            start, size, requests = end, 0, []
