"""A job's OUTPUT, and the state beside it that lets the same command carry on.

    out/part-*.parquet            out.jsonl, written once every row is committed
    out/_raylora/job.json         .out.jsonl.raylora/job.json
                                  .out.jsonl.raylora/part-*.parquet

Parquet readers pass over names that start with `_` or `.`.
"""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import fs

from raylora import __version__
from raylora.errors import ConfigError, RayLoRAError, some_of
from raylora.jobs.resume.identity import READ_DIFFERENTLY, Identity, differences
from raylora.jobs.resume.ownership import own
from raylora.jobs.resume.parts import Parts
from raylora.jobs.resume.rereading import READING
from raylora.jobs.resume.summary import Summary
from raylora.jobs.writing import FILE_KINDS, Writer, check_installed
from raylora.jobs.writing.order import in_row_order
from raylora.storage.paths import StoragePath

FORMAT = 1
_OTHER_KINDS = ("json", "ndjson", "txt", "xls", "xlsm", "xlsb", "ods", "gz", "zst")
_WINDOW_BYTES = 64 << 20
_NAMED_DIFFERENCES = 8


class Output:
    """Looks before anything is written: an output that is not a job's own is refused."""

    def __init__(self, text: str, grows: bool = False) -> None:
        """`grows`: later runs may add rows, so a finished file's parts are kept."""
        self.grows = grows
        self.location = location = StoragePath.parse(text)
        stem, _, extension = location.name.lower().rpartition(".")
        extension = extension if stem and not text.endswith("/") else ""
        if extension in _OTHER_KINDS:
            raise ConfigError(
                f"cannot write {location}: the output is a folder, or ends in one of "
                + ", ".join(f".{kind}" for kind in FILE_KINDS)
            )
        # None for a folder.
        self.file_kind = extension if extension in FILE_KINDS else None
        check_installed(self.file_kind)
        self.state = (
            location.sibling(f".{location.name}.raylora")
            if self.file_kind
            else location / "_raylora"
        )
        self.job_file = self.state / "job.json"
        kind = location.info().type
        if kind != fs.FileType.NotFound and (kind == fs.FileType.Directory) == bool(self.file_kind):
            raise self.in_the_way()
        if kind != fs.FileType.NotFound and not self.job_file.exists():
            names = {location.name} if self.file_kind else {e.base_name for e in location.entries()}
            if names - {self.state.name, "lost+found", ".DS_Store"}:
                raise self.in_the_way()

    def check_apart(self, input: StoragePath) -> None:
        output = self.location
        if input.filesystem.type_name == output.filesystem.type_name:
            resolve = os.path.realpath if input.is_local else str
            if f"{resolve(output.path)}/".startswith(f"{resolve(input.path)}/"):
                raise ConfigError(
                    f"the output {output} is inside the input, which a rerun would read"
                )

    def in_the_way(self) -> ConfigError:
        return ConfigError(
            f"{self.location} exists and is not this job's output, so it was left as it is; "
            "choose another output, or remove it"
        )

    def refusal(self, found: list[str], remedy: str = "Rerun it as it was") -> ConfigError:
        if READ_DIFFERENTLY in found:
            remedy = "Finish it with that version"
        named = some_of(found, _NAMED_DIFFERENCES, "; ")
        results = self.location if self.location.exists() else self.state
        return ConfigError(
            f"{self.location} was started by another job: {named}. {remedy}, choose "
            f"another output, or remove {results} to start again"
        )

    @contextmanager
    def open(self, identity: Identity) -> Iterator["OpenOutput"]:
        try:
            with own(self.state, self.location) as check:
                yield OpenOutput(self, identity, check)
        except OSError as error:
            raise RayLoRAError(
                f"cannot write {self.location}: {error}. What was committed is safe; mend the "
                "cause and run the same command to carry on"
            ) from None


