"""Folders in S3, GCS, Azure and whatever else `pyarrow.fs` opens."""

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from cachetools import LRUCache, cached
from pyarrow import fs

from raylora.adapters.sources.folder import Entries, Stamp, StoreDownError
from raylora.errors import AdapterError
from raylora.storage.stores import open_store
from raylora.storage.uris import StorePath

# pyarrow reports every store's faults as a plain OSError, so its text is all there is to go by.
_MISSING = re.compile(r"NO_SUCH_(BUCKET|KEY)|NOT_FOUND|HTTP status 404|Bucket '.*' not found")
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|Authorization\w*(Failure|Mismatch)|AuthenticationFailed|ExpiredToken|HTTP status 40[13]"
)
_DOWN = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT"
    r"|HTTP status (408|429|5\d\d)|Retry policy exhausted|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED"
    r"|ServerBusy|InternalError|OperationTimedOut|get a new connection"
)
_VERSION_HEADERS = ("etag", "versionid", "generation")
_COPY_CHUNK_BYTES = 32 << 20


@contextmanager
def _store_errors() -> Iterator[None]:
    """The client has done its own retrying by the time that it raises."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise
    except OSError as error:
        if _DENIED.search(str(error)):
            raise AdapterError(
                f"access was denied; it takes credentials that can list and read ({error})"
            ) from error
        if _MISSING.search(str(error)):
            raise FileNotFoundError(str(error)) from error
        if _DOWN.search(str(error)) or isinstance(error, ConnectionError | TimeoutError):
            raise StoreDownError(f"its store is unreachable or busy ({error})") from error
        raise
    except (pa.ArrowException, ValueError, ImportError) as error:
        raise AdapterError(f"pyarrow cannot open it: {error}") from error


class StoreFolder:
    @_store_errors()
    def __init__(self, location: StorePath) -> None:
        self._store, top = _open_store(location.store)
        self._path = f"{top.rstrip('/')}/{location.path}".rstrip("/") if top else location.path

    @_store_errors()
    def entries(self, subfolder: str) -> Entries:
        path = self._full(subfolder)
        # Each client has its own error for a missing folder, so none is asked to raise one.
        listed = self._store.get_file_info(fs.FileSelector(path, allow_not_found=True))
        if not listed and (kind := self._store.get_file_info(path).type) != fs.FileType.Directory:
            raise (NotADirectoryError if kind == fs.FileType.File else FileNotFoundError)(path)
        return Entries(
            files=frozenset(info.base_name for info in listed if info.is_file),
            folders=frozenset(info.base_name for info in listed if not info.is_file),
        )

    @_store_errors()
    def stamp(self, path: str) -> Stamp:
        # GCS gives times in milliseconds. And pyarrow starts a download, with the GIL held, when
        # it closes a seekable GCS file: that would stop every thread for as long as it takes.
        if self._store.type_name != "gcs":
            # Listings give times in whole seconds. The ETag takes a request of its own.
            with self._store.open_input_file(self._full(path)) as file:
                if version := _tagged_version(file):
                    return Stamp(file.size(), version)
        info = self._store.get_file_info(self._full(path))
        if not info.is_file:
            raise FileNotFoundError(path)
        if info.mtime_ns is None:
            raise AdapterError(
                "this store gives neither ETags nor times, so changes would not show"
            )
        return Stamp(info.size, str(info.mtime_ns), info.mtime_ns)

    @_store_errors()
    def read(self, path: str, stamp: Stamp) -> bytes:
        with self._stream(path) as file:
            if stamp.changed_ns is None and _tagged_version(file) != stamp.version:
                raise FileNotFoundError(path)
            return file.read(stamp.size)

    @_store_errors()
    def copy(self, path: str, target: Path) -> None:
        with self._stream(path) as file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy, _COPY_CHUNK_BYTES)

    @_store_errors()
    def walk(self) -> list[str]:
        listed = self._store.get_file_info(fs.FileSelector(self._path, recursive=True))
        return [info.path.removeprefix(self._path).lstrip("/") for info in listed if info.is_file]

    def _stream(self, path: str) -> pa.NativeFile:
        return self._store.open_input_stream(self._full(path), compression=None)

    def _full(self, path: str) -> str:
        return f"{self._path}/{path}" if path else self._path


def _tagged_version(file: pa.NativeFile) -> str:
    headers = {
        key.lower(): value.decode(errors="replace") for key, value in file.metadata().items()
    }
    tags = [headers[key] for key in _VERSION_HEADERS if headers.get(key)]
    # An ETag alone comes back when a file is changed and then restored.
    return ":".join([*tags, headers.get("last-modified", "")]) if tags else ""


@cached(LRUCache(64), condition=threading.Condition())
def _open_store(uri: str) -> tuple[fs.FileSystem, str]:
    """Kept, because a new client looks up its region and credentials and has no connections.

    Made by one thread only: pyarrow makes no S3 client while any S3 request is under way.
    """
    return open_store(uri)
