"""Reads whole versions of adapters from any location."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache, cached

from raylora.adapters import files
from raylora.adapters.files import MODULES_FILE, AdapterFiles
from raylora.adapters.sources import selection
from raylora.adapters.sources.disk_cache import DiskCache
from raylora.adapters.sources.folder import Folder, NoFolderError, Stamp, wait_out_tick
from raylora.adapters.sources.local import LocalFolder
from raylora.adapters.sources.source import READ_ATTEMPTS, AdapterChangedError, Fingerprint, Stamps
from raylora.errors import AdapterError
from raylora.storage.uris import (
    Either,
    HubPath,
    LocalPath,
    Location,
    StorePath,
    join,
    last_name,
    parse,
    redact,
)


class FolderSource(NamedTuple):
    """An `AdapterSource` on a disk, on the Hub or in an object store."""

    location: str
    disk: DiskCache
    otherwise: str | None = None
    # The files that it reads beyond those that every base needs.
    further: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return redact(self.location)

    @property
    def store(self) -> str | None:
        if self.location.startswith("/"):
            return None
        with suppress(AdapterError):  # Its check says what is wrong.
            match parse(self.location):
                case StorePath(store):
                    return store
                case HubPath():
                    return "hf://"
        return None

    def version(self) -> Fingerprint:
        try:
            return _version_at(self.location, self.further)
        except NoFolderError:
            if self.otherwise is None:
                raise
            return _version_at(self.otherwise, self.further)

    def read(self, version: Fingerprint) -> AdapterFiles:
        with _errors_name(version.location):
            place = parse(version.location)
            read = partial(_read_files, place, version.stamps, self.further)
            local = isinstance(place, LocalPath)
            contents = read() if local else self.disk.fetch(_disk_key(version), read)
        return AdapterFiles(redact(version.location), contents)

    def read_downloaded(self, version: Fingerprint) -> AdapterFiles | None:
        contents = self.disk.get(_disk_key(version))
        return None if contents is None else AdapterFiles(redact(version.location), contents)


class AdapterSources:
    """Thread-safe. Every failure is an AdapterError that names the location."""

    def __init__(
        self,
        cache_dir: str | None = None,
        max_disk_bytes: int | None = None,
        image_settings: bool = False,
    ) -> None:
        """`image_settings` is for a base that takes images."""
        self._disk = DiskCache(cache_dir, max_disk_bytes)
        self._further = files.IMAGE_SETTINGS_FILES if image_settings else ()

    def open(self, location: str) -> FolderSource:
        otherwise = location.otherwise if isinstance(location, Either) else None
        return FolderSource(location, self._disk, otherwise, self._further)

    def read(self, location: str) -> AdapterFiles:
        source = self.open(location)
        for _ in range(READ_ATTEMPTS - 1):
            with suppress(AdapterChangedError):
                return source.read(source.version())
        return source.read(source.version())

    def digest(self, location: str) -> str:
        return self.read(location).digest

    def find(self, root: str) -> list[tuple[str, str]]:
        """(name, location) of the root if it is an adapter, and of every adapter under it."""
        with _errors_name(root):
            folder = _open(parse(root))
            top = selection.list_top(folder)
            paths = (path.rpartition("/") for path in folder.walk())
            names = {parent for parent, _, name in paths if selection.marks_an_adapter(name)}
            shown = sorted(name for name in names if "/." not in f"/{name}")
            if not shown:
                raise AdapterError(
                    f"no {files.CONFIG_FILE} in it or under it: {selection.what_is_there(top)}"
                )
            return [(name, join(root, name)) if name else (last_name(root), root) for name in shown]


def _version_at(location: str, further: tuple[str, ...]) -> Fingerprint:
    with _errors_name(location):
        place = parse(location)
        for _ in range(READ_ATTEMPTS):
            with suppress(FileNotFoundError):
                stamps = _stamp_files(place, _open(place), further)
                wait_out_tick(stamp for _, stamp in stamps)
                return Fingerprint(stamps, location)
        raise AdapterChangedError


def _disk_key(version: Fingerprint) -> str:
    # Spelt as the released version spelt it, whose downloads are then still found.
    return f"({parse(version.location)!r}, Fingerprint(stamps={version.stamps!r}))"


def _stamp_files(place: Location, folder: Folder, further: tuple[str, ...]) -> Stamps:
    top = selection.list_top(folder)
    selection.require_adapter(top)
    paths = selection.adapter_paths(
        folder, top, lambda: _module_folders(folder, place, folder.stamp(MODULES_FILE))
    )
    paths += filter(top.files.__contains__, further)
    stamps = tuple((path, folder.stamp(path)) for path in paths)
    files.check_sizes({path: stamp.size for path, stamp in stamps})
    return stamps


@cached(LRUCache(4096), key=lambda _, place, stamp: (place, stamp), lock=threading.Lock())
def _module_folders(folder: Folder, place: Location, stamp: Stamp) -> tuple[str, ...]:
    files.check_sizes({MODULES_FILE: stamp.size})
    wait_out_tick([stamp])
    folders = files.module_folders(folder.read(MODULES_FILE, stamp))
    if folder.stamp(MODULES_FILE) != stamp:
        raise FileNotFoundError(MODULES_FILE)
    return folders


def _read_files(place: Location, stamps: Stamps, further: tuple[str, ...]) -> dict[str, bytes]:
    folder = _open(place)
    with suppress(FileNotFoundError):
        contents = {path: folder.read(path, stamp) for path, stamp in stamps}
        whole = all(len(contents[path]) == stamp.size for path, stamp in stamps)
        if whole and _stamp_files(place, folder, further) == stamps:
            return contents
    raise AdapterChangedError


def _open(place: Location) -> Folder:
    # The remote clients are slow to import, and most jobs need at most one of them.
    if isinstance(place, LocalPath):
        return LocalFolder(place.path)
    if isinstance(place, HubPath):
        from raylora.adapters.sources.hub import open_hub_folder

        return open_hub_folder(place)
    from raylora.adapters.sources.object_store import StoreFolder

    return StoreFolder(place)


@contextmanager
def _errors_name(location: str) -> Iterator[None]:
    # Causes are dropped: theirs are the messages that can hold a URI's credentials.
    try:
        yield
    except AdapterError as error:
        plain = type(error)(redact(str(error))).because(error.fault)
        raise plain.naming(redact(location)) from None
    except (OSError, ValueError) as error:
        raise AdapterError(redact(f"it cannot be read: {error}")).naming(redact(location)) from None
