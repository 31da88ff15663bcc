"""Pictures as people have them, and files that are no pictures."""

import io
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from raylora.errors import RequestError
from raylora.images import decode as decoding
from raylora.images.decode import IMAGE_SUFFIXES, content_digest, decode

# Six flat patches, each a whole number of JPEG's blocks.
_PATCHES = [[[250, 0, 0], [0, 250, 0], [0, 0, 250]], [[240, 240, 0], [9, 9, 9], [0, 200, 200]]]
PIXELS = np.array(_PATCHES, np.uint8).repeat(16, 0).repeat(16, 1)
GREYS = np.arange(256, dtype=np.uint8).reshape(8, 32)
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF")
_FINEST = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "MPO": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
}


def saved(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    file = io.BytesIO()
    image.save(file, kind, **_FINEST.get(kind, {}), **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def assert_shows(given, expected, within=0):
    """A file must show the same once its user has opened it, and again after that."""
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    for each in (given, *[opened(given)] * 2) if isinstance(given, bytes) else (given, given):
        image = decode(each)
        assert (image.mode, image.info, dict(image.getexif())) == ("RGB", {}, {})
        np.testing.assert_allclose(np.asarray(image, int), expected, rtol=0, atol=within)


def refusal(given):
    with pytest.raises(RequestError) as refused:
        decode(given)
    return str(refused.value)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_read(kind):
    assert_shows(saved(PIXELS, kind), PIXELS, 3 * (kind in ("JPEG", "AVIF")))
    assert f".{kind.lower()}" in IMAGE_SUFFIXES


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright_once(kind):
    # By EXIF's definition: the sides of the scene at which the first row and column lie.
    across = PIXELS.transpose(1, 0, 2)
    stored = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        assert_shows(saved(pixels, kind, exif=turned(orientation)), PIXELS, 3)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [turned(0), turned(9), b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff"])
def test_a_photo_whose_exif_makes_no_sense_is_shown_as_it_is_stored(exif):
    assert_shows(saved(PIXELS, "JPEG", exif=exif), PIXELS, 3)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_what_is_transparent_lies_on_white(kind):
    black = np.zeros_like(GREYS)
    assert_shows(saved(np.dstack([black, black, black, GREYS]), kind), 255 - GREYS)
    assert_shows(saved(np.dstack([black, GREYS]), kind), 255 - GREYS)


def test_a_transparent_colour_or_palette_entry_is_white():
    expected = PIXELS.copy()
    expected[:16, :16] = 255
    assert_shows(saved(PIXELS, transparency=(250, 0, 0)), expected)
    indexed = Image.fromarray(PIXELS).quantize()
    for kind in ("PNG", "GIF"):
        assert_shows(saved(indexed, kind), PIXELS)
        assert_shows(saved(indexed, kind, transparency=indexed.getpixel((0, 0))), expected)
    faded = Image.fromarray(GREYS)
    faded.putpalette(bytes(768))
    assert_shows(saved(faded, transparency=bytes(range(256))), 255 - GREYS)
    for depth in (GREYS, GREYS.astype(np.uint16) * 257):
        data = saved(depth, transparency=int(depth[0, 7]))
        assert_shows(data, np.where(GREYS == 7, 255, GREYS))


def test_greys_and_faxes_are_read():
    assert_shows(saved(GREYS), GREYS)
    assert_shows(saved(GREYS, "JPEG"), GREYS, 2)
    assert_shows(saved(GREYS > 99, "TIFF", compression="group4"), (GREYS > 99) * 255)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(kind):
    inks = np.dstack([255 - PIXELS, np.zeros_like(PIXELS[..., 0])])
    inks[:16, :16] = 0, 0, 0, 255
    expected = PIXELS.copy()
    expected[:16, :16] = 0
    assert_shows(saved(Image.frombytes("CMYK", (48, 32), inks.tobytes()), kind), expected, 2)


@pytest.mark.parametrize("mode", Image.MODES)
def test_a_pil_image_of_any_mode_is_read(mode):
    assert decode(Image.new(mode, (3, 2))).size == (3, 2)


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "TIFF"),
        (">u2", 65535, "TIFF"),
        ("int32", 65535, "TIFF"),
        ("int32", 255, "TIFF"),
        ("float32", 1, "TIFF"),
        ("float32", 255, "TIFF"),
    ],
)
def test_deep_greys_are_scaled_and_not_clipped(dtype, white, kind):
    assert_shows(saved((GREYS * (white / 255)).astype(dtype), kind), GREYS)


def test_a_dark_16_bit_picture_stays_dark():
    assert_shows(saved(GREYS.astype(np.uint16)), (GREYS > 128).astype(int))


def png_file(width, height, depth, rows):
    """In RGB. Pillow writes neither 16 bits of colour nor a header that lies."""
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def test_16_bits_of_colour_are_scaled():
    rows = b"".join(b"\0" + (row * 257.0).astype(">u2").tobytes() for row in PIXELS)
    assert_shows(png_file(48, 32, 16, rows), PIXELS)


@pytest.mark.parametrize("value", [-1, 1e6, np.nan])
def test_values_with_no_clear_black_and_white_are_refused(value):
    assert "unclear what is black" in refusal(Image.fromarray(np.float32([[0, value]])))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF"])
def test_several_pages_or_frames_are_refused_and_one_of_them_is_read(kind):
    data = saved(PIXELS, kind, save_all=True, append_images=[Image.fromarray(PIXELS[::-1])])
    assert "as an image of its own" in refusal(data)
    image = opened(data)
    assert "pass a copy()" in refusal(image)
    image.seek(1)
    assert_shows(image.copy(), PIXELS[::-1])


