"""Folders in S3, GCS, Azure and whatever else `pyarrow.fs` opens."""

import re
import shutil
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from raylora.adapters.sources.folder import Entries, PassingFault, Stamp, with_retries
from raylora.errors import AdapterError
from raylora.storage.uris import StorePath

T = TypeVar("T")

# pyarrow reports every store's faults as a plain OSError, so its text is all there is to go by.
_MISSING = re.compile(r"NO_SUCH_(BUCKET|KEY)|NOT_FOUND|HTTP status 404|Bucket '.*' not found")
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|Authorization\w*(Failure|Mismatch)|AuthenticationFailed|ExpiredToken|HTTP status 40[13]"
)
_VERSION_HEADERS = ("etag", "versionid", "generation")
_COPY_CHUNK_BYTES = 32 << 20


class StoreFolder:
    def __init__(self, location: StorePath) -> None:
        self._store, top = _call(lambda: _open_store(location.store))
        self._path = f"{top.rstrip('/')}/{location.path}".rstrip("/") if top else location.path

    def entries(self, subfolder: str) -> Entries:
        path = self._full(subfolder)
        try:
            listed = _call(lambda: self._store.get_file_info(fs.FileSelector(path)))
        except FileNotFoundError:
            if _call(lambda: self._store.get_file_info(path)).is_file:
                raise NotADirectoryError(path) from None
            raise
        return Entries(
            files=frozenset(info.base_name for info in listed if info.is_file),
            folders=frozenset(info.base_name for info in listed if not info.is_file),
        )

    def stamp(self, path: str) -> Stamp:
        return _call(lambda: self._stamp(self._full(path)))

    def _stamp(self, path: str) -> Stamp:
        # Listings give times in whole seconds. The ETag takes a request of its own.
        with self._store.open_input_file(path) as file:
            size, version = file.size(), _tagged_version(file)
        if version:
            return Stamp(size, version)
        changed_ns = self._store.get_file_info(path).mtime_ns
        if changed_ns is None:
            raise AdapterError(
                "this store gives neither ETags nor times, so changes would not show"
            )
        return Stamp(size, str(changed_ns), changed_ns)

    def read(self, path: str, stamp: Stamp) -> bytes:
        def attempt() -> bytes:
            with self._store.open_input_file(self._full(path)) as file:
                if _tagged_version(file) not in ("", stamp.version):
                    raise FileNotFoundError(path)
                return file.read(min(stamp.size, file.size()))

        return _call(attempt)

    def copy(self, path: str, target: Path) -> None:
        def attempt() -> None:
            with self._store.open_input_file(self._full(path)) as file, target.open("wb") as copy:
                shutil.copyfileobj(file, copy, _COPY_CHUNK_BYTES)

        _call(attempt)

    def walk(self) -> list[str]:
        selector = fs.FileSelector(self._path, recursive=True)
        listed = _call(lambda: self._store.get_file_info(selector))
        return [info.path.removeprefix(self._path).lstrip("/") for info in listed if info.is_file]

    def _full(self, path: str) -> str:
        return f"{self._path}/{path}" if path else self._path


def _tagged_version(file: pa.NativeFile) -> str:
    headers = {
        key.lower(): value.decode(errors="replace") for key, value in file.metadata().items()
    }
    tags = [headers[key] for key in _VERSION_HEADERS if headers.get(key)]
    # An ETag alone comes back when a file is changed and then restored.
    return ":".join([*tags, headers.get("last-modified", "")]) if tags else ""


@lru_cache(maxsize=16)
def _open_store(uri: str) -> tuple[fs.FileSystem, str]:
    """Kept, because a new client looks up its region and credentials and has no connections."""
    return fs.FileSystem.from_uri(uri)


def _call(operation: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return operation()
        except OSError as error:
            if _DENIED.search(str(error)):
                raise AdapterError(
                    f"access was denied; it takes credentials that can list and read ({error})"
                ) from error
            if _MISSING.search(str(error)):
                raise FileNotFoundError(str(error)) from error
            if type(error) is not OSError and not isinstance(error, ConnectionError | TimeoutError):
                raise
            raise PassingFault(str(error)) from error
        except (pa.ArrowException, ValueError, ImportError) as error:
            raise AdapterError(f"pyarrow cannot open it: {error}") from error

    return with_retries(attempt)
