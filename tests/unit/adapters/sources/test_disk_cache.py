import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from raylora.adapters.sources import disk_cache
from raylora.adapters.sources.disk_cache import DiskCache
from tests.support.folders import cached_bytes


class Downloads:
    """Fetches 10 kB entries, and records which had to be downloaded."""

    def __init__(self, folder, max_bytes):
        self.cache = DiskCache(str(folder), max_bytes)
        self.keys = []

    def fetch(self, *keys, size=10_000):
        for key in keys:
            contents = {"a/weights": key.encode().ljust(size), "empty": b""}
            assert (
                self.cache.fetch(key, lambda k=key, c=contents: self.keys.append(k) or c)
                == contents
            )


def test_the_least_recently_read_go_first(tmp_path):
    downloads = Downloads(tmp_path, 36_000)
    downloads.fetch("a", "b", "c")
    for entry in tmp_path.rglob("*.zip"):
        os.utime(entry, (0, 0))
    downloads.fetch("a", "c", "d", "a", "c", "d", "b")
    assert downloads.keys == ["a", "b", "c", "d", "b"]
    assert os.listdir(tmp_path) == ["adapters-v1"]


def test_writers_that_share_a_folder_share_its_budget(tmp_path):
    sizes, store = [], disk_cache.zipfile.ZipFile.close

    def close_and_measure(archive):
        writing = archive.mode == "w" and archive.fp is not None
        store(archive)
        if writing:
            sizes.append(cached_bytes(tmp_path) + os.path.getsize(archive.filename))

    def fill(writer):
        Downloads(tmp_path, 100_000).fetch(*(f"{writer}-{n}" for n in range(15)))

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(disk_cache.zipfile.ZipFile, "close", close_and_measure)
        list(pool.map(fill, range(4)))
    assert len(sizes) > 30
    assert 80_000 < max(sizes) <= 100_000


def test_those_who_ask_at_once_share_a_download(tmp_path):
    everyone = [Downloads(tmp_path, None) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda downloads: downloads.fetch("a"), everyone))
    assert sum(len(downloads.keys) for downloads in everyone) == 1


def test_an_entry_that_is_being_read_is_not_evicted(tmp_path, monkeypatch):
    downloads = Downloads(tmp_path, 25_000)
    downloads.fetch("oldest")
    reading, resume, read = threading.Event(), threading.Event(), disk_cache._read

    def pause_then_read(entry):
        if not reading.is_set():
            reading.set()
            resume.wait(30)
        return read(entry)

    monkeypatch.setattr(disk_cache, "_read", pause_then_read)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(downloads.fetch, "oldest")
        reading.wait(30)
        downloads.fetch("b", "c", "d")
        assert cached_bytes(tmp_path) <= 25_000
        resume.set()
        reader.result()
    assert downloads.keys == ["oldest", "b", "c", "d"]


def test_an_entry_over_the_whole_budget_is_served_and_evicts_nothing(tmp_path):
    downloads = Downloads(tmp_path, 25_000)
    downloads.fetch("small")
    downloads.fetch("large", size=30_000)
    downloads.fetch("small")
    assert downloads.keys == ["small", "large"]
    assert cached_bytes(tmp_path) < 11_000


@pytest.mark.parametrize(
    "damage", [lambda data: data[:5000], lambda data: data[:5000] + b"!" + data[5001:]]
)
def test_what_a_crash_leaves_behind_is_mended(tmp_path, damage):
    downloads = Downloads(tmp_path, 25_000)
    downloads.fetch("a")
    (entry,) = tmp_path.rglob("*.zip")
    entry.write_bytes(damage(entry.read_bytes()))
    entry.with_name("partial").write_bytes(b"cut short")
    entry.with_name("bytes-used").write_text("")
    downloads.fetch("a", "a")
    assert downloads.keys == ["a", "a"]
    assert not entry.with_name("partial").exists()


def test_a_failed_download_stores_nothing_and_frees_its_lock(tmp_path):
    downloads = Downloads(tmp_path, None)
    with pytest.raises(ZeroDivisionError):
        downloads.cache.fetch("a", lambda: 1 / 0)
    assert cached_bytes(tmp_path) == 0
    downloads.fetch("a")


def test_a_folder_that_cannot_be_written_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    downloads = Downloads(tmp_path / "file", None)
    downloads.fetch("a", "a")
    assert downloads.keys == ["a", "a"]
    assert ["lora_cache_dir" in message for message in caplog.messages] == [True]


def test_the_default_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("RAYLORA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.cache_root(None) == tmp_path / "raylora"
    monkeypatch.setenv("RAYLORA_CACHE_DIR", str(tmp_path / "chosen"))
    assert disk_cache.cache_root(None) == tmp_path / "chosen"
    assert disk_cache.cache_root(str(tmp_path / "given")) == tmp_path / "given"