def test_a_phones_photo_with_a_preview_is_the_photo():
    data = saved(PIXELS, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert opened(data).n_frames == 2
    assert_shows(data, PIXELS, 3)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_short_is_refused(kind):
    data = saved(NOISE, kind)
    for length in (5, 40, len(data) // 2, len(data) - 50):
        assert "damaged" in refusal(data[:length])


def test_a_pil_image_of_a_damaged_file_is_refused_every_time():
    image = opened(saved(NOISE, "JPEG")[:3000])
    assert "damaged or cut short" in refusal(image) == refusal(image)
    with pytest.raises(RequestError, match="damaged"):
        content_digest(image)


def test_a_png_that_fails_its_checksum_is_refused():
    data = bytearray(saved(NOISE))
    data[-13] ^= 1
    assert "checksum" in refusal(bytes(data))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_damage_anywhere_gives_a_picture_or_a_refusal(kind, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_IMAGE_PIXELS", 10**5)
    data, rng, outcomes = saved(NOISE[:8, :8], kind), random.Random(0), set()
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(min(len(data), 300))] = rng.randrange(256)
        try:
            outcomes.add(decode(bytes(damaged)).mode)
        except RequestError:
            outcomes.add("refused")
    assert "refused" in outcomes <= {"RGB", "refused"}


@pytest.mark.filterwarnings("error")
def test_too_many_pixels_are_refused_from_the_header():
    # These files hold no pixels, so to decode them would be to find them damaged.
    assert "8,000 x 10,001 pixels, and the limit is 80,000,000" in refusal(
        data := png_file(8000, 10_001, 8, b"\0")
    )
    assert "8,000 x 10,001 pixels" in refusal(opened(data))
    assert "2,000,000,000 x 9 pixels" in refusal(png_file(2 * 10**9, 9, 8, b"\0"))
    gif = saved(PIXELS, "GIF")
    assert "the limit is" in refusal(gif[:6] + b"\xff" * 4 + gif[10:])
    assert "0 x 5 pixels" in refusal(Image.new("RGB", (0, 5)))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_limit_on_pixels_is_exact(kind, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_IMAGE_PIXELS", 48 * 32)
    assert decode(saved(PIXELS, kind)).size == (48, 32)
    assert "53 x 29 pixels" in refusal(saved(NOISE[:29, :53], kind))


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "empty"),
        (b"%PDF-1.7", "a PDF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC"),
        (b'\xef\xbb\xbf<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"\n<!DOCTYPE html><html><svg>", "a web page"),
        (b"RIFF\0\0\0\0WAVEfmt ", "is audio"),
        (b"ID3\x04", "is audio"),
        (b"\0\0\0\x20ftypM4A ", "is audio"),
        (b"\0\0\0\x20ftypisom", "is video"),
        (b"\x1aE\xdf\xa3", "is video"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"iVBORw0KGgoAAAANSUhEUg", "base64"),
        # Pillow would run Ghostscript on it.
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "in none of the formats"),
    ],
)
def test_what_is_no_picture_is_named(start, cause):
    assert cause in refusal(start)


def test_the_callers_image_is_left_alone_and_its_edits_count():
    image = opened(saved(PIXELS, "JPEG", exif=turned(6)))
    decode(image).paste("black", (0, 0, 32, 48))
    assert image.getexif()[ExifTags.Base.Orientation] == 6 and image.getpixel((0, 0))[0] > 240
    for kind in ("PNG", "GIF", "WEBP"):
        edited = opened(saved(PIXELS, kind))
        edited.paste(edited.getpixel((0, 0)), (0, 0, 48, 32))
        assert_shows(edited, np.broadcast_to(PIXELS[0, 0], PIXELS.shape))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "GIF", "WEBP", "AVIF"])
def test_a_pil_image_outlives_its_file_once_it_is_loaded(tmp_path, kind):
    (tmp_path / "a").write_bytes(saved(PIXELS, kind))
    with Image.open(tmp_path / "a") as loaded, Image.open(tmp_path / "a") as unread:
        loaded.load()
    assert_shows(loaded, PIXELS, 3)
    if kind in ("WEBP", "AVIF"):  # Their readers take the whole file at once.
        assert_shows(unread, PIXELS, 3)
    else:
        assert "call its load() first" in refusal(unread)


def test_threads_can_share_an_image_that_is_not_yet_read():
    pixels = np.tile(NOISE, (6, 6, 1))
    images = [image for _ in range(5) for image in [opened(saved(pixels))] * 4]
    with ThreadPoolExecutor(4) as threads:
        assert {each.tobytes() for each in threads.map(decode, images)} == {pixels.tobytes()}


def test_digests_differ_wherever_pixels_would():
    def images():
        recoloured, see_through = Image.fromarray(GREYS), Image.fromarray(GREYS)
        recoloured.putpalette(bytes(768))
        see_through.info["transparency"] = 0
        reddened = recoloured.copy()
        reddened.putpalette(b"\xff\0\0" * 256)
        arrays = GREYS, GREYS.reshape(32, 8), GREYS[::-1]
        files = saved(PIXELS), saved(PIXELS, exif=turned(3))
        return *map(Image.fromarray, arrays), recoloured, reddened, see_through, *map(opened, files)

    digests = [*map(content_digest, images())]
    assert digests == [*map(content_digest, images())] and len({*digests}) == len(digests)
    assert content_digest(saved(PIXELS)) != content_digest(saved(PIXELS[::-1]))
