"""The files of a model or an adapter."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError


@dataclass
class Folder:
    """A local folder, or a repository on the Hub."""

    source: str
    revision: str | None = None
    _found: dict[str, Path | None] = field(default_factory=dict, repr=False)

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_dir()

    def file(self, name: str) -> Path | None:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def has(self, *names: str) -> bool:
        """Any of them."""
        return any(map(self.file, names))

    def json(self, name: str) -> Any:
        """Empty if there is no such file."""
        file = self.file(name)
        return json.loads(file.read_bytes()) if file else {}

    def _find(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.source, name)).is_file() else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror's 404 may lack the Hub's error code. An outage says nothing of the file.
            answer = getattr(error.__cause__, "response", None)
            if is_offline_mode() or getattr(answer, "status_code", None) == 404:
                return None
            raise
