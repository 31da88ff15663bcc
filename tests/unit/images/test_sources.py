"""Where a row's image may come from. tests/integration/images has the URLs, which need a server."""

import base64
import os
from urllib.parse import quote, quote_from_bytes

import numpy as np
import pytest

from raylora.errors import RequestError
from raylora.images import sources
from raylora.images.sources import MAX_IMAGE_BYTES, ImageSources, check_size

# Reading decodes nothing. In base64 these have "+", "/" and padding.
DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()
NOWHERE = ImageSources(None, None)


def refusal(source, allowed=NOWHERE):
    with pytest.raises(RequestError) as refused:
        allowed.read(source)
    return str(refused.value)


@pytest.mark.parametrize(
    "source",
    [
        DATA,
        bytearray(DATA),
        memoryview(DATA),
        {"bytes": DATA, "path": "/not/read.png"},
        {"bytes": None, "path": f"data:;base64,{BASE64}"},
        f"data:image/png;base64,{BASE64}",
        f"DATA:image/PNG;name=a.png;BASE64,{BASE64.rstrip('=')}",
        f"data:image/png;base64,{base64.encodebytes(DATA).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:application/octet-stream;base64,{quote(BASE64)}",
        f"data:image/png,{quote_from_bytes(DATA)}",
    ],
    ids=range(11),
)
def test_an_image_that_the_row_holds_needs_no_allowance(source):
    read = NOWHERE.read(source)
    assert (type(read), read) == (bytes, DATA)


@pytest.mark.parametrize(
    ("channels", "mode"), [((), "L"), ((1,), "L"), ((2,), "LA"), ((3,), "RGB"), ((4,), "RGBA")]
)
def test_an_array_is_rows_of_pixels(channels, mode):
    array = np.random.default_rng(0).integers(0, 256, (5, 7, *channels), np.uint8)[:, ::-1]
    image = NOWHERE.read(array)
    assert (image.mode, image.size, image.tobytes()) == (mode, (7, 5), array.tobytes())
    assert NOWHERE.read(image) is image


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "not null"),
        (7, "not int"),
        (" ", "is empty"),
        ({"bytes": None, "path": None}, "'bytes' or 'path'"),
        (np.zeros((8, 8, 3), np.float32), "this one is float32"),
        (np.zeros((3, 8, 8), np.uint8), "of shape (3, 8, 8)"),
        (np.zeros((0, 8), np.uint8), "of shape (0, 8)"),
        (np.broadcast_to(np.uint8(0), (9000, 10_000, 3)), "10,000 x 9,000 pixels"),
        ("data:image/png;base64" + "A" * 5000, "must start like"),
        (f"data:image/png;base64,b'{BASE64 * 9}'", "not valid base64: it has \"b'"),
        (f"data:image/png;base64,é{BASE64}", "not valid base64"),
        (f"data:image/png;base64,\ud800{BASE64}", "not valid base64"),
        (f"data:audio/wav;base64,{BASE64}", "holds audio"),
        (f"data:video/mp4;base64,{BASE64}", "holds video"),
        (f"iVBORw0KGgo{BASE64}", "if it is base64"),
        (BASE64 * 20, "if it is base64"),
        ("s3://bucket/a.png", "not read from s3:// locations"),
        ("file://a.png", "needs an absolute path"),
    ],
    ids=range(18),
)
def test_what_is_no_source_is_refused_in_a_short_message(source, cause):
    message = refusal(source)
    assert cause in message and len(message) < 200


@pytest.mark.parametrize("size", [1000, 1001, 1002])
def test_the_limit_on_bytes_is_exact_in_every_form(size, monkeypatch):
    def forms(data):
        url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        return data, {"bytes": data}, url, {"bytes": None, "path": url}

    monkeypatch.setattr(sources, "MAX_IMAGE_BYTES", size)
    assert [*map(NOWHERE.read, forms(bytes(size)))] == [bytes(size)] * 4
    # The last is no base64, so it was refused before it was decoded.
    for source in (*forms(bytes(size + 1)), "data:;base64," + "?" * 2000):
        assert "larger than the limit" in refusal(source)
        with pytest.raises(RequestError, match="larger than the limit"):
            check_size(source)


@pytest.fixture
def folder(tmp_path):
    """Beside it is one whose name starts the same."""
    for name in ("photos/2026/é 1%.png", "photos/a.png", "photos-private/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(DATA)
    return tmp_path / "photos"


def test_a_file_in_the_allowed_folder_is_read_by_any_of_its_names(folder, monkeypatch):
    file = folder / "2026/é 1%.png"
    (folder / "link.png").symlink_to(file)
    (folder.parent / "alias").symlink_to(folder)
    names = [file, str(file), file.as_uri(), f"file://localhost{quote(str(file))}", "link.png"]
    names += ["2026/../a.png", {"bytes": None, "path": "a.png"}, folder.parent / "alias/a.png"]
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    for spelling in (f"{folder}/", "photos", "alias", "~/photos"):
        assert [*map(ImageSources(spelling, None).read, names)] == [DATA] * len(names)
    for name in names:
        assert "no folder is allowed; set allowed_local_media_path" in refusal(name)


def test_no_path_or_link_leads_out_of_the_folder_or_tells_what_is_there(folder):
    private = folder.with_name("photos-private")
    (folder / "file.png").symlink_to(private / "a.png")
    (folder / "folder").symlink_to(private)
    (folder / "loop").symlink_to("loop")
    (folder / "past-loop").symlink_to("loop/../folder")
    (folder / "dangling.png").symlink_to(private / "none.png")
    for name in (
        *(private / "a.png", private / "none.png", (private / "a.png").as_uri()),
        *("../photos-private/a.png", f"{folder.as_uri()}/%2E%2E/photos-private/a.png"),
        *("file.png", "folder/a.png", "folder/../photos-private/a.png", "dangling.png"),
        *("loop/../folder/a.png", "past-loop/a.png", "loop/../past-loop/a.png"),
        {"path": str(private / "a.png")},
    ):
        assert f"is outside {folder}," in refusal(name, ImageSources(str(folder), None))


def test_a_file_that_cannot_be_read_says_why(folder):
    os.mkfifo(folder / "pipe.png")
    (folder / "loop.png").symlink_to("loop.png")
    with open(folder / "huge.png", "wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    for name, cause in {
        "b.png": f"does not exist; a relative path starts at {folder}",
        "a.png; b.png": 'list several as ["a.png", "b.png"]',
        "2026": "name a regular file",
        "pipe.png": "name a regular file",
        "loop.png": "cannot be read: Too many levels",
        "a\0.png": "cannot be read",
        "huge.png": "larger than the limit of 64 MiB",
    }.items():
        assert cause in refusal(name, ImageSources(str(folder), None))
