"""Downloaded adapters on disk: bounded, and shared by all the processes of a machine.

An entry is one version of one adapter, as an uncompressed zip file: it appears in one rename, and
its checksums show damage. Whoever reads, downloads or evicts an entry holds its lock.
"""

import hashlib
import logging
import os
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

logger = logging.getLogger("raylora")

_FOLDER = "adapters-v1"
_DEFAULT_MAX_BYTES = 16 << 30
# Eviction lists the whole folder, so it frees a little more than it must.
_EVICT_DOWN_TO = 0.9
# Entries share 16**3 lock files, which therefore never need deleting.
_LOCK_NAME_DIGITS = 3


def cache_root(cache_dir: str | None) -> Path:
    if chosen := cache_dir or os.environ.get("RAYLORA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "raylora")


class DiskCache:
    """A cache that cannot be written warns once, and adapters are then downloaded each time."""

    def __init__(self, cache_dir: str | None, max_bytes: int | None) -> None:
        self._folder = cache_root(cache_dir) / _FOLDER
        self._max_bytes = max_bytes
        self._warned = False

    def fetch(self, key: str, download: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
        """The files stored under `key`. Of all who ask at once, only one calls `download`."""
        entry = self._entry(key)
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / "locks").mkdir(exist_ok=True)
            held = self._lock_of(entry).acquire()
        except OSError as error:
            self._warn(error)
            return download()
        with held:
            contents = _read(entry)
            if contents is None:
                contents = download()
                try:
                    self._store(entry, contents)
                except OSError as error:
                    self._warn(error)
            return contents

    def get(self, key: str) -> dict[str, bytes] | None:
        """Waits for no download, and so takes no lock: an entry is whole or absent."""
        return _read(self._entry(key))

    def _entry(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.zip"

    def _lock_of(self, entry: Path) -> FileLock:
        return FileLock(self._folder / "locks" / entry.name[:_LOCK_NAME_DIGITS])

    def _store(self, entry: Path, contents: dict[str, bytes]) -> None:
        budget = self._max_bytes or min(
            _DEFAULT_MAX_BYTES, shutil.disk_usage(self._folder).total // 10
        )
        size = _stored_size_at_most(contents)
        if size > budget:
            return
        # One writer at a time, so the budget holds at every moment and a crash leaves one stray.
        ledger, partial = self._folder / "bytes-used", self._folder / "partial"
        with FileLock(self._folder / "locks" / "writer"):
            partial.unlink(missing_ok=True)
            entry.unlink(missing_ok=True)
            try:
                used = int(ledger.read_text())
            except (FileNotFoundError, ValueError):
                used = budget
            if used + size > budget:
                used = self._evict(budget - size, down_to=int(budget * _EVICT_DOWN_TO))
            if used + size > budget:
                ledger.write_text(str(used))
                return
            # Counted first: the ledger may run high, and the next eviction corrects it.
            ledger.write_text(str(used + size))
            try:
                with zipfile.ZipFile(partial, "w") as archive:
                    for path, content in contents.items():
                        archive.writestr(path, content)
                partial.replace(entry)
            finally:
                partial.unlink(missing_ok=True)

    def _evict(self, allowed: int, down_to: int) -> int:
        """If over `allowed` bytes, removes the least recently read. Returns the bytes left."""
        entries = {entry: entry.stat() for entry in self._folder.glob("*.zip")}
        used = sum(status.st_size for status in entries.values())
        if used <= allowed:
            return used
        for entry in sorted(entries, key=lambda entry: entries[entry].st_mtime_ns):
            if used <= min(allowed, down_to):
                break
            with suppress(Timeout), self._lock_of(entry).acquire(blocking=False):
                entry.unlink(missing_ok=True)
                used -= entries[entry].st_size
        return used

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "downloaded adapters are not being kept on disk (%s); set lora_cache_dir to a "
                "writable folder with free space",
                error,
            )


def _read(entry: Path) -> dict[str, bytes] | None:
    try:
        with zipfile.ZipFile(entry) as archive:
            contents = {path: archive.read(path) for path in archive.namelist()}
    except (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        os.utime(entry)
    return contents


def _stored_size_at_most(contents: dict[str, bytes]) -> int:
    # A zip file has two headers for each file and one at its end, all with 64-bit extensions.
    return 128 + sum(len(data) + 2 * len(path.encode()) + 128 for path, data in contents.items())
