"""Turns a picture's file, or a PIL image, into the RGB pixels that a person sees."""

import hashlib
import io
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image

from raylora.errors import RequestError

# Admits a 64-megapixel photo and a 600 dpi A3 scan, and is below where Pillow starts to warn.
MAX_IMAGE_PIXELS = 80_000_000

# Pillow has more, and some of them run other programs.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "AVIF": (".avif",),
}
IMAGE_SUFFIXES = tuple(suffix for suffixes in _FORMATS.values() for suffix in suffixes)

# What people take for pictures, by how the file starts. The first match counts.
_NOT_PICTURES = {
    rb"%PDF": "a PDF; render each page as a PNG, for example with pdftoppm",
    rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)": "a HEIC file; convert it to JPEG or PNG",
    rb".{4}ftypavi[fs]": "an AVIF file, which this Pillow cannot read; upgrade Pillow",
    rb"(?i)[^<]{0,8}<(!doctype )?html": "a web page; give the picture's own address or file",
    rb"[^<]{0,8}(<[?!].*)?<svg": "an SVG drawing; render it as a PNG",
    rb"iVBORw0KGgo|/9j/|data:": "base64 text, held as bytes; decode it, or give a data: URL",
    rb"ID3|OggS|fLaC|RIFF.{4}WAVE|.{4}ftypM4A|\xff[\xf1-\xf3\xfb]": (
        "audio, which is not supported; send a transcript as text"
    ),
    rb".{4}ftyp|RIFF.{4}AVI |\x1aE\xdf\xa3": (
        "video, which is not supported; send its frames as images"
    ),
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A PIL image reads its file on first use, which two threads must not do at once.
_LOCKS = [threading.Lock() for _ in range(61)]
# By id. Pillow fails only the first load of damaged data, and then offers what it got.
_DAMAGED: dict[int, str] = {}


def decode(image: bytes | Image.Image) -> Image.Image:
    """A new, upright RGB image with no metadata. What was transparent is white."""
    with _reading():
        pixels, turn = _copied(image) if isinstance(image, Image.Image) else _loaded(image)
        pixels = _rgb(pixels)
    # Or whoever reads the EXIF next would turn it again.
    pixels.info = {}
    return pixels if turn is None else pixels.transpose(turn)


def content_digest(image: bytes | Image.Image) -> bytes:
    """Images with equal digests decode to equal pixels."""
    if not isinstance(image, Image.Image):
        return hashlib.sha256(image).digest()
    with _reading():
        pixels, turn = _copied(image)
        palette = pixels.getpalette("RGBA")
        facts = (pixels.mode, pixels.size, turn, palette, pixels.info.get("transparency"))
        digest = hashlib.sha256(repr(facts).encode())
        digest.update(pixels.tobytes())
    return digest.digest()


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise _too_large("too many") from None
    # Pillow's readers raise errors of every kind on bad data.
    except Exception as error:
        raise RequestError(
            f"the image is damaged or cut short ({str(error)[:200] or type(error).__name__}); "
            "save or copy it again"
        ) from None


def _too_large(size: str) -> RequestError:
    return RequestError(
        f"the image has {size} pixels, and the limit is {MAX_IMAGE_PIXELS:,}; scale it down"
    )


def _loaded(data: bytes) -> tuple[Image.Image, Image.Transpose | None]:
    image = _opened(data)
    check_pixels(*image.size)
    _check_single(image, "save each page or frame as an image of its own")
    if image.format == "PNG":
        # Loading skips the checksums.
        _opened(data).verify()
    image.load()
    return image, _turn(image)


def _opened(data: bytes) -> Image.Image:
    """Reads the header. `Image.open` would warn of a large image before we could refuse it."""
    if not data:
        raise RequestError("the image is empty (0 bytes); save or copy it again")
    Image.init()
    for name in _FORMATS.keys() & Image.OPEN.keys():
        reader, accepts = Image.OPEN[name]
        if accepts and accepts(data[:16]) is True:
            # AVIF's reader also answers to the brands that it shares with HEIC.
            if name == "AVIF" and b"avi" not in data[8:64]:
                break
            return reader(io.BytesIO(data), "")
    for start, what in _NOT_PICTURES.items():
        if re.match(start, data[:1024], re.DOTALL):
            raise RequestError(f"the image is {what}")
    raise RequestError(
        f"the image is damaged, or in none of the formats {', '.join(_FORMATS)}: it starts with "
        f"{data[:12]!r}; convert it to one of them"
    )


def _copied(image: Image.Image) -> tuple[Image.Image, Image.Transpose | None]:
    """Even `convert` can change its image, so all work is done on a copy."""
    key = id(image)
    with _LOCKS[key % len(_LOCKS)]:
        if key in _DAMAGED:
            raise OSError(_DAMAGED[key])
        check_pixels(*image.size)
        unread = bool(getattr(image, "tile", None))
        if unread and getattr(image, "fp", None) is None and image.format not in ("WEBP", "AVIF"):
            raise RequestError(
                "the PIL image's file was closed before its pixels were read; call its load() first"
            )
        # Counting a GIF's frames reads it anew, which would undo the caller's edits.
        if unread or image.format != "GIF":
            _check_single(image, "seek() to each page or frame, and pass a copy() of it")
        try:
            image.load()
        except Exception as error:
            _DAMAGED[key] = str(error)
            weakref.finalize(image, _DAMAGED.pop, key)
            raise
        return image.copy(), _turn(image)


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise _too_large(f"{width:,} x {height:,}")
    if not width * height:
        raise RequestError(f"the image is empty ({width} x {height} pixels)")


def _check_single(image: Image.Image, remedy: str) -> None:
    # A phone's JPEG is an MPO if a preview or a depth map follows the photo.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        what = (
            "a TIFF of several pages" if image.format == "TIFF" else f"an animated {image.format}"
        )
        raise RequestError(f"the image is {what}, and it is unclear which one is meant; {remedy}")


def _turn(image: Image.Image) -> Image.Transpose | None:
    # Viewers show a picture with unreadable EXIF as it is stored.
    with suppress(Exception):
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("LA" if image.mode == "La" else "RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greys, which `convert` would clip to white."""
    values = np.asarray(image)
    # The 32-bit modes do not say which value is white.
    whites = {"I": (255, 65535), "F": (1, 255, 65535)}.get(image.mode, (65535,))
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= whites[-1]:
        raise RequestError(
            f"the image's values run from {low} to {high}, so it is unclear what is black and "
            "white; save it with 8 or 16 bits"
        )
    white = next(white for white in whites if high <= white)
    greys = np.multiply(values, 255 / white, dtype=np.float32).round().astype(np.uint8)
    if "transparency" in image.info:
        greys[values == image.info["transparency"]] = 255
    return Image.fromarray(greys)
