"""Which files an input is made of, and in which format."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from raylora.errors import ConfigError
from raylora.jobs.inputs.options import FORMATS
from raylora.storage.paths import StoragePath

_ALIASES = {"pq": "parquet", "ndjson": "jsonl", "tab": "tsv", "xlsm": "xlsx"}
_EXTENSIONS = {name: name for name in FORMATS} | _ALIASES
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers", ".xlsx.gz", ".xlsx.bz2", ".xlsx.zst")
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Formats that a folder may mix.
_FAMILIES = {name: name for name in FORMATS} | {"jsonl": "json", "tsv": "csv"}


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

    def place(self, number: int) -> str:
        """Where a row is, as a message cites it."""
        if self.format == "xlsx":
            return f"sheet {self.sheet!r}, row {number}"
        return f"{'row' if self.format == 'parquet' else 'line'} {number}"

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
    named, compression = _split_extensions(root.name)
    format = format or named
    if format is None and root.name.lower().endswith(_OTHER_WORKBOOKS):
        raise ConfigError(f"{root} is a kind of workbook that is not read; save it as .xlsx or CSV")
    if format is None:
        raise ConfigError(
            f"the name of {root} does not tell its format; save it as one of "
            f"{', '.join(FORMATS)}, or pass --format"
        )
    return [InputFile(root, root.name, format, compression)]


def _list_folder(
    root: StoragePath, format: str | None, note: Callable[[str], None]
) -> list[InputFile]:
    files, skipped = [], []
    for entry in root.entries(recursive=True):
        name = posixpath.relpath(entry.path, root.path)
        steps = name.split("/")
        if not entry.is_file or any(step.startswith((".", "_", "~$")) for step in steps):
            continue
        named, compression = _split_extensions(name)
        if format is not None and "." not in steps[-1]:
            named = format
        if named is None or _FAMILIES[named] != _FAMILIES[format or named]:
            skipped.append(name)
            continue
        pairs = (step.partition("=") for step in steps[:-1] if "=" in step)
        partition = {
            unquote(key): None if value == _NULL_PARTITION else unquote(value)
            for key, _, value in pairs
        }
        files.append(InputFile(root / name, name, named, compression, partition))
    # A workbook beside other files is most often what they were exported from.
    if others := [file for file in files if file.format != "xlsx"]:
        skipped += [file.name for file in files if file.format == "xlsx"]
        files = others
    if not files:
        raise ConfigError(f"{root} holds no {format or ', '.join(FORMATS)} file")
    examples = {_FAMILIES[file.format]: file.name for file in files}
    if len(examples) > 1:
        raise ConfigError(
            f"{root} mixes formats ({', '.join(examples.values())}); choose one with --format"
        )
    if skipped:
        note(f"{root}: skipped {len(skipped)} file(s) of other kinds, such as {skipped[0]}")
    return files


def _split_extensions(name: str) -> tuple[str | None, str | None]:
    stem, _, extension = name.lower().rpartition(".")
    compression = _COMPRESSIONS.get(extension)
    if compression:
        stem, _, extension = stem.rpartition(".")
    named = _EXTENSIONS.get(extension) if stem else None
    return None if compression and named == "xlsx" else named, compression
