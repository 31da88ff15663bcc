"""Folders on this machine's own file systems."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from raylora.adapters.sources.folder import Entries, Stamp
from raylora.errors import AdapterError


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def entries(self, subfolder: str) -> Entries:
        with os.scandir(os.path.join(self._path, subfolder)) as scan:
            is_folder = {entry.name: entry.is_dir() for entry in scan}
        folders = frozenset(name for name in is_folder if is_folder[name])
        return Entries(frozenset(is_folder) - folders, folders)

    def stamp(self, path: str) -> Stamp:
        file = os.path.join(self._path, path)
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
        # Copying tools restore mtime. Nothing can restore ctime.
        version = f"{status.st_dev}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        return Stamp(status.st_size, version, changed_ns=status.st_ctime_ns)

    def read(self, path: str, stamp: Stamp) -> bytes:
        with open(os.path.join(self._path, path), "rb") as file:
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
