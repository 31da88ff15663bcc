"""Asks the Hub for commits, listings and files.

Each call goes through the backoff of `huggingface_hub`, which also waits out a rate limit.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from cachetools import LRUCache, cached
from huggingface_hub import HfApi, RepoFile, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from raylora.adapters.sources.folder import Entries, Stamp, StoreDownError
from raylora.errors import AdapterError

P = ParamSpec("P")
T = TypeVar("T")

SHA256 = "sha256:"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTED_FILES = 1 << 18
_CLOSED_CLIENT = re.compile(r"client has been closed|'NoneType' object has no attribute 'request'")
_CLOSED_CLIENT_ATTEMPTS = 3


class Tree:
    """The files of one commit, by their paths in the repository."""

    def __init__(self, stamps: Mapping[str, Stamp]) -> None:
        self.stamps = stamps
        files, folders = defaultdict(set), defaultdict(set)
        for path in stamps:
            parent, _, name = path.rpartition("/")
            files[parent].add(name)
            while parent:
                parent, _, name = parent.rpartition("/")
                folders[parent].add(name)
        self._entries = {
            path: Entries(frozenset(files[path]), frozenset(folders[path]))
            for path in {"", *files, *folders}
        }

    def entries(self, folder: str) -> Entries:
        if folder in self._entries:
            return self._entries[folder]
        raise (NotADirectoryError if folder in self.stamps else FileNotFoundError)(folder)


def _asks_the_hub(call: Callable[P, T]) -> Callable[P, T]:
    """A thread that cannot connect closes the client that all share, which ends their backoff."""

    @wraps(call)
    def ask(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_CLOSED_CLIENT_ATTEMPTS):
            try:
                with hub_errors():
                    return call(*args, **kwargs)
            except (RuntimeError, AttributeError) as error:
                if not _CLOSED_CLIENT.search(str(error)):
                    raise
        raise _explained(ConnectionError("it refuses connections"))

    return ask


@_asks_the_hub
def current_commit(repo: str, revision: str | None, likely_file: str) -> str:
    """Asks about a file, which spares the API's much lower rate limit."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        url = hf_hub_url(repo, likely_file, revision=revision)
        commit = get_hf_file_metadata(url, timeout=timeout, retry_on_errors=True).commit_hash
    except errors.HfHubHTTPError as error:
        # A mirror's 404 may not say what is missing. If it is not the file, the API says so too.
        if error.response.status_code != 404:
            raise
        commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
    return commit or str(HfApi().model_info(repo, revision=revision, timeout=timeout).sha)


@cached(
    LRUCache(_LISTED_FILES, getsizeof=lambda tree: len(tree.stamps) + 1),
    condition=threading.Condition(),
)
@_asks_the_hub
def tree_at(repo: str, commit: str) -> Tree:
    # `list_repo_tree` takes no timeout, and in huggingface_hub 1 does not retry its first page.
    url: str | None = f"{constants.ENDPOINT}/api/models/{repo}/tree/{commit}?recursive=true"
    files: list[RepoFile] = []
    while url:
        page = _get(url, constants.HF_HUB_ETAG_TIMEOUT)
        files += (RepoFile(**entry) for entry in page.json() if entry["type"] == "file")
        url = page.links.get("next", {}).get("url")
    return Tree({file.path: stamp_of(file) for file in files})


def stamp_of(file: RepoFile) -> Stamp:
    return Stamp(file.size, SHA256 + file.lfs.sha256 if file.lfs else file.blob_id)


@_asks_the_hub
def download(repo: str, commit: str, path: str) -> bytes:
    """Into memory: `hf_hub_download` fills a cache that has no bound."""
    return _get(hf_hub_url(repo, path, revision=commit), constants.HF_HUB_DOWNLOAD_TIMEOUT).content


def _get(url: str, timeout: float) -> Any:
    response = http_backoff("GET", url, headers=build_hf_headers(), timeout=timeout)
    hf_raise_for_status(response)
    return response


@contextmanager
def hub_errors() -> Iterator[None]:
    try:
        yield
    except errors.LocalEntryNotFoundError as error:
        raise _explained(error.__cause__ or error) from error
    except (errors.HTTPError, errors.HFValidationError) as error:
        raise _explained(error) from error


def _explained(error: BaseException) -> AdapterError:
    match error:
        case errors.GatedRepoError():
            return AdapterError("the Hub repository is gated; accept its terms and set HF_TOKEN")
        case errors.RepositoryNotFoundError():
            return AdapterError(
                "no such folder, and no such Hub repository (a private one needs HF_TOKEN)"
            )
        case errors.RevisionNotFoundError():
            return AdapterError("the Hub repository has no such branch, tag or commit")
        case errors.HFValidationError():
            return AdapterError(f"no such folder, and not a Hub id: {error}")
        case errors.HfHubHTTPError():
            status = error.response.status_code
            if status in (408, 429) or status >= 500:
                return StoreDownError(f"the Hub kept answering with status {status}; try later")
            return AdapterError(f"no such folder, and the Hub refused it with status {status}")
    return StoreDownError(f"no such folder, and no answer from the Hub ({error})")
