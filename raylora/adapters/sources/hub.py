"""Folders in Hugging Face Hub repositories.

Files pass through a temporary folder, not the Hub's own cache, which has no bound.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import tqdm

from raylora.adapters.files import CONFIG_FILE
from raylora.adapters.sources.folder import Entries, Folder, PassingFault, Stamp, with_retries
from raylora.adapters.sources.local import LocalFolder
from raylora.errors import AdapterError
from raylora.storage.uris import HubPath

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = "sha256:"
_TIMEOUT_S = 30
_quiet_download: Any = partial(hf_hub_download, tqdm_class=partial(tqdm, disable=True))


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
        self._commit = _call(self._current_commit)
        self._repo_files = _call(lambda: _files_at(location.repo, self._commit))

    def entries(self, subfolder: str) -> Entries:
        folder = _in_repo(self._location, subfolder)
        if folder in self._repo_files:
            raise NotADirectoryError(folder)
        below = [path.partition("/") for path in self._below(folder)]
        if not below:
            raise FileNotFoundError(folder)
        return Entries(
            files=frozenset(name for name, slash, _ in below if not slash),
            folders=frozenset(name for name, slash, _ in below if slash),
        )

    def stamp(self, path: str) -> Stamp:
        try:
            return self._repo_files[_in_repo(self._location, path)]
        except KeyError:
            raise FileNotFoundError(path) from None

    def read(self, path: str, stamp: Stamp) -> bytes:
        if self.stamp(path) != stamp:
            raise FileNotFoundError(path)
        return _call(lambda: self._download(path, stamp))

    def walk(self) -> list[str]:
        return self._below(self._location.subfolder)

    def _below(self, folder: str) -> list[str]:
        prefix = f"{folder}/" if folder else ""
        return [path.removeprefix(prefix) for path in self._repo_files if path.startswith(prefix)]

    def _current_commit(self) -> str:
        repo, revision = self._location.repo, self._location.revision
        if revision and _COMMIT.fullmatch(revision):
            return revision
        # This runs for every batch, so it asks about a file and spares the API's rate limit.
        try:
            url = hf_hub_url(repo, _in_repo(self._location, CONFIG_FILE), revision=revision)
            commit = get_hf_file_metadata(url, timeout=_TIMEOUT_S).commit_hash
        except errors.EntryNotFoundError:
            commit = None
        return commit or str(HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_S).sha)

    def _download(self, path: str, stamp: Stamp) -> bytes:
        repo, file = self._location.repo, _in_repo(self._location, path)
        with TemporaryDirectory(prefix="raylora-hub-") as cache:
            at = _quiet_download(repo, file, revision=self._commit, cache_dir=cache)
            content = Path(at).read_bytes()
        sent = stamp.version
        if sent.startswith(_SHA256) and sent != _SHA256 + hashlib.sha256(content).hexdigest():
            raise PassingFault(f"{path} arrived damaged")
        return content


def _in_repo(location: HubPath, path: str) -> str:
    return f"{location.subfolder}/{path}".strip("/")


@lru_cache(maxsize=1024)
def _files_at(repo: str, commit: str) -> Mapping[str, Stamp]:
    info = HfApi().model_info(repo, revision=commit, files_metadata=True, timeout=_TIMEOUT_S)
    return {
        file.rfilename: Stamp(
            file.size or 0, _SHA256 + file.lfs.sha256 if file.lfs else file.blob_id or commit
        )
        for file in info.siblings or ()
    }


def _call(operation: Callable[[], T]) -> T:
    def attempt() -> T:
        try:
            return operation()
        except errors.GatedRepoError as error:
            raise AdapterError(
                "the Hub repository is gated; accept its terms and set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise AdapterError(
                "no such folder, and no such Hub repository (a private one needs HF_TOKEN)"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise AdapterError("the Hub repository has no such branch, tag or commit") from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (408, 429) or status >= 500:
                raise PassingFault(f"the Hub answered with status {status}") from error
            raise AdapterError(
                f"no such folder, and the Hub refused it with status {status}"
            ) from error
        except errors.HFValidationError as error:
            raise AdapterError(f"no such folder, and not a Hub id: {error}") from error
        except (errors.HTTPError, OSError) as error:
            raise PassingFault(f"no such folder, and no answer from the Hub ({error})") from error

    return with_retries(attempt)
