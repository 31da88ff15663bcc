"""Which files an input is made of, and in which format."""

import hashlib
import json
import os
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from raylora.errors import ConfigError, some_of
from raylora.images.decode import IMAGE_SUFFIXES
from raylora.jobs.inputs.options import PICTURES, TABLE_FORMATS
from raylora.storage.paths import StoragePath

_ALIASES = {"pq": "parquet", "ndjson": "jsonl", "tab": "tsv", "xlsm": "xlsx"}
_EXTENSIONS = {name: name for name in TABLE_FORMATS} | _ALIASES
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers", ".xlsx.gz", ".xlsx.bz2", ".xlsx.zst")
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Formats that a folder may mix.
_FAMILIES = {name: name for name in TABLE_FORMATS} | {"jsonl": "json", "tsv": "csv"}
# The last four cannot be decoded. Each still gets a row, whose error says what to convert it to.
_PICTURE_SUFFIXES = (*IMAGE_SUFFIXES, ".heic", ".heif", ".pdf", ".svg")


@dataclass(frozen=True)
class InputFile:
    location: StoragePath
    # Its path below the input folder, or its own name. Rows' errors cite it.
    name: str
    format: str
    compression: str | None = None
    # From folders named `column=value`.
    partition: dict[str, str | None] = field(default_factory=dict)
    # These two are known once the bytes have been scanned.
    digest: str = ""
    encoding: str = "utf-8"
    # Of a workbook, once it has been chosen.
    sheet: str | None = None
    # A folder of pictures is one table, and these paths below it are its rows.
    pictures: tuple[str, ...] = ()

    @property
    def folder(self) -> str:
        """Below the input's."""
        return posixpath.dirname(self.name)

    def place(self, number: int) -> str:
        """Where a row is, as a message cites it."""
        if self.format == "xlsx":
            return f"sheet {self.sheet!r}, row {number}"
        return f"{'row' if self.format in ('parquet', PICTURES) else 'line'} {number}"

    def open(self) -> pa.NativeFile:
        filesystem, path = self.location.filesystem, self.location.path
        return filesystem.open_input_stream(path, compression=self.compression)


def list_files(
    root: StoragePath, format: str | None, note: Callable[[str], None]
) -> list[InputFile]:
    """The input's files, in the order that numbers their rows."""
    kind = root.info().type
    if kind == fs.FileType.NotFound:
        raise ConfigError(f"the input {root} does not exist")
    if kind == fs.FileType.Directory:
        return _list_folder(root, format, note)
    if kind != fs.FileType.File:
        raise ConfigError(f"{root} is a pipe or a device, and a job reads its input twice; save it")
    if format == PICTURES or (format is None and _is_picture(root.name)):
        return [_picture_table(root, [root.name])]
    named, compression = _split_extensions(root.name)
    format = format or named
    if format is None and root.name.lower().endswith(_OTHER_WORKBOOKS):
        raise ConfigError(f"{root} is a kind of workbook that is not read; save it as .xlsx or CSV")
    if format is None:
        raise ConfigError(
            f"the name of {root} does not tell its format; save it as one of "
            f"{', '.join(TABLE_FORMATS)}, or pass --format"
        )
    return [InputFile(root, root.name, format, compression)]


def _list_folder(
    root: StoragePath, format: str | None, note: Callable[[str], None]
) -> list[InputFile]:
    files, skipped, entries = [], [], _entries(root)
    for name, entry in () if format == PICTURES else entries.items():
        steps = name.split("/")
        if not entry.is_file or any(step.startswith((".", "_", "~$")) for step in steps):
            continue
        named, compression = _split_extensions(name)
        if format is not None and "." not in steps[-1]:
            named = format
        if named is None or _FAMILIES[named] != _FAMILIES[format or named]:
            skipped.append(name)
            continue
        files.append(InputFile(root / name, name, named, compression, partition_of(name)))
    # A workbook beside other files is most often what they were exported from.
    if others := [file for file in files if file.format != "xlsx"]:
        skipped += [file.name for file in files if file.format == "xlsx"]
        files = others
    if not files and format in (None, PICTURES) and (pictures := _pictures(root, entries, note)):
        return [_picture_table(root, pictures)]
    if not files:
        kinds = format or f"{', '.join(TABLE_FORMATS)} or image"
        raise ConfigError(f"{root} holds no {'image' if format == PICTURES else kinds} file")
    examples = {_FAMILIES[file.format]: file.name for file in files}
    if len(examples) > 1:
        raise ConfigError(
            f"{root} mixes formats ({', '.join(examples.values())}); choose one with --format"
        )
    if skipped:
        remedy = "; --format images makes a row of each picture" * any(map(_is_picture, skipped))
        note(f"{root}: skipped {len(skipped)} file(s) of other kinds, such as {skipped[0]}{remedy}")
    return files


def partition_of(name: str) -> dict[str, str | None]:
    pairs = (step.partition("=") for step in name.split("/")[:-1] if "=" in step)
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value)
        for key, _, value in pairs
    }


def _entries(root: StoragePath) -> dict[str, fs.FileInfo]:
    try:
        return {posixpath.relpath(each.path, root.path): each for each in root.entries(True)}
    except UnicodeDecodeError as error:
        name = error.object.decode(errors="backslashreplace")
        raise ConfigError(f"the name of {name} is not UTF-8; rename it") from None
    except OSError as error:
        raise ConfigError(f"cannot list {root}: {error}") from None


def _pictures(
    root: StoragePath, entries: dict[str, fs.FileInfo], note: Callable[[str], None]
) -> list[str]:
    """A name may start with `_` here, as cameras' do."""
    folders = {name for name, entry in entries.items() if entry.type == fs.FileType.Directory}
    names = set(entries)
    # Arrow leaves out a link that leads nowhere, as to a picture that was never fetched.
    for folder in ("", *folders) if root.is_local else ():
        names.update(posixpath.join(folder, name) for name in os.listdir((root / folder).path))
    names -= folders
    pictures = [name for name in sorted(names) if _is_picture(name) and "/." not in f"/{name}"]
    if pictures and (skipped := sorted(names - {*pictures})):
        note(f"{root}: skipped {len(skipped):,} hidden or other file(s): {some_of(skipped)}")
    return pictures


def _is_picture(name: str) -> bool:
    return name.lower().endswith(_PICTURE_SUFFIXES)


def _picture_table(root: StoragePath, names: list[str]) -> InputFile:
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()
    return InputFile(root, root.name, PICTURES, digest=digest, pictures=tuple(names))


def _split_extensions(name: str) -> tuple[str | None, str | None]:
    stem, _, extension = name.lower().rpartition(".")
    compression = _COMPRESSIONS.get(extension)
    if compression:
        stem, _, extension = stem.rpartition(".")
    named = _EXTENSIONS.get(extension) if stem else None
    return None if compression and named == "xlsx" else named, compression
