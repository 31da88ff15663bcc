"""A path or URI, with the few file operations that a job needs."""

from __future__ import annotations

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import pyarrow as pa
from pyarrow import fs

from raylora.errors import ConfigError
from raylora.storage.stores import open_store
from raylora.storage.uris import is_uri, public_name, redact


@dataclass(frozen=True)
class StoragePath:
    filesystem: fs.FileSystem
    path: str
    shown: str

    @classmethod
    def parse(cls, text: str) -> StoragePath:
        if not text:
            raise ConfigError("an empty string names no file or folder")
        if not is_uri(text):
            path = os.path.abspath(os.path.expanduser(text))
            return cls(fs.LocalFileSystem(), path, os.path.normpath(text))
        try:
            filesystem, path = open_store(text)
        except (pa.ArrowException, OSError, ValueError, ImportError) as error:
            cause = redact(str(error).replace(text, public_name(text)))
            raise ConfigError(f"cannot open {public_name(text)}: {cause}") from None
        return cls(filesystem, path.rstrip("/"), public_name(text))

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(
            self.filesystem, posixpath.join(self.path, name), posixpath.join(self.shown, name)
        )

    def sibling(self, name: str) -> StoragePath:
        return self.parent / name

    @property
    def parent(self) -> StoragePath:
        path, shown = posixpath.dirname(self.path), posixpath.dirname(self.shown)
        return StoragePath(self.filesystem, path, shown)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What the folder holds, by path. Nothing if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return sorted(self.filesystem.get_file_info(selector), key=lambda entry: entry.path)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write(self, data: bytes | pa.Buffer, scratch: StoragePath) -> None:
        """Make the file hold `data`, or leave it as it was."""
        if self.is_local:
            with self.create(scratch) as file:
                file.write(data)
        else:
            # An object appears only once its upload is complete.
            with self.filesystem.open_output_stream(self.path, compression=None) as file:
                file.write(data)

    @contextmanager
    def create(self, scratch: StoragePath) -> Iterator[BinaryIO]:
        """Write a file that appears whole or not at all. `scratch` is a folder on the same disk."""
        if not self.is_local:
            try:
                with self.filesystem.open_output_stream(self.path, compression=None) as file:
                    yield file
            except BaseException:
                # Closing the stream has published the part that was written.
                with suppress(OSError):
                    self.filesystem.delete_file(self.path)
                raise
            return
        temporary = (scratch / f"{uuid.uuid4().hex}.tmp").path
        try:
            with open(temporary, "wb") as file:
                yield file
                file.flush()
                # Without it, a power cut can leave the new name on an empty file.
                os.fsync(file.fileno())
            os.replace(temporary, self.path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
