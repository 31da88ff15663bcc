"""Reads whole versions of adapters from any location."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cachetools import LRUCache, cached

from raylora.adapters import files
from raylora.adapters.files import MODULES_FILE, AdapterFiles
from raylora.adapters.sources import selection
from raylora.adapters.sources.disk_cache import DiskCache
from raylora.adapters.sources.folder import Folder, Stamp, wait_out_tick
from raylora.adapters.sources.local import LocalFolder
from raylora.adapters.sources.source import READ_ATTEMPTS, AdapterChangedError, Fingerprint
from raylora.errors import AdapterError
from raylora.storage.uris import HubPath, LocalPath, Location, join, last_name, parse, redact


@dataclass(frozen=True)
class FolderSource:
    """An `AdapterSource` on a disk, on the Hub or in an object store."""

    location: str
    disk: DiskCache

    @property
    def name(self) -> str:
        return redact(self.location)

    def version(self) -> Fingerprint:
        with _errors_name(self.location):
            place = parse(self.location)
            for _ in range(READ_ATTEMPTS):
                with suppress(FileNotFoundError):
                    fingerprint = _stamp_files(place, _open(place))
                    wait_out_tick(stamp for _, stamp in fingerprint.stamps)
                    return fingerprint
            raise AdapterChangedError

    def read(self, version: Fingerprint) -> AdapterFiles:
        with _errors_name(self.location):
            place = parse(self.location)
            if isinstance(place, LocalPath):
                contents = _read_files(place, version)
            else:
                contents = self.disk.fetch(
                    repr((place, version)), lambda: _read_files(place, version)
                )
        return AdapterFiles(self.name, contents)


class AdapterSources:
    """Thread-safe. Every failure is an AdapterError that names the location."""

    def __init__(self, cache_dir: str | None = None, max_disk_bytes: int | None = None) -> None:
        self._disk = DiskCache(cache_dir, max_disk_bytes)

    def open(self, location: str) -> FolderSource:
        return FolderSource(location, self._disk)

    def read(self, location: str) -> AdapterFiles:
        source = self.open(location)
        for _ in range(READ_ATTEMPTS - 1):
            with suppress(AdapterChangedError):
                return source.read(source.version())
        return source.read(source.version())

    def digest(self, location: str) -> str:
        return self.read(location).digest

    def find(self, root: str) -> list[tuple[str, str]]:
        """(name, location) of the root if it is an adapter, or else of every adapter under it."""
        with _errors_name(root):
            folder = _open(parse(root))
            top = selection.list_top(folder)
            if any(map(selection.marks_an_adapter, top.files)):
                return [(last_name(root), root)]
            paths = (path.rpartition("/") for path in folder.walk())
            names = {parent for parent, _, name in paths if selection.marks_an_adapter(name)}
            shown = sorted(name for name in names if "/." not in f"/{name}")
            if not shown:
                raise AdapterError(
                    f"no {files.CONFIG_FILE} in it or under it: {selection.what_is_there(top)}"
                )
            return [(name, join(root, name)) for name in shown]


def _stamp_files(place: Location, folder: Folder) -> Fingerprint:
    top = selection.list_top(folder)
    selection.require_adapter(top)
    paths = selection.adapter_paths(
        folder, top, lambda: _module_folders(folder, place, folder.stamp(MODULES_FILE))
    )
    stamps = tuple((path, folder.stamp(path)) for path in paths)
    files.check_sizes({path: stamp.size for path, stamp in stamps})
    return Fingerprint(stamps)


@cached(LRUCache(4096), key=lambda _, place, stamp: (place, stamp), lock=threading.Lock())
def _module_folders(folder: Folder, place: Location, stamp: Stamp) -> tuple[str, ...]:
    files.check_sizes({MODULES_FILE: stamp.size})
    wait_out_tick([stamp])
    folders = files.module_folders(folder.read(MODULES_FILE, stamp))
    if folder.stamp(MODULES_FILE) != stamp:
        raise FileNotFoundError(MODULES_FILE)
    return folders


def _read_files(place: Location, fingerprint: Fingerprint) -> dict[str, bytes]:
    folder = _open(place)
    with suppress(FileNotFoundError):
        contents = {path: folder.read(path, stamp) for path, stamp in fingerprint.stamps}
        whole = all(len(contents[path]) == stamp.size for path, stamp in fingerprint.stamps)
        if whole and _stamp_files(place, folder) == fingerprint:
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
        raise type(error)(redact(str(error))).naming(redact(location)) from None
    except (OSError, ValueError) as error:
        raise AdapterError(redact(f"it cannot be read: {error}")).naming(redact(location)) from None
