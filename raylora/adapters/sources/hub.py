"""Folders in Hugging Face Hub repositories."""

import hashlib
import os

from huggingface_hub import constants, snapshot_download

from raylora.adapters.files import CONFIG_FILE
from raylora.adapters.sources.folder import Entries, Folder, Stamp
from raylora.adapters.sources.hub_client import SHA256, current_commit, download, tree_at
from raylora.adapters.sources.local import LocalFolder
from raylora.errors import AdapterError
from raylora.storage.uris import HubPath


def open_hub_folder(location: HubPath) -> Folder:
    if not constants.HF_HUB_OFFLINE:
        return HubFolder(location)
    try:
        snapshot = snapshot_download(
            location.repo,
            revision=location.revision,
            allow_patterns=[_in_repo(location, CONFIG_FILE)],
            local_files_only=True,
        )
    except (OSError, ValueError) as error:
        raise AdapterError(
            f"no such folder, and HF_HUB_OFFLINE is set; `hf download {location.repo}` makes a "
            "Hub repository available offline"
        ) from error
    return LocalFolder(os.path.join(snapshot, location.subfolder))


class HubFolder:
    """A folder at the commit that its revision named when it was opened."""

    def __init__(self, location: HubPath) -> None:
        self._location = location
        config = _in_repo(location, CONFIG_FILE)
        self._commit = current_commit(location.repo, location.revision, config)
        self._tree = tree_at(location.repo, self._commit)

    def entries(self, subfolder: str) -> Entries:
        return self._tree.entries(_in_repo(self._location, subfolder))

    def stamp(self, path: str) -> Stamp:
        try:
            return self._tree.stamps[_in_repo(self._location, path)]
        except KeyError:
            raise FileNotFoundError(path) from None

    def read(self, path: str, stamp: Stamp) -> bytes:
        if self.stamp(path) != stamp:
            raise FileNotFoundError(path)
        # The client compares no checksum, so this one fault is not among those that it retries.
        for _ in range(2):
            content = download(self._location.repo, self._commit, _in_repo(self._location, path))
            if _is_intact(content, stamp):
                return content
        raise AdapterError(f"{path} arrived damaged from the Hub, twice")

    def walk(self) -> list[str]:
        prefix = f"{self._location.subfolder}/".lstrip("/")
        return [path.removeprefix(prefix) for path in self._tree.stamps if path.startswith(prefix)]


def _in_repo(location: HubPath, path: str) -> str:
    return f"{location.subfolder}/{path}".strip("/")


def _is_intact(content: bytes, stamp: Stamp) -> bool:
    if stamp.version.startswith(SHA256):
        return stamp.version == SHA256 + hashlib.sha256(content).hexdigest()
    return len(content) == stamp.size
