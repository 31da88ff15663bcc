"""Reads whole versions of adapters from any location."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from raylora.adapters import files
from raylora.adapters.files import MODULES_FILE, AdapterFiles
from raylora.adapters.sources import selection
from raylora.adapters.sources.disk_cache import DiskCache
from raylora.adapters.sources.folder import Folder, Stamp, wait_out_tick
from raylora.adapters.sources.local import LocalFolder
from raylora.errors import AdapterError
from raylora.storage.uris import (
    HubPath,
    LocalPath,
    Location,
    join,
    last_name,
    parse,
    redact,
)

READ_ATTEMPTS = 5
_REMEMBERED_MODULE_LISTS = 4096


class AdapterChangedError(AdapterError):
    """The files were being written. Another attempt may find them at rest."""

    def __init__(self, message: str = "its files kept changing while they were read") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Fingerprint:
    """One version of the files at a location, known without reading them."""

    stamps: tuple[tuple[str, Stamp], ...]

    @property
    def size(self) -> int:
        return sum(stamp.size for _, stamp in self.stamps)


class AdapterSources:
    """Thread-safe. Every failure is an AdapterError that names the location."""

    def __init__(self, cache_dir: str | None = None, max_disk_bytes: int | None = None) -> None:
        self._disk = DiskCache(cache_dir, max_disk_bytes)
        self._module_lists: OrderedDict[tuple[Location, Stamp], tuple[str, ...]] = OrderedDict()
        self._lock = threading.Lock()

    def fingerprint(self, location: str) -> Fingerprint:
        """Once this has returned, any write to the adapter's files changes it."""
        with _errors_name(location):
            place = parse(location)
            for _ in range(READ_ATTEMPTS):
                with suppress(FileNotFoundError):
                    fingerprint = self._stamp_files(place, _open(place))
                    wait_out_tick(stamp for _, stamp in fingerprint.stamps)
                    return fingerprint
            raise AdapterChangedError

    def read_version(self, location: str, fingerprint: Fingerprint) -> AdapterFiles:
        """Exactly that version, or AdapterChangedError if it is no longer to be had."""
        with _errors_name(location):
            place = parse(location)
            if isinstance(place, LocalPath):
                contents = self._read_files(place, fingerprint)
            else:
                key = repr((place, fingerprint))
                contents = self._disk.fetch(key, lambda: self._read_files(place, fingerprint))
        return AdapterFiles(redact(location), contents)

    def read(self, location: str) -> AdapterFiles:
        for _ in range(READ_ATTEMPTS - 1):
            with suppress(AdapterChangedError):
                return self.read_version(location, self.fingerprint(location))
        return self.read_version(location, self.fingerprint(location))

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

    def _stamp_files(self, place: Location, folder: Folder) -> Fingerprint:
        top = selection.list_top(folder)
        selection.require_adapter(top)
        paths = selection.adapter_paths(folder, top, lambda: self._module_folders(place, folder))
        stamps = tuple((path, folder.stamp(path)) for path in paths)
        files.check_sizes({path: stamp.size for path, stamp in stamps})
        return Fingerprint(stamps)

    def _module_folders(self, place: Location, folder: Folder) -> tuple[str, ...]:
        stamp = folder.stamp(MODULES_FILE)
        with self._lock:
            if (known := self._module_lists.get((place, stamp))) is not None:
                return known
        files.check_sizes({MODULES_FILE: stamp.size})
        wait_out_tick([stamp])
        folders = files.module_folders(folder.read(MODULES_FILE, stamp))
        if folder.stamp(MODULES_FILE) != stamp:
            raise FileNotFoundError(MODULES_FILE)
        with self._lock:
            self._module_lists[place, stamp] = folders
            if len(self._module_lists) > _REMEMBERED_MODULE_LISTS:
                self._module_lists.popitem(last=False)
        return folders

    def _read_files(self, place: Location, fingerprint: Fingerprint) -> dict[str, bytes]:
        folder = _open(place)
        with suppress(FileNotFoundError):
            contents = {path: folder.read(path, stamp) for path, stamp in fingerprint.stamps}
            whole = all(len(contents[path]) == stamp.size for path, stamp in fingerprint.stamps)
            if whole and self._stamp_files(place, folder) == fingerprint:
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
