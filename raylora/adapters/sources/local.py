"""Folders on this machine's own file systems."""

import os
import stat
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from raylora.adapters.sources.folder import Entries, Stamp, tick_left
from raylora.errors import AdapterError


def stamp_of(status: os.stat_result) -> Stamp:
    # Copying tools restore mtime. Nothing can restore ctime.
    version = f"{status.st_dev}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return Stamp(status.st_size, version, status.st_ctime_ns)


def _listing(path: str) -> tuple[Entries, bool]:
    """With whether any entry is a link."""
    with os.scandir(path) as scan:
        found = list(scan)
    names = frozenset(entry.name for entry in found)
    folders = frozenset(entry.name for entry in found if entry.is_dir())
    return Entries(names - folders, folders), any(entry.is_symlink() for entry in found)


@lru_cache(1 << 13)
def _remembered_listing(path: str, version: Stamp) -> tuple[Entries, bool]:
    """A listing gives up the GIL at each entry, and a job asks for one in every batch."""
    return _listing(path)


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path
        self._prefix = os.path.join(path, "")

    def entries(self, subfolder: str) -> Entries:
        path = self._prefix + subfolder
        status = os.stat(path)
        # A disk stamps a folder when its entries change. A mounted bucket or share may not.
        on_disk = sys.platform == "linux" and os.major(status.st_dev) != 0
        if on_disk and not tick_left(status.st_ctime_ns):
            entries, has_links = _remembered_listing(path, stamp_of(status))
            if not has_links:  # What a link leads to changes by itself.
                return entries
        return _listing(path)[0]

    def stamp(self, path: str) -> Stamp:
        file = self._prefix + path
        try:
            status = os.stat(file)
        except FileNotFoundError:
            if os.path.islink(file):
                raise AdapterError(
                    f"{path} is a link to a file that is gone; copy the folder with `cp -rL`"
                ) from None
            raise
        if not stat.S_ISREG(status.st_mode):
            raise AdapterError(f"{path} is not a regular file")
        return stamp_of(status)

    def read(self, path: str, stamp: Stamp) -> bytes:
        with open(self._prefix + path, "rb") as file:
            return file.read(stamp.size)

    def walk(self) -> Iterator[str]:
        root = Path(self._path).resolve()
        for parent, folders, files in os.walk(root):
            folders[:] = [name for name in folders if not name.startswith(".")]
            here = Path(parent).relative_to(root)
            yield from ((here / name).as_posix() for name in files)
            # Links such as `latest -> checkpoint-900` are listed, but not descended: they can loop.
            for name in folders:
                link = root / here / name
                if link.is_symlink() and link.resolve().is_relative_to(root):
                    inside = self.entries(str(here / name)).files
                    yield from ((here / name / file).as_posix() for file in inside)