class OpenOutput:
    """The output while this run owns it."""

    def __init__(self, output: Output, identity: Identity, check: Callable[[], None]) -> None:
        self._output, self._check = output, check
        self.parts = Parts(
            output.state if output.file_kind else output.location, output.state, check
        )
        saved = self._load()
        # The digests of the files that this job has put at OUTPUT: the only ones it may replace.
        self._written: list[str] = saved.get("written", [])
        # Set while OUTPUT is one file that holds every committed result.
        self.published = Summary.from_json(saved["published"]) if saved.get("published") else None
        self._check_file_is_own()
        if self.published and not output.location.exists():
            # Removing the file is how one asks to start again.
            self.parts.clear()
            self.published = None
        # A job that committed nothing, such as one with a mistyped model, leaves no claim.
        has_results = bool(self.published or self.parts.files())
        if has_results and not saved:
            raise ConfigError(f"{output.job_file} is missing; remove {output.state} to start again")
        if has_results and (found := differences(saved["identity"], identity)):
            raise output.refusal(found)
        self._identity = identity
        # How the input was read for the committed rows.
        self.reading: int = saved.get("reading", 1) if has_results else READING
        self._save()

    def confirm_reading(self) -> None:
        """Call once every committed row is known to be as this version reads it."""
        self.reading = READING
        self._save()

    def reopen(self) -> None:
        """Call before the committed results change."""
        if self.published:
            self.published = None
            self._save()

    def finish(
        self, summary: Summary, remarks: dict[str, Any], schema: pa.Schema, write: Writer
    ) -> None:
        """Every row is committed. Safe to repeat, from wherever it was stopped."""
        output = self._output
        if output.file_kind is None and not self.parts.files():
            self.parts.commit(schema.empty_table())
        if output.file_kind and not self.published:
            self._publish(schema, write)
            self.published = summary
            self._save()
        if output.file_kind and not (summary.failed_rows or output.grows):
            # With nothing to retry, they are only a second copy.
            self.parts.clear()
        self.write_json(output.state / "summary.json", summary.to_json() | remarks)

    def _publish(self, schema: pa.Schema, write: Writer) -> None:
        output = self._output
        window_rows = int(_WINDOW_BYTES / (self.parts.row_bytes() + 1)) + 1
        scratch = output.state.path if output.state.is_local else None
        self._check_file_is_own()
        with output.location.create(output.state) as file:
            hashed = _Hashed(file)
            with io.BufferedWriter(hashed, 1 << 20) as buffered:
                write(in_row_order(self.parts.tables(), schema, window_rows, scratch), buffered)
            # Saved before the file appears, so that a kill between the two leaves no stranger.
            self._written.append(hashed.digest.hexdigest())
            self._save()

    def _check_file_is_own(self) -> None:
        output = self._output
        if output.file_kind and output.location.exists():
            with io.BufferedReader(output.location.open(), 8 << 20) as file:
                digest = hashlib.file_digest(file, "sha256")
            if digest.hexdigest() not in self._written:
                raise output.in_the_way()

    def _load(self) -> dict[str, Any]:
        job_file = self._output.job_file
        if not job_file.exists():
            return {}
        try:
            saved = json.loads(job_file.read())
            format = saved["format"]
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{job_file} is damaged, so the job cannot be resumed") from None
        if format != FORMAT:
            raise ConfigError(
                f"{job_file} has format {format!r}, and raylora {__version__} reads format "
                f"{FORMAT}; finish the job with raylora {saved.get('raylora')}"
            )
        return saved

    def _save(self) -> None:
        state = {
            "raylora": __version__,
            "identity": self._identity,
            "reading": self.reading,
            "written": self._written,
            "published": self.published and self.published.to_json(),
        }
        self.write_json(self._output.job_file, state)

    def write_json(self, location: StoragePath, values: dict[str, Any]) -> None:
        text = json.dumps({"format": FORMAT, **values}, indent=1) + "\n"
        self.write(location, text.encode())

    def write(self, location: StoragePath, data: bytes) -> None:
        self._check()
        location.write(data, self._output.state)


class _Hashed(io.RawIOBase):
    """Passes writes on and hashes them. Closing it leaves the file open."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self._file.write(data)
        return len(data)
