"""A row's images, from whichever column has them. Nothing here opens or decodes one."""

import re
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np

from raylora.errors import RequestError
from raylora.requests import IMAGE_COLUMNS, IMAGE_SETTINGS_COLUMN, MEDIA_DATA_COLUMNS
from raylora.stage.batch import Batch
from raylora.values import as_dict, is_null, native, parse_json

# A file job sends its input's own columns along under this.
OWN_PREFIX = "input:"
_OTHER_MEDIA = ("audio", "video", "videos")
# `[1] scan.png` is a file's name.
_JSON = re.compile(r'\s*(\[\s*["{\]]|\{\s*")')
# Rows with their pictures in them: what one batch holds, and how many such batches overlap.
_BATCH_BYTES = 32 << 20
_HEAVY_BATCHES = 16
_HEAVY_ROW_BYTES = 512 << 10


def listed_images(name: str, cell: Any) -> list[Any]:
    """A cell holds none, one or a list. The engine refuses whatever is no image."""
    if name in MEDIA_DATA_COLUMNS:
        cell = _image_entry(name, cell)
    if isinstance(cell, str):
        if not _JSON.match(cell):
            return [cell] if cell.strip() else []
        cell = parse_json(name, cell)
    if _is_array(cell):
        cell = np.asarray(cell)
        if cell.dtype.kind in "OSU":
            cell = cell.tolist()
        elif cell.ndim == 4 or not cell.size:
            cell = list(cell)
    if isinstance(cell, list | tuple):
        if cell and isinstance(cell[0], int):
            raise RequestError(f"{name} is a flat list of numbers; give a picture file's bytes")
        return [np.asarray(each) if _is_array(each) else each for each in cell]
    is_blank = isinstance(cell, Mapping) and all(map(is_null, cell.values()))
    return [] if is_blank or is_null(cell) else [cell]


def _is_array(cell: Any) -> bool:
    """numpy's, torch's, or the element of a tensor column in pandas."""
    return hasattr(cell, "__array__") and not isinstance(cell, np.generic)


def _image_entry(name: str, cell: Any) -> Any:
    if isinstance(cell, bytes | memoryview) or (_is_array(cell) and np.ndim(cell) > 1):
        raise RequestError(f"{name} must be a mapping, as in {{'image': ...}}, not a picture")
    media = as_dict(name, cell)
    for kind in media.keys() - {"image"}:
        if _is_filled(media[kind]):
            raise RequestError(f"{name} has {kind!r}, which is not supported; only 'image' is")
    return media.get("image")


def only_images(by_column: Mapping[str, list[Any]]) -> list[Any]:
    """Those of the one column that has any."""
    filled = [name for name, images in by_column.items() if images]
    if len(filled) > 1:
        raise RequestError(
            f"the row has images in both {filled[0]!r} and {filled[1]!r}; list them all in one "
            "column, and drop or rename the other"
        )
    return by_column[filled[0]] if filled else []


def image_settings(cell: Any) -> dict[str, Any]:
    """Without the null fields that Arrow adds, or the floats that numpy makes of sizes."""

    def tidy(value: Any) -> Any:
        if isinstance(value := native(value), Mapping):
            items = ((key, tidy(item)) for key, item in value.items())
            return {key: item for key, item in items if not is_null(item) and item != {}}
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return tidy(as_dict(IMAGE_SETTINGS_COLUMN, cell))


def media_columns(batch: Batch) -> dict[str, str]:
    """Those whose names say that they hold pictures, sound or film, and the user's names."""
    names = {column: str(column).removeprefix(OWN_PREFIX) for column in batch.names}
    known = (*IMAGE_COLUMNS, *MEDIA_DATA_COLUMNS, *_OTHER_MEDIA)
    return {column: name for column, name in names.items() if name.casefold() in known}


def media_refusal(batch: Batch, takes_images: bool) -> Callable[[int], None]:
    """A multimodal model would answer without what these columns hold, and nothing would show."""
    refusals = {}
    for column, name in media_columns(batch).items():
        if name.casefold() in _OTHER_MEDIA:
            cause = "audio and video are not supported;"
        elif not takes_images:
            cause = "only this model's text is run;"
        # A file job reads its own in any case of letters, and sends them as `images`.
        elif column == name.casefold() or (column != name and "images" in batch.names):
            continue
        else:
            cause = "that is not read; put pictures in a column named 'images', or"
        refusals[column] = (
            f"the row has {name!r}, but {cause} rename that column if the answer does not need it"
        )

    def refuse(index: int) -> None:
        for column, refusal in refusals.items():
            if _is_filled(batch.cell(column, index)):
                raise RequestError(refusal)

    return refuse


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        return any(map(_is_filled, cell.values()))
    return not is_null(cell) and (not isinstance(cell, Sized) or len(cell) > 0)


def without_pixels(cell: Any) -> Any:
    """The cell with a few words in place of each image, the same in every process."""
    if isinstance(cell, bytes | bytearray | memoryview):
        return f"<{len(cell):,} bytes>"
    if isinstance(cell, str) and cell.startswith("data:image"):
        return f"<data URL of {len(cell):,}>"
    if hasattr(cell, "getbands"):
        return f"<{cell.width}x{cell.height} image>"
    if _is_array(cell):
        cell = np.asarray(cell)
        if cell.ndim > 1 and cell.dtype != object:
            return f"<array {cell.shape}>"
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {key: without_pixels(item) for key, item in cell.items() if item is not None}
    if isinstance(cell, list | tuple):
        return [without_pixels(item) for item in cell]
    return cell


def tuning_for(row_bytes: float) -> dict[str, int]:
    """`infer`'s arguments that bound the bytes in an engine's hands. Light rows need none."""
    if row_bytes <= _HEAVY_ROW_BYTES:
        return {}
    rows = max(1, int(_BATCH_BYTES / row_bytes))
    return {"batch_size": rows, "max_concurrent_batches": _HEAVY_BATCHES}
