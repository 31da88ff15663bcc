"""An image processor's settings: the base's, an adapter's in their place, then the user's."""

from collections.abc import Collection, Mapping
from typing import Any

from raylora.adapters.files import IMAGE_SETTINGS_FILES, json_object
from raylora.errors import RequestError, unknown_name
from raylora.values import as_dict, as_whole, native

# What an image may be scaled up to.
MAX_SIDE = 8192
MAX_AREA = 1 << 24
MAX_CROPS = 64
# Qwen's other way to write its `size`, and the one that counts if both are there.
_AREAS = ("min_pixels", "max_pixels")
SIZES = ("size", *_AREAS)
# These are about the arrays that the processor takes and gives, which are ours to choose.
_OURS = {"return_tensors", "device", "data_format", "input_data_format", "return_row_col_info"}
# A job for vLLM may set these, for video.
_NO_BEARING = {"fps", "num_frames", "max_frames", "min_frames", "do_sample_frames", "use_fast"}
# The tower's weights fit only one value.
FIXED = ("patch_size", "temporal_patch_size", "merge_size", "pooling_kernel_size", "max_image_size")


def saved_settings(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    """As transformers finds them. None if neither file has any."""
    flat, whole = (json_object(files, name) for name in IMAGE_SETTINGS_FILES)
    return as_dict("image_processor", whole.get("image_processor")) or flat or None


def names_taken(image_processor_class: Any) -> set[str]:
    return set(image_processor_class.valid_kwargs.__annotations__) - _OURS


def asked_settings(layers: list[Mapping[str, Any]], known: Collection[str]) -> dict[str, Any]:
    """Each of several `mm_processor_kwargs` over the one before it."""
    asked: dict[str, Any] = {}
    for layer in layers:
        own = {**layer, **as_dict("images_kwargs", layer.get("images_kwargs"))}
        own = {k: _plain(v) for k, v in own.items() if k not in (*_NO_BEARING, "images_kwargs")}
        for name in own.keys() - known:
            raise RequestError(unknown_name("mm_processor_kwargs key", name, known))
        asked = over(asked, own)
    return asked


def over(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    replaced = _AREAS if "size" in later else ()
    return {k: v for k, v in earlier.items() if k not in replaced} | dict(later)


def check_limits(settings: Mapping[str, Any], sizes_are_areas: bool) -> None:
    """Refuses what would make a huge tensor of a small picture."""
    for name in ("size", "crop_size", "pad_size", "min_pixels"):
        given = settings.get(name)
        listed = given if isinstance(given, list) else [given]
        for key, number in given.items() if isinstance(given, Mapping) else enumerate(listed):
            is_area = sizes_are_areas and name in SIZES
            if number is not None and not (is_area and key in ("longest_edge", "max_pixels")):
                as_whole(f"the image setting {name}", number, 1, MAX_AREA if is_area else MAX_SIDE)
    if (crops := settings.get("pan_and_scan_max_num_crops")) is not None:
        as_whole("pan_and_scan_max_num_crops", crops, 1, MAX_CROPS)


def _plain(value: Any) -> Any:
    if isinstance(value := native(value), Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return value
